"""A block of input on its way through: scanned where it has rules, and put together again in order."""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.flow.transform.table import Transformed
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.cells import Scan
from rtdw_cli.stream.events import Control
from rtdw_cli.stream.routing import Routed, route
from rtdw_cli.stream.scanner import Scanner
from rtdw_cli.stream.writer import in_order


@dataclass(frozen=True)
class Run:
    """One table's rows between two control lines."""

    table: str | None
    places: Indices
    lines: pa.StringArray
    scan: Scan
    scanner: Scanner


@dataclass
class Block:
    routed: Routed
    runs: list[Run]
    passing: list[Indices] = field(default_factory=list)  # the lines that go on as they are
    controls: list[tuple[int, Control]] = field(default_factory=list)  # each goes where that line was
    transformed: list[tuple[Indices, Transformed]] = field(default_factory=list)
    ends_early: bool = False  # its stream was cut in mid-line

    @classmethod
    def scan(cls, data: bytes, scanner_for: Callable[[str | None], Scanner | None]) -> "Block":
        """Tables that have no scanner are not even parsed."""
        routed = route(data)
        if routed.cut_line is None and not data.endswith(b"\n"):
            routed = route(data + b"\n")
        runs = []
        for table, places in routed.rows.items():
            if scanner := scanner_for(table):
                for part in np.split(places, sorted({*np.searchsorted(places, list(routed.controls))})):
                    if len(part):
                        lines = routed.pick(part)
                        runs.append(Run(table, part, lines, scanner.scan(lines), scanner))
        return cls(routed, runs)

    def line(self, place: int) -> bytes:
        return bytes(self.routed.lines.view(pa.binary())[place].as_py()).removesuffix(b"\n")

    def render(self) -> pa.Buffer:
        parts: list[tuple[Indices, pa.StringArray]] = []
        if self.controls:
            encoded = [msgspec.json.encode(line) + b"\n" for _, line in self.controls]
            parts.append((np.array([place for place, _ in self.controls]), pa.array(encoded, pa.string())))
        if len(passing := np.sort(np.concatenate([np.empty(0, np.int64), *self.passing]))):
            parts.append((passing, self.routed.pick(passing)))
        for places, transformed in self.transformed:
            bad = np.fromiter(transformed.changes.bad, np.int64)
            for speller, effect in transformed.effects:
                for rows, lines in speller.lines(transformed.changes, effect):
                    good = ~np.isin(rows, bad, kind="table")
                    parts.append((places[rows[good]], lines if good.all() else lines.filter(good)))
        if self.ends_early:  # so the loader must find it cut too, though not see what the line held
            parts.append((np.array([len(self.routed.lines)]), pa.array(["{"])))
        return in_order(parts)

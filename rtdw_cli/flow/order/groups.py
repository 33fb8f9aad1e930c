"""What is merged: a source's lines from one commit line to the next, kept as they came."""

import os
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from rtdw_cli.flow.order.keys import Columns, Key, Keys, parse_keys
from rtdw_cli.stream.arrays import offsets_of
from rtdw_cli.stream.events import Commit, Hold, Open
from rtdw_cli.stream.routing import Routed, route

MEMORY_BYTES = 16 << 20  # of one group; the rest of it goes to a temporary file


class _Stamped(msgspec.Struct):
    ts: str | None = msgspec.field(name="_ts", default=None)


def seconds(ts: str | None) -> float | None:
    """Raises ValueError for what is no time."""
    if ts is None:
        return None
    moment = datetime.fromisoformat(ts)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class Block:
    """Lines that were read together. Their keys are parsed for all at once, and only if asked for."""

    def __init__(self, data: bytes) -> None:
        routed = route(data)
        if routed.cut_line is None and not data.endswith(b"\n"):
            routed = route(data := data + b"\n")
        self._held: tuple[bytes, Routed] | None = (data, routed)
        self._stored: tuple[IO[bytes], int, int] | None = None
        self._keys: dict[tuple[str, Columns], Keys] = {}

    @property
    def data(self) -> bytes:
        if self._held:
            return self._held[0]
        assert self._stored
        file, offset, size = self._stored
        return os.pread(file.fileno(), size, offset)

    @property
    def routed(self) -> Routed:
        return self._held[1] if self._held else route(self.data)

    def spill(self, file: IO[bytes]) -> None:
        self._stored = (file, file.tell(), file.write(self.data))
        file.flush()
        self._held, self._keys = None, {}

    def keys(self, table: str, columns: Columns) -> Keys:
        if keys := self._keys.get((table, columns)):
            return keys
        routed = self.routed
        keys = parse_keys(routed, table, columns)
        if self._held:
            self._keys[table, columns] = keys
        return keys


class Piece(NamedTuple):
    """A group's share of a block."""

    block: Block
    start: int  # in bytes
    stop: int
    rows: dict[str, tuple[int, int]]  # for each table, a range among its rows in the block

    def keys(self, table: str, columns: Columns) -> set[Key]:
        if table not in self.rows:
            return set()
        first, last = self.rows[table]
        keys = set(self.block.keys(table, columns).written[first:last])
        keys.discard(None)
        return keys

    def deletes(self, table: str, columns: Columns) -> bool:
        if table not in self.rows:
            return False
        deletes, (first, last) = self.block.keys(table, columns).deletes, self.rows[table]
        return bisect_left(deletes, first) < bisect_left(deletes, last)


def cut(block: Block, stops: list[int]) -> Iterator[tuple[Piece, bytes]]:
    """The piece before each of the given lines, with that line. The last piece has none after it."""
    routed, data = block.routed, block.data
    edges = np.array([*stops, len(routed.lines)])
    offsets = np.append(offsets_of(routed.lines), [len(data)])
    counts = [(name or "", [0, *np.searchsorted(rows, edges).tolist()]) for name, rows in routed.rows.items()]
    start = 0
    for turn, (stop, end) in enumerate(np.column_stack([offsets[edges], offsets[edges + 1]]).tolist()):
        rows = {
            name: (count[turn], count[turn + 1]) for name, count in counts if count[turn] < count[turn + 1]
        }
        yield Piece(block, start, stop, rows), data[stop:end]
        start = end


class Stage(NamedTuple):
    """A hold, and how many of its group's pieces come before it."""

    hold: Hold
    pieces: int


@dataclass(slots=True)
class Group:
    """One or more whole transactions, or a heartbeat; or else an open line that must keep its place."""

    end: Commit | Open | None = None
    line: bytes = b""  # `end`, as it came
    pieces: list[Piece] = field(default_factory=list)
    tables: set[str] = field(default_factory=set)
    size: int = 0
    time: float = 0  # of its commit line, on our clock
    clock_offset: float = 0
    arrived: float = 0
    notes: dict[Any, Any] = field(default_factory=dict)  # what has been worked out about it while it waits
    resumes: str | None = None  # the hold of an earlier run that it builds on
    offered: Stage | None = None  # its latest hold, until that is passed on
    passed: Stage | None = None
    is_holdable: bool = True  # False once a hold of it has failed to reach the warehouse
    _file: IO[bytes] | None = None

    @property
    def source(self) -> str:
        assert self.end
        return self.end.source

    def add(self, piece: Piece) -> None:
        if piece.start == piece.stop:
            return
        if self.size > MEMORY_BYTES and self.pieces[-1].block is not piece.block:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (its blocks keep it open)
            self.pieces[-1].block.spill(self._file)
        self.pieces.append(piece)
        self.tables.update(piece.rows)
        self.size += piece.stop - piece.start

    def absorb(self, later: "Group") -> None:
        """Become one commit with the next group, keeping what only our commit line said."""
        ours, theirs = self.end, later.end
        assert isinstance(ours, Commit) and isinstance(theirs, Commit)
        for piece in later.pieces:
            self.add(piece)
        self.end, self.line, self.time = theirs, later.line, later.time
        if ours.state is not None and theirs.state is None:
            self.end = msgspec.structs.replace(theirs, state=ours.state)
            self.line = msgspec.json.encode(self.end) + b"\n"

    def first_row_time(self) -> float | None:
        for block, start, stop, rows in self.pieces:
            for line in block.data[start:stop].splitlines() if rows else ():
                try:
                    if (time := seconds(msgspec.json.decode(line, type=_Stamped).ts)) is not None:
                        return time - self.clock_offset
                except ValueError:
                    continue  # the loader will say what is wrong with it
            if rows:
                break
        return None

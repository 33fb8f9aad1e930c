"""What is merged: a source's lines from one commit line to the next, kept as they came."""

import os
import tempfile
from bisect import bisect_left
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from rtdw_cli.faults import fault_point
from rtdw_cli.flow.order.keys import Columns, Key, Keys, parse_keys
from rtdw_cli.stream.arrays import Indices, offsets_of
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
        fault_point("write")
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
    """Some lines of a block."""

    block: Block
    start: int  # in bytes
    stop: int
    lines: range
    tables: set[str]  # that have rows in it

    def keys(self, table: str, columns: Columns) -> set[Key]:
        keys = set(self.placed_keys(table, columns)[1])
        keys.discard(None)
        return keys

    def placed_keys(self, table: str, columns: Columns) -> tuple[list[int], list[Key]]:
        """The line and the key of each of a table's rows."""
        if table not in self.tables:
            return [], []
        keys = self.block.keys(table, columns)
        own = self._among(keys.lines)
        return keys.lines[own], keys.written[own]

    def deletes(self, table: str, columns: Columns) -> list[int]:
        """Their lines."""
        lines = self.block.keys(table, columns).deletes if table in self.tables else []
        return lines[self._among(lines)]

    def _among(self, lines: list[int]) -> slice:
        return slice(bisect_left(lines, self.lines.start), bisect_left(lines, self.lines.stop))


class Cutter:
    """Cuts a block into pieces, at a cost that doesn't grow with the tables that the rest of it has."""

    def __init__(self, block: Block) -> None:
        routed, self._block, self.data = block.routed, block, block.data
        self.offsets: Indices = offsets_of(routed.lines).astype(np.int64)
        self._names = [name or "" for name in routed.rows]
        self._codes = np.full(len(routed.lines), -1, np.int32)
        for code, places in enumerate(routed.rows.values()):
            self._codes[places] = code

    def piece(self, start: int, stop: int) -> Piece:
        """From one line up to another."""
        tables = {self._names[code] for code in set(self._codes[start:stop].tolist()) if code >= 0}
        offset = self.offsets.item
        return Piece(self._block, offset(start), offset(stop), range(start, stop), tables)

    def line(self, place: int) -> bytes:
        return self.data[self.offsets.item(place) : self.offsets.item(place + 1)]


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
        self.tables.update(piece.tables)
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
        for block, start, stop, _, tables in self.pieces:
            for line in block.data[start:stop].splitlines() if tables else ():
                try:
                    if (time := seconds(msgspec.json.decode(line, type=_Stamped).ts)) is not None:
                        return time - self.clock_offset
                except ValueError:
                    continue  # the loader will say what is wrong with it
            if tables:
                break
        return None

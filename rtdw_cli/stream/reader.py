"""Reading the stream: blocks of lines in, events out."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.errors import BadData, TryAgain, UsageError
from rtdw_cli.stream.ahead import Ahead
from rtdw_cli.stream.arrays import Indices, places_of
from rtdw_cli.stream.blocks import Parses
from rtdw_cli.stream.cells import Scan, TooSparse, scan_exactly
from rtdw_cli.stream.events import (
    Batch,
    Declared,
    Event,
    Hold,
    Open,
    Pause,
    Reject,
    Resume,
    Rows,
    Schema,
    Truncate,
    marked,
)
from rtdw_cli.stream.routing import ControlLine, Routed, route
from rtdw_cli.stream.scanner import Scanner
from rtdw_cli.stream.shape import LONG_NAME, MAX_COLUMNS, MAX_NAME, MAX_TABLES, RESERVED, Shape
from rtdw_cli.stream.table_reader import TableReader

_MOST_CELLS = 8_000_000  # of a block, nulls and all
_NO_SHAPE, _NO_VALUES = Shape({}), pa.table({})
_LOST_CONTROL_LINES = (
    "A filter must pass the open and commit lines on. To load the rows without them: --plain"
)


@dataclass(frozen=True)
class ReadOptions:
    key: tuple[str, ...] | None = None  # of every table that no schema line gives one
    types: dict[str, str] = field(default_factory=dict)  # by COLUMN or TABLE.COLUMN; they beat schema lines
    plain: bool = False  # take the rows as they are, with or without open and commit lines
    known: Callable[[str], Shape | None] = lambda table: None  # what earlier input has settled
    replayable: bool = False  # bad lines would need nothing but to be read again
    relayed: bool = False  # the rows go on down a pipe, to a loader that may be given their key
    holds: bool = False  # hold and resume lines are wanted
    parses: Parses = lambda table: True  # the rows of other tables come with no values, and unchecked


@dataclass
class _Run:
    """The lines from one control line up to the next."""

    start: int
    stop: int
    tables: list[tuple[str | None, Indices, Scan]] = field(default_factory=list)
    unparsed: list[tuple[str, Indices]] = field(default_factory=list)


_Scanned = tuple[Routed, list[_Run]]


class Reader:
    """Reads one input after another, and carries what it learns of tables from each to the next."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.tables: dict[str, TableReader] = {}
        self._scanners: defaultdict[tuple[str, str | None], Scanner] = defaultdict(Scanner)
        self._open: Open | None = None
        self._is_bare = True  # no line so far has had a _table or an _op
        self._name = ""
        self._default_table: str | None = None
        self._first_line = 1

    def read(
        self, blocks: Iterable[bytes], name: str, default_table: str | None, first_line: int = 1
    ) -> Iterator[Event]:
        """The events of one input. `name` is for messages. Scanning starts at once, on other threads."""
        self._name = name
        scanned = Ahead(blocks, self._scan_if_dense)
        return self._events(scanned, lambda: scanned.is_dry, default_table, first_line)

    def read_block(self, block: bytes, name: str, first_line: int, scanning: Executor) -> Iterator[Event]:
        """The same for one block whose lines name their tables, with no `Pause` and no new thread."""
        self._name = name
        return self._events(scanning.map(self._scan_if_dense, [block]), lambda: False, None, first_line)

    def _events(
        self,
        scanned: Iterable[tuple[bytes, _Scanned | None]],
        is_dry: Callable[[], bool],
        default_table: str | None,
        first_line: int,
    ) -> Iterator[Event]:
        self._default_table, self._first_line, self._open = default_table, first_line, None
        for routed, runs in self._in_portions(scanned):
            for run in runs:
                batch = self._batch(routed, run)
                if batch.rows or batch.commits or batch.rejects:
                    yield batch
                if run.stop in routed.bad:
                    raise BadData(
                        f"{self._place(run.stop)}: {routed.bad[run.stop]}; the load stopped there.",
                        f"The {routed.bad_controls[run.stop]} line's fields are in: man 5 rtdw-stream",
                    )
                if run.stop in routed.controls and (event := self._control(routed, run.stop)):
                    yield event
            if self._open and routed.cut_line is not None:
                raise cut_short()
            self._first_line += len(routed.lines)
            if is_dry():
                yield Pause()

    def _in_portions(self, scanned: Iterable[tuple[bytes, _Scanned | None]]) -> Iterator[_Scanned]:
        """Short lines of a wide table are taken a few at a time, since each row has every column."""
        for block, whole in scanned:
            if whole and self._cells(whole[0]) <= _MOST_CELLS:
                yield whole
                continue
            ends = places_of(b"\n", block)[:: _MOST_CELLS // MAX_COLUMNS][1:] + 1
            for start, stop in pairwise(sorted({0, *ends.tolist(), len(block)})):
                yield self._scan(block[start:stop], math.inf)

    def _cells(self, routed: Routed) -> int:
        if len(routed.lines) * MAX_COLUMNS <= _MOST_CELLS:
            return 0
        cells = 0
        for named, places in routed.rows.items():
            name = named or self._default_table or ""
            # Not by `table`, which would settle its shape before this block's resume line is seen.
            shape = self.tables[name].shape if name in self.tables else self.options.known(name)
            cells += len(places) * len(shape.columns) if shape else 0
        return cells

    def _scan_if_dense(self, block: bytes) -> tuple[bytes, _Scanned | None]:
        try:
            return block, self._scan(block, _MOST_CELLS)
        except TooSparse:
            return block, None

    def _scan(self, block: bytes, most_cells: float) -> _Scanned:
        """The costly half of reading, which needs nothing from earlier blocks."""
        if self._is_bare and not block.startswith(b'{"_'):
            routed = route(block, hopeful=True)
            runs = self._runs(routed, most_cells)
            scans = [scan for run in runs for _, _, scan in run.tables]
            if not any(scan.bad or {"_table", "_op"} & scan.columns.keys() for scan in scans):
                return routed, runs
            self._is_bare = False
            self._scanners.clear()
        routed = route(block)
        return routed, self._runs(routed, most_cells)

    def _runs(self, routed: Routed, most_cells: float) -> list[_Run]:
        self._check_table_count(len(routed.rows))
        # Were one of these merely set aside, the rows after it would be stored wrongly.
        vital = ("schema", "truncate") if self.options.plain else ("schema", "truncate", "open")
        fatal = [place for place, op in routed.bad_controls.items() if op in vital]
        stops = [*sorted([*routed.controls, *fatal]), len(routed.lines)]
        runs = [_Run(start + 1, stop) for start, stop in zip([-1, *stops], stops, strict=False)]
        for table, places in routed.rows.items():
            cuts = np.searchsorted(places, stops)
            for index in np.flatnonzero(np.diff(cuts, prepend=0)):
                part = places[cuts[index - 1] if index else 0 : cuts[index]]
                if table and not self.options.parses(table):
                    runs[index].unparsed.append((table, part))
                else:
                    scan = self._scanners[self._name, table].scan(routed.pick(part), most_cells)
                    runs[index].tables.append((table, part, scan))
        return runs

    def _batch(self, routed: Routed, run: _Run) -> Batch:
        first, last = np.searchsorted(routed.commit_lines, [run.start, run.stop])
        batch = Batch([], routed.commits[first:last], routed.commit_lines[first:last] + self._first_line)
        if self.options.plain:
            batch = Batch()
        elif batch.commits and not self._open:
            place = self._place(routed.commit_lines[first])
            raise BadData(f"{place}: this commit follows no open line.", _LOST_CONTROL_LINES)
        for index, reason in routed.bad.items():
            if run.start <= index < run.stop and not (self._open and index == routed.cut_line):
                batch.rejects.update(self._reject(routed, index, self._default_table, reason))
        for unparsed, places in run.unparsed:
            batch.rows.append(Rows(unparsed, _NO_SHAPE, _NO_VALUES, places * 0, places + self._first_line))
        for name, places, scan in self._by_table(routed, run):
            if name is None and not self._default_table and len(scan.bad) == len(places):
                for index, reason in scan.bad.items():
                    batch.rejects.update(self._reject(routed, int(places[index]), None, reason))
                continue
            table = self._table(name, places[0])
            if spelled := table.needs_spelling(scan):
                scan = scan_exactly(routed.pick(places))
            rows, misfits = table.read(scan, places + self._first_line)
            if spelled := {column for column in spelled if not table.takes_doubles(column)}:
                self._scanners[self._name, name].keep_spelling(spelled)
            if len(rows):
                if rows.tx is not None and rows.tx.null_count < len(rows):
                    self._require_open(rows.lines[0] - self._first_line)
                batch.rows.append(rows)
            for index, misfit in misfits.items():
                batch.rejects.update(self._reject(routed, int(places[index]), table.table, *misfit))
        return batch

    def _by_table(self, routed: Routed, run: _Run) -> list[tuple[str | None, Indices, Scan]]:
        """The run's rows, with those that name the default table and those that name none put together."""
        both = [places for name, places, _ in run.tables if name in (None, self._default_table)]
        if len(both) < 2:
            return run.tables
        places = np.union1d(*both)
        others = [entry for entry in run.tables if entry[0] not in (None, self._default_table)]
        return [*others, (None, places, scan_exactly(routed.pick(places)))]

    def _control(self, routed: Routed, index: int) -> Event | None:
        line: ControlLine = routed.controls[index]
        match line:
            case Open() if not self.options.plain:
                self._open = line
                return line
            case Schema():
                table = self._table(line.table, index)
                try:
                    _check_names(line)
                    table.declare(line, complete=self._open is not None and not self._open.files)
                except BadData as error:
                    raise BadData(f"{self._place(index)}: {error}", error.remedy) from None
                return Declared(table.table, table.shape)
            case Truncate():
                if line.tx is not None:
                    self._require_open(index)
                return msgspec.structs.replace(line, table=self._table(line.table, index).table)
            case Hold() | Resume() if self.options.holds and self._open:
                return marked(line, repr((self.options.key, self.options.types)))
            case Reject():
                return self._second_try(line, self._first_line + index)
        return None

    def _second_try(self, reject: Reject, line: int) -> Batch:
        """Capture knows nothing of our --type, which may let its misfit in."""
        if self.options.types and reject.replayable and reject.flag and reject.table:
            scan = scan_exactly(pa.array([reject.line]).view(pa.string()))
            rows, misfits = self.table(reject.table).read(scan, np.array([line]))
            if not misfits:
                return Batch([rows])
        return Batch(rejects={line: reject})

    def _table(self, name: str | None, index: int) -> TableReader:
        name = name or self._default_table
        if not name:
            raise UsageError(f"{self._place(index)}: this line names no _table.", "Name one: --table NAME")
        return self.table(name)

    def table(self, name: str) -> TableReader:
        if name not in self.tables:
            self._check_table_count(len(self.tables) + 1)
            if len(name) > MAX_NAME:
                raise BadData(f"the table {name[:40]}…: {LONG_NAME}.")
            shape = self.options.known(name) or Shape({})
            if self.options.key is not None:
                shape = shape._replace(key=self.options.key)
            forced = self.options.types
            own = {
                column.removeprefix(f"{name}."): forced[column]
                for column in forced
                if column.startswith(f"{name}.")
            }
            knows_key = not self.options.relayed or self.options.key is not None
            self.tables[name] = TableReader(name, shape, forced | own, knows_key)
        return self.tables[name]

    def _check_table_count(self, count: int) -> None:
        if count > MAX_TABLES:
            raise BadData(
                f"{self._name or 'the input'} has more than the limit of {MAX_TABLES:,} tables.",
                "See that _table holds the names of tables, and not values.",
            )

    def _require_open(self, index: int) -> None:
        if not self._open and not self.options.plain:
            raise BadData(
                f"{self._place(index)}: this line has a _tx, but no open line came before it.",
                _LOST_CONTROL_LINES,
            )

    def _reject(
        self, routed: Routed, index: int, table: str | None, reason: str, flag: str | None = None
    ) -> dict[int, Reject]:
        line = routed.lines.view(pa.binary())[index].as_py()
        reject = Reject(
            self._place(index), reason, line.removesuffix(b"\n"), table, flag, self.options.replayable
        )
        return {self._first_line + index: reject}

    def _place(self, index: int) -> str:
        return f"{self._name}:{self._first_line + index}"


def cut_short() -> TryAgain:
    return TryAgain(
        "the stream ended inside a transaction, which was not stored; all before it was.",
        "Run capture and load again: they go on from the last commit.",
    )


def _check_names(schema: Schema) -> None:
    if reserved := sorted(RESERVED.intersection([*schema.columns, *(schema.key or ())])):
        raise BadData(f"{reserved[0]} is a reserved name.", f"Call the column _{reserved[0]}.")
    if any(len(name) > MAX_NAME for name in schema.columns):
        raise BadData(f"{LONG_NAME}.")
    if len(schema.columns) > MAX_COLUMNS:
        raise BadData(f"a table can have at most {MAX_COLUMNS:,} columns.")

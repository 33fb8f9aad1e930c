"""Changes that are not committed yet. They spill to disk, so a transaction may be of any size."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rtdw_cli.faults import fault_point
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import INSTANT, Indices, mask
from rtdw_cli.stream.events import Rows
from rtdw_cli.stream.shape import Shape
from rtdw_cli.warehouse.loading import parquet
from rtdw_cli.warehouse.loading.log_rows import deletes_in, file_names, log_rows, rising_span
from rtdw_cli.warehouse.spans import Span

_MEMORY_BYTES = 24 << 20
_BYTES_A_PART, _MOST_BYTES = 256 << 10, 96 << 20  # hundreds of tables need more, or each file is tiny
_PART_ROWS = 2_000_000
_PART_ROWS_TO_FILL = 400_000  # finding unchanged values takes memory for each row
_OPEN_FILES = 64


class Part:
    """Log rows of one shape, which become one segment. With no rows, it only declares the shape."""

    def __init__(self, shape: Shape, has_unchanged: bool = False) -> None:
        self.shape = shape
        self.names = file_names(shape)
        self.has_unchanged = has_unchanged
        self.rows = self.deletes = self.buffered_bytes = 0
        self.first_seq = self.last_seq = 0
        self.span: Span | None = None  # of the rows that have left the buffer, while their keys only rise
        self.is_finished = False
        self._buffer: list[pa.Table] = []
        self.path: Path | None = None
        self._writer: pq.ParquetWriter | None = None

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    @property
    def is_full(self) -> bool:
        return self.rows >= (_PART_ROWS_TO_FILL if self.has_unchanged else _PART_ROWS)

    def takes(self, shape: Shape, has_unchanged: bool) -> bool:
        has_room = not self.is_finished and not self.is_full
        return has_room and self.has_unchanged >= has_unchanged and self.shape == shape

    def file_type(self, name: str) -> str:
        held = types.stored_as(self.shape.columns[name].type)
        return types.TEXT if held == "uuid" else held

    def append(self, rows: pa.Table, first_seq: int, last_seq: int) -> None:
        if self.has_unchanged and "_unchanged" not in rows.column_names:
            rows = rows.append_column("_unchanged", pa.nulls(len(rows), pa.list_(pa.string())))
        self.first_seq, self.last_seq = self.first_seq if self.rows else first_seq, last_seq
        self.rows += len(rows)
        self.deletes += deletes_in(rows)
        self.buffered_bytes += rows.get_total_buffer_size()
        self._buffer.append(rows)

    def spill(self, new_file: Callable[[], Path]) -> None:
        if not self._buffer:
            return
        rows = self._take_buffer()
        if self._writer is None:
            self.path = new_file()
            self._writer = parquet.open_writer(self.path, rows.schema, self._key)
        fault_point("write", self.path)
        parquet.append(self._writer, rows)

    def finish(self, new_file: Callable[[], Path]) -> Path | bytes:
        """The part as Parquet. No more rows may be added."""
        self.is_finished = True
        if self.path is None:
            return parquet.to_bytes(self._take_buffer(), self._key)
        self.spill(new_file)
        if self._writer is not None:
            self._writer.close()
            self._writer = None
        return self.path

    def restamp(self, ts: int, new_file: Callable[[], Path]) -> None:
        """Give all the rows of a finished part one `_ts`."""
        if self.path is None:
            return
        old, self.path = self.path, new_file()
        with (
            pq.ParquetFile(old) as file,
            parquet.open_writer(self.path, file.schema_arrow, self._key) as writer,
        ):
            for rows in map(file.read_row_group, range(file.num_row_groups)):
                stamps = pa.repeat(pa.scalar(ts, INSTANT), len(rows))
                parquet.append(writer, rows.set_column(rows.column_names.index("_ts"), "_ts", stamps))
        old.unlink()

    def discard(self) -> None:
        if self._writer is not None:
            self._writer.close()
        if self.path is not None:
            self.path.unlink(missing_ok=True)

    @property
    def _key(self) -> list[str]:
        return [self.names[name] for name in self.shape.key]

    def _take_buffer(self) -> pa.Table:
        rows, self._buffer, self.buffered_bytes = pa.concat_tables(self._buffer), [], 0
        if len(rows) == self.rows:  # the first to leave
            self.span = rising_span(rows, self._key)
        elif self.span:
            more = rising_span(rows, self._key)
            self.span = (self.span[0], more[1]) if more and self.span[1] < more[0] else None
        return rows


@dataclass
class Replacement:
    """A truncate, and the rows that follow it in its transaction."""

    seq: int
    ord: int
    ts: int
    tx: str | None
    parts: list[Part] = field(default_factory=list)
    is_open: bool = True
    is_resumed: bool = False  # it began in an earlier run


@dataclass
class PendingTable:
    steps: list[Part | Replacement] = field(default_factory=list)
    source: str | None = None  # the database that sent the changes
    first_ts: int | None = None
    last_ts: int | None = None
    disordered: bool = False

    @property
    def parts(self) -> list[Part]:
        return [
            part for step in self.steps for part in (step.parts if isinstance(step, Replacement) else [step])
        ]

    @property
    def replacement(self) -> Replacement | None:
        last = self.steps[-1] if self.steps else None
        return last if isinstance(last, Replacement) and last.is_open else None

    def note_times(self, times: Indices) -> None:
        previous = times[0] if self.last_ts is None else self.last_ts
        self.disordered |= bool(times[0] < previous or (times[1:] < times[:-1]).any())
        self.first_ts = int(times[0]) if self.first_ts is None else self.first_ts
        self.last_ts = int(max(previous, times.max()))


class Pending:
    """Here a `_seq` counts from 0, and an `_ord` comes from the line number; the commit shifts both."""

    def __init__(self, new_file: Callable[[], Path]) -> None:
        self.tables: dict[str, PendingTable] = {}
        self.first_ord: int | None = None
        self.next_ord = 0
        self.is_resumed = False
        self._new_file = new_file
        self._buffering: set[Part] = set()
        self._buffered_bytes = 0
        self._began: int | None = None

    @property
    def began(self) -> int:
        """When the first change came, in microseconds: the `_ts` of any row that has none."""
        self._began = self._began or time.time_ns() // 1000
        return self._began

    def declare(self, name: str, shape: Shape, source: str | None = None) -> None:
        self._part(self._table(name, source), shape, has_unchanged=False)

    def truncate(
        self, name: str, seq: int, line: int, ts: int, tx: str | None = None, source: str | None = None
    ) -> None:
        table = self._table(name, source)
        table.note_times(np.array([ts]))
        if (resumed := table.replacement) and resumed.is_resumed:  # what it had must never be seen
            self.finish_parts()
            for part in resumed.parts:
                part.discard()
            resumed.parts = [Part(part.shape) for part in resumed.parts[-1:]]
            return
        replacement = Replacement(seq, int(self._ords(np.array([line]))[0]), ts, tx)
        # A shape that was declared just before is that of the new contents.
        declared = table.replacement.parts if table.replacement else table.steps
        while declared and isinstance(last := declared[-1], Part) and not last.rows:
            replacement.parts.insert(0, last)
            declared.pop()
        table.steps.append(replacement)

    def add(self, rows: Rows, seqs: Indices, times: Indices, source: str | None = None) -> None:
        table = self._table(rows.table, source)
        if replacement := table.replacement:
            outside = seqs != replacement.seq
            if replacement.tx is not None and rows.tx is not None:
                outside |= mask(pc.not_equal(rows.tx.cast(pa.string()), replacement.tx))
            if outside.any():
                inside = np.arange(len(rows)) < outside.argmax()
                if inside.any():
                    self.add(rows.where(inside), seqs[inside], times[inside], source)
                replacement.is_open = False
                rows, seqs, times = rows.where(~inside), seqs[~inside], times[~inside]
        table.note_times(times)
        part = self._part(table, rows.shape, rows.unchanged is not None and bool(rows.shape.key))
        self._buffered_bytes -= part.buffered_bytes
        part.append(
            log_rows(rows, part.names, seqs, self._ords(rows.lines), times), int(seqs[0]), int(seqs[-1])
        )
        self._buffered_bytes += part.buffered_bytes
        self._buffering.add(part)
        room = min(_MEMORY_BYTES + len(self._buffering) * _BYTES_A_PART, _MOST_BYTES)
        if self._buffered_bytes > room:
            self._spill(room // 2)

    @property
    def last_ts(self) -> int:
        return max((table.last_ts or 0 for table in self.tables.values()), default=0)

    def finish_parts(self) -> None:
        """Put every row so far in a finished file."""
        for part in self._buffering:
            part.spill(self._new_file)
            part.finish(self._new_file)
        self._buffering, self._buffered_bytes = set(), 0

    def date_as_one(self) -> None:
        """Date resumed snapshots from their end, or a query as of an earlier time would see part of one."""
        self.finish_parts()
        ts = self.last_ts
        for table in self.tables.values():
            if (replacement := table.replacement) and replacement.is_resumed and replacement.ts != ts:
                table.last_ts = replacement.ts = ts
                for part in replacement.parts:
                    part.restamp(ts, self._new_file)

    def discard(self) -> None:
        for table in self.tables.values():
            for part in table.parts:
                part.discard()

    def _table(self, name: str, source: str | None) -> PendingTable:
        table = self.tables.setdefault(name, PendingTable())
        table.source = table.source or source
        return table

    def _ords(self, lines: Indices) -> Indices:
        ords = 2 * lines + 1
        if self.first_ord is None or ords[0] < self.first_ord:
            self.first_ord = int(ords[0]) - 1
        self.next_ord = max(self.next_ord, int(ords[-1]) + 1)
        return ords

    def _part(self, table: PendingTable, shape: Shape, has_unchanged: bool) -> Part:
        steps = table.replacement.parts if table.replacement else table.steps
        if steps and isinstance(last := steps[-1], Part) and last.takes(shape, has_unchanged):
            return last
        steps.append(part := Part(shape, has_unchanged))
        return part

    def _spill(self, down_to: int) -> None:
        """Write out the fullest parts. The others wait, so that their row groups are not tiny."""
        by_size = sorted(self._buffering, key=lambda part: part.buffered_bytes)
        while self._buffered_bytes > down_to:
            part = by_size.pop()
            self._buffered_bytes -= part.buffered_bytes
            part.spill(self._new_file)
            if part.is_full or sum(each.is_open for each in self._buffering) > _OPEN_FILES:
                part.finish(self._new_file)
                self._buffering.remove(part)

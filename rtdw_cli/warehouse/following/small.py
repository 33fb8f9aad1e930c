"""An era that is small enough to read whole with Arrow, which takes a tenth of the time of one SQL query."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rtdw_cli.stream import casts, types, values
from rtdw_cli.stream.arrays import Indices, arrow_type, mask
from rtdw_cli.warehouse.era import Era, File
from rtdw_cli.warehouse.following.budget import unpacked_bytes
from rtdw_cli.warehouse.following.lanes import columns_of
from rtdw_cli.warehouse.records import BOOKKEEPING, CLOSED, Segment, StoredColumn, read_layout

Columns = dict[str, list[pa.Array]]  # by name, each one's chunks

_SMALL_BYTES = 4 << 20
_VALUE_BYTES = 12  # at least, by the time that it is spelled
_STAMPS = frozenset(BOOKKEEPING)


@dataclass(frozen=True)
class SmallEra:
    era: Era
    files: list[tuple[Segment, Columns]]  # their stamps, as they are stored
    values: pa.RecordBatch  # of all their rows in turn: `columns_of(era)`, by their aliases

    @classmethod
    def read(cls, era: Era, after: int) -> "SmallEra | None":
        """What bears on its changes after a `_seq`. None if that is much, or if only SQL can make it out."""
        # Where times have run backwards, even a version that ended long ago may raise a later one's.
        since = 0 if era.table.disordered else after
        wanted = [file for file in era.files if file[0].kind != CLOSED or file[0].last_seq > since]
        columns = columns_of(era)
        if not (wanted and columns and _is_plain(era, wanted, columns)):
            return None
        if sum(segment.rows for segment, _ in wanted) * len(columns) * _VALUE_BYTES > _SMALL_BYTES:
            return None
        if any(size > _SMALL_BYTES for size in accumulate(map(unpacked_bytes, wanted))):
            return None
        try:
            files = [(file[0], _contents(file)) for file in wanted]
        except (OSError, pa.ArrowException):
            # DuckDB stores 32-bit numbers as differences, and Arrow refuses those that need 33 bits.
            # If the file is damaged instead, SQL says so.
            return None
        arrays = [
            pa.concat_arrays([chunk for file in files for chunk in _chunks(*file, column)])
            for column in columns
        ]
        stamps = [(segment, {name: each[name] for name in _STAMPS & each.keys()}) for segment, each in files]
        return cls(era, stamps, pa.record_batch(arrays, [column.alias for column in columns]))

    @property
    def size(self) -> int:
        """In bytes. A boolean is held as a bit, but does not stay one."""
        cells = len(self.values) * self.values.num_columns
        return max(int(self.values.get_total_buffer_size()), _VALUE_BYTES * cells)

    def ranks(self, aliases: list[str]) -> Indices:
        """For each row, how many different ones sort before it by some columns. -0.0 is not 0.0."""
        columns = [self.values[alias] for alias in aliases]
        floats = [each for each in columns if pa.types.is_floating(each.type)]
        bits = [each.view(pa.binary(each.type.byte_width)) for each in floats]
        names = list(map(str, range(len(columns) + len(bits))))
        rows = pa.record_batch(columns + bits, names)
        order = pc.sort_indices(rows, [(name, "ascending") for name in names])
        is_new = np.zeros(len(rows) - 1, np.bool_)
        for column in rows.take(order).columns:
            if not (pa.types.is_floating(column.type) or is_new.all()):
                is_new |= mask(pc.not_equal(column[1:], column[:-1]))
                is_new |= np.diff(mask(column.is_null())) if column.null_count else False
        ranks = np.zeros(len(rows), np.int64)
        ranks[order.to_numpy()[1:]] = np.cumsum(is_new)
        return ranks


def _is_plain(era: Era, files: list[File], columns: list[StoredColumn]) -> bool:
    """Whether its files have stamps and today's types, and its keys are equal only if their bytes are."""
    key = [era.table.column(id_).type for id_ in era.table.keys[era.number]]
    if era.table.computed_at is not None or any(type_ in types.FLOATS for type_ in key):
        return False
    layouts = map(read_layout, {segment.layout for segment, _ in files})
    pairs = ((layout[each.id][1], each.type) for layout in layouts for each in columns if each.id in layout)
    return all(held == types.stored_as(now) or (held, now) == (types.TEXT, "uuid") for held, now in pairs)


def _contents(file: File) -> Columns:
    _, path = file
    reader = pq.ParquetReader()  # a ParquetFile takes longer to open than these take to read
    reader.open(pa.BufferReader(path.read_bytes()), arrow_extensions_enabled=True)
    rows = reader.read_all(use_threads=False)
    return {name: column.chunks for name, column in zip(rows.column_names, rows.columns, strict=True)}


def _chunks(segment: Segment, stored: Columns, column: StoredColumn) -> list[pa.Array]:
    name, held = read_layout(segment.layout).get(column.id, (None, None))
    if name is None:
        return [pa.nulls(segment.rows, arrow_type(column.type))]
    if column.type != "uuid":
        return stored[name]
    if held == types.TEXT:
        return [values.parse(chunk, "uuid") for chunk in stored[name]]
    return [casts.evaluate("x::VARCHAR", chunk) for chunk in stored[name]]

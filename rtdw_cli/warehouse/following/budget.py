"""Running the feed's queries in little memory, and in more only where rows are too wide for that.

DuckDB spills, but it holds 2,048 rows at a time however large they are, and a page of every column.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rtdw_cli.sql.connection import Connection, make_room, run_with_room
from rtdw_cli.warehouse.era import Era, File
from rtdw_cli.warehouse.following.turns import sorted_on_disk
from rtdw_cli.warehouse.records import REALTIME
from rtdw_cli.warehouse.writing import rows_in

_SAMPLED_FILES = 3
_ASCENDING = "'ASC NULLS LAST'"
_KEY_BYTES = 256
_LARGE_ROW_BYTES, _LONG_VALUE_BYTES = 16 << 10, 256
_HARMLESS_BYTES = 4 << 20
MEMORY = "128MB"


class Budget:
    """For a connection that was opened with `MEMORY`. What doesn't fit waits in `scratch`."""

    def __init__(self, connection: Connection, scratch: Path) -> None:
        self.scratch = scratch
        self._connection = connection
        # By default it keeps hundreds of megabytes that it has freed.
        for threshold in ("allocator_flush_threshold", "allocator_bulk_deallocation_flush_threshold"):
            connection.execute(f"SET {threshold} = '16MB'")

    def execute(self, sql: str) -> None:
        run_with_room(self._connection, sql)

    def read(self, sql: str, size: int) -> Iterator[pa.RecordBatch]:
        """A query's rows, `size` at a time. They must come in the same order if it has to be run again."""
        given = 0
        while True:
            try:
                for chunk in self._connection.sql(f"{sql} OFFSET {given}" if given else sql).to_arrow_reader(
                    size
                ):
                    given += len(chunk)
                    yield chunk
                return
            except (duckdb.Error, OSError) as error:  # once rows flow, Arrow passes errors on as OSError
                self._grow_or_raise(error)

    def read_large(self, fields: str, relation: str, order: list[str], size: int) -> Iterator[pa.RecordBatch]:
        """`read` in an order, for rows too large for DuckDB to sort."""
        key = f"create_sort_key({', '.join(f'{name}, {_ASCENDING}' for name in order)})"
        # A whole row may be the key, so only its start is kept, and a hash to settle ties.
        keyed = f"SELECT {fields}, {key}[:{_KEY_BYTES}] || unhex(md5({key})) FROM {relation}"
        self.expect_large_rows()
        while True:
            try:
                chunks = iter(self._connection.sql(keyed).to_arrow_reader(size))
                return sorted_on_disk(chunks, self.scratch, size)
            except (duckdb.Error, OSError) as error:
                self._grow_or_raise(error)

    def expect_large_rows(self) -> None:
        """Otherwise each filter and join gathers 2,048 rows before it passes any on."""
        self._connection.execute("SET enable_caching_operators = false")

    def _grow_or_raise(self, error: Exception) -> None:
        if "Out of Memory" not in str(error) or not make_room(self._connection):
            raise duckdb.Error(str(error)) from error

    def clear(self) -> None:
        shutil.rmtree(self.scratch)
        self.scratch.mkdir(0o700)


def has_large_rows(era: Era, width: int) -> bool:
    """Whether its values are so long that the 2,048 rows which DuckDB sorts at a time would not fit."""
    return width > _LARGE_ROW_BYTES + _LONG_VALUE_BYTES * len(era.table.columns)


def row_bytes(era: Era) -> int:
    """About how large a row is in memory."""
    compressed = [file for file in era.files if file[0].kind != REALTIME]
    sample = [*sorted(compressed, key=lambda file: file[0].size)[-_SAMPLED_FILES:], *era.of_kind(REALTIME)]
    rows = sum(segment.rows for segment, _ in sample)
    return max(sum(map(unpacked_bytes, sample)) // max(rows, 1), (1 << 30) // rows_in(era, 1 << 30))


def unpacked_bytes(file: File) -> int:
    """About how large a file is in memory. Long text may compress to nearly nothing, hence the footer."""
    segment, path = file
    if segment.kind == REALTIME or not segment.rows:
        return segment.size
    try:
        footer = pq.read_metadata(path)
        plain = sum(footer.row_group(index).total_byte_size for index in range(footer.num_row_groups))
        return int(plain + segment.rows * _repeated_bytes(path, footer))
    except (OSError, pa.ArrowException):  # it is damaged, which a query that needs it will say
        return segment.size


def _repeated_bytes(path: Path, footer: pq.FileMetaData) -> float:
    """Of a row, on average: the text in dictionaries, which a footer counts once however often it comes."""
    group = footer.row_group(0)
    places = [
        place
        for place, each in enumerate(map(group.column, range(group.num_columns)))
        if each.physical_type == "BYTE_ARRAY"
        and each.has_dictionary_page
        and each.total_uncompressed_size * each.num_values > _HARMLESS_BYTES
    ]
    if not places:
        return 0
    reader = pq.ParquetReader()
    reader.open(str(path), metadata=footer, read_dictionary=places)
    columns = reader.read_row_group(0, places, use_threads=False).columns
    lengths = (pc.binary_length(each.dictionary).take(each.indices) for one in columns for each in one.chunks)
    return float(sum(pc.sum(each).as_py() or 0 for each in lengths) / group.num_rows)

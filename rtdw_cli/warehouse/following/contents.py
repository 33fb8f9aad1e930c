"""A table's present rows, as the stream's `Rows`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rtdw_cli.sql.connection import Connection
from rtdw_cli.stream.arrays import arrow_type
from rtdw_cli.stream.events import INSERT, Rows
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.following.budget import row_bytes
from rtdw_cli.warehouse.following.lanes import columns_of, shape_of

_CHUNK_BYTES = 4 << 20


def present_rows(
    connection: Connection, era: Era, rows: str | None = None, op: int = INSERT
) -> Iterator[Rows]:
    """All, or the part of `era.present()` that the relation `rows` has. Lines count from 1."""
    columns, shape, line = columns_of(era), shape_of(era), 1
    if not columns:
        return
    query = f"SELECT {', '.join(column.alias for column in columns)} FROM {rows or era.present()}"
    for chunk in connection.sql(query).to_arrow_reader(_CHUNK_BYTES // row_bytes(era) + 1):
        arrays = [chunk[column.alias].cast(arrow_type(column.type)) for column in columns]
        lines = np.arange(line, line := line + len(chunk))
        yield Rows(
            era.table.name, shape, pa.table(arrays, list(shape.columns)), np.full(len(chunk), op), lines
        )

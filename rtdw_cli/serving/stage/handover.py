"""Rows that one connection reads and another writes, a chunk at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import duckdb
import pyarrow as pa

from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier

_NAME = "rtdw.changes"


@contextmanager
def handed_over(chunks: Iterator[pa.RecordBatch], writer: Connection) -> Iterator[str | None]:
    """A relation that the writer can read, once. None if there are no rows."""
    first = next(chunks, None)
    if first is None:
        yield None
        return
    failures: list[BaseException] = []

    def watched() -> Iterator[pa.RecordBatch]:
        try:
            yield from chain([first], chunks)
        except GeneratorExit:  # the writer has stopped, for a reason of its own
            raise
        except BaseException as failure:
            failures.append(failure)
            raise

    writer.register(_NAME, pa.RecordBatchReader.from_batches(first.schema, watched()).__arrow_c_stream__())
    try:
        yield identifier(_NAME)
    except duckdb.Error as error:
        raise next(iter(failures), error) from None  # DuckDB passes on only a failure's text

"""Reading rows so large that the 2,048 which DuckDB takes at a time are a burden."""

from collections.abc import Iterable

from rtdw_cli.sql.connection import Connection
from rtdw_cli.warehouse.records import Segment

NO_READING_AHEAD = "SET async_threads = 0; SET disable_parquet_prefetching = true"
_HUGE_ROW_BYTES = 16 << 10
_HARMLESS_BYTES = 16 << 20


def beware_of_huge_rows(connection: Connection, segments: Iterable[Segment]) -> None:
    """If there are many, use one thread and don't read ahead: each would hold several copies of a batch."""
    if sum(each.size for each in segments if each.size > each.rows * _HUGE_ROW_BYTES) > _HARMLESS_BYTES:
        connection.execute(f"SET threads = 1; {NO_READING_AHEAD}")

"""DuckDB's casts, for the types and spellings that Arrow lacks. It is imported only when they turn up."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa


@cache
def connection() -> "duckdb.DuckDBPyConnection":
    import duckdb

    opened = duckdb.connect(config={"enable_external_access": False, "threads": 1})
    return opened.execute("SET GLOBAL TimeZone = 'UTC'")


def evaluate(expression: str, values: "pa.Array") -> "pa.Array":
    """An SQL expression of `x`, for each of the values."""
    import pyarrow as pa

    with connection().cursor() as cursor:
        stream = pa.table({"x": values}).__arrow_c_stream__()  # a table would import pyarrow.dataset
        return cursor.from_arrow(stream).project(expression).to_arrow_table().column(0).combine_chunks()

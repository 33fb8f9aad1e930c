"""DuckDB's casts, for the types and spellings that Arrow lacks. It is imported only when they turn up."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa
    from duckdb.sqltypes import DuckDBPyType


@cache
def connection() -> "duckdb.DuckDBPyConnection":
    import duckdb

    opened = duckdb.connect(config={"enable_external_access": False, "threads": 1})
    return opened.execute("SET GLOBAL TimeZone = 'UTC'")


def depth(type_: "DuckDBPyType") -> int:
    """How many lists, structs and maps lie around its innermost value."""
    level, count = [type_], 0
    while nested := [each for each in level if each.id in ("list", "array", "map", "struct", "union")]:
        level = [child for each in nested for _, child in each.children if not isinstance(child, int | list)]
        count += 1
    return count


@cache
def items(type_: str) -> list[tuple[str, str]]:
    """For each part of a nested type: SQL for the texts that the JSON `x` has there, and their type."""
    from rtdw_cli.stream.types import canonical

    parsed = connection().sqltype(type_)
    members = "x::JSON::MAP(VARCHAR, VARCHAR)"
    if parsed.id in ("list", "array"):
        listings = ["x::JSON::VARCHAR[]"]
    elif parsed.id == "map":
        listings = [f"map_keys({members})", f"map_values({members})"]
    elif parsed.id == "struct":
        names = (name.replace("'", "''") for name, _ in parsed.children)
        listings = [f"[({members})['{name}']]" for name in names]
    else:
        listings = []
    return [
        (listing, canonical(str(child)))
        for listing, (_, child) in zip(listings, parsed.children, strict=False)
    ]


def evaluate(expression: str, values: "pa.Array") -> "pa.Array":
    """An SQL expression of `x`, for each of the values."""
    import pyarrow as pa

    with connection().cursor() as cursor:
        stream = pa.table({"x": values}).__arrow_c_stream__()  # a table would import pyarrow.dataset
        return cursor.from_arrow(stream).project(expression).to_arrow_table().column(0).combine_chunks()

"""SQL for values that files and batches hold as text."""

from functools import cache
from typing import TYPE_CHECKING, Any

from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream import casts, types

if TYPE_CHECKING:
    from duckdb.sqltypes import DuckDBPyType

# DuckDB's cast would take base64 for the bytes themselves, and a time with no zone for a local one.
_FROM_TEXT = {
    "blob": "from_base64({0})",
    "timestamp with time zone": "if(regexp_matches({0}, ':[0-9.]+ ?[-+A-Za-z]'),"
    " CAST({0} AS TIMESTAMPTZ), timezone('UTC', CAST({0} AS TIMESTAMP)))",
}


def in_own_type(value: str, type_: str) -> str:
    if type_ in (types.stored_as(type_), types.UNKNOWN):
        return value
    if not types.is_nested(type_):
        return f"CAST({value} AS {type_})"
    if not any(name in type_.lower() for name in (*_FROM_TEXT, "timestamptz")):
        return f"CAST({value}::JSON AS {type_})"
    parsed = _parsed(type_)
    return f"CAST({_from_texts(f'CAST({value}::JSON AS {_with_texts(parsed)})', parsed, 0)} AS {type_})"


@cache
def _parsed(type_: str) -> "DuckDBPyType":
    return casts.connection().sqltype(type_)


def _children(type_: "DuckDBPyType") -> list[tuple[str, Any]]:
    return type_.children if type_.id in ("list", "array", "map", "struct") else []


def _with_texts(type_: "DuckDBPyType") -> str:
    """The type, with text in place of the items that need care."""
    children = _children(type_)
    match type_.id:
        case "list" | "array":
            return f"{_with_texts(children[0][1])}[]"
        case "map":
            return f"MAP({', '.join(_with_texts(child) for _, child in children)})"
        case "struct":
            return f"STRUCT({', '.join(f'{identifier(name)} {_with_texts(it)}' for name, it in children)})"
    return "VARCHAR" if type_.id in _FROM_TEXT else str(type_)


def _from_texts(value: str, type_: "DuckDBPyType", depth: int) -> str:
    children, item = _children(type_), f"item{depth}"

    def each(items: str, child: "DuckDBPyType") -> str:
        return f"list_transform({items}, lambda {item}: {_from_texts(item, child, depth + 1)})"

    match type_.id:
        case "list" | "array":
            return each(value, children[0][1])
        case "map":
            keys, values = (
                each(f"map_keys({value})", children[0][1]),
                each(f"map_values({value})", children[1][1]),
            )
            return f"map({keys}, {values})"
        case "struct":
            members = (
                f"{identifier(name)} := {_from_texts(f'struct_extract_at({value}, {place})', child, depth)}"
                for place, (name, child) in enumerate(children, 1)
            )
            return f"CASE WHEN {value} IS NOT NULL THEN struct_pack({', '.join(members)}) END"
    return _FROM_TEXT.get(type_.id, "{0}").format(value)

"""SQL that spells the values of a result: as text, as JSON, and as text for a spreadsheet."""

import json
import re
from typing import Any

from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.sql.quoting import literal
from rtdw_cli.stream import types

_FORMULA = r"^(?:[\t\r]|\s*[=+@-])"
_NEGATIVE_NUMBER = r"-\d+(?:\.\d+)?"
_NESTED = ("list", "array", "struct", "tuple", "map")
_FLOATS = ("float", "double")


def is_number(type_: DuckDBPyType) -> bool:
    return type_.id.endswith(("int", "integer")) or type_.id in (*_FLOATS, "decimal", "bignum")


def as_text(value: str, type_: DuckDBPyType) -> str:
    text = f"CAST({value} AS VARCHAR)"
    match type_.id:
        case "blob":
            return f"to_base64({value})"
        case "decimal" if len({size for _, size in type_.children}) == 1:  # these print with no leading zero
            return rf"regexp_replace({text}, '^(-?)\.', '\10.')"
        case "float" | "double":
            names = (
                f"CASE WHEN isnan({value}) THEN 'NaN' WHEN {value} > 0 THEN 'Infinity' ELSE '-Infinity' END"
            )
            return f"CASE WHEN NOT isfinite({value}) THEN {names} ELSE {text} END"
        case "timestamp with time zone":
            in_utc = _with_t(f"CAST(make_timestamp(epoch_us({value})) AS VARCHAR)") + " || 'Z'"
            local = rf"regexp_replace({_with_t(text)}, '(T.*[+-]\d\d)$', '\1:00')"
            return f"if(current_setting('TimeZone') = 'UTC' AND isfinite({value}), {in_utc}, {local})"
        case "timestamp" | "timestamp_s" | "timestamp_ms" | "timestamp_ns":
            return _with_t(text)
        case _ if type_.id in _NESTED:
            return f"CASE WHEN {value} IS NOT NULL THEN {as_json(value, type_)} END"
    return text


def as_json(value: str, type_: DuckDBPyType, depth: int = 0) -> str:
    """Never null. DuckDB's own to_json would round decimals, and the numbers inside JSON."""
    children: list[tuple[str, Any]] = type_.children if type_.id in _NESTED else []
    item = f"item{depth}"
    if str(type_) == "JSON":
        spelled = f"replace(replace({value}::VARCHAR, chr(10), ' '), chr(13), ' ')"
    elif type_.id in ("list", "array"):
        items = f"list_transform({value}, lambda {item}: {as_json(item, children[0][1], depth + 1)})"
        spelled = _listed(value, items, "[]")
    elif type_.id == "map":
        name = as_text(f"{item}.key", children[0][1])
        member = f"to_json({name}) || ':' || {as_json(f'{item}.value', children[1][1], depth + 1)}"
        items = f"list_transform(map_entries({value}), lambda {item}: {member})"
        spelled = _listed(value, items, "{}")
    elif type_.id in ("struct", "tuple"):
        members = [
            (name or str(place), as_json(f"struct_extract_at({value}, {place})", child, depth + 1))
            for place, (name, child) in enumerate(children, 1)
        ]
        spelled = f"CASE WHEN {value} IS NOT NULL THEN {json_object(members)} END"
    elif type_.id in _FLOATS:
        spelled = f"if(isfinite({value}), {value}::VARCHAR, '\"' || {as_text(value, type_)} || '\"')"
    elif is_number(type_) or type_.id == "boolean":
        spelled = as_text(value, type_)
    elif type_.id.startswith(("time", "date", "uuid")):
        spelled = f"'\"' || {as_text(value, type_)} || '\"'"
    else:
        spelled = f"to_json({as_text(value, type_)})::VARCHAR"
    return f"coalesce({spelled}, 'null')"


def _listed(value: str, items: str, brackets: str) -> str:
    """Not by array_to_string: that macro repeats its argument, so its cost multiplies with each level."""
    joined = f"list_aggr({items}, 'string_agg', ',')"
    return f"CASE WHEN {value} IS NOT NULL THEN concat('{brackets[0]}', {joined}, '{brackets[1]}') END"


def json_object(members: list[tuple[str, str]]) -> str:
    """An object, from names and the SQL of their values as JSON."""
    pieces = [
        f"{literal((',' if place else '') + json.dumps(name, ensure_ascii=False) + ':')}, {value}"
        for place, (name, value) in enumerate(members)
    ]
    return "concat(" + ", ".join(["'{'", *pieces, "'}'"]) + ")"


def as_stored(value: str, type_: DuckDBPyType, name: str) -> str:
    """As the warehouse's files hold it. `name` is the type's canonical one."""
    if types.is_nested(name):
        return as_text(value, type_)
    return f"CAST({value} AS VARCHAR)" if types.stored_as(name) == types.TEXT else value


def for_spreadsheet(value: str, type_: DuckDBPyType) -> str:
    """As text, with an apostrophe before text that a spreadsheet would run as a formula."""
    text = as_text(value, type_)
    if type_.id not in ("varchar", "enum", "union", "variant", "blob"):
        return text
    runs = (
        f"regexp_matches({text}, {literal(_FORMULA)}) AND NOT regexp_full_match({text}, '{_NEGATIVE_NUMBER}')"
    )
    return f"CASE WHEN {runs} THEN '''' || {text} ELSE {text} END"


def heading_for_spreadsheet(name: str) -> str:
    return "'" + name if re.match(_FORMULA, name) else name


def _with_t(text: str) -> str:
    return f"replace(replace({text}, ' ', 'T'), 'T(BC)', ' (BC)')"

"""DuckDB's types and conversions, in Spark's SQL."""

import re
from typing import NamedTuple

from sqlglot import exp

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.publishing.columns import DELTA_TYPES, SIGNED
from rtdw_cli.stream import types

NULL = '"null"'
_CARRIERS = {"hugeint": "decimal(38,0)", "uuid": types.TEXT, "time": types.TEXT, "json": types.TEXT} | SIGNED
_PLAIN_TEXT = re.compile(r"[\w .:+%-]*", re.ASCII)
_QUOTED_LENGTH = 120


class Untranslatable(UsageError):
    def __init__(self, what: str | exp.Expr, hint: str = "") -> None:
        what = what if isinstance(what, str) else what.sql("duckdb").replace('"', "")[:_QUOTED_LENGTH]
        super().__init__(
            f"Spark has no exact equivalent of {what}.",
            f"{hint}Run it without --engine, or see docs/spark.md.",
        )


class Value(NamedTuple):
    sql: str  # Spark's
    type: str  # DuckDB's
    is_opaque: bool = False  # Spark has only its text, so can pass it on but not compute with it


def spark_type(type_: str) -> str | None:
    """The type that holds, compares and sorts the values as DuckDB does, if there is one."""
    held = _CARRIERS.get(type_, type_)
    if held == "timestamptz":
        return "timestamp_ltz"  # what plain `timestamp` means is a setting
    return held if types.decimal_size(held) else DELTA_TYPES.get(held)


def is_integer(type_: str) -> bool:
    return type_ in types.INTEGERS or type_ == "hugeint"


def is_exact(type_: str) -> bool:
    return is_integer(type_) or types.decimal_size(type_) is not None


def scale_of(type_: str) -> int:
    return (types.decimal_size(type_) or (0, 0))[1]


def typed(sql: str, type_: str) -> Value:
    """What Spark computes, in the type that DuckDB would give it."""
    if type_ == NULL:
        return Value("NULL", NULL)
    if not (held := spark_type(type_)):
        raise Untranslatable(f"a computed value of the type {type_}")
    return Value(f"CAST({sql} AS {held})", type_)


def string(text: str) -> str:
    """Spark reads backslashes and ${…} in a literal, so all but the plainest text goes as bytes."""
    return f"'{text}'" if _PLAIN_TEXT.fullmatch(text) else f"CAST(X'{text.encode().hex()}' AS string)"


def constant(text: str | None, type_: str) -> Value:
    """From its text in DuckDB; for a blob, in hexadecimal."""
    if type_ != NULL and not spark_type(type_) and not types.is_nested(type_):
        return Value("CAST(NULL AS string)" if text is None else string(text), type_, is_opaque=True)
    if text is None:
        return typed("NULL", type_)
    if type_ in types.MOMENTS and not re.match(r"\d{4}-\d\d-\d\d(?! \(BC\))", text):
        raise Untranslatable(f"the time {text}")
    return typed(
        f"X'{text}'"
        if type_ == "blob"
        else string(text.replace("-nan", "nan") if type_ in types.FLOATS else text),
        type_,
    )


def cast(value: Value, wanted: str, tz: str) -> Value:
    sql, held = value.sql, value.type
    if held == wanted:
        return value
    if value.is_opaque:
        raise Untranslatable(f"a conversion of {held}, which is published as text")
    if held in types.MOMENTS and wanted == "timestamptz":
        require_utc(tz, f"a conversion from {held} to timestamptz")
    elif held in types.FLOATS and is_integer(wanted):
        sql = f"CAST(rint({sql}) AS long)"  # Spark would cut the fraction off
    elif held == "double" and (size := types.decimal_size(wanted)):
        whole = f"CAST(CAST(round({sql} * 1e{size[1]}) AS long) AS decimal(19,0))"
        sql = f"{whole} * {10 ** -size[1]:.{size[1]}f}BD"
    elif is_exact(held) and is_integer(wanted):
        sql = f"round({sql})" if scale_of(held) else sql
    elif not _is_alike(held, wanted):
        raise Untranslatable(f"a conversion from {held} to {wanted}")
    return typed(sql, wanted)


def require_utc(tz: str, what: str) -> None:
    """The two choose different instants for a local time that comes twice."""
    if tz.upper() != "UTC":
        raise Untranslatable(
            f"{what} in {tz}", "Work in local time, by casting the timestamptz to timestamp.\n"
        )


def _is_alike(held: str, wanted: str) -> bool:
    """Whether Spark's own cast gives what DuckDB's does."""
    if wanted == types.TEXT and (size := types.decimal_size(held)):
        return size[0] > size[1]  # else DuckDB writes no 0 before the point
    if wanted == types.TEXT and (is_integer(held) or held in ("boolean", "date", "uuid", "time", "json")):
        return True
    return (
        held == NULL
        or (is_exact(held) and (is_exact(wanted) or wanted in types.FLOATS))
        or (held, wanted) == ("float", "double")
        or (held == "boolean" and is_integer(wanted))
        or (is_integer(held) and wanted == "boolean")
        or (held in types.MOMENTS and wanted in types.MOMENTS)
    )

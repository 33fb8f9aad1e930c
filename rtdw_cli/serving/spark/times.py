"""Rules for dates and times."""

import re

from sqlglot import exp

from rtdw_cli.serving.spark.expressions import Expressions, rule
from rtdw_cli.serving.spark.values import Untranslatable, is_integer, require_utc, string
from rtdw_cli.stream import types

_UNITS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
_PARTS = {unit: f"{unit}({{}})" for unit in _UNITS} | {
    "week": "weekofyear({})",
    "dow": "dayofweek({}) - 1",
    "dayofweek": "dayofweek({}) - 1",
    "isodow": "weekday({}) + 1",
    "dayofweekiso": "weekday({}) + 1",
    "doy": "dayofyear({})",
    "dayofyear": "dayofyear({})",
}
_CALLS = (exp.Year, exp.Quarter, exp.Month, exp.Week, exp.Day, exp.Hour, exp.Minute, exp.Second)
_CODES = {"%Y": "year", "%m": "month", "%d": "day", "%H": "hour", "%M": "minute", "%S": "second"}
_INTERVAL_PARTS = """
    concat_ws(',', 12 * year({0}) + month({0}), day({0}),
        (hour({0}) * 60 + minute({0})) * 60000000 + microsecond({0}))
"""


def shifted(x: Expressions, node: exp.Binary) -> str:
    """A sum or difference that has a date or a time in it."""
    moment, amount = node.this, node.expression
    if isinstance(node, exp.Add) and x.type_of(amount) in types.MOMENTS:
        moment, amount = amount, moment
    kinds, sign = (x.type_of(moment), x.type_of(amount)), -1 if isinstance(node, exp.Sub) else 1
    if kinds == ("date", "date"):
        return f"datediff({x.sql(moment)}, {x.sql(amount)})"
    if kinds[0] == "date" and is_integer(kinds[1]):
        return f"date_add({x.sql(moment)}, {sign} * {x.sql(amount, 'integer')})"
    if kinds[1] != "interval" or not x.oracle.is_constant(amount):
        raise Untranslatable(node)
    if not (parts := x.oracle.text_of(amount, _INTERVAL_PARTS)[0]):
        return "NULL"
    months, days, microseconds = (sign * int(part) for part in parts.split(","))
    if kinds[0] == "timestamptz" and (months or days):
        require_utc(x.tz, "adding days or months to a timestamptz")
    sql = x.sql(moment, x.type_of(node))
    if months or days:
        sql = f"timestampadd(DAY, {days}, timestampadd(MONTH, {months}, {sql}))"
    return f"timestampadd(MICROSECOND, {microseconds}L, {sql})"


@rule(exp.Extract)
def _extract(x: Expressions, node: exp.Extract) -> str:
    return _part(x, node, _unit(node, node.this), node.expression)


@rule(exp.Anonymous, reads="this expressions")
def _date_part(x: Expressions, node: exp.Anonymous) -> str:
    if node.name.lower() not in ("date_part", "datepart"):
        raise Untranslatable(node)
    unit, moment = node.expressions
    return _part(x, node, _unit(node, unit), moment)


@rule(*_CALLS, exp.DayOfWeek, exp.DayOfWeekIso, exp.DayOfYear, reads="this zero_based")
def _call(x: Expressions, node: exp.Func) -> str:
    return _part(x, node, node.key, node.this)


@rule(exp.DateTrunc, exp.TimestampTrunc, reads="this unit input_type_preserved")
def _truncated(x: Expressions, node: exp.Func) -> str:
    if (unit := _unit(node, node.args["unit"])) not in _UNITS:
        raise Untranslatable(node)
    if x.type_of(node) == "timestamptz":
        require_utc(x.tz, "date_trunc of a timestamptz")
    # Spark's date_trunc goes by way of an instant, which would move a local time that the zone skips.
    local = _local(x, node.this)
    day = f"trunc(CAST({local} AS date), '{unit}')" if unit in _UNITS[:4] else f"CAST({local} AS date)"
    clock = [f"{part}({local})" if _UNITS.index(part) <= _UNITS.index(unit) else "0" for part in _UNITS[5:]]
    return f"CAST({day} AS timestamp_ntz) + make_dt_interval(0, {', '.join(clock)})"


@rule(exp.DateDiff, reads="this expression unit date_part_boundary")
def _days_between(x: Expressions, node: exp.DateDiff) -> str:
    ends = [node.this, node.expression]
    if _unit(node, node.args["unit"]) != "day" or any(x.type_of(end) != "date" for end in ends):
        raise Untranslatable(node, "date_diff translates for days between dates.\n")
    return f"datediff({', '.join(map(x.sql, ends))})"


@rule(exp.TimeToStr, reads="this format")
def _formatted(x: Expressions, node: exp.TimeToStr) -> str:
    pattern = node.args["format"]
    pieces = re.findall("%.?|[^%]+", pattern.name, re.DOTALL)
    if not pattern.is_string or not pieces or any(each[0] == "%" and each not in _CODES for each in pieces):
        raise Untranslatable(node, f"strftime translates with the codes {' '.join(_CODES)}.\n")
    local = _local(x, node.this)
    spelled = {
        code: f"lpad(CAST({part}({local}) AS string), {4 if part == 'year' else 2}, '0')"
        for code, part in _CODES.items()
    }
    listed = ", ".join(spelled.get(each) or string(each) for each in pieces)
    return f"if({local} IS NULL, NULL, concat({listed}))"


def _part(x: Expressions, node: exp.Expr, part: str, moment: exp.Expr) -> str:
    if part not in _PARTS:
        raise Untranslatable(node)
    return _PARTS[part].format(_local(x, moment))


def _local(x: Expressions, moment: exp.Expr) -> str:
    return x.sql(moment, "timestamp")


def _unit(node: exp.Expr, unit: exp.Expr) -> str:
    if not isinstance(unit, exp.Var | exp.Literal):
        raise Untranslatable(node)
    return unit.name.lower().removesuffix("s")

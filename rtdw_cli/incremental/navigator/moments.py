"""Proof that an expression has one value throughout each bucket, so that a bucket can stand for its rows.

Each use of the time gets a witness: an expression that never turns back as time goes on, and that settles the
use's value. For month(t) it is date_trunc('month', t). If a witness is the same at a bucket's first and last
moments, it is the same all through. That is checked on the buckets that exist, so it holds in any time zone.
"""

import re

from sqlglot import exp

from rtdw_cli.incremental.aggregates.definition import BUCKET
from rtdw_cli.incremental.aggregates.grains import Calendar, Grain
from rtdw_cli.incremental.core.syntax import Node, bare, function_name, write

TIME = "_time"  # stands for the aggregate's time in rewritten SQL

_COMPARISONS = (exp.GT, exp.GTE, exp.LT, exp.LTE)
_TRUNCATIONS = ("date_trunc", "datetrunc", "time_bucket")
_UNITS = {
    "year": "year years y yr decade century millennium era",
    "quarter": "quarter quarters",
    "month": "month months mon monthname last_day",
    "week": "week weeks weekofyear isoyear yearweek",
    "day": "day days d dayofmonth dayofweek dow isodow weekday dayname dayofyear doy",
    "hour": "hour hours h",
    "minute": "minute minutes",
}
_UNIT_OF = {word: unit for unit, words in _UNITS.items() for word in words.split()}
_FORMAT_CODES = {"minute": "M", "hour": "HIp", "day": "aAwudjUWVGx", "month": "bBm", "year": "yY%"}


def witnesses(expression: Node) -> list[str]:
    uses = (node for node in expression.find_all(exp.Var) if node.name == TIME)
    return [witness for use in uses for witness in _witnesses(use)]


def cuts_a_bucket(calendar: Calendar, grain: Grain, state: str, witnesses: list[str]) -> str:
    """SQL that has a row if there is a bucket within which a witness changes."""
    before = calendar.moment(f"epoch_us({BUCKET}) - 1")
    last = calendar.moment(f"epoch_us({calendar.end(grain, BUCKET)}) - 1")
    values = f"row({', '.join(witnesses)})"
    # Where a clock goes back over a bucket's start, the bucket begins before the moment that names it.
    return f"""
        WITH buckets AS MATERIALIZED (SELECT DISTINCT {BUCKET} FROM {state} WHERE isfinite({BUCKET})),
        ends AS (
            SELECT {BUCKET}, CAST({BUCKET} AS {calendar.time_type}) AS {TIME} FROM buckets
            UNION ALL SELECT {BUCKET}, CAST({last} AS {calendar.time_type}) FROM buckets
        )
        SELECT 1 FROM (SELECT DISTINCT {BUCKET}, {values} FROM ends) GROUP BY {BUCKET} HAVING count(*) > 1
        UNION ALL SELECT 1 FROM buckets WHERE {calendar.bucket(grain, before)} = {BUCKET}
        LIMIT 1
    """


def _witnesses(use: Node) -> list[str]:
    if use.find_ancestor(exp.Lambda):
        return [TIME]
    while use.parent is not None and _keeps_order(use.parent, use):
        use = use.parent
    time, parent = write(use), use.parent
    if parent is None or not _has_only_constants_beside(parent, use):
        return [time]
    if isinstance(parent, _COMPARISONS) or (
        isinstance(parent, exp.Is) and isinstance(parent.expression, exp.Null)
    ):
        return [write(parent)]
    if isinstance(parent, exp.Between) and use is parent.this and not parent.args.get("symmetric"):
        return [f"{time} >= ({write(parent.args['low'])})", f"{time} <= ({write(parent.args['high'])})"]
    unit = _unit(parent)
    return [f"date_trunc('{unit}', {time})" if unit else time]


def _keeps_order(parent: Node, child: Node) -> bool:
    """Whether a later time never gives it an earlier value."""
    if not _has_only_constants_beside(parent, child):
        return False
    if isinstance(parent, exp.Cast):
        return parent.to.is_type("date", "timestamp", "timestampntz", "timestamptz")
    if isinstance(parent, exp.Add | exp.Sub):
        step = parent.expression
        is_interval = isinstance(step, exp.Interval) or (
            isinstance(step, exp.Cast) and step.to.is_type("interval")
        )
        # Adding a month to the 30th and to the 31st can give the same day.
        return is_interval and not re.search(r"(?i)mon|quarter|\by|decade|cent|millenn", write(step))
    if isinstance(parent, exp.AtTimeZone):
        return child is parent.this
    name = function_name(parent)
    return (
        isinstance(parent, exp.Paren)
        or name == "date"
        or (name in (*_TRUNCATIONS, "timezone") and child.index == 1)
    )


def _has_only_constants_beside(parent: Node, child: Node) -> bool:
    others = (each for each in parent.iter_expressions() if each is not child)
    return not any(
        isinstance(node, exp.Column) or (isinstance(node, exp.Var) and node.name.startswith("_"))
        for other in others
        for node in other.walk()
    )


def _unit(call: Node) -> str | None:
    """The longest unit of time within which the call's value can't change."""
    name = function_name(call)
    texts = [bare(each).name for each in call.expressions if bare(each).is_string]
    if isinstance(call, exp.Extract):
        return _UNIT_OF.get(call.this.name.lower())
    if name in ("date_part", "datepart") and texts:
        return _UNIT_OF.get(texts[0].lower())
    if name == "strftime" and texts:
        codes = set(re.findall(r"%-?(.)", texts[0]))
        if codes.issubset("".join(_FORMAT_CODES.values())):
            return next((unit for unit, known in _FORMAT_CODES.items() if codes & set(known)), "year")
    return _UNIT_OF.get(name or "") if len(call.expressions) == 1 else None

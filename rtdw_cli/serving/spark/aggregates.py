"""Rules for aggregates and windows."""

from sqlglot import exp

from rtdw_cli.serving.spark.expressions import Expressions, only, rule
from rtdw_cli.serving.spark.values import Untranslatable, Value, cast, is_exact, is_integer, scale_of
from rtdw_cli.stream import types

_ALIKE: dict[type, str] = {
    exp.Min: "min",
    exp.Max: "max",
    exp.LogicalAnd: "bool_and",
    exp.LogicalOr: "bool_or",
}
_OF_DOUBLES: dict[type, str] = {
    exp.Stddev: "stddev_samp",
    exp.StddevSamp: "stddev_samp",
    exp.StddevPop: "stddev_pop",
    exp.Variance: "var_samp",
    exp.VariancePop: "var_pop",
}
_AGGREGATES = (exp.Count, exp.CountIf, exp.Sum, exp.Avg, *_ALIKE, *_OF_DOUBLES)
_RANKS = {
    exp.RowNumber: "row_number",
    exp.Rank: "rank",
    exp.DenseRank: "dense_rank",
    exp.PercentRank: "percent_rank",
    exp.CumeDist: "cume_dist",
}
_ENDS = {exp.FirstValue: "first_value", exp.LastValue: "last_value"}


@rule(*_AGGREGATES, exp.Filter, reads="this expression big_int")
def _aggregate(x: Expressions, node: exp.Expr, over: str = "") -> str:
    call, condition = (node.this, node.expression.this) if isinstance(node, exp.Filter) else (node, None)
    if type(call) not in _AGGREGATES:
        raise Untranslatable(node)
    only(call, "this big_int")
    argument, distinct = call.this, ""
    if isinstance(argument, exp.Distinct) and len(argument.expressions) == 1:
        argument, distinct = argument.expressions[0], "DISTINCT "
    if argument is None or isinstance(argument, exp.Star):
        value = Value("1", "integer")
    else:
        value = x.value(argument) if isinstance(call, exp.Count) and not distinct else x.operand(argument)
    if condition:  # as FILTER, which Spark's windows lack: every aggregate here passes over NULL
        value = value._replace(sql=f"if({x.sql(condition, 'boolean')}, {value.sql}, NULL)")

    def of(function: str, type_: str = value.type) -> str:
        return f"{function}({distinct}{cast(value, type_, x.tz).sql}){over}"

    if isinstance(call, exp.Count):
        return of("count")
    if type(call) in _ALIKE:
        return of(_ALIKE[type(call)])
    if isinstance(call, exp.CountIf) and value.type == "boolean":
        return of("sum", "integer")
    if isinstance(call, exp.CountIf) or not (is_exact(value.type) or value.type in types.FLOATS):
        raise Untranslatable(node)
    if type(call) in _OF_DOUBLES or value.type in types.FLOATS:
        return of(_OF_DOUBLES.get(type(call), call.key), "double")
    total = of("sum", "hugeint" if is_integer(value.type) else value.type)
    if isinstance(call, exp.Sum):
        return total
    # Spark's avg rounds a decimal to four more places. This is DuckDB's one division.
    scale = scale_of(value.type)
    return f"try_divide(CAST({total} * {10**scale}BD AS double), {of('count')} * 1e{scale})"


@rule(exp.Window, reads="this partition_by order spec over")
def _window(x: Expressions, node: exp.Window) -> str:
    call, over = node.this, f" OVER ({_over(x, node)})"
    if type(call) in _RANKS:
        only(call, "")
        return f"{_RANKS[type(call)]}(){over}"
    if isinstance(call, exp.Ntile):
        return f"ntile({x.count(call.this, least=1)}){over}"
    if type(call) in _ENDS:
        return f"{_ENDS[type(call)]}({x.sql(call.this)}){over}"
    if isinstance(call, exp.Lag | exp.Lead):
        value, offset = x.operand(call.this, x.type_of(node)), call.args.get("offset")
        default = x.sql(call.args.get("default") or exp.null(), value.type)
        return f"{call.key}({value.sql}, {x.count(offset) if offset else 1}, {default}){over}"
    return _aggregate(x, call, over)


def _over(x: Expressions, node: exp.Window) -> str:
    clauses = []
    if keys := node.args.get("partition_by"):
        clauses.append(f"PARTITION BY {', '.join(map(x.sql, keys))}")
    if order := node.args.get("order"):
        clauses.append(f"ORDER BY {', '.join(map(x.sort_key, order.expressions))}")
    if frame := node.args.get("spec"):
        only(frame, "kind start start_side end end_side")
        kind = frame.text("kind").upper()
        bounds = [
            _bound(x, node, kind, frame.args.get(end), frame.text(f"{end}_side")) for end in ("start", "end")
        ]
        clauses.append(f"{kind} BETWEEN {' AND '.join(bounds)}")
    return " ".join(clauses)


def _bound(x: Expressions, node: exp.Window, kind: str, bound: str | exp.Expr | None, side: str) -> str:
    if kind == "ROWS" and isinstance(bound, exp.Expr):
        return f"{x.count(bound)} {side}"
    if kind not in ("ROWS", "RANGE") or isinstance(bound, exp.Expr):
        raise Untranslatable(node, "Frames translate with ROWS, or with RANGE and no offset.\n")
    return f"{bound or 'CURRENT ROW'} {side}"

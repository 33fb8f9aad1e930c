"""Rules for logic, comparisons, conversions and arithmetic."""

from sqlglot import exp

from rtdw_cli.serving.spark.expressions import Expressions, rule
from rtdw_cli.serving.spark.times import shifted
from rtdw_cli.serving.spark.values import Untranslatable, cast, is_exact, is_integer, scale_of
from rtdw_cli.stream import types

_COMPARISONS = {
    exp.EQ: "{} = {}",
    exp.NEQ: "{} <> {}",
    exp.LT: "{} < {}",
    exp.LTE: "{} <= {}",
    exp.GT: "{} > {}",
    exp.GTE: "{} >= {}",
    exp.NullSafeEQ: "{} <=> {}",
    exp.NullSafeNEQ: "NOT ({} <=> {})",
}
_SIGNS = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Mod: "%"}


@rule(exp.And, exp.Or)
def _connective(x: Expressions, node: exp.Connector) -> str:
    return f"{x.sql(node.this, 'boolean')} {node.key} {x.sql(node.expression, 'boolean')}"


@rule(exp.Not)
def _not(x: Expressions, node: exp.Not) -> str:
    return f"NOT {x.sql(node.this, 'boolean')}"


@rule(*_COMPARISONS)
def _comparison(x: Expressions, node: exp.Binary) -> str:
    if isinstance(node.expression, exp.Any | exp.All):
        raise Untranslatable(node)
    return _COMPARISONS[type(node)].format(*x.alike(node.this, node.expression))


@rule(exp.Between, reads="this low high")
def _between(x: Expressions, node: exp.Between) -> str:
    return "{0} >= {1} AND {0} <= {2}".format(*x.alike(node.this, node.args["low"], node.args["high"]))


@rule(exp.Is, reads="this expression negate")
def _is(x: Expressions, node: exp.Is) -> str:
    if isinstance(node.expression, exp.Null):
        test = f"{x.value(node.this).sql} IS NULL"
    else:
        test = f"{x.sql(node.this, 'boolean')} <=> {x.sql(node.expression, 'boolean')}"
    return f"NOT ({test})" if node.args.get("negate") else test


@rule(exp.In, reads="this expressions query")
def _in(x: Expressions, node: exp.In) -> str:
    if not node.args.get("query"):
        value, *listed = x.alike(node.this, *node.expressions)
        return f"{value} IN ({', '.join(listed)})"
    query, [column, *more] = x.subquery(node.args["query"])
    if more or column.is_opaque:
        raise Untranslatable(node)
    common = x.oracle.common([x.type_of(node.this), column.type])
    value, member = x.sql(node.this, common), cast(column, common, x.tz).sql
    found = f"{value} IN (SELECT {member} FROM ({query}))"
    if _is_filter(node):
        return found
    # Elsewhere Spark's IN may give false for NULL, so the three outcomes are spelled out.
    has_null = f"(SELECT bool_or({member} IS NULL) FROM ({query}))"
    unknown = f"{has_null} OR ({value} IS NULL AND {has_null} IS NOT NULL)"
    return f"CASE WHEN {found} THEN true WHEN {unknown} THEN NULL ELSE false END"


def _is_filter(node: exp.Expr) -> bool:
    """Whether NULL would do the same there as false."""
    while isinstance(node.parent, exp.And | exp.Or | exp.Paren):
        node = node.parent
    return isinstance(node.parent, exp.Where | exp.Having)


@rule(exp.Exists)
def _exists(x: Expressions, node: exp.Exists) -> str:
    return f"EXISTS ({x.subquery(node.this)[0]})"


@rule(exp.Case, reads="this ifs default")
def _case(x: Expressions, node: exp.Case) -> str:
    type_, branches = x.type_of(node), []
    for each in node.args["ifs"]:
        test = " = ".join(x.alike(node.this, each.this)) if node.this else x.sql(each.this, "boolean")
        branches.append(f"WHEN {test} THEN {x.sql(each.args['true'], type_)}")
    return f"CASE {' '.join(branches)} ELSE {x.sql(node.args.get('default') or exp.null(), type_)} END"


@rule(exp.If, reads="this true false")
def _if(x: Expressions, node: exp.If) -> str:
    yes, no = x.alike(node.args["true"], node.args.get("false") or exp.null())
    return f"if({x.sql(node.this, 'boolean')}, {yes}, {no})"


@rule(exp.Coalesce, exp.Greatest, exp.Least, reads="this expressions ignore_nulls")
def _choice(x: Expressions, node: exp.Func) -> str:
    return f"{node.key}({', '.join(x.alike(node.this, *node.expressions))})"


@rule(exp.Nullif)
def _nullif(x: Expressions, node: exp.Nullif) -> str:
    return f"if({' = '.join(x.alike(node.this, node.expression))}, NULL, {x.sql(node.this)})"


@rule(exp.Cast, reads="this to")
def _cast(x: Expressions, node: exp.Cast) -> str:
    return x.sql(node.this, x.type_of(node))


@rule(*_SIGNS)
def _arithmetic(x: Expressions, node: exp.Binary) -> str:
    if {x.type_of(node.this), x.type_of(node.expression)} & {*types.MOMENTS}:
        return shifted(x, node)
    type_ = _number(x, node)
    adds_scales = isinstance(node, exp.Mul) and types.decimal_size(type_)
    sides = (node.this, node.expression)
    left, right = (x.sql(each, _number(x, each) if adds_scales else type_) for each in sides)
    if isinstance(node, exp.Mod) and type_ in types.FLOATS:
        return f"if({right} = 0, {left} * double('nan'), {left} % {right})"
    return f"{left} {_SIGNS[type(node)]} {right}"


@rule(exp.Div, exp.IntDiv, reads="this expression safe")
def _division(x: Expressions, node: exp.Binary) -> str:
    type_ = _number(x, node)
    left, right = x.sql(node.this, type_), x.sql(node.expression, type_)
    if type_ in ("hugeint", "ubigint"):  # Spark's div would wrap around at 64 bits
        return f"({left} - {left} % {right}) / {right}"
    if is_integer(type_):
        return f"{left} div {right}"
    if type_ not in types.FLOATS or isinstance(node, exp.IntDiv):
        raise Untranslatable(node)
    return f"if({right} = 0, {left} * pow({right}, -1), {left} / {right})"  # infinite, where Spark would fail


@rule(exp.Neg, exp.Abs, exp.Sqrt, reads="this")
def _unary(x: Expressions, node: exp.Expr) -> str:
    return f"{'negative' if isinstance(node, exp.Neg) else node.key}({x.sql(node.this, _number(x, node))})"


@rule(exp.Floor, exp.Ceil, reads="this")
def _whole(x: Expressions, node: exp.Func) -> str:
    if (type_ := _number(x, node)) not in types.FLOATS:
        return f"{node.key}({x.sql(node.this)})"
    value = x.sql(node.this, type_)
    return f"if(abs({value}) < 1e16 AND {value} <> 0, abs({node.key}({value})) * signum({value}), {value})"


@rule(exp.Round, reads="this decimals")
def _round(x: Expressions, node: exp.Round) -> str:
    digits = x.count(node.args["decimals"]) if node.args.get("decimals") else 0
    value = x.operand(node.this)
    if is_exact(value.type):
        return f"round({value.sql}, {min(digits, scale_of(value.type))})"
    if value.type != "double" or digits > 15:
        raise Untranslatable(node)
    # DuckDB rounds the scaled double, and Spark the shortest decimal that spells it.
    scaled = f"abs({value.sql}) * 1e{digits}"
    return f"if({scaled} < double('inf'), round({scaled}) / 1e{digits} * signum({value.sql}), {value.sql})"


def _number(x: Expressions, node: exp.Expr) -> str:
    type_ = x.type_of(node)
    if not (is_exact(type_) or type_ in types.FLOATS):
        raise Untranslatable(node)
    return type_

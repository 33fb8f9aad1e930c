"""Rules for text."""

from sqlglot import exp

from rtdw_cli.serving.spark.expressions import Expressions, rule
from rtdw_cli.serving.spark.values import Untranslatable, string
from rtdw_cli.stream.types import TEXT

_ALIKE = {
    exp.Length: "length",
    exp.MD5: "md5",
    exp.StartsWith: "startswith",
    exp.EndsWith: "endswith",
    exp.Contains: "contains",
    exp.Replace: "replace",
}
_SPACES = {"LEADING": r"^\p{Zs}+", "TRAILING": r"\p{Zs}+\z"}  # Spark's trim knows only the plain one


@rule(*_ALIKE, reads="this expression replacement")
def _alike(x: Expressions, node: exp.Func) -> str:
    arguments = [node.args[name] for name in ("this", "expression", "replacement") if node.args.get(name)]
    return f"{_ALIKE[type(node)]}({', '.join(_text(x, each) for each in arguments)})"


@rule(exp.DPipe, reads="this expression safe")
def _joined(x: Expressions, node: exp.DPipe) -> str:
    return f"concat({x.sql(node.this, TEXT)}, {x.sql(node.expression, TEXT)})"


@rule(exp.Concat, reads="expressions safe coalesce")
def _concat(x: Expressions, node: exp.Concat) -> str:
    return f"concat_ws('', {', '.join(x.sql(each, TEXT) for each in node.expressions)})"  # it skips NULLs


@rule(exp.Substring, reads="this start length")
def _substring(x: Expressions, node: exp.Substring) -> str:
    start, length = node.args.get("start"), node.args.get("length")
    bounds = [x.count(start, least=1) if start else 1, *([x.count(length)] if length else [])]
    return f"substring({_text(x, node.this)}, {', '.join(map(str, bounds))})"


@rule(exp.Left, exp.Right)
def _end(x: Expressions, node: exp.Func) -> str:
    return f"{node.key}({_text(x, node.this)}, {x.count(node.expression)})"


@rule(exp.Trim, reads="this position")
def _trim(x: Expressions, node: exp.Trim) -> str:
    spaces = _SPACES.get(node.args.get("position") or "") or "|".join(_SPACES.values())
    return f"regexp_replace({_text(x, node.this)}, {string(spaces)}, '')"


@rule(exp.Lower, reads="this")
def _lower(x: Expressions, node: exp.Lower) -> str:
    return _lowered(_text(x, node.this))


@rule(exp.Upper, reads="this")
def _upper(x: Expressions, node: exp.Upper) -> str:
    """DuckDB maps a letter to one letter. Spark spells out ß and some rare others, such as ligatures."""
    text = f"translate({_text(x, node.this)}, {string('ß')}, {string('ẞ')})"
    failure = (
        "raise_error('upper() of a letter with no single capital would differ from the embedded engine')"
    )
    return f"if(length(upper({text})) > length({text}), {failure}, upper({text}))"


@rule(exp.Like, exp.ILike, reads="this expression negate")
def _like(x: Expressions, node: exp.Binary) -> str:
    text, pattern = _text(x, node.this), _text(x, node.expression)
    if isinstance(node, exp.ILike):
        text, pattern = _lowered(text), _lowered(pattern)
    negation = "NOT " if node.args.get("negate") else ""
    return (
        f"{text} {negation}LIKE replace({pattern}, '!', '!!') ESCAPE '!'"  # DuckDB's has no escape character
    )


def _lowered(sql: str) -> str:
    """Spark would give these two letters a form that depends on their place."""
    return f"lower(translate({sql}, {string('İΣ')}, {string('iσ')}))"  # noqa: RUF001


def _text(x: Expressions, node: exp.Expr) -> str:
    value = x.operand(node)
    if value.type != TEXT:
        raise Untranslatable(node.parent or node)
    return value.sql

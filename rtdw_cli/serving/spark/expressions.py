"""Translating one expression, by the rule for its kind of node."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlglot import exp

from rtdw_cli.serving.spark.oracle import Oracle
from rtdw_cli.serving.spark.values import Untranslatable, Value, cast, is_integer, typed

# A rule gives Spark's SQL for a node. The result is then cast to the type that DuckDB gives the node.
Rule = TypeVar("Rule", bound=Callable[["Expressions", Any], str])
RULES: dict[type[exp.Expr], tuple[Callable[["Expressions", Any], str], set[str]]] = {}


def rule(*kinds: type[exp.Expr], reads: str = "this expression") -> Callable[[Rule], Rule]:
    """`reads` names the node's arguments that the rule allows for. A node with any other is refused."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, (function, set(reads.split()))))
        return function

    return register


def only(node: exp.Expr, allowed: str | set[str]) -> None:
    names = allowed.split() if isinstance(allowed, str) else allowed
    if any(value and name not in names for name, value in node.args.items()):
        raise Untranslatable(node)


class Expressions:
    """Those of one SELECT, which says what its columns and subqueries are."""

    def __init__(
        self,
        oracle: Oracle,
        tz: str,
        column: Callable[[exp.Column], Value],
        subquery: Callable[[exp.Expr], tuple[str, list[Value]]],
    ) -> None:
        self.oracle = oracle
        self.tz = tz
        self.subquery = subquery
        self._column = column

    def value(self, node: exp.Expr) -> Value:
        """To be passed on as it is."""
        if isinstance(node, exp.Paren):
            return self.value(node.this)
        if isinstance(node, exp.Column):
            return self._column(node)
        if self.oracle.is_constant(node):
            return self.oracle.value_of(node)
        if isinstance(node, exp.Subquery):
            sql, [column] = self.subquery(node)
            return column._replace(sql=f"({sql})")
        if type(node) not in RULES:
            raise Untranslatable(node)
        translate, reads = RULES[type(node)]
        only(node, reads)
        return typed(translate(self, node), self.type_of(node))

    def operand(self, node: exp.Expr, wanted: str | None = None) -> Value:
        """To compute with, in its own type or another."""
        value = self.oracle.value_of(node, wanted) if self.oracle.is_constant(node) else self.value(node)
        if value.is_opaque:
            raise Untranslatable(f"computing with {value.type} in {(node.parent or node).sql('duckdb')}")
        return cast(value, wanted or value.type, self.tz)

    def sql(self, node: exp.Expr, wanted: str | None = None) -> str:
        return self.operand(node, wanted).sql

    def alike(self, *nodes: exp.Expr) -> list[str]:
        """In the one type that DuckDB would compare them in."""
        together = exp.Coalesce(this=nodes[0].copy(), expressions=[node.copy() for node in nodes[1:]])
        common = self.type_of(together)
        return [self.sql(node, common) for node in nodes]

    def type_of(self, node: exp.Expr) -> str:
        return self.oracle.type_of(node, self._input_type)

    def count(self, node: exp.Expr, least: int = 0) -> int:
        """An argument that must be a constant, since the two differ on small or negative ones."""
        text, type_ = self.oracle.text_of(node) if self.oracle.is_constant(node) else (None, "")
        if text is None or not is_integer(type_) or int(text) < least:
            raise Untranslatable(node.parent or node, f"That argument must be a constant, {least} or more.\n")
        return int(text)

    def sort_key(self, node: exp.Expr, sql: str | None = None) -> str:
        only(node, "this desc nulls_first")
        way, nulls = (
            "DESC" if node.args.get("desc") else "ASC",
            "FIRST" if node.args.get("nulls_first") else "LAST",
        )
        return f"{sql or self.sql(node.this)} {way} NULLS {nulls}"

    def _input_type(self, node: exp.Expr) -> str:
        return self.value(node).type if isinstance(node, exp.Column | exp.Subquery) else "boolean"

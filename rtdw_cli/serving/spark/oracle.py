"""Asking DuckDB what an expression's type is, and what a constant's value is."""

import re
from collections.abc import Callable

from sqlglot import exp

from rtdw_cli.serving.spark.values import NULL, Untranslatable, Value, constant
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.volatility import CHANCES
from rtdw_cli.stream import types

_VARYING = (exp.Column, exp.Query, exp.AggFunc, exp.Window, exp.Star)


def type_name(type_: object) -> str:
    return NULL if str(type_).lower() == NULL else types.canonical(str(type_))


def is_input(node: exp.Expr) -> bool:
    """Whether it is a column or a subquery, which DuckDB can't be asked about on its own."""
    return isinstance(node, exp.Column | exp.Subquery | exp.Exists) or bool(node.args.get("query"))


class Oracle:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def type_of(self, node: exp.Expr, input_type: Callable[[exp.Expr], str]) -> str:
        inputs = [input_type(each) for each in node.dfs(prune=is_input) if is_input(each)]
        copy = exp.Paren(this=node.copy())
        for index, each in enumerate([each for each in copy.dfs(prune=is_input) if is_input(each)]):
            each.replace(exp.column(f"v{index}"))
        return self._bound(copy.sql("duckdb"), inputs)

    def common(self, held: list[str]) -> str:
        """The type that DuckDB gives a union of these."""
        return self._bound(f"coalesce({', '.join(f'v{index}' for index in range(len(held)))})", held)

    def is_constant(self, node: exp.Expr) -> bool:
        return not node.find(*_VARYING)

    def text_of(self, node: exp.Expr, template: str = "{}") -> tuple[str | None, str]:
        """A constant's text and type, perhaps after more is done to it."""
        sql = template.format(f"({node.sql('duckdb')})")
        if {*CHANCES, "error"}.intersection(re.findall(r"(\w+)\(", sql.lower())):
            raise Untranslatable(node)
        type_ = self._bound(sql, [])
        spelled = f"hex({sql})" if type_ == "blob" else f"CAST({sql} AS VARCHAR)"
        found = self._connection.execute(f"SELECT {spelled} FROM range(2)").fetchall()
        if len(found) != 2:  # an aggregate that sqlglot doesn't know, or an unnest
            raise Untranslatable(node)
        return found[0][0], type_

    def value_of(self, node: exp.Expr, wanted: str | None = None) -> Value:
        return constant(
            *self.text_of(node, f"CAST({{}} AS {wanted})" if wanted not in (None, NULL) else "{}")
        )

    def _bound(self, sql: str, inputs: list[str]) -> str:
        fields = ["NULL" if each == NULL else f"NULL::{each}" for each in inputs]
        row = ", ".join(["1", *(f"{field} AS v{index}" for index, field in enumerate(fields))])
        # Grouping by every input lets it stand both inside an aggregate and outside.
        groups = ", ".join(f"v{index}" for index in range(len(inputs))) or "()"
        return type_name(self._connection.sql(f"SELECT {sql} FROM (SELECT {row}) GROUP BY {groups}").types[0])

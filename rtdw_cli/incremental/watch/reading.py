"""Which tables and columns a query may read. It errs only towards too many."""

from dataclasses import dataclass

import duckdb
from sqlglot import exp

from rtdw_cli.incremental.core.syntax import function_name
from rtdw_cli.warehouse.views import PARTS

_EVERY_COLUMN = (exp.Star, exp.Columns, exp.PositionalColumn, exp.Pivot)


@dataclass(frozen=True)
class Wanted:
    """Columns, by their names in lower case."""

    names: frozenset[str] = frozenset()
    every: bool = False

    def __contains__(self, label: str) -> bool:
        return self.every or label.lower() in self.names

    def __or__(self, other: "Wanted") -> "Wanted":
        return Wanted(self.names | other.names, self.every or other.every)


def table_name(table: exp.Table) -> str:
    """In lower case, with a schema only if that is a part of the name, as in agg.sales."""
    is_bare = table.db.lower() in ("", "main", *PARTS)
    return (table.name if is_bare else f"{table.db}.{table.name}").lower()


def tables_read(select: exp.Expr | None, sql: str) -> frozenset[str]:
    if select is None:
        return frozenset(name.lower() for name in duckdb.get_table_names(sql))
    # A WITH clause may take the name of the table that it reads.
    own = {cte.alias.lower(): cte for cte in select.find_all(exp.CTE)}
    return frozenset(
        name
        for table in select.find_all(exp.Table)
        if isinstance(table.this, exp.Identifier)
        and ((name := table_name(table)) not in own or _is_within(table, own[name]))
    )


def columns_read(select: exp.Expr | None) -> Wanted:
    if select is None:
        return Wanted(every=True)
    tables = {table.alias_or_name.lower() for table in select.find_all(exp.Table)}
    every = any(
        (isinstance(node, _EVERY_COLUMN) and function_name(node.parent) != "count")
        or function_name(node) == "columns"
        or (isinstance(node, exp.Join) and node.method == "NATURAL")
        or (isinstance(node, exp.TableAlias) and node.columns)  # which renames them by their places
        or (isinstance(node, exp.Column) and not node.table and node.name.lower() in tables)
        for node in select.walk()
    )
    return Wanted(frozenset(name.name.lower() for name in select.find_all(exp.Identifier)), every)


def _is_within(node: exp.Expr | None, ancestor: exp.Expr) -> bool:
    return node is not None and (node is ancestor or _is_within(node.parent, ancestor))

"""Making a query's order into columns, so that it survives being run for many values at once.

A join promises no order. So the terms of the ORDER BY become columns, which the result is sorted by again;
the other columns settle ties, and the same rows always give the same bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import duckdb
from sqlglot import exp

from rtdw_cli.incremental.core.plan import Unmaintainable
from rtdw_cli.incremental.core.syntax import Node, bare, write
from rtdw_cli.sql.connection import Connection


class Ordered(NamedTuple):
    sql: str
    width: int  # with the columns that were added
    order: list[list[Any]] | None  # places and directions; None if it can't be made into columns


def with_order_in_columns(
    connection: Connection, sql: str, tree: Node | None, columns: Sequence[str]
) -> Ordered:
    as_written = Ordered(sql, len(columns), None)
    if not isinstance(tree, exp.Select | exp.SetOperation):
        return as_written
    clause = tree.args.get("order")
    if clause is None and any(_orders_rows(each) for each in tree.find_all(exp.Order)):
        return as_written  # DuckDB keeps a subquery's order, and people rely on that
    places = range(1, len(columns) + 1)
    changed, hidden = tree.copy(), []
    order: list[list[Any]] = []
    is_by_all = False
    for term in clause.expressions if clause else ():
        direction = ("DESC" if term.args.get("desc") else "ASC") + " NULLS FIRST" * bool(
            term.args.get("nulls_first")
        )
        if isinstance(term.this, exp.Var):
            is_by_all = True
            order += [[place, direction] for place in places]
        elif place := _place(term.this, tree, columns):
            order.append([place, direction])
        elif isinstance(tree, exp.Select) and not tree.args.get("distinct") and not _groups_by_all(tree):
            hidden.append(term.this.copy())
            order.append([len(columns) + len(hidden), direction])
        else:
            return as_written
    ties = [place for place in places if place not in {each for each, _ in order}]
    order += [[place, "ASC"] for place in ties]
    for number, term in enumerate(hidden):
        changed.append("expressions", exp.alias_(term, f"_rtdw_order{number}"))
    if ties and not is_by_all and any(tree.args.get(each) for each in ("limit", "offset", "distinct")):
        changed.order_by(
            *map(str, ties), dialect="duckdb", copy=False
        )  # the same rows must make the cut each time
    if changed == tree:
        return Ordered(sql, len(columns), order)
    try:
        if _as_duckdb_reads(connection, write(tree)) == _as_duckdb_reads(connection, sql):
            return Ordered(write(changed), len(columns) + len(hidden), order)
    except (Unmaintainable, duckdb.Error):
        pass
    return as_written if hidden else Ordered(sql, len(columns), order)


def _orders_rows(order: Node) -> bool:
    """Not those of a window or an aggregate."""
    return isinstance(order.parent, exp.Query)


def _groups_by_all(select: Node) -> bool:
    group = select.args.get("group")
    return bool(group and group.args.get("all"))


def _place(term: Node, query: exp.Query, columns: Sequence[str]) -> int | None:
    """Of the result's column that a term of the ORDER BY is."""
    term, names = bare(term), [name.lower() for name in columns]
    if isinstance(term, exp.Literal) and term.is_int:
        return int(term.name)
    if isinstance(term, exp.PositionalColumn):
        return int(term.this.name)
    if isinstance(term, exp.Column) and not term.table and names.count(term.name.lower()) == 1:
        return names.index(term.name.lower()) + 1
    selected = [each.unalias() for each in query.selects]
    is_spelled_out = len(selected) == len(columns) and not any(each.is_star for each in selected)
    return selected.index(term) + 1 if is_spelled_out and term in selected else None


def _as_duckdb_reads(connection: Connection, sql: str) -> str:
    """A query is rewritten only if sqlglot's spelling of it is, to DuckDB, the same query."""
    [(text,)] = connection.execute("SELECT json_deserialize_sql(json_serialize_sql(?))", [sql]).fetchall()
    return str(text).lower().replace("'", "")

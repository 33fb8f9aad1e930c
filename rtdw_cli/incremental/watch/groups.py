"""The queries of a run, grouped by shape, and in an order in which each comes after those that it reads."""

from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

import duckdb

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.incremental.shapes import QueryShape, group_by_shape
from rtdw_cli.incremental.watch.reading import Wanted, columns_read, tables_read
from rtdw_cli.incremental.watch.results import Result
from rtdw_cli.incremental.watch.tables import Source
from rtdw_cli.sql import statements
from rtdw_cli.sql.connection import Connection


@dataclass(eq=False)
class Group:
    shape: QueryShape
    queries: dict[str, str]  # SQL by name
    tables: frozenset[str]  # that it reads
    upstream: frozenset[str]  # the other queries that it reads, by name in lower case
    wanted: Wanted
    results: list[Result] = field(default_factory=list)
    built_on: dict[str, Source | None] | None = None
    problem: Failure | None = None  # why it has no results

    @property
    def title(self) -> str:
        first, *others = self.queries
        return f"{first} (and {len(others):,} more of its shape)" if others else first


def arrange(connection: Connection, queries: dict[str, str]) -> list[Group]:
    names = {name.lower() for name in queries}
    groups = []
    shapes = group_by_shape(queries)
    for shape in shapes:
        _check(connection, shape.names[0], shape.sql)
        read = tables_read(shape.select, shape.sql)
        own = [name for name in shape.names if name.lower() in read]
        if own and len(shape.names) > 1:  # to it alone, its name means the table
            shapes += group_by_shape({name: queries[name] for name in shape.names if name != own[0]})
            shapes += group_by_shape({own[0]: queries[own[0]]})
            continue
        upstream = (read & names) - {name.lower() for name in own}
        members = {name: queries[name] for name in shape.names}
        groups.append(Group(shape, members, read - upstream, upstream, columns_read(shape.select)))
    by_name = {name.lower(): group for group in groups for name in group.queries}
    sorter = TopologicalSorter(
        {group: [by_name[name] for name in sorted(group.upstream)] for group in groups}
    )
    try:
        return list(sorter.static_order())
    except CycleError as error:
        circle = ", ".join(group.title for group in error.args[1][1:])
        raise UsageError(f"these queries read one another in a circle: {circle}.") from None


def explained(title: str, error: Exception) -> Failure:
    """DuckDB's complaint about a query, as ours."""
    message, _, rest = str(error).strip().partition("\n")
    hints = [line for line in rest.partition("LINE ")[0].splitlines() if line.strip()]
    return Failure(f"{title}: {message}", "\n".join(hints) or None)


def _check(connection: Connection, name: str, sql: str) -> None:
    try:
        parsed = statements.parse(connection, sql)
    except duckdb.Error as error:
        raise explained(name, error) from None
    if [each.type.name for each in parsed] != ["SELECT"]:
        raise UsageError(f"{name}: a standing query is one SELECT.")

"""Aggregates for rtdw-query: fresh views of those that it names, and the navigator for the rest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from threading import Thread
from typing import Any, NamedTuple

import duckdb

from rtdw_cli.incremental.navigator.vocabulary import shortlist
from rtdw_cli.sql.connection import Connection
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.query import Prepare, Request, plain_views


class Route(NamedTuple):
    levels: list[str]  # that are read, by name or in place of the detail
    reasons: dict[str, str]  # why other aggregates can't
    only_to_explain: bool = False  # the tables are so small that the detail would otherwise have answered


def warmed_up(prepare: Prepare, catalog: Catalog, sql: str) -> Prepare:
    """If the navigator will be needed, sqlglot is imported while DuckDB connects."""
    if not (found := shortlist(catalog, sql)).candidates or found.is_small:
        return prepare
    importing = Thread(target=import_module, args=["sqlglot.dialects.duckdb"])
    importing.start()

    def after_import(*arguments: Any) -> Any:
        importing.join()  # two threads in one package's imports may see it half made
        return prepare(*arguments)

    return after_import


@contextmanager
def with_aggregates(
    warehouse: Warehouse,
    connection: Connection,
    request: Request,
    navigate: bool = True,
    tell: Callable[[Route], None] | None = None,
) -> Iterator[list[duckdb.Statement]]:
    """With `tell`, even small tables are navigated, so that an aggregate can be tried on sample data."""
    is_named, candidates, reasons, is_small = shortlist(warehouse.catalog, request.sql)
    if is_small and not tell:
        candidates = []
    if obstacle := _obstacle(request, navigate):
        reasons, candidates = dict.fromkeys([*candidates, *reasons], obstacle), []
    if not is_named and not candidates:
        with plain_views(warehouse, connection, request) as statements:
            if tell:
                tell(Route([], reasons))
            yield statements
        return
    from rtdw_cli.incremental.aggregates.reading import open_views

    with open_views(warehouse, connection, request.sql, request.as_of, also=candidates) as reading:
        statements, used = request.statements, []
        if candidates:
            from rtdw_cli.incremental.navigator.routing import Navigator

            chosen = [each for each in reading.held if each[0].name in candidates]
            navigator = Navigator(
                connection, reading.snapshot, chosen, request.tz, warehouse.temporary / "plan"
            )
            statements = [
                connection.extract_statements(navigator.route(each.query))[0] for each in statements
            ]
            used, reasons = navigator.used, reasons | navigator.reasons
        if tell:
            tell(Route([*reading.named, *used], reasons, only_to_explain=is_small and bool(used)))
        yield statements


def _obstacle(request: Request, navigate: bool) -> str | None:
    if not navigate:
        return "--detail was given"
    if request.as_of is not None:
        return "the query is of the past"
    if any(each.type.name != "SELECT" for each in request.statements):
        return "not every statement is a SELECT"  # a temporary table might hide one of the warehouse's
    return None

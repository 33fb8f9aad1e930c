"""The order of marts, and checking new ones before any is built."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter

import duckdb
from msgspec.structs import replace

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.marts.definition import OWNER, PREFIX, Mart, all_marts
from rtdw_cli.serving.marts.definition_file import Request
from rtdw_cli.serving.marts.inputs import frozen_points, tables_read, views_of
from rtdw_cli.serving.marts.recipe import Inputs, Whole
from rtdw_cli.serving.marts.recipes import recipe_of
from rtdw_cli.serving.marts.storing import table_for
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.query import explain
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.snapshot import Snapshot


def marts_read(mart: Mart, marts: Mapping[str, Mart]) -> list[str]:
    labels = (label.lower() for label in recipe_of(mart).reads)
    return [name for label in labels if (name := label.removeprefix(PREFIX)) != label and name in marts]


def in_order(marts: Mapping[str, Mart], chosen: Iterable[str]) -> list[Mart]:
    """The chosen marts and those that they read, each after all that it reads."""
    graph: dict[str, list[str]] = {}
    waiting = [name.lower() for name in chosen]
    for name in waiting:
        if name not in graph:
            graph[name] = marts_read(marts[name], marts)
            waiting += graph[name]
    try:
        return [marts[name] for name in TopologicalSorter(graph).static_order()]
    except CycleError as error:
        cycle = " reads ".join(marts[name].name for name in reversed(error.args[1]))
        raise UsageError(f"marts can't read one another in a cycle: {cycle}.") from None


def view_words(mart: Mart) -> str:
    """What tells which views to create. Any model may read history."""
    return f"{mart.definition.sql} history" if mart.definition.model else mart.definition.sql


@contextmanager
def explained(warehouse: Warehouse, name: str, quoting: bool = False) -> Iterator[None]:
    """Name the mart in any failure. Unless `quoting`, leave out the SQL that DuckDB quotes: it is ours."""
    try:
        yield
    except duckdb.InterruptException:  # a signal, which must stop the other marts too
        raise
    except duckdb.Error as error:
        failure = explain(warehouse, error)
        raise Failure(f"{name}: {failure}", failure.remedy if quoting else None) from error
    except OSError as error:
        raise Failure(f"{name}: {error.filename or 'writing'}: {error.strerror or error}.") from error
    except Failure as failure:
        failure.args = (f"{name}: {failure}",)
        raise


def plan(warehouse: Warehouse, requests: Sequence[Request], may_replace: bool) -> list[Mart]:
    """The marts as they should be, all checked."""
    marts = all_marts(warehouse.catalog)
    with warehouse.snapshot() as snapshot:
        requests = [each for request in requests for each in _expanded(request, snapshot)]
        labels = {table.label.lower() for table in snapshot.tables.values()}
        labels |= {PREFIX + name for name in marts} | {each.definition.table.lower() for each in requests}
        planned: dict[str, Mart] = {}
        for request in requests:
            name = request.definition.name.lower()
            if name in planned:
                raise UsageError(f"{request.definition.name} is defined twice.")
            _check_name(request.definition.table, snapshot)
            planned[name] = _mart(warehouse, request, marts.get(name), labels, may_replace)
        for mart in in_order(marts | planned, planned):
            if mart.name.lower() in planned or not mart.built:
                with explained(warehouse, mart.name, quoting=mart.definition.model is None):
                    table = _try_out(warehouse, snapshot, mart)
                snapshot.tables[table.name], snapshot.segments[table.name] = table, []
    return list(planned.values())


def _expanded(request: Request, snapshot: Snapshot) -> list[Request]:
    if request.definition.model is None:
        return [request]
    from rtdw_cli.serving.marts.models import expand

    return [request._replace(definition=each) for each in expand(request.definition, snapshot)]


def _check_name(label: str, snapshot: Snapshot) -> None:
    for table in snapshot.tables.values():
        if table.label.lower() == label.lower() and table.owner != OWNER:
            raise UsageError(f"there is already a table {table.label}.", "Give the mart another name.")


def _mart(
    warehouse: Warehouse, request: Request, before: Mart | None, labels: set[str], may_replace: bool
) -> Mart:
    from rtdw_cli.serving.marts.analysis import analyze

    definition = replace(request.definition, name=before.name) if before else request.definition
    if before and before.definition != definition and not may_replace:
        raise UsageError(
            f"there is already a mart {before.name}, with another definition.", "To build it anew: --replace"
        )
    mart = replace(before, definition=definition) if before else Mart(definition)
    kept = () if may_replace else mart.targets
    targets = tuple(dict.fromkeys([*kept, *(target.address for target in request.targets)]))
    mart = replace(mart, targets=targets, delivered={k: v for k, v in mart.delivered.items() if k in targets})
    if definition.model:
        return mart
    reading = analyze(definition.sql, labels)
    # A mart behind an aggregate must be built first, too.
    behind = {label for label in tables_read(warehouse, reading.tables) if label.startswith(PREFIX)}
    return replace(mart, reading=replace(reading, tables=tuple(sorted({*reading.tables, *behind}))))


def _try_out(warehouse: Warehouse, snapshot: Snapshot, mart: Mart) -> Table:
    """Bind the recipe's SQL, and give the table that it would fill. A model gets no rows to work on."""
    recipe = recipe_of(mart)
    labels = tables_read(warehouse, recipe.reads)
    tables = {name: table for name, table in snapshot.tables.items() if table.label.lower() in labels}
    segments = {name: [] if mart.definition.model else snapshot.segments[name] for name in tables}
    snapshot = snapshot._replace(tables=tables, segments=segments)
    with (
        connect(warehouse.scratch / "spill", tz=mart.definition.tz) as connection,
        views_of(warehouse, connection, snapshot, recipe.reads, view_words(mart)),
    ):
        whole = recipe.compute(Inputs(connection, snapshot, frozen=frozen_points(warehouse.catalog)))
        assert isinstance(whole, Whole)
        table = table_for(mart.definition, connection.sql(whole.sql), whole.key)
    return table._replace(computed_at=snapshot.seq, last_ts=0)

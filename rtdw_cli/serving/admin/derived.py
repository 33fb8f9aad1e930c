"""After an erasure: what was computed from the rows."""

from collections.abc import Collection

from rtdw_cli.errors import Failure
from rtdw_cli.incremental.aggregates.definition import Aggregate
from rtdw_cli.incremental.aggregates.reading import open_views
from rtdw_cli.incremental.aggregates.running import Runner
from rtdw_cli.incremental.trends.series import group_name
from rtdw_cli.serving.admin.backup import is_backup
from rtdw_cli.serving.admin.dependents import aggregates_reading, marts_reading
from rtdw_cli.serving.cache.erasing import remove_objects_reading
from rtdw_cli.serving.marts.running import Runner as MartRunner
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.sweeping.expiring import forget_history
from rtdw_cli.warehouse.sweeping.rewriting import no_sweep


def run_aggregates(warehouse: Warehouse, names: Collection[str]) -> list[Failure]:
    """Bring those that read these tables up to date. One that fails holds up no other."""
    failures = []
    aggregates = aggregates_reading(warehouse.catalog, names)
    runner = Runner(warehouse) if aggregates else None
    for aggregate in aggregates:
        try:
            assert runner
            runner.run(aggregate.name)
        except Failure as failure:
            failures.append(failure)
    return failures


def purge_derived(warehouse: Warehouse, connection: Connection, names: Collection[str]) -> list[Failure]:
    """Each step reads what the ones before it have made. Returns why any could not be done."""
    failures = run_aggregates(warehouse, names)
    aggregates = aggregates_reading(warehouse.catalog, names)
    tables = [table for aggregate in aggregates for table in aggregate.tables]
    if tables:
        with no_sweep(warehouse):
            forget_history(warehouse, connection, tables)
    for aggregate in aggregates if not failures else ():
        _forget_vanished_groups(warehouse, aggregate)
    return failures + rebuild_copies(warehouse, [*names, *tables])


def rebuild_copies(warehouse: Warehouse, names: Collection[str]) -> list[Failure]:
    """Build the marts that read these tables anew, and empty the cache of both."""
    failures: list[Failure] = []
    marts = marts_reading(warehouse, names)

    def note(name: str, outcome: object) -> None:
        if isinstance(outcome, Failure):
            failures.append(outcome)

    if marts:
        # A backup has the live warehouse's targets, which must not be set back to its own past.
        runner = MartRunner(warehouse, delivers=not is_backup(warehouse.catalog))
        runner.run([mart.name for mart in marts], rebuild=True, report=note)
    remove_objects_reading(warehouse, [*names, *(mart.definition.table for mart in marts)])
    return failures


def _forget_vanished_groups(warehouse: Warehouse, aggregate: Aggregate) -> None:
    """A trend's cursor remembers groups by their values."""
    catalog, levels = warehouse.catalog, {level.name for level in aggregate.levels}
    for found in Cursor.all(catalog):
        if found.command != "trend" or (level := found.state["follows"]["level"]) not in levels:
            continue
        view = f"agg.{identifier(level)}"
        with (
            locks.by_name(warehouse.folder / "trend.lock", [found.name]),
            connect(warehouse.scratch / "trend", tz=aggregate.tz) as connection,
            open_views(warehouse, connection, view),
        ):
            rows = connection.sql(f"FROM {view}")
            groups = {name for (name,) in rows.project(group_name(aggregate, rows)).distinct().fetchall()}
            with catalog.transaction():
                cursor = Cursor.read(catalog, found.command, found.name)
                if cursor.seq is not None and not cursor.state["memory"].keys() <= groups:
                    memory = {name: kept for name, kept in cursor.state["memory"].items() if name in groups}
                    moved = cursor.move(catalog, cursor.seq, cursor.state | {"memory": memory})
                    if cursor.is_restored:
                        moved.mark_restored(catalog)

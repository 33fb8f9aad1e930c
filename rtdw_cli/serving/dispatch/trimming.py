"""Keeping a spool small: no one else sweeps it, or removes the changes that every subscription has had."""

from rtdw_cli.serving.dispatch.tables import WRITING, all_tables
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.budget import MEMORY
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.records import CLOSED, REALTIME, Segment, Table
from rtdw_cli.warehouse.sweeping.expiring import expire_versions
from rtdw_cli.warehouse.sweeping.merging import Rewrite
from rtdw_cli.warehouse.sweeping.rewriting import no_load, no_sweep, swap
from rtdw_cli.warehouse.sweeping.sweep import sweep_partition

KIND = ("dispatch", "spool")  # the entry that says "journal" or "mirror"

_WORTH_ROWS = 20_000
_WORTH_BYTES = 8 << 20


def trim(spool: Warehouse) -> None:
    """Nothing of this process may be loading meanwhile."""
    catalog = spool.catalog
    is_journal = catalog.entry(*KIND) == "journal"
    tables = all_tables(catalog).values()
    journals = [each for each in tables if is_journal and each.is_loaded]
    others = [each for each in tables if each not in journals]
    with no_sweep(spool):
        for table in journals:
            _drop_delivered(spool, table.name)
    if _is_worthwhile(
        [each for table in others for each in catalog.segments(table.id) if each.kind == REALTIME]
    ):
        sweep_partition(spool)
    with no_sweep(spool):
        for table in others:
            _expire(spool, table)


def _drop_delivered(spool: Warehouse, name: str) -> None:
    """A journal's rows never change, so whole segments can go."""
    catalog = spool.catalog
    with no_load(spool, name):
        table, upto = catalog.table(name), _delivered(catalog)
        segments = [each for each in catalog.segments(table.id) if each.last_seq <= upto] if table else []
        if table and _is_worthwhile(segments):
            horizon = max(table.horizon, *(each.last_seq for each in segments))
            swap(spool, Rewrite([], segments), table._replace(horizon=horizon, horizon_ts=table.last_ts))
            spool.collect_garbage()
            catalog.shrink()


def _expire(spool: Warehouse, table: Table) -> None:
    catalog = spool.catalog
    upto = _delivered(catalog)
    if any(each.kind == CLOSED and each.last_seq <= upto for each in catalog.segments(table.id)):
        with WRITING, connect(spool.scratch / "trim", MEMORY) as connection:
            expire_versions(spool, connection, table.name, "true", lambda: _delivered(catalog))
        spool.collect_garbage()


def _delivered(catalog: Catalog) -> int:
    """The `_seq` that every cursor has passed."""
    return min((cursor.seq or 0 for cursor in Cursor.all(catalog)), default=0)


def _is_worthwhile(segments: list[Segment]) -> bool:
    rows, size = sum(each.rows for each in segments), sum(each.size for each in segments)
    return rows >= _WORTH_ROWS or size >= _WORTH_BYTES

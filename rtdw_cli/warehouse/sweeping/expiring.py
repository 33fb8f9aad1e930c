"""Removing versions that have ended. Each function runs under `no_sweep`."""

from collections.abc import Callable, Sequence

from rtdw_cli.errors import TryAgain
from rtdw_cli.sql.connection import Connection
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import CLOSED, REALTIME, Frozen, Table
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.sweeping.merging import Rewrite
from rtdw_cli.warehouse.sweeping.rewriting import no_load, rewrite_file, swap, with_erased
from rtdw_cli.warehouse.sweeping.sweep import merge_fully
from rtdw_cli.warehouse.views import seen_at


def expire_versions(
    warehouse: Warehouse, connection: Connection, name: str, is_old: str, needed_after: Callable[[], int]
) -> int:
    """Remove the old versions that no frozen snapshot has, and that ended up to `needed_after()`."""
    catalog = warehouse.catalog

    def frozen() -> tuple[Frozen, ...]:
        return tuple(Frozen(**point) for point in catalog.entries("frozen").values())

    spared, upto = frozen(), needed_after()
    expired = " AND ".join([f"_end_seq <= {upto}", is_old, *(f"NOT ({seen_at(each)})" for each in spared)])
    with warehouse.snapshot(lambda each, _: each == name) as snapshot:
        unmerged = [era.unmerged_versions() for era in _eras(connection, snapshot, name)]
        must_merge = any(
            connection.execute(f"FROM {each} WHERE {expired} LIMIT 1").fetchall() for each in unmerged
        )
    if must_merge:
        merge_fully(warehouse, [name])
    rewrite, count, seq, times = Rewrite(), 0, 0, []
    with warehouse.snapshot(lambda each, _: each == name) as snapshot:
        for era in _eras(connection, snapshot, name):
            for file in era.of_kind(CLOSED):
                ends = f"(SELECT _ord, _end_seq, _end_ts FROM {era.scan([file], CLOSED)} WHERE {expired})"
                [(found, last_seq, last_ts)] = connection.execute(
                    f"SELECT count(*), max(_end_seq), epoch_us(max(_end_ts)) FROM {ends}"
                ).fetchall()
                if found:
                    count, seq = count + found, max(seq, last_seq)
                    times.append(last_ts)
                    kept = f"_ord NOT IN (SELECT _ord FROM {ends})"
                    rewrite_file(warehouse, era, file, rewrite, lambda key: kept)  # noqa: B023 (called at once)

    def check_unchanged() -> None:
        if not set(frozen()) <= set(spared) or needed_after() < seq:
            raise TryAgain(
                f"a snapshot was frozen or a cursor set back meanwhile, so nothing of {name} expired."
            )

    if count:
        with no_load(warehouse, name):
            table = _table(warehouse, name)
            swap(warehouse, rewrite, _with_horizon(table, seq, max(times), spared), check_unchanged)
    return count


def forget_history(warehouse: Warehouse, connection: Connection, names: Sequence[str]) -> None:
    """Remove every version that has ended, whoever may want it: they may tell of erased rows."""
    merge_fully(warehouse, names)
    for name in names:
        while not _forget(warehouse, connection, name):
            pass


def _forget(warehouse: Warehouse, connection: Connection, name: str) -> bool:
    with no_load(warehouse, name), warehouse.snapshot(lambda each, _: each == name) as snapshot:
        if name not in snapshot.tables:
            return True
        table, rewrite = snapshot.tables[name], Rewrite()
        for era in _eras(connection, snapshot, name):
            for file in era.of_kind(REALTIME):
                if file[0].first_seq <= table.swept_seq:  # folded together with changes that were swept
                    rewrite_file(warehouse, era, file, rewrite)
            for segment, _ in era.of_kind(CLOSED):
                rewrite.removed.append(segment)
                table = with_erased(table, segment.first_seq, segment.last_seq)
        return swap(warehouse, rewrite, table)


def _with_horizon(table: Table, seq: int, ts: int, frozen: Sequence[Frozen]) -> Table:
    return table._replace(
        horizon=max(table.horizon, seq),
        horizon_ts=ts if table.horizon_ts is None else max(table.horizon_ts, ts),
        spared=tuple(filter(table.reaches, frozen)),
    )


def _eras(connection: Connection, snapshot: Snapshot, name: str) -> list[Era]:
    return Era.all(connection, snapshot.tables[name], snapshot.files(name))


def _table(warehouse: Warehouse, name: str) -> Table:
    table = warehouse.catalog.table(name)
    assert table  # dropping one waits for `no_sweep`
    return table

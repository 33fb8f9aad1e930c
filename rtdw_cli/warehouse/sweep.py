"""Sweeping: the real-time partition of every table into the static one, at one `_seq`."""

import time
from collections.abc import Collection
from typing import NamedTuple

from rtdw_cli.errors import TryAgain
from rtdw_cli.progress import Report, unreported
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse import locks, past
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.merging import WORTH_MERGING, EraSweep, Rewrite
from rtdw_cli.warehouse.records import DELTA, REALTIME

_MEMORY = "550MB"


class Swept(NamedTuple):
    seq: int
    changes: int


def sweep_partition(
    warehouse: Warehouse,
    freeze: str | None = None,
    as_of: str | None = None,
    tz: str = "UTC",
    report: Report = unreported,
) -> Swept | None:
    """None if another sweep is under way: runs from cron should not pile up behind it."""
    catalog = warehouse.catalog
    if freeze is not None:
        with connect(warehouse.scratch, tz=tz) as connection:
            seq = catalog.seq
            past.freeze(
                catalog, connection, freeze, past.resolve(catalog, connection, as_of or str(seq), seq)
            )
    with locks.exclusive(warehouse.folder / "static", wait=False) as alone:
        if not alone:
            return None
        warehouse.collect_garbage()  # first, in case the disk is full of it
        swept = _sweep(warehouse, report)
        warehouse.collect_garbage()
        catalog.shrink()
        return swept


def merge_fully(warehouse: Warehouse, names: Collection[str]) -> None:
    """With other sweeps kept out, sweep just these tables, so that each ended version is in a closed file."""
    _sweep(warehouse, unreported, names)


def _sweep(warehouse: Warehouse, report: Report, fully: Collection[str] | None = None) -> Swept:
    catalog = warehouse.catalog
    due, worth = ([REALTIME], WORTH_MERGING) if fully is None else ([REALTIME, DELTA], 0)
    with (
        warehouse.snapshot(lambda name, _: fully is None or name in fully) as snapshot,
        connect(warehouse.scratch / "spill", _MEMORY) as connection,
    ):
        eras = [
            era
            for name, table in snapshot.tables.items()
            for era in Era.all(connection, table, snapshot.files(name))
            if era.of_kind(*due)
        ]
        sizes = [sum(segment.rows for segment, _ in era.of_kind(REALTIME)) for era in eras]
        rewrites: list[Rewrite] = []
        for index, era in enumerate(eras):
            done, limit = sum(sizes[:index]), sum(sizes[: index + 1])

            def advance(rows: int, name: str = era.table.name, limit: int = limit) -> None:
                nonlocal done
                done = min(done + rows, limit - 1)
                report(name, done, sum(sizes))

            advance(0)
            rewrites.append(EraSweep(warehouse, era, advance, worth).run())
        removed = [segment for rewrite in rewrites for segment in rewrite.removed]
        with catalog.transaction():
            if not catalog.has_segments(removed):
                raise TryAgain("the static partition was changed during the sweep, which was abandoned.")
            catalog.remove_segments(removed)
            warehouse.publish(written for rewrite in rewrites for written in rewrite.added)
            for table_id in {era.table.id for era in eras}:
                catalog.mark_swept(table_id, snapshot.seq)
            if fully is None:
                catalog.put_entry("sweep", "last", {"seq": snapshot.seq, "at": time.time()})
    return Swept(snapshot.seq, sum(sizes))

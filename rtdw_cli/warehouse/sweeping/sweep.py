"""Sweeping: the real-time partition of every table into the static one, at one `_seq`."""

import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from rtdw_cli.errors import TryAgain
from rtdw_cli.interrupts import RUNNING
from rtdw_cli.progress import Report, unreported
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse import locks, past
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import DELTA, REALTIME
from rtdw_cli.warehouse.sweeping.merging import WORTH_MERGING, EraSweep, Rewrite

_MEMORY = "550MB"
_SMALL_BYTES = 4 << 20
_SIDE_BY_SIDE = 3  # one waits for the disk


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
    with ExitStack() as stack:
        snapshot = stack.enter_context(warehouse.snapshot(lambda name, _: fully is None or name in fully))
        # An idle sweep needs no DuckDB.
        connection = cache(lambda: stack.enter_context(connect(warehouse.scratch / "spill", _MEMORY)))
        eras = [
            era
            for name, table in snapshot.tables.items()
            if any(segment.kind in due for segment in snapshot.segments[name])
            for era in Era.all(connection(), table, snapshot.files(name))
            if era.of_kind(*due)
        ]
        rewrites = _sweep_eras(warehouse, eras, worth, report)
        removed = [segment for rewrite in rewrites for segment in rewrite.removed]
        added = warehouse.seal_all([written for rewrite in rewrites for written in rewrite.added])
        with catalog.transaction():
            if not catalog.has_segments(removed):
                raise TryAgain("the static partition was changed during the sweep, which was abandoned.")
            catalog.remove_segments(removed)
            warehouse.publish(added)
            for table_id in {era.table.id for era in eras}:
                catalog.mark_swept(table_id, snapshot.seq)
            if fully is None:
                catalog.put_entry("sweep", "last", {"seq": snapshot.seq, "at": time.time()})
    return Swept(snapshot.seq, sum(map(_changes, eras)))


def _sweep_eras(warehouse: Warehouse, eras: list[Era], worth: float, report: Report) -> list[Rewrite]:
    """A large era keeps DuckDB's threads and memory busy alone. Small ones go side by side."""
    done, total = 0, sum(map(_changes, eras))

    def sweep(era: Era) -> Rewrite:
        def advance(rows: int) -> None:
            nonlocal done
            done += rows
            report(era.table.name, min(done, total - 1), total)

        advance(0)
        with era.connection.cursor() as own:
            RUNNING.add(own)
            return EraSweep(warehouse, replace(era, connection=own), advance, worth).run()

    with ThreadPoolExecutor(_SIDE_BY_SIDE) as threads:
        rewrites = list(threads.map(sweep, filter(_is_small, eras)))
    return rewrites + [sweep(era) for era in eras if not _is_small(era)]


def _changes(era: Era) -> int:
    return sum(segment.rows for segment, _ in era.of_kind(REALTIME))


def _is_small(era: Era) -> bool:
    return sum(segment.size for segment, _ in era.files) < _SMALL_BYTES

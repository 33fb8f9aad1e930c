"""The state of a warehouse at one moment, nearly all of it from the catalog, so that looking is cheap."""

import shutil
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.loading import holds
from rtdw_cli.warehouse.records import (
    BASE,
    CLOSED,
    DELTA,
    HELD,
    REALTIME,
    REJECTS,
    Segment,
    SourceRecord,
    Table,
)

_PARTITIONS = {"realtime": (REALTIME,), "static": (BASE, DELTA), "history": (CLOSED,)}


class Overview(NamedTuple):
    folder: str
    seq: int
    bytes: int
    free_bytes: int
    rejects: int | None
    last_sweep_seq: int | None
    last_sweep_at: float | None  # every `_at` is in Unix seconds


class SourceStatus(NamedTuple):
    name: str
    position: str | None
    lag_seconds: float | None  # the age of the newest thing that is known of the source
    heartbeat_at: float | None  # when its last commit line was stored, with rows or without
    held_bytes: int | None  # of its log, kept for us
    held_rows: int | None
    gauges: dict[str, float]  # whatever else it reports
    snapshot_rows: int | None = None  # saved, of an unfinished snapshot
    snapshot_tables: tuple[str, ...] | None = None  # that it has begun
    snapshot_saved_at: float | None = None


class TableStatus(NamedTuple):
    name: str
    source: str | None
    last_seq: int
    changes: int
    realtime_rows: int
    realtime_bytes: int
    static_rows: int
    static_bytes: int
    history_rows: int
    history_bytes: int


class CursorStatus(NamedTuple):
    command: str
    name: str
    seq: int
    behind: int  # in commits
    moved_at: float | None


class Status(NamedTuple):
    at: float
    warehouse: Overview
    sources: list[SourceStatus]
    tables: list[TableStatus]
    cursors: list[CursorStatus]


class Monitor:
    def __init__(self, warehouse: Warehouse, sources: Sequence[str] = ()) -> None:
        """No `sources` means all."""
        self._warehouse = warehouse
        self._sources = sources
        self._rejects = (0, 0)  # the table's last _seq, and its rows then

    def read(self, count_rejects: bool = True) -> Status:
        """Rejects alone are counted from data files, which can't be done while some are missing."""
        catalog, folder = self._warehouse.catalog, self._warehouse.folder
        with catalog.transaction(writing=False):
            seq, sweep = catalog.seq, catalog.entry("sweep", "last") or {}
            tables = {name: table for name in catalog.labels() if (table := catalog.table(name))}
            sizes = [_table_status(table, catalog.segments(table.id)) for table in tables.values()]
            names = catalog.entries("source") | catalog.entries(HELD)
            sources = [(catalog.source(name), holds.unfinished(catalog, name)) for name in names]
            cursors = Cursor.all(catalog)
        now = time.time()
        # An aggregate's own commit does not put its cursor behind.
        loaded = max((table.last_seq for table in tables.values() if not table.is_derived), default=0)
        return Status(
            now,
            Overview(
                str(folder),
                seq,
                sum(each.realtime_bytes + each.static_bytes + each.history_bytes for each in sizes),
                shutil.disk_usage(folder).free,
                self._count_rejects(tables.get(REJECTS)) if count_rejects else None,
                sweep.get("seq"),
                sweep.get("at"),
            ),
            [
                _source_status(source, snapshot, now)
                for source, snapshot in sources
                if not self._sources or source.name in self._sources
            ],
            sorted(size for name, size in zip(tables, sizes, strict=True) if name != REJECTS),
            [
                CursorStatus(
                    each.command, each.name, each.seq or 0, max(loaded - (each.seq or 0), 0), each.moved_at
                )
                for each in cursors
            ],
        )

    def _count_rejects(self, table: Table | None) -> int:
        if table is None:
            return 0
        if table.last_seq != self._rejects[0]:
            from rtdw_cli.warehouse.query import run_query

            counts: list[int] = []
            run_query(
                self._warehouse,
                "SELECT count(*) FROM rejects",
                lambda result: counts.extend(result.fetchall()[0]),
            )
            self._rejects = table.last_seq, counts[0]
        return self._rejects[1]


def _table_status(table: Table, segments: list[Segment]) -> TableStatus:
    sizes = {}
    for partition, kinds in _PARTITIONS.items():
        own = [segment for segment in segments if segment.kind in kinds]
        sizes[f"{partition}_rows"] = sum(segment.rows for segment in own)
        sizes[f"{partition}_bytes"] = sum(segment.size for segment in own)
    return TableStatus(table.label, table.owner, table.last_seq, table.changes, **sizes)


def _source_status(source: SourceRecord, snapshot: holds.Unfinished | None, now: float) -> SourceStatus:
    gauges = dict(source.gauges)
    held_bytes, held_rows = (
        int(gauges.pop(name)) if name in gauges else None for name in ("held_bytes", "held_rows")
    )
    lag = None
    if source.stored_at is not None:
        sent = _seconds(source.source_ts)
        # Nothing is newer than its arrival, however fast the source's clock is.
        newest = (
            source.stored_at if sent is None else min(sent - gauges.get("clock_offset", 0), source.stored_at)
        )
        lag = round(max(now - newest, 0), 3)
    saved = (snapshot.rows, tuple(snapshot.shapes), snapshot.kept_at) if snapshot else (None, None, None)
    return SourceStatus(
        source.name, source.position, lag, source.stored_at, held_bytes, held_rows, gauges, *saved
    )


def _seconds(text: str | None) -> float | None:
    try:
        moment = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

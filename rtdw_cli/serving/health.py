"""What is wrong with a warehouse, in one line for each problem."""

from collections.abc import Iterator
from typing import NamedTuple

from rtdw_cli.amounts import short_count, short_size, short_time
from rtdw_cli.serving.status import SourceStatus, Status
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.integrity import fault_in

_LONGEST_SILENCE = 6 * 3_600  # of a source that keeps its log for us
_LEAST_FREE_BYTES = 500_000_000
_MOST_UNSWEPT_ROWS = 10_000_000
_LONGEST_UNSWEPT = 86_400


class Limits(NamedTuple):
    lag: float | None  # in seconds
    cursor_lag: float | None
    held_bytes: int
    sources: tuple[str, ...]  # that must exist


def problems(status: Status, limits: Limits) -> Iterator[str]:
    for name in sorted(set(limits.sources) - {source.name for source in status.sources}):
        yield f"source {name}: it has never been loaded."
    for source in status.sources:
        yield from (f"source {source.name}: {each}" for each in _of_source(source, limits, status.at))
    for cursor in status.cursors:
        idle = status.at - (cursor.moved_at or status.at)
        if cursor.behind and limits.cursor_lag is not None and idle > limits.cursor_lag:
            yield (
                f"cursor {cursor.command}:{cursor.name}: {cursor.behind:,} behind, and still for "
                f"{short_time(idle)}; run rtdw-{cursor.command}."
            )
    overview = status.warehouse
    if overview.rejects:
        yield f"rejects: {overview.rejects:,} kept aside; to see why: rtdw-query 'from rejects'"
    unswept = sum(table.realtime_rows for table in status.tables)
    if unswept > _MOST_UNSWEPT_ROWS and status.at - (overview.last_sweep_at or 0) > _LONGEST_UNSWEPT:
        yield f"sweep: none in the last day, and {short_count(unswept)} rows wait; run rtdw-sweep."
    if overview.free_bytes < _LEAST_FREE_BYTES:
        yield f"disk: only {short_size(overview.free_bytes)} is free for {overview.folder}."


def damaged_files(warehouse: Warehouse) -> list[str]:
    """Files that are gone or cut short. Their contents are not read, so this suits a frequent check."""
    with locks.pinned(warehouse.folder / "pins"):
        return [
            f"file {path}: {fault}; for the way back, run rtdw-admin check."
            for segment in warehouse.catalog.all_segments()
            if segment.file
            and (fault := fault_in(path := warehouse.folder / segment.file, segment, by_size=True))
        ]


def _of_source(source: SourceStatus, limits: Limits, now: float) -> Iterator[str]:
    if (stopped := now - (source.snapshot_saved_at or now)) > _LONGEST_SILENCE:
        yield f"its snapshot stopped {short_time(stopped)} ago, unfinished; run its pipeline again to resume."
        return
    if source.lag_seconds is None or source.heartbeat_at is None:
        if limits.lag is not None:
            yield "its first load has not finished."
        return
    silence = now - source.heartbeat_at
    if limits.lag is not None:
        if source.lag_seconds > limits.lag:
            yield (
                f"lag is {short_time(source.lag_seconds)}, over {short_time(limits.lag)}; "
                f"last heartbeat {short_time(silence)} ago."
            )
    elif silence > _LONGEST_SILENCE and (source.held_bytes, source.held_rows) != (None, None):
        yield f"no heartbeat for {short_time(silence)}, while it keeps its log; capture it, or --drop it."
    if (source.held_bytes or 0) > limits.held_bytes:
        yield f"holds back {short_size(source.held_bytes or 0)} of log, over {short_size(limits.held_bytes)}."

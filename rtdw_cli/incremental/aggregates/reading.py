"""Snapshots in which `agg.NAME` includes the changes since the last run."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from rtdw_cli.incremental.aggregates.definition import BUCKET, GROUP, KIND, Aggregate, Level, from_entry
from rtdw_cli.incremental.aggregates.grains import MICROSECONDS, Grain
from rtdw_cli.incremental.aggregates.refresh import Refresh
from rtdw_cli.incremental.core import state
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, union
from rtdw_cli.warehouse import past
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.records import Frozen
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import create_views, mentioned_in

TO_DATE = "_to_date"
Held = tuple[Aggregate, Cursor]


class Reading(NamedTuple):
    snapshot: Snapshot
    held: list[Held]
    named: list[str]  # the levels that the SQL reads


@contextmanager
def snapshot_with(
    warehouse: Warehouse,
    chosen: Callable[[Aggregate], bool],
    wanted: Callable[[str, str], bool] = lambda name, label: False,
) -> Iterator[tuple[Snapshot, list[Held]]]:
    """The wanted tables and all that the chosen aggregates need, with their cursors at that moment."""

    def read() -> list[Held]:
        with warehouse.catalog.transaction(writing=False):
            entries: dict[str, Any] = warehouse.catalog.entries(KIND)
            aggregates = filter(chosen, map(from_entry, entries.values()))
            return [(each, each.cursor(warehouse.catalog)) for each in aggregates]

    while True:
        held = read()
        needed = {
            name for each, _ in held for name in (*each.tables, *(t.name for t in each.inputs.values()))
        }
        with warehouse.snapshot(lambda name, label: name in needed or wanted(name, label)) as snapshot:  # noqa: B023
            if read() == held:  # else a run has just committed
                yield snapshot, held
                return


@contextmanager
def open_views(
    warehouse: Warehouse,
    connection: Connection,
    sql: str,
    as_of: str | None = None,
    now: int | None = None,
    also: Sequence[str] = (),
) -> Iterator[Reading]:
    """Create the views that the SQL may read, as `create_views` does, but with aggregates that are not stale.

    `now` is in microseconds, and decides which buckets are open. `also` names more aggregates to hold.
    """
    mentioned, is_read = mentioned_in(sql), partial(_is_read, _words(sql))

    def chosen(aggregate: Aggregate) -> bool:
        return aggregate.name in also or any(map(is_read, aggregate.levels))

    with snapshot_with(warehouse, chosen, mentioned) as (snapshot, held):
        point = None if as_of is None else past.resolve(warehouse.catalog, connection, as_of, snapshot.seq)
        visible = {name: table for name, table in snapshot.tables.items() if mentioned(name, table.label)}
        create_views(connection, snapshot._replace(tables=visible), sql, point)
        instant = f"make_timestamptz({_now(point) if now is None else now})"
        for aggregate, cursor in held:
            if not any(map(is_read, aggregate.levels)):
                continue
            refresh = Refresh(connection, snapshot, aggregate, cursor, warehouse.temporary / "plan", point)
            for level in refresh.aggregate.levels:
                if is_read(level, [""]):
                    _create_view(refresh, level, level.name, refresh.results(level), instant)
                if level.grain and is_read(level, [TO_DATE]):
                    rows = _to_date(refresh, level, level.grain, instant)
                    _create_view(refresh, level, level.name + TO_DATE, rows, instant)
        named = [level.name for aggregate, _ in held for level in aggregate.levels if is_read(level)]
        yield Reading(snapshot, held, named)


def tables_behind(warehouse: Warehouse, sql: str) -> set[str]:
    """The tables whose changes reach the SQL through the aggregates that it reads."""
    words = _words(sql)
    aggregates = map(from_entry, warehouse.catalog.entries(KIND).values() if words else ())
    return {
        table.name
        for aggregate in aggregates
        if any(_is_read(words, level) for level in aggregate.levels)
        for table in aggregate.inputs.values()
    }


def _words(sql: str) -> set[str]:
    """Those that may name an aggregate."""
    words = set(re.findall(r"\w+", sql.lower()))
    return words if "agg" in words else set()


def _is_read(words: set[str], level: Level, suffixes: Sequence[str] = ("", TO_DATE)) -> bool:
    return any(level.name.lower() + suffix in words for suffix in suffixes)


def _now(point: Frozen | None) -> int:
    return point.time if point and point.time is not None else time.time_ns() // 1000


def _create_view(refresh: Refresh, level: Level, name: str, rows: str, instant: str) -> None:
    fields = list(map(identifier, level.result_columns))
    if level.grain:
        calendar = refresh.aggregate.calendar
        current = calendar.bucket(level.grain, calendar.from_instant(instant))
        fields.insert(1, f"coalesce(bucket >= {current}, false) AS is_open")
    view = f"agg.{identifier(name)}"
    refresh.connection.execute(f"""
        CREATE SCHEMA IF NOT EXISTS agg;
        CREATE OR REPLACE VIEW {view} AS SELECT {", ".join(fields)} FROM {rows};
        CREATE OR REPLACE VIEW main.{identifier(f"agg.{name}")} AS FROM {view}
    """)


def _to_date(refresh: Refresh, level: Level, grain: Grain, instant: str) -> str:
    """Each bucket only as far as the open one has come: whole finer buckets, and the rest from the detail."""
    aggregate, plan = refresh.aggregate, level.plan
    calendar, time_ = aggregate.calendar, aggregate.time.sql
    so_far = calendar.elapsed(grain, calendar.from_instant(instant))
    in_time = f"{calendar.elapsed(grain, time_)} <= {so_far}"
    finer = refresh.finer(level)
    with refresh.in_zone():
        if finer is None or finer.grain is None:
            groups = state.from_scratch(plan, refresh.detail, [in_time])
        else:
            below, width = refresh.state(finer), finer.grain.seconds * MICROSECONDS
            whole = f"{calendar.elapsed(grain, BUCKET)} + {width} <= {so_far}"
            cut = f"(FROM {below} WHERE {calendar.elapsed(grain, BUCKET)} <= {so_far} AND NOT ({whole}))"
            rest = state.from_scratch(
                finer.plan, refresh.detail, [refresh.near(finer.grain, cut, time_), in_time]
            )
            pieces = union(
                [f"SELECT * EXCLUDE ({GROUP}) FROM {below} WHERE {whole}", f"FROM {rest} WHERE NOT ({whole})"]
            )
            groups = state.rolled_up(
                plan, pieces, [calendar.holding(grain, finer.grain, BUCKET), *plan.key_names[1:]]
            )
        return refresh.keep(f"{level.name} to date", state.result(plan, groups))

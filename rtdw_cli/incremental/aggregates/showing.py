"""An aggregate's latest buckets, for a person to look at."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import duckdb

from rtdw_cli.errors import UsageError
from rtdw_cli.incremental.aggregates.definition import Aggregate, Level
from rtdw_cli.incremental.aggregates.reading import TO_DATE, open_views
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.past import instant
from rtdw_cli.warehouse.query import explain


class Series(NamedTuple):
    measure: str
    times: list[float]
    labels: list[str]  # of the times
    lines: dict[str, list[float | None]]  # by group
    groups: int  # in all


class Showing:
    def __init__(self, connection: Connection, aggregate: Aggregate, level: Level) -> None:
        self._connection = connection
        self._aggregate = aggregate
        self._level = level

    def rows(self, buckets: int | None = None) -> duckdb.DuckDBPyRelation:
        where = f"WHERE bucket IN (SELECT DISTINCT bucket FROM shown ORDER BY 1 DESC LIMIT {buckets})"
        return self._connection.sql(
            f"FROM shown {where if buckets and self._level.grain else ''} ORDER BY ALL"
        )

    def series(self, name: str | None, most: int) -> Series | None:
        """One measure over time, for the groups in which it is largest. None if there is nothing to draw."""
        aggregate, grain = self._aggregate, self._level.grain
        measure = aggregate.numeric_measure(name)
        if measure is None or grain is None:
            return None
        texts = [f"coalesce(CAST({identifier(each)} AS VARCHAR), 'NULL')" for each in aggregate.group_columns]
        group = f"concat_ws(', ', {', '.join(texts)})" if texts else literal(measure.name)
        points = f"""(
            SELECT {group} AS name, epoch_us(bucket) AS "at",
                epoch_us({aggregate.calendar.end(grain, "bucket")}) AS until,
                strftime(bucket, '{"%Y-%m-%d" if grain.seconds >= 86400 else "%Y-%m-%d %H:%M"}')
                    || if(is_open, ' (open)', '') AS label,
                CAST({identifier(measure.name)} AS DOUBLE) AS value
            FROM shown WHERE isfinite(bucket)
        )"""
        execute = self._connection.execute
        names = execute(
            f"SELECT name FROM {points} GROUP BY name ORDER BY sum(abs(value)) DESC, name"
        ).fetchall()
        buckets = execute(f'SELECT DISTINCT "at", until, label FROM {points} ORDER BY 1').fetchall()
        if not buckets:
            return None
        drawn = [each for (each,) in names[:most]]
        found = execute(
            f'SELECT name, "at", value FROM {points} WHERE name IN ({", ".join(map(literal, drawn))})'
        )
        values = {(each, at): value for each, at, value in found.fetchall()}
        labels = {at: label for at, _, label in buckets}
        # The first and last bucket of each stretch with no rows, so that no line is drawn straight over it.
        for (at, until, _), (following, _, _) in pairwise(buckets):
            if until < following:
                labels |= {until: "", max(until, following - (until - at)): ""}
        times, absent = sorted(labels), None if measure.kind == "other" else 0.0
        lines = {each: [values.get((each, at), absent) for at in times] for each in drawn}
        return Series(measure.name, times, [labels[at] for at in times], lines, len(names))


@contextmanager
def showing(
    warehouse: Warehouse, aggregate: Aggregate, level: Level, last: int, to_date: bool, at: str | None
) -> Iterator[Showing]:
    """The `last` buckets, up to the one that holds `at`, which stands for the present."""
    if level.grain is None and (to_date or at):
        raise UsageError(f"{aggregate.name} has no time, which --to-date and --at need.")
    view = f"agg.{identifier(level.name + TO_DATE * to_date)}"
    try:
        with connect(warehouse.temporary / "spill", tz=aggregate.tz) as connection:
            now, rows = None, f"FROM {view}"
            if at is not None:
                now = instant(connection, at, "--at")
                rows += f" WHERE bucket <= {aggregate.calendar.from_instant(f'make_timestamptz({now})')}"
            if level.grain:
                rows += f" QUALIFY dense_rank() OVER (ORDER BY bucket DESC) <= {last}"
            with open_views(warehouse, connection, view, now=now):
                connection.execute(f"CREATE TEMP TABLE shown AS {rows}")
            yield Showing(connection, aggregate, level)
    except duckdb.Error as error:
        raise explain(warehouse, error) from error

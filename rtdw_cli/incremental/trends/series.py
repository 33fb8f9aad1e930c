"""One measure of a level, as matrices with a row for each bucket and a column for each group."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import duckdb
import numpy as np

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.incremental.aggregates.definition import Aggregate, Level, Measure
from rtdw_cli.incremental.trends.timeline import Flags, Floats, Stretch, listed
from rtdw_cli.sql import spelling
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal

MOST_GROUPS = 50_000
_CELLS = 1_000_000  # of one matrix


class Matrix(NamedTuple):
    groups: list[str]  # each as a JSON object of its columns
    values: Floats  # NaN where nothing is known
    empty: Floats  # 1 where a bucket has no row, 0 where it has; NaN before the group's first


def group_name(aggregate: Aggregate, rows: duckdb.DuckDBPyRelation) -> str:
    """SQL for the JSON object that a group of these rows goes by."""
    types = dict(zip(rows.columns, rows.types, strict=True))
    columns = aggregate.group_columns
    return spelling.json_object([(each, spelling.as_json(identifier(each), types[each])) for each in columns])


class Series:
    """Copies what is needed of a view, so that the snapshot need not stay open."""

    def __init__(
        self, connection: Connection, aggregate: Aggregate, level: Level, measure: Measure, where: str | None
    ) -> None:
        self._connection = connection
        self._adds_up = measure.kind != "other"
        view = f"agg.{identifier(level.name)}"
        rows = connection.sql(f"FROM {view} WHERE NOT is_open AND isfinite(bucket)")
        columns = aggregate.group_columns
        if where is not None:
            # A condition on a measure would make gaps, and they would be taken for silence.
            if not columns:
                raise UsageError(f"--where chooses groups, and {aggregate.name} has none.")
            rows.project(", ".join(map(identifier, columns))).filter(where).limit(0).fetchall()
            rows = rows.filter(where)
        group = group_name(aggregate, rows)
        connection.execute("DROP TABLE IF EXISTS trend_points")
        rows.project(
            f"{group} AS name, epoch_us(bucket) AS start, CAST({identifier(measure.name)} AS DOUBLE) AS value"
        ).create("trend_points")
        self._name = aggregate.name
        self.first = self._time("SELECT min(start) FROM trend_points")

    def latest(self, before: int) -> int | None:
        """The last bucket with a row."""
        return self._time(f"SELECT max(start) FROM trend_points WHERE start < {before}")

    def earliest(self, since: int) -> int | None:
        return self._time(f"SELECT min(start) FROM trend_points WHERE start >= {since}")

    def matrices(self, stretch: Stretch, also: Iterable[str] = ()) -> Iterator[Matrix]:
        """A share at a time of the groups that have rows in the loaded buckets, and of those in `also`."""
        execute = self._connection.execute
        execute(f"""
            CREATE OR REPLACE TEMP TABLE trend_loaded AS
                SELECT name, place, value FROM trend_points JOIN {listed(stretch.loaded)} USING (start);
            CREATE OR REPLACE TEMP TABLE trend_groups AS
                SELECT name, row_number() OVER (ORDER BY name) - 1 AS number, coalesce(born, 0) AS born
                FROM (
                    SELECT name FROM trend_loaded
                    UNION SELECT nullif(unnest(string_split({literal(chr(10).join(also))}, chr(10))), '')
                )
                LEFT JOIN (SELECT name, min(start) AS born FROM trend_points GROUP BY name) USING (name)
                WHERE name IS NOT NULL
        """)
        groups = execute("SELECT name, born FROM trend_groups ORDER BY number").fetchnumpy()
        names: list[str] = groups["name"].tolist()
        if len(names) > MOST_GROUPS:
            raise Failure(
                f"{self._name} has {len(names):,} groups, and at most {MOST_GROUPS:,} can be followed.",
                "Choose some with --where, or follow a coarser aggregate.",
            )
        share = max(_CELLS // len(stretch.loaded), 1)
        for first in range(0, len(names), share):
            some = slice(first, first + share)
            exists = (stretch.loaded[:, None] >= groups["born"][some]) & np.isfinite(stretch.lengths)[:, None]
            yield self._matrix(names[some], first, exists)

    def _matrix(self, names: list[str], first: int, exists: Flags) -> Matrix:
        found = self._connection.execute(f"""
            SELECT place, number - {first} AS number, if(isfinite(value), value, 'NaN') AS value
            FROM trend_loaded JOIN trend_groups USING (name)
            WHERE trend_groups.number BETWEEN {first} AND {first + len(names) - 1}
        """).fetchnumpy()
        shape, cells = (len(exists) + 1, len(names)), (found["place"], found["number"])
        values, empty = np.full(shape, 0.0 if self._adds_up else np.nan), np.ones(shape)
        values[cells], empty[cells] = found["value"], 0
        if np.count_nonzero(empty == 0) < len(found["value"]):
            raise Failure(
                f"{self._name} has groups that its columns don't tell apart.",
                "Define it again, and select all that it groups by.",
            )
        unknown = np.vstack([~exists, np.ones(len(names), bool)])
        values[unknown] = empty[unknown] = np.nan
        return Matrix(names, values, empty)

    def _time(self, sql: str) -> int | None:
        time: int | None = self._connection.execute(sql).fetchall()[0][0]
        return time

"""An aggregate at a snapshot: what is stored, and what the changes since then do to it. Nothing is committed.

A run stores the difference, and a query lays it over what is stored, so the two can't disagree.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import duckdb
from msgspec.structs import replace

from rtdw_cli.errors import Failure
from rtdw_cli.incremental.aggregates.definition import BUCKET, GROUP, Aggregate, InputTable, Level
from rtdw_cli.incremental.aggregates.grains import Grain
from rtdw_cli.incremental.core import delta, state
from rtdw_cli.incremental.core.delta import Input, Inputs
from rtdw_cli.incremental.core.plan import Method
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.warehouse.complaints import in_users_terms
from rtdw_cli.warehouse.following.changes import ChangeLog
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.lost_rows import may_have_expired
from rtdw_cli.warehouse.records import Frozen, Table
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import TableViews

WORK = "rtdw_work"  # the schema of working tables
_MANY_CHANGES = 200_000
_WORTH_STARTING_AFRESH = 1 / 3
_BAD_VALUE = (duckdb.ConversionException, duckdb.OutOfRangeException, duckdb.InvalidInputException)


class Touched(NamedTuple):
    """Working tables for the groups of a level that may have changed. All three have a `_group`."""

    old: str
    new: str  # the state of those that have rows
    results: str


class Refresh:
    def __init__(
        self,
        connection: Connection,
        snapshot: Snapshot,
        aggregate: Aggregate,
        cursor: Cursor,
        spill: Path,
        as_of: Frozen | None = None,
        all_levels: bool = False,
    ) -> None:
        """Without a `cursor.seq`, or in the past, everything is computed from the detail.

        If `all_levels` will be asked for, each is made from the finer one. One alone is quicker without.
        """
        self.connection = connection
        self.snapshot = snapshot
        self.cursor = cursor
        self.aggregate = _replanned(snapshot, aggregate, spill)
        self._as_of = as_of
        self._inputs = [snapshot.tables[each.name] for each in self.aggregate.inputs.values()]
        # Once rows have expired, what is stored is the only record of them.
        self.expiries = [seq for table in self._inputs for seq in table.expiries if seq <= self._upto]
        self.afresh = cursor.seq is None or self._starts_afresh(cursor.seq, aggregate)
        self._all_levels = all_levels
        self._touched: dict[str, Touched | None] = {}
        self._suffix = ""  # of its working tables' names

    @property
    def change_counts(self) -> dict[str, int]:
        """For the cursor to keep."""
        return {each.name: self.snapshot.tables[each.name].changes for each in self.aggregate.inputs.values()}

    def is_behind_by(self, share: float) -> bool:
        """Whether the changes since the last run are many, and over a share of all that a table has had."""
        seen = self.cursor.state or {}
        return any(
            count - seen.get(name, 0) > max(_MANY_CHANGES, count * share)
            for name, count in self.change_counts.items()
        )

    def only_for(self, parts: Collection[str]) -> "Refresh":
        """The same, less the results, and any other part of the state that might need its group's rows."""
        plan = self.aggregate.plan
        kept = tuple(part for part in plan.parts if part.name in parts or part.method == Method.WEIGHTS)
        if kept == plan.parts:
            return self
        narrow = copy(self)
        narrow.aggregate = replace(self.aggregate, plan=replace(plan, parts=kept, outputs=(), having=None))
        narrow._touched, narrow._suffix = {}, "".join(["-", *(part.name for part in kept)])
        return narrow

    def state(self, level: Level) -> str:
        touched = self.touched(level)
        return self._overlaid(level.state_table, level.plan.state_columns, touched, touched and touched.new)

    def results(self, level: Level) -> str:
        touched = self.touched(level)
        return self._overlaid(level.result_table, level.result_columns, touched, touched and touched.results)

    def touched(self, level: Level) -> Touched | None:
        """None if nothing has changed. If `afresh`, `new` is all there is, and `old` is empty."""
        with self.in_zone():
            try:
                return self._level_or_afresh(level)
            except _BAD_VALUE as error:  # the SQL that DuckDB quotes is ours, which would only mislead
                name, reason = self.aggregate.name, in_users_terms(str(error).splitlines()[0], self._inputs)
                raise Failure(
                    f"the aggregate {name} can't be computed: {reason}",
                    f"Correct the row, or give {name} new SQL with rtdw-agg add --replace.",
                ) from error

    def finer(self, level: Level) -> Level | None:
        """The coarsest level that this one can be made from."""
        finer = [
            each
            for each in self.aggregate.levels
            if each.grain and level.grain and each.grain < level.grain and each.grain.divides(level.grain)
        ]
        return finer[-1] if finer and level.plan.rolls_up else None

    @cached_property
    def detail(self) -> Inputs:
        return {
            label: Input(f"({TableViews(self.connection, self.snapshot, table.name, self._as_of).image()})")
            for label, table in self.aggregate.inputs.items()
        }

    def keep(self, name: str, relation: str) -> str:
        table = f"{WORK}.{identifier(name + self._suffix)}"
        self.connection.execute(
            f"CREATE SCHEMA IF NOT EXISTS {WORK}; CREATE OR REPLACE TABLE {table} AS FROM {relation}"
        )
        return table

    def near(self, grain: Grain | None, groups: str, time: str) -> str:
        """A condition on a time that holds at least in the buckets of these groups."""
        if grain is None:
            return "true"
        starts = self.connection.execute(f"SELECT DISTINCT epoch_us({BUCKET}) FROM {groups}").fetchall()
        return self.aggregate.calendar.near(grain, [start for (start,) in starts], time)

    @contextmanager
    def in_zone(self) -> Iterator[None]:
        """An aggregate's SQL means the same whatever the zone of the query that reads it."""
        [(was,)] = self.connection.execute("SELECT current_setting('TimeZone')").fetchall()
        self.connection.execute(f"SET TimeZone = {literal(self.aggregate.tz)}")
        try:
            yield
        finally:
            self.connection.execute(f"SET TimeZone = {literal(was)}")

    @property
    def _upto(self) -> int:
        return self._as_of.seq if self._as_of else self.snapshot.seq

    def _starts_afresh(self, seq: int, stored: Aggregate) -> bool:
        is_cut_off = _basis(self.aggregate) != _basis(stored) or any(
            table.has_gap(min(seq, self._upto)) for table in self._inputs
        )
        if not self.expiries:
            return is_cut_off or self._as_of is not None or self.is_behind_by(_WORTH_STARTING_AFRESH)
        has_later_expiry = any(each > self._upto for table in self._inputs for each in table.expiries)
        if self._as_of and (is_cut_off or has_later_expiry or self._as_of.time is not None):
            raise Failure(
                f"the aggregate {stored.name} counts expired rows, so it can't be computed for then.",
                f'What it stored at each run is in history."{stored.levels[0].result_table}".',
            )
        if is_cut_off:
            raise Failure(
                f"the aggregate {stored.name} must be built anew, but counts rows that have expired.",
                f"To build it from the rows that are left: rtdw-agg run --rebuild {stored.name}",
            )
        return False

    def _open_buckets(self, level: Level, differences: str) -> str:
        """A measure that needs its group's rows can't follow changes to a bucket that has lost some."""
        cutoffs = [table.expired_before for table in self._inputs if table.expired_before is not None]
        if not (self.expiries and level.grain and level.plan.needs_rows):
            return differences
        cutoff = self.aggregate.calendar.moment(max(cutoffs))
        return f"(FROM {differences} WHERE ({BUCKET} < {cutoff}) IS NOT TRUE)"

    def _level_or_afresh(self, level: Level) -> Touched | None:
        try:
            return self._level(level)
        except _BAD_VALUE:
            if self.afresh or self.expiries or len(self.aggregate.plan.sources) == 1:
                raise
            # Changes to a join pair new rows with old ones, which the SQL may never have had to meet.
            self.afresh, self._touched = True, {}
            return self._level(level)

    def _level(self, level: Level) -> Touched | None:
        if level.name not in self._touched:
            finer = self.finer(level) if self._all_levels else None
            self._touched[level.name] = self._cascade(level, finer) if finer else self._from_detail(level)
        return self._touched[level.name]

    def _from_detail(self, level: Level) -> Touched | None:
        plan = level.plan
        if self.afresh:
            return self._finish(level, self._nothing(level), state.from_scratch(plan, self.detail))
        if not self._changes:
            return None
        has_joins = len(plan.sources) > 1
        inputs = {
            label: Input(self.detail[label].present if has_joins else label, self._changes.get(label))
            for label in self.aggregate.inputs
        }
        differences = self.keep(
            f"{level.name} differences", self._open_buckets(level, state.differences(plan, inputs))
        )
        if not self._has_rows(differences):
            return None
        old = self._old(level, differences)
        merged = self.keep(f"{level.name} merged", state.merge(plan, differences, old))
        new = f"SELECT * EXCLUDE (_stale) FROM {merged} WHERE NOT _stale"
        if self._has_rows(stale := f"(FROM {merged} WHERE _stale)"):
            if finer := self.finer(level):
                return self._cascade(level, finer)
            near = self.near(level.grain, stale, self.aggregate.time.sql if level.grain else "")
            new += f" UNION ALL FROM {state.recomputed(plan, self.detail, stale, [near])}"
        return self._finish(level, old, f"({new})")

    def _cascade(self, level: Level, finer: Level) -> Touched | None:
        below, plan = self._level(finer), level.plan
        if below is None or level.grain is None or finer.grain is None:
            return None
        keys = [self.aggregate.calendar.holding(level.grain, finer.grain, BUCKET), *plan.key_names[1:]]
        if self.afresh:
            return self._finish(level, self._nothing(level), state.rolled_up(plan, below.new, keys))
        named = ", ".join(f"{sql} AS {name}" for sql, name in zip(keys, plan.key_names, strict=True))
        groups = self.keep(
            f"{level.name} groups",
            f"(SELECT DISTINCT {named} FROM (FROM {below.old} UNION ALL FROM {below.new}))",
        )
        whole = self._overlaid(finer.state_table, plan.state_columns, below, below.new)
        nearby = f"(FROM {whole} WHERE {self.near(level.grain, groups, BUCKET)})"
        return self._finish(
            level, self._old(level, groups), _among(level, state.rolled_up(plan, nearby, keys), groups)
        )

    def _old(self, level: Level, groups: str) -> str:
        stored = self._stored(level.state_table, level.plan.state_columns)
        nearby = f"(FROM {stored} WHERE {self.near(level.grain, groups, BUCKET)})"
        return self.keep(f"{level.name} old", _among(level, nearby, groups))

    def _finish(self, level: Level, old: str, new: str) -> Touched:
        plan = level.plan
        # Time comes first in `_group`, so that a run's changes lie together in the level's files.
        texts = [f"CAST({name} AS VARCHAR)" for name in plan.key_names]
        if level.grain:
            texts[0] = f"coalesce(CAST(make_timestamp(epoch_us({BUCKET})) AS VARCHAR), {texts[0]})"
        group = f"CAST(json_array({', '.join(texts)}) AS VARCHAR)"
        alive = "_count > 0" if plan.keys else "true"
        kept = self.keep(f"{level.name} new", f"(SELECT *, {group} AS {GROUP} FROM {new} WHERE {alive})")
        return Touched(old, kept, self.keep(f"{level.name} results", state.result(plan, kept, [GROUP])))

    def _nothing(self, level: Level) -> str:
        return delta.empty(level.plan.state_columns | {GROUP: "VARCHAR"})

    def _stored(self, table: str, columns: dict[str, str]) -> str:
        fields = "".join(
            f"CAST({identifier(name)} AS {type_}) AS {identifier(name)}, " for name, type_ in columns.items()
        )
        return f"(SELECT {fields}{GROUP} FROM ({TableViews(self.connection, self.snapshot, table).image()}))"

    def _overlaid(self, table: str, columns: dict[str, str], touched: Touched | None, new: str | None) -> str:
        if touched is None:
            return self._stored(table, columns)
        if self.afresh:
            return f"(FROM {new})"
        untouched = f"FROM {self._stored(table, columns)} ANTI JOIN {touched.old} USING ({GROUP})"
        return f"({untouched} UNION ALL FROM {new})"

    @cached_property
    def _changes(self) -> dict[str, str]:
        """Of the tables that have any that matter."""
        (after, upto), found = sorted([self.cursor.seq or 0, self._upto]), {}
        for label, table in self.aggregate.inputs.items():
            if self.snapshot.tables[table.name].last_seq > after:
                weighted = ChangeLog(self.connection, self.snapshot, table.name).weighted(after, upto)
                if self.expiries:
                    sign = (
                        "" if upto == self._upto else "-"
                    )  # the past is what is stored, less what came since
                    weighted = f"""(
                        SELECT * REPLACE ({sign}_weight AS _weight) FROM {weighted}
                        WHERE {_is_counted(self.snapshot.tables[table.name])}
                    )"""
                net = self.keep(
                    f"{self.aggregate.name} {label} changes", delta.net(self.aggregate.plan, label, weighted)
                )
                if self._has_rows(net):
                    found[label] = net
        return found

    def _has_rows(self, relation: str) -> bool:
        return bool(self.connection.execute(f"SELECT 1 FROM {relation} LIMIT 1").fetchall())


def _is_counted(table: Table) -> str:
    """Not the deletes of rows that expire, nor later changes to what may be the same rows."""
    if not table.expiries:
        return "true"
    again = may_have_expired(table, lambda column: identifier(column.label))
    return f"NOT (_seq IN ({', '.join(map(str, table.expiries))}) OR {again})"


def _among(level: Level, rows: str, groups: str) -> str:
    same = state.same_keys(level.plan.key_names, "one", "other")
    return f"(FROM {rows} AS one SEMI JOIN {groups} AS other ON {same})"


def _replanned(snapshot: Snapshot, aggregate: Aggregate, spill: Path) -> Aggregate:
    """A new column can change what a name in the SQL means, so any change of shape calls for a new plan."""
    tables = snapshot.tables
    if all(
        each.name in tables and InputTable.of(tables[each.name]) == each for each in aggregate.inputs.values()
    ):
        return aggregate
    from rtdw_cli.incremental.aggregates.planning import make_aggregate

    try:
        return make_aggregate(snapshot, aggregate.definition, spill)
    except (duckdb.Error, Failure) as error:
        raise Failure(
            f"the aggregate {aggregate.name} no longer fits its tables: {str(error).splitlines()[0]}",
            f"Give it new SQL with rtdw-agg add --replace, or remove it: rtdw-agg drop {aggregate.name}",
        ) from error


def _basis(aggregate: Aggregate) -> object:
    """All that the stored state depends on."""
    read = [
        (table.id, [table.columns[name] for name in aggregate.plan.columns_of(label)])
        for label, table in aggregate.inputs.items()
    ]
    return aggregate.plan, read

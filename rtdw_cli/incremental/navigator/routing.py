"""Rewriting a query's SELECTs to read aggregates."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
from msgspec.structs import replace
from sqlglot import exp

from rtdw_cli.errors import Failure
from rtdw_cli.incremental.aggregates.definition import Level
from rtdw_cli.incremental.aggregates.reading import Held
from rtdw_cli.incremental.aggregates.refresh import Refresh
from rtdw_cli.incremental.core import state
from rtdw_cli.incremental.core.analysis import analyze, is_clock
from rtdw_cli.incremental.core.plan import Plan, Unmaintainable
from rtdw_cli.incremental.core.syntax import Node, parse, write
from rtdw_cli.incremental.navigator.matching import Match, Matcher, Mismatch, state_of
from rtdw_cli.incremental.navigator.moments import cuts_a_bucket
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import literal
from rtdw_cli.warehouse.snapshot import Snapshot

_WORTH_CATCHING_UP = 1 / 50  # a change costs about as much as reading 50 rows


class Navigator:
    def __init__(
        self, connection: Connection, snapshot: Snapshot, held: list[Held], tz: str, spill: Path
    ) -> None:
        self.used: list[str] = []  # levels' names
        self.reasons: dict[str, str] = {}  # by aggregate
        self._connection = connection
        self._snapshot = snapshot
        self._tz = tz
        self._refreshes: list[Refresh] = []
        for aggregate, cursor in held:
            with self._noting([aggregate.name]):
                refresh = Refresh(connection, snapshot, aggregate, cursor, spill)
                if refresh.expiries:
                    raise Mismatch("it also counts rows that have expired")
                if refresh.afresh or refresh.is_behind_by(_WORTH_CATCHING_UP):
                    raise Mismatch("it is so far behind that the detail is quicker; run rtdw-agg run")
                self._refreshes.append(refresh)

    def route(self, sql: str) -> str:
        """SQL with the same answer. Any mistake in it is left for its own run to report."""
        before = len(self.used)
        with self._noting([each.aggregate.name for each in self._refreshes]):
            tree = parse(sql)
            is_flat = len(list(tree.find_all(exp.Query))) == 1
            routed = self._answer(sql) if is_flat else self._inner_answers(sql, tree)
            if routed and self._columns(routed) == self._columns(sql):
                return routed
        del self.used[before:]
        return sql

    def _inner_answers(self, sql: str, tree: Node) -> str | None:
        """The SELECTs within a WITH, a UNION or a subquery."""
        if self._as_duckdb_reads(write(tree)) != self._as_duckdb_reads(sql):
            raise Unmaintainable("it has syntax that only DuckDB itself can read")
        hidden = {each.alias.lower() for each in tree.find_all(exp.CTE)}
        changed = False
        for select in list(tree.find_all(exp.Select)):
            tables = {table.name.lower() for table in select.find_all(exp.Table)}
            if len(list(select.find_all(exp.Query))) == 1 and not tables & hidden:
                with self._noting([each.aggregate.name for each in self._refreshes]):
                    if answer := self._answer(write(select)):
                        view = f"rtdw_answer_{len(self.used)}"
                        self._connection.execute(f"CREATE OR REPLACE TEMP VIEW {view} AS {answer}")
                        if self._columns(f"FROM {view}") == self._columns(write(select)):
                            select.replace(exp.select("*").from_(view))
                            changed = True
                        else:
                            self.used.pop()
        return write(tree) if changed else None

    def _answer(self, sql: str) -> str | None:
        plan = analyze(self._connection, sql, across_groups=True, clock=True)
        if not plan.is_grouped:
            raise Unmaintainable("it has no groups")
        for refresh in sorted(self._refreshes, key=self._size):
            with self._noting([refresh.aggregate.name]):
                match = Matcher(self._at_one_moment(plan), refresh.aggregate, self._tz).match()
                level, groups = self._coarsest(plan, match, refresh.only_for(match.parts_read))
                self.used.append(level.name)
                return state.result(plan, groups)
        return None

    def _coarsest(self, plan: Plan, match: Match, refresh: Refresh) -> tuple[Level, str]:
        aggregate, reason = refresh.aggregate, ""
        for level in reversed(aggregate.levels):
            stored = refresh.state(level)
            groups = state_of(plan, match, aggregate, stored)
            if (
                level.grain
                and match.witnesses
                and self._has_rows(cuts_a_bucket(aggregate.calendar, level.grain, stored, match.witnesses))
            ):
                reason = reason or "the query tells apart times within one of its buckets"
            elif match.is_one_to_one and self._has_rows(f"SELECT 1 FROM {groups} WHERE _merged > 1 LIMIT 1"):
                reason = "a distinct count, a quantile or a deviation can't be rolled up"
            else:
                return level, groups
        raise Mismatch(reason)

    def _at_one_moment(self, plan: Plan) -> Plan:
        """With the clock read once, so that what is proved of a condition still holds when it is run."""

        def fixed(sql: str) -> str:
            tree = exp.Paren(this=parse(sql))
            for node in [each for each in tree.walk() if is_clock(each)]:
                [(text, type_)] = self._connection.execute(
                    f"SELECT CAST(moment AS VARCHAR), typeof(moment) FROM (SELECT {write(node)} AS moment)"
                ).fetchall()
                node.replace(parse(f"CAST({literal(text)} AS {type_})"))
            return write(tree.this)

        keys = tuple(replace(key, sql=fixed(key.sql)) for key in plan.keys)
        parts = tuple(replace(part, sql=fixed(part.sql)) for part in plan.parts)
        return replace(plan, conditions=tuple(map(fixed, plan.conditions)), keys=keys, parts=parts)

    def _size(self, refresh: Refresh) -> int:
        table = refresh.aggregate.levels[-1].state_table
        return sum(segment.rows for segment in self._snapshot.segments.get(table, []))

    def _columns(self, sql: str) -> list[tuple[str, str]]:
        relation = self._connection.sql(sql)
        return list(zip(relation.columns, map(str, relation.types), strict=True))

    def _as_duckdb_reads(self, sql: str) -> object:
        return self._connection.execute(
            f"SELECT json_deserialize_sql(json_serialize_sql({literal(sql)}))"
        ).fetchall()

    def _has_rows(self, sql: str) -> bool:
        return bool(self._connection.execute(sql).fetchall())

    @contextmanager
    def _noting(self, names: list[str]) -> Iterator[None]:
        """Whatever goes wrong, the detail can still answer."""
        try:
            yield
        except Unmaintainable as reason:
            self.reasons |= dict.fromkeys(names, f"the query can't be matched, because {reason}")
        except (Mismatch, Failure, duckdb.Error) as reason:
            self.reasons |= dict.fromkeys(names, str(reason).partition("\n")[0])

"""Adding, running and dropping aggregates. Results, definition and cursor always commit together."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import duckdb
import msgspec

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.incremental.aggregates.definition import KIND, Aggregate, Definition, all_aggregates, find
from rtdw_cli.incremental.aggregates.reading import TO_DATE, snapshot_with
from rtdw_cli.incremental.aggregates.refresh import WORK, Refresh
from rtdw_cli.incremental.aggregates.storing import OWNER, Changes
from rtdw_cli.incremental.navigator.vocabulary import vocabulary_of
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.loading.commit import Committer
from rtdw_cli.warehouse.loading.folding import fold
from rtdw_cli.warehouse.loading.pending import Pending
from rtdw_cli.warehouse.query import explain
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.sweeping.rewriting import no_sweep
from rtdw_cli.warehouse.views import mentioned_in

_MEMORY = "1GB"


class Outcome(NamedTuple):
    name: str
    rows: int  # of its results, at all levels, that were written
    afresh: bool = False


class Runner:
    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._catalog = warehouse.catalog
        self._committer = Committer(warehouse)
        self._spill = warehouse.scratch / "aggregates"
        self._connection = connect(self._spill, _MEMORY)

    def add(self, definitions: Sequence[Definition], replace: bool) -> list[Outcome]:
        """All are checked before any is built. One that is there already, just as given, is only run."""
        with self._locked(
            ["", *(each.name for each in definitions)]
        ):  # "": one add at a time, for the names' sake
            planned: list[Aggregate] = []
            for definition in definitions:
                with self._planned(definition) as (_, aggregate, before):
                    if before and before.definition != definition and not replace:
                        raise UsageError(
                            f"there is already an aggregate {before.name}, with another definition.",
                            "To build it anew: --replace",
                        )
                    self._check_names(aggregate, planned)
                    planned.append(aggregate)
            return [self._build(definition) for definition in definitions]

    def run(self, name: str, afresh: bool = False) -> Outcome:
        with self._locked([name]):
            return self._run(name, afresh)

    def drop(self, name: str) -> None:
        with self._locked([name]):
            aggregate = find(self._catalog, name)
            # A sweep under way would store files for a table that has gone.
            with no_sweep(self._warehouse), self._catalog.transaction():
                self._catalog.drop_entry(KIND, aggregate.name)
                aggregate.cursor(self._catalog).drop(self._catalog)
                for table in aggregate.tables:
                    self._catalog.drop_table(table)
        self._warehouse.collect_garbage()

    def _run(self, name: str, afresh: bool = False) -> Outcome:
        with snapshot_with(self._warehouse, lambda each: each.name == name) as (snapshot, held):
            if not held:  # it was dropped while we waited
                return Outcome(name, 0)
            [(aggregate, cursor)] = held
            return self._store(snapshot, aggregate, cursor._replace(seq=None) if afresh else cursor)

    def _build(self, definition: Definition) -> Outcome:
        with self._planned(definition) as (snapshot, aggregate, before):
            if before is None or before.definition != definition:
                cursor = aggregate.cursor(self._catalog)._replace(seq=None)
                unwanted = set(before.tables if before else ()) - set(aggregate.tables)
                if not unwanted:
                    return self._store(snapshot, aggregate, cursor)
                with no_sweep(self._warehouse):
                    return self._store(snapshot, aggregate, cursor, unwanted)
        return self._run(definition.name)

    def _store(
        self, snapshot: Snapshot, aggregate: Aggregate, cursor: Cursor, unwanted: Iterable[str] = ()
    ) -> Outcome:
        catalog, pending = self._catalog, Pending(self._warehouse.new_file)
        with self._explained(aggregate.name):
            refresh = Refresh(
                self._connection, snapshot, aggregate, cursor, self._spill / "plan", all_levels=True
            )
            for level in refresh.aggregate.levels:  # all first, since any may find that it must start afresh
                refresh.touched(level)
            changes = Changes(refresh, pending)
            rows = sum(map(changes.add, refresh.aggregate.levels))
            self._connection.execute(f"DROP SCHEMA IF EXISTS {WORK} CASCADE")

        def also(seq: int) -> None:
            if refresh.afresh or refresh.aggregate != aggregate:
                entry = msgspec.to_builtins(refresh.aggregate) | {
                    "vocabulary": vocabulary_of(refresh.aggregate)
                }
                catalog.put_entry(KIND, aggregate.name, entry)
            for table in unwanted:
                catalog.drop_table(table)
            # If no other commit has come between, it is exact at its own as well.
            cursor.move(catalog, seq if catalog.seq == snapshot.seq else snapshot.seq, refresh.change_counts)

        if pending.tables or cursor.seq != snapshot.seq:
            tables = self._committer.commit(pending, 0, also)
            if sum(fold(self._warehouse, table.name) for table in tables) or unwanted:
                self._warehouse.collect_garbage()
        return Outcome(aggregate.name, rows, refresh.afresh)

    @contextmanager
    def _planned(self, definition: Definition) -> Iterator[tuple[Snapshot, Aggregate, Aggregate | None]]:
        """With the aggregate that has the name now, if any."""
        from rtdw_cli.incremental.aggregates.planning import make_aggregate

        before = next((each for each in all_aggregates(self._catalog) if each.name == definition.name), None)
        with self._warehouse.snapshot(mentioned_in(definition.sql)) as snapshot:
            with self._explained(definition.name, is_planning=True):
                aggregate = make_aggregate(snapshot, definition, self._spill / "plan")
            yield snapshot, aggregate, before

    def _check_names(self, aggregate: Aggregate, planned: Sequence[Aggregate]) -> None:
        def names(each: Aggregate) -> set[str]:
            levels = [level.name.lower() for level in each.levels]
            return {each.name.lower(), *levels, *(level + TO_DATE for level in levels if each.grains)}

        stored = [each for each in all_aggregates(self._catalog) if each.name != aggregate.name]
        for other in (*stored, *planned):
            if shared := names(aggregate) & names(other):
                raise UsageError(f"{aggregate.name} and {other.name} would both be agg.{min(shared)}.")
        ours = {table.lower() for table in aggregate.tables}
        for name in self._catalog.labels():
            if name.lower() in ours and (table := self._catalog.table(name)) and table.owner != OWNER:
                raise UsageError(f"there is already a table {name}.", "Give the aggregate another name.")

    @contextmanager
    def _explained(self, name: str, is_planning: bool = False) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            failure = explain(self._warehouse, error)
            # Past planning, the SQL that DuckDB quotes is ours, which would only mislead.
            remedy = failure.remedy if is_planning else None
            raise Failure(f"{name}: {failure}", remedy) from error

    def _locked(self, names: Iterable[str]) -> AbstractContextManager[None]:
        """An overlapping run waits here, and then finds little to do."""
        return locks.by_name(self._warehouse.folder / "aggregates.lock", {name.lower() for name in names})


def run_all(
    warehouse: Warehouse,
    names: Sequence[str],
    afresh: bool,
    pause: float | None,
    report: Callable[[str, Outcome | Failure], None],
) -> None:
    """Run the named aggregates, or all. One that fails holds up no other. With a `pause`, follow for ever."""
    catalog, runner = warehouse.catalog, Runner(warehouse)
    named = [find(catalog, name).name for name in names]
    while True:
        seen = catalog.seq
        for name in named or catalog.entries(KIND):
            try:
                report(name, runner.run(name, afresh))
            except Failure as failure:
                report(name, failure)
        if pause is None:
            return
        afresh = False
        time.sleep(pause)
        # Our own commits wake this once more, but a run that finds no change takes no `_seq`.
        catalog.wait_past(seen, math.inf)

"""Erasing rows from a warehouse, in steps that a second run can finish.

First an ordinary delete, which followers see. Then the rows leave every file, what was computed from them is
made again, and the replaced bytes are removed. A run asks the condition once, since it may read
what the delete changes. It is never stored: until the table's files are
swapped, it finds the same rows again, and from then on an entry says that work is left.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import duckdb

from rtdw_cli.errors import Failure, TryAgain, UsageError
from rtdw_cli.serving.admin import derived, lines
from rtdw_cli.serving.admin.backup import is_unused_backup, record_backup
from rtdw_cli.serving.admin.dependents import (
    aggregates_reading,
    cached_reading,
    cursors_reading,
    find_table,
    marts_reading,
    refuse_derived,
)
from rtdw_cli.serving.admin.exports import Export, definitions_with, exports_of, uncommitted
from rtdw_cli.serving.admin.scrubbing import READERS_SECONDS, scrub, wait_until
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.complaints import reason_of
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.conditions import Condition
from rtdw_cli.warehouse.records import HELD, REJECTS
from rtdw_cli.warehouse.sweeping.erasing import Count, Erasure, meeting
from rtdw_cli.warehouse.sweeping.rewriting import no_load, no_sweep
from rtdw_cli.warehouse.views import create_views, named_in

_UNFINISHED = "erasure"  # a kind of entry, named for a table whose derived results are still to be purged
_MEMORY = "1GB"
_FOLLOWERS_SECONDS = 2
_MANY_VERSIONS = 100


@dataclass
class Erased:
    counts: dict[str, Count] = field(default_factory=dict)  # by table
    rebuilt: list[tuple[str, str]] = field(default_factory=list)  # kinds and names
    discarded: list[str] = field(default_factory=list)  # the sources whose unfinished snapshots go
    exports: list[Export] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    delay: TryAgain | None = None  # why the old bytes are still on the disk


def erase(
    warehouse: Warehouse, name: str, condition: str, tz: str, dry_run: bool, force: bool, wait: float | None
) -> Erased:
    """`wait`: how long followers have to take the deletes, and readers to let go of the old files."""
    catalog = warehouse.catalog
    table, was_unused = find_table(catalog, name), is_unused_backup(catalog)
    refuse_derived(table, but_for=lines.LINE_TABLES)
    Condition(condition)  # refuses anything but one expression
    with connect(
        warehouse.temporary / "spill" if dry_run else warehouse.scratch / "erase", _MEMORY, tz
    ) as sql:
        run = _Run(warehouse, sql, table.name, condition)
        if dry_run:
            run.survey()
            return run.outcome
        run.erase(force, _FOLLOWERS_SECONDS if wait is None else wait)
    if was_unused:  # it is still only a backup
        record_backup(catalog, warehouse.folder, catalog.seq)
    try:
        scrub(warehouse, READERS_SECONDS if wait is None else wait)
    except TryAgain as delay:  # the next run finds no rows, so this one must give the account
        run.outcome.delay = delay
    return run.outcome


class _Run:
    def __init__(self, warehouse: Warehouse, connection: Connection, name: str, condition: str) -> None:
        self.outcome = Erased()
        self._warehouse = warehouse
        self._catalog = warehouse.catalog
        self._connection = connection
        self._name = name
        self._condition = condition
        self._names = [name, *(each for each in lines.LINE_TABLES if each != name)]
        # A journal's rows are themselves changes, so a delete of one would mean nothing to its reader.
        kinds = self._catalog.entry("stage-spool", "kind"), self._catalog.entry("dispatch", "spool")
        self._is_followed = "journal" not in kinds

    def survey(self) -> None:
        with self._found(is_first=True) as erasures:
            self._note(erasures)
            self._list_exports(erasures[0])

    def erase(self, force: bool, wait: float) -> None:
        warehouse, catalog = self._warehouse, self._catalog
        with no_load(warehouse, *self._names), self._found(is_first=True) as erasures:
            self._note(erasures)
            if not force:
                self._refuse_everything(erasures[0])
            span = erasures[0].span(catalog.seq)
            deleted = [each.table.name for each in erasures if self._is_followed and each.delete(warehouse)]
        if span[1] and self._is_followed:
            derived.run_aggregates(warehouse, [self._name, *deleted])
            wait_until(lambda: not self._has_readers_within(span), wait)
        with no_sweep(warehouse), no_load(warehouse, *self._names):
            while not self._purge():
                pass
        with catalog.transaction():
            for source in self._holders():
                catalog.drop_entry(HELD, source)
            if self._has_outlived_versions():
                catalog.put_entry(_UNFINISHED, self._name, os.urandom(8).hex())
        if unfinished := catalog.entries(_UNFINISHED):
            self.outcome.failures = derived.purge_derived(warehouse, self._connection, list(unfinished))
            with catalog.transaction():
                for name, mark in unfinished.items() if not self.outcome.failures else ():
                    if catalog.entry(_UNFINISHED, name) == mark:  # else another erasure has come since
                        catalog.drop_entry(_UNFINISHED, name)
        self.outcome.exports += uncommitted(warehouse)

    def _refuse_everything(self, erasure: Erasure) -> None:
        """It is the usual result of a slip, such as a subquery that names a column of the outer table."""
        label = erasure.table.label
        is_many = self.outcome.counts[label].versions > _MANY_VERSIONS and self._name not in lines.LINE_TABLES
        if is_many and erasure.takes_all():
            raise UsageError(
                f"--where is true of every row that {label} has ever had; nothing was erased.",
                "If that is meant: --force",
            )

    def _purge(self) -> bool:
        """False if it must begin again."""
        with self._found() as erasures:
            # Versions that came during the wait need a `_seq` at which they end, too.
            if self._is_followed and sum(each.delete(self._warehouse) for each in erasures) > 0:
                return False
            self._list_exports(erasures[0])
            # The table itself is last, since the lines are found by its rows.
            for erasure in reversed(erasures):
                mark = partial(self._catalog.put_entry, _UNFINISHED, erasure.table.name, os.urandom(8).hex())
                if not erasure.purge(self._warehouse, mark, self._is_followed):
                    return False
            return True

    @contextmanager
    def _found(self, is_first: bool = False) -> Iterator[list[Erasure]]:
        """What there is to erase now: from the table, then from those that keep its lines."""
        connection, condition = self._connection, self._condition
        with self._warehouse.snapshot(self._is_wanted) as snapshot:
            if not (table := snapshot.tables.get(self._name)):
                raise Failure(f"{self._name} was dropped or renamed meanwhile.")
            try:
                create_views(connection, snapshot, condition)
                # A subquery on its own present would find nothing once the rows are deleted.
                connection.execute(f"DROP VIEW main.{identifier(table.label)}")
                erasure = Erasure(connection, snapshot, self._name, meeting(condition) if is_first else None)
            except (duckdb.ProgrammingError, duckdb.DataError) as error:
                columns = ", ".join(dict.fromkeys(column.label for column in table.columns))
                why = reason_of(error)
                raise UsageError(
                    f"--where does not fit {table.label}: {why}",
                    f"Its columns: {columns}\nA subquery may read history.{table.label}, and other tables"
                    " but not aggregates or marts.",
                ) from None
            if is_first:
                lines.find_telling_values(connection, erasure, condition)
            choose = lines.lines_of(
                erasure, meeting(f"TRY((\n{condition}\n))" if _can_try(condition) else condition)
            )
            holders = [name for name in self._names[1:] if name in snapshot.tables]
            if self._name in lines.LINE_TABLES:
                holders = []
            yield [erasure, *(Erasure(connection, snapshot, name, choose) for name in holders)]

    def _is_wanted(self, name: str, label: str) -> bool:
        """What is computed from the rows changes as they go, so a second run would find others by it."""
        table = self._catalog.table(name) if named_in(self._condition, label) else None
        return name in self._names or bool(table and not table.is_derived)

    def _note(self, erasures: list[Erasure]) -> None:
        catalog, outcome, table = self._catalog, self.outcome, erasures[0].table
        counts = {each.table.label: each.count() for each in erasures}
        outcome.counts = {
            label: count for label, count in counts.items() if count.versions or label == table.label
        }
        outcome.discarded = self._holders()
        if not (counts[table.label].versions or self._has_outlived_versions()):
            return
        aggregates = aggregates_reading(catalog, [table.name])
        own = [name for aggregate in aggregates for name in aggregate.tables]
        marts = marts_reading(self._warehouse, [table.name, *own])
        read = filter(
            None, map(catalog.table, [table.name, *own, *(mart.definition.table for mart in marts)])
        )
        cached = {name for each in read for name in cached_reading(catalog, each)}
        outcome.rebuilt = [
            *(("aggregate", aggregate.name) for aggregate in aggregates),
            *(("mart", mart.name) for mart in marts),
            *(("cache", name) for name in sorted(cached)),
        ]

    def _has_outlived_versions(self) -> bool:
        """Whether an aggregate's history may tell of expired versions, which the condition can't find."""
        table = self._catalog.table(self._name)
        return bool(table and table.horizon and aggregates_reading(self._catalog, [self._name]))

    def _list_exports(self, erasure: Erasure) -> None:
        span = erasure.span(self._catalog.seq) if self._is_followed else (0, 0)
        self.outcome.exports = [
            *exports_of(self._warehouse, erasure.table, span),
            *sorted(set(definitions_with(self._warehouse, self._connection, lines.TELLING))),
        ]

    def _has_readers_within(self, span: tuple[int, int]) -> bool:
        table = self._catalog.table(self._name)
        readers = cursors_reading(self._warehouse, table) if table else []
        return any(span[0] <= reader.seq < span[1] for reader in readers)

    def _holders(self) -> list[str]:
        """An unfinished snapshot belongs to no table yet, and can be taken again, so it goes whole."""
        held = self._catalog.entries(HELD)
        return [source for source, entry in held.items() if {self._name, REJECTS} & entry["tables"].keys()]


def _can_try(condition: str) -> bool:
    """A bad line's value may fail the condition's casts. TRY takes no subquery."""
    return not named_in(condition, "select") and not named_in(condition, "from")

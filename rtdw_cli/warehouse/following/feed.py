"""The change log as the stream's events, in the order in which the changes were stored.

    with Feed(warehouse, "name", ["orders"]) as feed:
        for event in feed.follow(after=0): ...

- A `Declared` comes before a table's first rows, and again when its shape changes. Rows have today's columns.
- In a `Batch`, each row's `tx` is its `_seq`. Updates and deletes have the whole old row in `before`, and a
  delete has it in `values` too. A `Commit` follows the last row of each `_seq`, with that number as its
  position, and one ends every range, rows or no rows. A large `_seq` spans many batches.
- A `Truncate` comes only where a key changes, after the deletes of the table's rows, so it removes nothing.
- The exception is a reader whom the log can't bring level: it has rows that were erased with their deletes,
  or it starts from 0 and the start has expired. It first gets a `Truncate` and the table's rows as they were.
"""

import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Self

import duckdb
import numpy as np
import pyarrow as pa

from rtdw_cli.sql.connection import connect
from rtdw_cli.stream.events import Batch, Commit, Declared, Pause, Truncate
from rtdw_cli.stream.shape import Shape
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.batches import Piece, interleaved
from rtdw_cli.warehouse.following.budget import MEMORY, Budget
from rtdw_cli.warehouse.following.conditions import Condition, MissingColumn
from rtdw_cli.warehouse.following.contents import present_rows
from rtdw_cli.warehouse.following.cursors import changed_after
from rtdw_cli.warehouse.following.lanes import Lane, shape_of
from rtdw_cli.warehouse.following.traffic import AnyLane, lanes_of, merged
from rtdw_cli.warehouse.missing import no_table
from rtdw_cli.warehouse.past import check_horizon
from rtdw_cli.warehouse.query import explain
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.snapshot import Snapshot

Change = Declared | Truncate | Batch

_IDLE_SECONDS = 0.25
_WIDENING = 16


class Feed:
    """No `tables` means all that have the condition's columns, but for derived ones and rejects.

    `source` is the name in the commits, and `tz` the condition's time zone.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        source: str,
        tables: Sequence[str] = (),
        where: str | None = None,
        tz: str = "UTC",
    ) -> None:
        self.resends = True  # if not, a reader whom the log can't bring level just goes on from there
        self.spells = False  # if so, some rows may come `Spelled`, which is quicker for many tables
        self._warehouse = warehouse
        self._source = source
        self._named = set(tables)
        self._condition = None if where is None else Condition(where)
        self._connection = connect(Path(tempfile.mkdtemp(dir=warehouse.temporary)), MEMORY, tz)
        self._budget = Budget(self._connection, Path(tempfile.mkdtemp(dir=warehouse.temporary)))
        self._declared: dict[str, tuple[int, Shape]] = {}  # each table's era and shape, as last sent
        self._defined: dict[str, tuple[int, Table]] = {}  # what those came from
        self._misfits: dict[tuple[str, object], MissingColumn | None] = {}
        self._fitting: set[str] = set()  # the tables that have the condition's columns
        self._line = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._connection.close()

    def wants(self, name: str, label: str) -> bool:
        """For `Warehouse.snapshot`."""
        return not self._named or name in self._named or label in self._named

    def snapshot(self, after: int) -> AbstractContextManager[Snapshot]:
        """For `between`. Once the tables are declared, it has only those that have changed after a `_seq`."""
        if not self._declared:
            return self._warehouse.snapshot(self.wants)
        # Asked from within the snapshot's transaction, so that both are of one moment.
        changed = cache(lambda: changed_after(self._warehouse.catalog, after))
        return self._warehouse.snapshot(lambda name, label: name in changed() and self.wants(name, label))

    def check_tables(self) -> None:
        """Refuse a named table that does not exist. Without this, the feed waits for it."""
        labels = self._warehouse.catalog.labels()
        if missing := sorted(self._named - labels.keys() - {*labels.values(), "rejects"}):
            raise no_table(missing[0], labels.values())

    def read(
        self, after: int, upto: int | None = None, last: int | None = None
    ) -> Generator[Change, None, None]:
        """The changes with `after < _seq <= upto`, by default up to now; or only the `last` so many."""
        with self._warehouse.snapshot(self.wants) as snapshot:
            yield from self.between(snapshot, after, snapshot.seq if upto is None else upto, last)

    def follow(self, after: int, last: int | None = None) -> Generator[Change | Pause, None, None]:
        """`read`, then each change as it is stored. While there is none, a `Pause` comes now and then."""
        while True:
            with self.snapshot(after) as snapshot:
                yield from self.between(snapshot, after, snapshot.seq, last)
            after, last = max(after, snapshot.seq), None
            yield Pause()
            while not self._warehouse.catalog.wait_past(after, _IDLE_SECONDS):
                yield Pause()

    def between(self, snapshot: Snapshot, after: int, upto: int, last: int | None = None) -> Iterator[Change]:
        """`read`, in a snapshot that the caller holds open."""
        try:
            tables = [
                Era.all(self._connection, each, snapshot.files(each.name)) for each in self._chosen(snapshot)
            ]
            all_eras = [era for eras in tables for era in eras]
            start = self._start([eras[-1].table for eras in tables], after, upto)
            for eras in tables:
                yield from self._declare(self._era_at(eras, start), start)
            if self.resends and last is None and after < upto:
                stale = [eras for eras in tables if start > after or eras[-1].table.was_erased_at(after)]
                yield from self._resend(stale, start)
            if last is None:
                lanes, skipped = self._lanes(all_eras, start, upto), 0
            else:
                lanes, start, skipped = self._last(all_eras, start, upto, last)
            unclosed = yield from self._batches(lanes, start, skipped)
            self._budget.clear()
        except duckdb.Error as error:
            raise explain(self._warehouse, error) from error
        for eras in tables:
            if eras[-1].table.last_seq <= upto:  # a new key may have no rows yet
                yield from self._declare(eras[-1], upto)
        commits = [unclosed] if unclosed else []
        if upto > (int(unclosed.position) if unclosed else after):
            commits.append(Commit(self._source, str(upto)))
        if commits:
            self._line += len(commits)
            yield Batch([], commits, np.arange(self._line - len(commits), self._line))

    def whole(self, snapshot: Snapshot) -> Iterator[Change]:
        """One transaction that replaces each table, for a reader whose copy can't be trusted."""
        seq = snapshot.seq
        for table in self._chosen(snapshot):
            era = Era.all(self._connection, table, snapshot.files(table.name))[-1]
            self._declared[table.name] = era.number, shape_of(era)
            self._defined[table.name] = era.number, table
            yield from (Declared(table.name, shape_of(era)), Truncate(table.name, seq))
            chosen = f"(SELECT *, 'insert' AS _op FROM {era.present()})"
            if self._condition:
                chosen = self._condition.filter(table, chosen)
            for rows in present_rows(self._connection, era, chosen):
                lines = self._line + 1 + np.arange(len(rows))
                self._line += len(rows) + 1
                yield Batch([replace(rows, lines=lines, tx=pa.repeat(seq, len(rows)))])
        self._line += 1
        yield Batch([], [Commit(self._source, str(seq))], np.array([self._line - 1]))

    @staticmethod
    def _start(tables: list[Table], after: int, upto: int) -> int:
        """The `_seq` after which the log is read. Only a reader with nothing yet may start further on."""
        start = after or min(max((table.horizon for table in tables), default=0), upto)
        for table in tables if after < upto else ():
            check_horizon(table, start, "Start from a later point, or take the tables whole: --resync")
        return start

    def _resend(self, tables: list[list[Era]], seq: int) -> Iterator[Change]:
        """Replace these tables with their rows at a `_seq`. The next commit covers it."""
        yield from (Truncate(eras[-1].table.name, seq) for eras in tables)
        eras = [era for each in tables for era in each if era.files]
        yield from self._batches([Lane.image(era, seq, self._condition, self._budget) for era in eras], 0, 0)

    def _chosen(self, snapshot: Snapshot) -> list[Table]:
        tables = [table for table in snapshot.tables.values() if self.wants(table.name, table.label)]
        if not self._named:
            tables = [table for table in tables if table.is_loaded]
        misfits = {table.name: error for table in tables if (error := self._misfit(table))}
        self._fitting = (self._fitting | {table.name for table in tables}) - misfits.keys()
        if misfits and (self._named or not self._fitting):
            raise next(iter(misfits.values()))
        return [table for table in tables if table.name not in misfits]

    def _misfit(self, table: Table) -> MissingColumn | None:
        key = (table.name, table.columns)
        if self._condition and key not in self._misfits:
            self._misfits[key] = None
            try:
                self._condition.check(self._connection, table)
            except MissingColumn as error:
                self._misfits[key] = error
        return self._misfits.get(key)

    def _lanes(self, eras: list[Era], after: int, upto: int) -> list[AnyLane]:
        changed = [
            era
            for era in eras
            if any(after < min(each.last_seq, upto) and each.first_seq <= upto for each, _ in era.files)
        ]
        return lanes_of(changed, (after, upto), self._condition, self._budget, self.spells)

    def _last(self, eras: list[Era], after: int, upto: int, count: int) -> tuple[list[AnyLane], int, int]:
        """Lanes that end with the last `count` changes, the `_seq` they follow, and their surplus."""
        reach = 1
        while count:
            start = max(after, upto - reach)
            lanes = [lane.last(count) for lane in self._lanes(eras, start, upto)]
            found = sum(lane.count() for lane in lanes)
            if found >= count or start == after:
                return lanes, start, max(found - count, 0)
            reach *= _WIDENING
        return [], upto, 0

    def _era_at(self, eras: list[Era], seq: int) -> Era:
        """The era that a reader who has come as far as `seq` knows."""
        table = eras[-1].table
        if table.name in self._declared:
            return eras[min(self._declared[table.name][0], len(eras) - 1)]
        used = [era for era in eras if era.files]
        if table.last_seq <= seq or not used:
            return eras[-1]
        begun = (era for era in reversed(used) if any(each.first_seq <= seq for each, _ in era.files))
        return next(begun, used[0])

    def _declare(self, era: Era, seq: int) -> Iterator[Change]:
        name, definition = era.table.name, (era.number, era.table)
        if self._defined.get(name) == definition:  # as are most of many tables, at most commits
            return
        self._defined[name], shape = definition, shape_of(era)
        known, self._declared[name] = self._declared.get(name), (era.number, shape)
        if known != (era.number, shape):
            yield Declared(name, shape)
        if known and known[0] != era.number:
            yield Truncate(name, seq)

    def _batches(
        self, lanes: Sequence[AnyLane], after: int, skipped: int
    ) -> Generator[Change, None, Commit | None]:
        """Returns the commit of the last rows, which is still to be sent."""
        eras = [lane.era for lane in lanes]
        tables = [(era.table.name, shape_of(era)) if era else ("", Shape({})) for era in eras]
        unclosed = None
        for turn in merged(lanes, after):
            start = self._line
            pieces = [Piece(*tables[index], changes) for index, changes in turn.items()]
            whole, unclosed = interleaved(pieces, self._source, start, unclosed)
            self._line += 2 * sum(map(len, whole.rows))
            batch = whole.split(start + 1 + 2 * skipped)[1] if skipped else whole
            skipped = max(skipped - sum(map(len, whole.rows)), 0)
            if not batch.rows:
                unclosed = None
            for index, rows in sorted(zip(turn, whole.rows, strict=True), key=lambda pair: pair[1].lines[0]):
                if (era := eras[index]) and self._declared[rows.table][0] != era.number:
                    head, batch = batch.split(int(rows.lines[0]))
                    if head.rows or head.commits:
                        yield head
                    yield from self._declare(era, turn[index]["_seq"][0].as_py())
            if batch.rows:
                yield batch
        return unclosed

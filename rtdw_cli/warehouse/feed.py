"""The change log as the stream's events, in the order in which the changes were stored.

    with Feed(warehouse, "name", ["orders"]) as feed:
        for event in feed.follow(after=0): ...

- A `Declared` comes before a table's first rows, and again when its shape changes. Rows have today's columns.
- In a `Batch`, each row's `tx` is its `_seq`. Updates and deletes have the whole old row in `before`, and a
  delete has it in `values` too. A `Commit` follows the last row of each `_seq`, with that number as its position,
  and one ends every range, rows or no rows. A large `_seq` spans many batches.
- A `Truncate` comes only where a table's key changes, after the deletes of all its rows, so it removes nothing.
"""

from collections.abc import Generator, Iterator, Sequence
from types import TracebackType
from typing import Self

import duckdb
import numpy as np
import pyarrow as pa

from rtdw_cli.errors import Failure
from rtdw_cli.sql.connection import connect
from rtdw_cli.stream.events import Batch, Commit, Declared, Pause, Truncate
from rtdw_cli.stream.shape import Shape
from rtdw_cli.stream.spelling import as_text
from rtdw_cli.warehouse.changes import ChangeLog
from rtdw_cli.warehouse.conditions import Condition, MissingColumn
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.lanes import Lane, merge, shape_of
from rtdw_cli.warehouse.query import explain
from rtdw_cli.warehouse.records import REJECTS, Table
from rtdw_cli.warehouse.snapshot import Snapshot

Change = Declared | Truncate | Batch

_MEMORY = "220MB"
_IDLE_SECONDS = 0.25
_WIDENING = 16


class Feed:
    def __init__(
        self,
        warehouse: Warehouse,
        source: str,
        tables: Sequence[str] = (),
        where: str | None = None,
        tz: str = "UTC",
    ) -> None:
        """`source` goes in the commits. No `tables` means all that have the condition's columns, but for derived
        ones and rejects. `tz` is the condition's time zone."""
        self._warehouse = warehouse
        self._source = source
        self._named = set(tables)
        self._condition = None if where is None else Condition(where)
        self._connection = connect(warehouse.temporary / "feed", _MEMORY, tz)
        self._declared: dict[str, tuple[int, Shape]] = {}  # each table's era and shape, as last sent
        self._misfits: dict[tuple[str, object], MissingColumn | None] = {}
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

    def check_tables(self) -> None:
        """Refuse a named table that does not exist. Without this, the feed waits for it."""
        labels = self._warehouse.catalog.labels()
        if missing := sorted(self._named - labels.keys() - set(labels.values())):
            raise Failure(
                f"there is no table {missing[0]}.",
                f"The tables: {', '.join(sorted(labels.values())) or 'none yet'}",
            )

    def read(
        self, after: int, upto: int | None = None, last: int | None = None
    ) -> Generator[Change, None, None]:
        """The changes with `after < _seq <= upto`, by default up to the present; or only the `last` so many."""
        with self._warehouse.snapshot(self.wants) as snapshot:
            yield from self.between(snapshot, after, snapshot.seq if upto is None else upto, last)

    def follow(self, after: int, last: int | None = None) -> Generator[Change | Pause, None, None]:
        """`read`, and then each change as it is stored. While there is none, a `Pause` comes every so often."""
        while True:
            with self._warehouse.snapshot(self.wants) as snapshot:
                yield from self.between(snapshot, after, snapshot.seq, last)
            after, last = max(after, snapshot.seq), None
            yield Pause()
            while not self._warehouse.catalog.wait_past(after, _IDLE_SECONDS):
                yield Pause()

    def between(self, snapshot: Snapshot, after: int, upto: int, last: int | None = None) -> Iterator[Change]:
        """`read`, in a snapshot that the caller holds open."""
        try:
            logs = [ChangeLog(self._connection, snapshot, table.name) for table in self._chosen(snapshot)]
            lanes, skipped = (
                (self._lanes(logs, after, upto), 0) if last is None else self._last(logs, after, upto, last)
            )
            for log in logs:
                yield from self._declare(self._era_at(log, after), after)
            unclosed = yield from self._batches(lanes, skipped)
            for log in logs:
                if log.table.last_seq <= upto:  # its new key may have no rows yet
                    yield from self._declare(log.eras[-1], upto)
        except duckdb.Error as error:
            raise explain(self._warehouse, error) from error
        commits = [unclosed] if unclosed else []
        if upto > (int(unclosed.position) if unclosed else after):
            commits.append(Commit(self._source, str(upto)))
        if commits:
            self._line += len(commits)
            yield Batch([], commits, np.arange(self._line - len(commits), self._line))

    def _chosen(self, snapshot: Snapshot) -> list[Table]:
        tables = [
            table
            for table in snapshot.tables.values()
            if self.wants(table.name, table.label)
            and (self._named or not (table.is_derived or table.name == REJECTS))
        ]
        misfits = {table.name: error for table in tables if (error := self._misfit(table))}
        if misfits and (self._named or len(misfits) == len(tables)):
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

    def _lanes(self, logs: list[ChangeLog], after: int, upto: int) -> list[Lane]:
        lanes = []
        for log in logs:
            for era in log.eras:
                if (
                    any(each.last_seq > after and each.first_seq <= upto for each, _ in era.files)
                    and after < upto
                ):
                    changes = log.paired_in(era, after, upto)
                    lanes.append(
                        Lane(era, self._condition.apply(log.table, changes) if self._condition else changes)
                    )
        return lanes

    def _last(self, logs: list[ChangeLog], after: int, upto: int, count: int) -> tuple[list[Lane], int]:
        """Lanes that end with the last `count` changes, and how many they have before those."""
        reach = 1
        while count:
            lanes = self._lanes(logs, max(after, upto - reach), upto)
            found = sum(lane.count(count) for lane in lanes)
            if found >= count or upto - reach <= after:
                return [lane.last(count) for lane in lanes], max(found - count, 0)
            reach *= _WIDENING
        return [], 0

    def _era_at(self, log: ChangeLog, seq: int) -> Era:
        """The era that a reader who has come as far as `seq` knows."""
        if log.table.name in self._declared:
            return log.eras[min(self._declared[log.table.name][0], len(log.eras) - 1)]
        used = [era for era in log.eras if era.files]
        if log.table.last_seq <= seq or not used:
            return log.eras[-1]
        begun = (era for era in reversed(used) if any(each.first_seq <= seq for each, _ in era.files))
        return next(begun, used[0])

    def _declare(self, era: Era, seq: int) -> Iterator[Change]:
        name, now = era.table.name, (era.number, shape_of(era))
        known = self._declared.get(name)
        if known != now:
            self._declared[name] = now
            yield Declared(name, now[1])
            if known and known[0] != era.number:
                yield Truncate(name, seq)

    def _batches(self, lanes: list[Lane], skipped: int) -> Generator[Change, None, Commit | None]:
        """Returns the commit of the last rows, which is still to be sent."""
        unclosed = None
        for turn in merge(lanes, self._warehouse.temporary):
            seqs, ords = (
                np.concatenate([piece[name].to_numpy() for _, piece in turn]) for name in ("_seq", "_ord")
            )
            order = np.lexsort((ords, seqs)) if len(turn) > 1 else np.arange(len(seqs))
            # Rows take the odd lines, which leaves room before each for a commit.
            lines = np.empty_like(order)
            lines[order] = self._line + 1 + 2 * np.arange(len(order))
            shares = np.split(lines, np.cumsum([len(piece) for _, piece in turn])[:-1])
            rows = [lane.rows(piece, share) for (lane, piece), share in zip(turn, shares, strict=True)]
            seqs = seqs[order]
            ends = np.append(np.flatnonzero(np.diff(seqs)), len(seqs) - 1)
            times = as_text(pa.concat_arrays([each.ts for each in rows]).take(order[ends]), "timestamptz")
            commits = [
                Commit(self._source, str(seq), ts)
                for seq, ts in zip(seqs[ends].tolist(), times.to_pylist(), strict=True)
            ]
            commit_lines = self._line + 2 + 2 * ends[:-1]
            if unclosed and int(unclosed.position) != seqs[0]:
                commits, commit_lines = [unclosed, *commits], np.append(self._line, commit_lines)
            batch, unclosed = Batch(rows, commits[:-1], commit_lines), commits[-1]
            if skipped:
                batch = batch.split(self._line + 1 + 2 * skipped)[1]
                if skipped >= len(seqs):
                    unclosed = None
                skipped = max(skipped - len(seqs), 0)
            self._line += 2 * len(seqs)
            for (lane, _), each in sorted(zip(turn, rows, strict=True), key=lambda pair: pair[1].lines[0]):
                if self._declared[each.table][0] != lane.era.number:
                    head, batch = batch.split(int(each.lines[0]))
                    if head.rows or head.commits:
                        yield head
                    yield from self._declare(lane.era, each.tx[0].as_py())
            if batch.rows:
                yield batch
        return unclosed

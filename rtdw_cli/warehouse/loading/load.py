"""Loading: the stream's events into commits.

Each commit line that has changes takes its own `_seq`, but those that arrive together share one write.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.errors import BadData, Failure, UsageError
from rtdw_cli.stream import values
from rtdw_cli.stream.events import Batch, Declared, Event, Hold, Open, Pause, Reject, Resume, Truncate, marked
from rtdw_cli.stream.formats.envelopes import VERSIONS_TABLE
from rtdw_cli.stream.reader import cut_short
from rtdw_cli.stream.shape import Shape
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.loading import holds, rejects
from rtdw_cli.warehouse.loading.commit import Committer
from rtdw_cli.warehouse.loading.folding import Folder
from rtdw_cli.warehouse.loading.pending import Pending
from rtdw_cli.warehouse.loading.sources import OpenSource, Sources
from rtdw_cli.warehouse.records import HELD, REJECTS

_LONGEST_DELAY = 0.25  # seconds for which whole transactions may wait for others, while input is plentiful
_DELAY_A_TABLE = 0.004  # or, for a commit to hundreds of tables, several times what that takes
_SHOWN_REJECTS = 3


@dataclass
class Outcome:
    changes: int = 0
    rejected: int = 0
    first_rejects: list[Reject] = field(default_factory=list)
    unused_types: list[str] = field(default_factory=list)  # the columns of --type that no table has

    def note_rejects(self, rejects: list[Reject]) -> None:
        self.rejected += len(rejects)
        self.first_rejects += rejects[: _SHOWN_REJECTS - len(self.first_rejects)]


class Loader:
    def __init__(
        self,
        warehouse: Warehouse,
        on_reject: Callable[[Reject], None],
        prefix: str = "",
        replace: bool = False,
    ) -> None:
        """`on_reject` hears of the first few bad lines, once they are safely kept."""
        self.outcome = Outcome()
        self.is_feed = False  # the input has no open line, but mirrors a database
        self._on_reject = on_reject
        self._warehouse = warehouse
        self._prefix = prefix
        self._replaces = replace
        self._committer = Committer(warehouse)
        self._folder = Folder(warehouse.folder)
        self._sources = Sources(warehouse.catalog)
        self._unfinished: Batch | None = None  # rows after the last commit line, kept out of `pending`
        self._line_shift = self._last_line = 0
        self._holders: set[str] = set()  # the sources whose next commit leaves held files to remove
        self._start_afresh()

    def known(self, name: str) -> Shape | None:
        held = self.pending.tables.get(self._prefix + name) if self.pending.is_resumed else None
        if held and held.parts:
            return held.parts[-1].shape
        table = self._warehouse.catalog.table(self._prefix + name)
        return table.shape if table else None

    def load(self, events: Iterable[Event], at_once: bool, expected_table: str | None = None) -> None:
        """Load one input. If `at_once`, plain input waits for `finish`; else it commits as it arrives."""
        self._line_shift = self._last_line
        self._sources = Sources(self._warehouse.catalog)
        is_empty = True
        try:
            for event in events:
                is_empty &= isinstance(event, Pause)
                self._take(event)
                if self._is_due(event) and (self._sources.open or not (at_once or self._replaces)):
                    self._commit()
        except Failure:
            if self._is_whole and (self._sources.open or not (at_once or self._replaces)):
                self._commit()
            raise
        if is_empty and expected_table:
            self._clear_if_replacing(self._prefix + expected_table)
        if self._sources.open:
            self._end_of_stream()

    def finish(self) -> Outcome:
        self._commit()
        if self._warehouse.catalog.table(self._prefix + VERSIONS_TABLE):
            self._delete_outdated()
        self._folder.finish()
        return self.outcome

    def _delete_outdated(self) -> None:
        from rtdw_cli.warehouse.loading.versions import outdated_rows  # it needs DuckDB, which few loads do

        pending = Pending(self._warehouse.new_file)
        for rows in outdated_rows(self._warehouse, self._prefix):
            pending.add(rows, np.zeros(len(rows), np.int64), np.full(len(rows), pending.began))
        if pending.tables:
            self._folder.committed(self._committer.commit(pending, 1, lambda seq: None))

    def _start_afresh(self) -> None:
        self.pending = Pending(self._warehouse.new_file)
        self._seqs = 0  # taken by the commit lines in `pending`
        self._has_loose_changes = False  # in `pending`, with no commit line after them
        self._has_commit_line = False
        self._counted = Outcome()
        self._since = time.monotonic()

    @property
    def _is_whole(self) -> bool:
        return self._has_commit_line if self._sources.open else bool(self.pending.tables)

    def _is_due(self, event: Event) -> bool:
        may_end = isinstance(event, Batch) and not event.continues
        delay = max(_LONGEST_DELAY, len(self.pending.tables) * _DELAY_A_TABLE)
        is_late = may_end and time.monotonic() - self._since > delay
        return self._is_whole and (isinstance(event, Pause) or is_late)

    def _take(self, event: Event) -> None:
        if isinstance(event, Pause):
            return
        if isinstance(event, Open):
            self._open(event)
            return
        # Whole transactions go first, unless this brings the end of the next one.
        if self._has_commit_line and not (isinstance(event, Batch) and event.commits):
            self._commit()
        if isinstance(event, Batch):
            if self.pending.is_resumed and event.commits:  # it is dated apart from those that follow
                end, event = event.split(int(event.commit_lines[0]) + 1)
                self._take_batch(end)
                self._commit()
            self._take_batch(event)
            return
        self._add_unfinished()
        if isinstance(event, Hold | Resume):
            self._hold_or_resume(marked(event, self._prefix))
            return
        name = self._prefix + (event.table or "")
        self._sources.note_unclaimed(name)
        source = self._sources.database_of(name)
        if isinstance(event, Declared):
            self._clear_if_replacing(name)
            self.pending.declare(name, event.shape, source.name if source else None)
        else:
            self._truncate(name, event, source)

    def _open(self, line: Open) -> None:
        if self._replaces:
            raise UsageError(
                "--replace is for plain input; on a stream it would keep only the latest changes."
            )
        if self._is_whole:
            self._commit()
        if line.source not in self._sources.open and self._has_changes_without_commit():
            raise BadData(
                f"the stream of {line.source} begins inside another's transaction, which was not stored."
            )
        self.pending.discard()
        self._unfinished = None
        self._start_afresh()
        self._sources.begin(line, self._prefix)
        if self._warehouse.catalog.entry(HELD, line.source):
            self._holders.add(line.source)

    def _hold_or_resume(self, line: Hold | Resume) -> None:
        if line.source not in self._sources.open:
            raise BadData(f"a hold or resume of {line.source} follows no open line of that source.")
        source = self._sources.open[line.source]
        if isinstance(line, Hold):
            source.check_resumed()
            self._sources.claim(line.source, self.pending)
            holds.keep(self._warehouse, line, self.pending, lambda: self._sources.check_unmoved(line.source))
            self._holders.add(line.source)
            return
        if self.pending.tables:
            raise BadData(f"a resume of {line.source} comes inside a transaction, which was not stored.")
        self.pending, self._has_loose_changes = holds.restore(self._warehouse, line), True
        source.awaits_resume = False
        source.raise_times(np.array([self.pending.last_ts]))
        ahead = max(self.pending.next_ord // 2 - self._last_line, 0)  # new lines must follow the held ones
        self._line_shift += ahead
        self._last_line += ahead

    def _take_batch(self, batch: Batch) -> None:
        batch = self._in_our_terms(batch)
        if not self._sources.latest:
            self._add(batch)
            return
        misfits = (line for line, reject in batch.rejects.items() if not reject.set_aside)
        bad = min((line for line in misfits if self._sources.is_database_at(batch, line)), default=None)
        if bad is not None:
            reject, batch = batch.rejects[bad], batch.split(bad)[0]
        if batch.commits:
            whole, rest = batch.split(int(batch.commit_lines[-1]) + 1)
            self._add_unfinished()
            self._add(whole)
            self._unfinished = rest
        elif bad is None:
            self._add_unfinished()
            self._add(batch)
        if bad is not None:
            raise BadData(
                f"{reject.place}: {reject.reason}; the load stopped before this transaction.",
                f"To let it in: rtdw-load {reject.flag}"
                if reject.flag
                else "Mend what wrote the line, and run the pipeline again.",
            )

    def _in_our_terms(self, batch: Batch) -> Batch:
        """With the prefix, and with line numbers that go on from the last input's."""
        shift, prefix = self._line_shift, self._prefix
        if shift or prefix:
            batch = Batch(
                [replace(rows, table=prefix + rows.table, lines=rows.lines + shift) for rows in batch.rows],
                batch.commits,
                batch.commit_lines + shift,
                {
                    line + shift: msgspec.structs.replace(
                        reject, table=reject.table and prefix + reject.table
                    )
                    for line, reject in batch.rejects.items()
                },
            )
        self._last_line = max(
            [self._last_line, *(int(rows.lines[-1]) for rows in batch.rows), *batch.rejects]
        )
        return batch

    def _add_unfinished(self) -> None:
        if self._unfinished is not None:
            batch, self._unfinished = self._unfinished, None
            self._add(batch)

    def _add(self, batch: Batch) -> None:
        # Should this fail halfway, what is pending must not pass for whole transactions.
        had_commit_line, self._has_commit_line = self._has_commit_line, False
        self._sources.reach(batch.commits)
        if not self.pending.tables:
            self._since = time.monotonic()
        all_rows = [
            *batch.rows,
            *([rejects.as_rows(batch.rejects, self.pending.began)] if batch.rejects else []),
        ]
        # For each row, which commit line is its own.
        turns = [np.searchsorted(batch.commit_lines, rows.lines) for rows in all_rows]
        has_changes = np.zeros(len(batch.commits) + 1, np.bool_)
        has_changes[0] = self._has_loose_changes
        for turn in turns:
            has_changes[turn] = True
        seqs = self._seqs + np.cumsum(has_changes) - has_changes
        self._sources.note_writers(batch, self.pending)
        times = self._sources.times(all_rows, self.pending.began)
        for rows, turn, ts in zip(all_rows, turns, times, strict=True):
            self._clear_if_replacing(rows.table)
            source = self._sources.database_of(rows.table)
            self.pending.add(rows, seqs[turn], ts, source.name if source else None)
        self._seqs, self._has_loose_changes = int(seqs[-1]), bool(has_changes[-1])
        self._has_commit_line = had_commit_line or bool(batch.commits)
        self._counted.changes += sum(map(len, batch.rows))
        self._counted.note_rejects([batch.rejects[line] for line in sorted(batch.rejects)])

    def _truncate(self, name: str, line: Truncate, source: OpenSource | None) -> None:
        ts = self.pending.began
        if line.ts is not None:
            ts = values.parse(pa.array([line.ts]), "timestamptz").view(pa.int64())[0].as_py()
            if ts is None or not line.ts[0].isdigit():
                raise BadData(f"the _ts of a truncate of {name}, {line.ts!r}, is not an ISO 8601 time.")
        if source:
            ts = int(source.raise_times(np.array([ts]))[0])
        self._clear(name, ts, None if line.tx is None else str(line.tx), source.name if source else None)

    def _clear_if_replacing(self, name: str) -> None:
        if self._replaces and name not in self.pending.tables and name != REJECTS:
            self.pending.truncate(name, 0, self._line_shift, self.pending.began)

    def _clear(
        self, name: str, ts: int | None = None, tx: str | None = None, source: str | None = None
    ) -> None:
        # Its own line has no number here, but the one after the last row's is free.
        self._last_line += 1
        self.pending.truncate(
            name, self._seqs, self._last_line, self.pending.began if ts is None else ts, tx, source
        )
        self._has_loose_changes = True

    def _has_changes_without_commit(self) -> bool:
        return self._has_loose_changes or bool(
            self._unfinished and (self._unfinished.rows or self._unfinished.rejects)
        )

    def _end_of_stream(self) -> None:
        if self._has_commit_line:
            self._commit()
        if self._has_changes_without_commit():
            self._folder.finish()
            raise cut_short()
        self._start_afresh()

    def _commit(self) -> None:
        if not self.pending.tables and not self._has_commit_line:
            return
        pending, counted, seqs = self.pending, self._counted, self._seqs + self._has_loose_changes
        self._start_afresh()
        if pending.is_resumed:
            pending.date_as_one()
        released = {name for name, source in self._sources.open.items() if source.is_moved} & self._holders
        on_strays = counted.note_rejects if self._sources.open or self.is_feed else None
        tables = self._committer.commit(pending, seqs, lambda seq: self._sources.store(), on_strays)
        self._folder.committed(tables)
        if released:
            self._holders -= released
            self._warehouse.collect_garbage()
        for reject in counted.first_rejects[: max(_SHOWN_REJECTS - self.outcome.rejected, 0)]:
            self._on_reject(reject)
        self.outcome.changes += counted.changes
        self.outcome.rejected += counted.rejected
        if self._prefix + VERSIONS_TABLE in pending.tables:
            self._delete_outdated()

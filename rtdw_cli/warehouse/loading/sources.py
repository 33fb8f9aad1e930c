"""The sources of one load: their positions, their clocks, and the tables that each writes."""

import shlex
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from rtdw_cli.errors import BadData, Failure, TryAgain
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.events import Batch, Commit, Open, Rows
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.loading.pending import Pending
from rtdw_cli.warehouse.records import HELD, REJECTS, SourceRecord


@dataclass
class OpenSource:
    line: Open
    expected: str | None  # the stored position, if no one else has moved it
    record: SourceRecord  # as the next commit will store it
    is_moved: bool = False
    awaits_resume: bool = False

    @property
    def name(self) -> str:
        return self.line.source

    def check_resumed(self) -> None:
        """Without the rows that were held, the rest of a snapshot would pass for all of it."""
        if self.awaits_resume:
            raise BadData(
                f"the stream of {self.name} goes on with a snapshot, but its resume line is missing; "
                "nothing of it was stored.",
                "A filter must pass the hold and resume lines on. Mend it, and run the pipeline again.",
            )

    def raise_times(self, times: Indices) -> Indices:
        """The times of its next rows, raised wherever they would run backwards."""
        raised = np.maximum.accumulate(times)
        if self.record.last_ts is not None:
            raised = np.maximum(raised, self.record.last_ts)
        self.record = self.record._replace(last_ts=int(raised[-1]))
        return raised


class Sources:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.open: dict[str, OpenSource] = {}
        self.latest: OpenSource | None = None
        self._writers: dict[str, OpenSource] = {}  # by table, where several sources share the stream
        self._unclaimed: set[str] = set()  # the tables of a transaction whose source is yet to show

    def begin(self, line: Open, prefix: str) -> None:
        with self._catalog.transaction():
            record = self._catalog.source(line.source)
            after = record.position if line.afresh else line.after
            _check_position(record, after)
            if after is not None and not (line.afresh or line.files):
                _check_prefix(record, prefix)
            record = record._replace(prefix=prefix)
            if line.token:
                self._catalog.save_source(record._replace(token=line.token))
        source = OpenSource(line, after, record, awaits_resume=line.resumes is not None)
        self.latest = self.open[line.source] = source
        self._unclaimed = set()
        self._writers |= {table: source for table, old in self._writers.items() if old.name == source.name}

    def reach(self, commits: list[Commit]) -> None:
        for commit in commits:
            if commit.source not in self.open:
                raise BadData(f"a commit of {commit.source} follows no open line of that source.")
            if commit.state is not None or commit.gauges is not None:
                source = self.open[commit.source]
                state = source.record.state if commit.state is None else commit.state
                source.record = source.record._replace(
                    state=state, gauges=source.record.gauges | (commit.gauges or {})
                )
        for name, commit in {commit.source: commit for commit in commits}.items():
            source = self.open[name]
            source.check_resumed()
            source.record = source.record._replace(position=commit.position, source_ts=commit.ts)
            source.is_moved = True

    def is_database_at(self, batch: Batch, line: int) -> bool:
        """A line belongs to the source of the next commit or, until that comes, to the one opened last."""
        turn = int(np.searchsorted(batch.commit_lines, line))
        source = self.open.get(batch.commits[turn].source) if turn < len(batch.commits) else self.latest
        return source is None or not source.line.files

    def note_writers(self, batch: Batch, pending: Pending) -> None:
        if len(self.open) < 2:
            return
        if batch.commits:
            self.claim(batch.commits[0].source, pending)
        names = np.array([commit.source for commit in batch.commits])
        for rows in batch.rows:
            turns = np.searchsorted(batch.commit_lines, rows.lines)
            for name in np.unique(names[turns[turns < len(names)]]):
                self._note_writer(rows.table, self.open[name])
            if turns[-1] == len(names):
                self.note_unclaimed(rows.table)

    def note_unclaimed(self, table: str) -> None:
        if len(self.open) > 1:
            self._unclaimed.add(table)

    def claim(self, name: str, pending: Pending) -> None:
        """A commit or a hold has told whose the lines before it were."""
        tables, self._unclaimed = self._unclaimed, set()
        for table in tables:
            self._note_writer(table, self.open[name])
            if (source := self.database_of(table)) is self.open[name] and table in pending.tables:
                changes = pending.tables[table]
                changes.source = changes.source or name
                if source and changes.last_ts is not None:
                    source.raise_times(np.array([changes.last_ts]))

    def _note_writer(self, table: str, source: OpenSource) -> None:
        if not source.line.files and self._writers.setdefault(table, source) is not source:
            raise Failure(
                f"both {self._writers[table].name} and {source.name} write {table}.",
                "Load each with its own --prefix, or rename one's tables on the way.",
            )

    def database_of(self, table: str) -> OpenSource | None:
        """The database that the table's changes come from, if they are known to come from one."""
        source = self.latest if len(self.open) < 2 else self._writers.get(table)
        return source if source and not source.line.files and table != REJECTS else None

    def times(self, all_rows: list[Rows], now: int) -> list[Indices]:
        """Each row's `_ts` in microseconds, which within a database never runs backwards."""
        times: list[Indices] = [
            np.full(len(rows), now) if rows.ts is None else rows.ts.view(pa.int64()).fill_null(now).to_numpy()
            for rows in all_rows
        ]
        for source in self.open.values():
            own = [index for index, rows in enumerate(all_rows) if self.database_of(rows.table) is source]
            if not own:
                continue
            order = np.argsort(np.concatenate([all_rows[index].lines for index in own]), kind="stable")
            merged = np.concatenate([times[index] for index in own])
            merged[order] = source.raise_times(merged[order])
            for index in own:
                times[index], merged = np.split(merged, [len(times[index])])
        return times

    def check_unmoved(self, name: str) -> None:
        _check_position(self._catalog.source(name), self.open[name].expected)

    def store(self) -> None:
        """In the commit's transaction, swap each position, provided that it is still the one we left."""
        for name, source in self.open.items():
            if source.is_moved:
                stored = self._catalog.source(name)
                _check_position(stored, source.expected)
                self._catalog.save_source(source.record._replace(token=stored.token, stored_at=time.time()))
                self._catalog.drop_entry(HELD, name)
                source.expected, source.is_moved = source.record.position, False


def check_warehouse(line: Open, folder: Path) -> None:
    """Capture that asks one warehouse for its position, and feeds another, would never be acknowledged."""
    if line.warehouse is None or Path(line.warehouse) == folder.resolve():
        return
    if line.warehouse_id is None or not Catalog.exists(folder) or Catalog(folder).id != line.warehouse_id:
        raise Failure(
            f"capture and load are on different warehouses: {line.warehouse} and {folder.absolute()}.",
            "Give both the same -w DIR, or set RTDW_WAREHOUSE.",
        )


def _check_prefix(stored: SourceRecord, prefix: str) -> None:
    """Changes that went on into other tables would leave both sets incomplete."""
    if stored.prefix != prefix:
        before = f"--prefix {shlex.quote(stored.prefix)}" if stored.prefix else "no --prefix"
        raise Failure(
            f"{stored.name} has been loaded with {before}, so its changes must go to the same tables.",
            f"Load it with {before}. For a second copy, give it another name: rtdw-capture --name NAME",
        )


def _check_position(stored: SourceRecord, expected: str | None) -> None:
    if stored.position != expected:
        raise TryAgain(
            f"this stream of {stored.name} continues from {expected or 'nothing'}, but the warehouse is at "
            f"{stored.position or 'nothing'}; the rest of it was not stored.",
            "Another loader may have taken these changes, or capture may be reading a different warehouse.\n"
            "Run capture and load again, with the same -w.",
        )

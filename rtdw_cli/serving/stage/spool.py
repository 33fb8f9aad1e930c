"""Staging standard input. It is loaded into a private warehouse, the spool, and staged from there.

So it has every mode, and the loader's promise: a source's position is stored with its rows, and capture can
ask the spool for it as it would any warehouse.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

import numpy as np

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.spooling import check_continuity, read_stdin
from rtdw_cli.serving.stage.feed import StagingFeed
from rtdw_cli.serving.stage.journal import as_journal, source_shape
from rtdw_cli.serving.stage.schedule import Runner, Schedule
from rtdw_cli.stream.events import Batch, Event, Open, Pause, Reject
from rtdw_cli.stream.reader import ReadOptions
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.loading.load import Loader, Outcome
from rtdw_cli.warehouse.records import REALTIME
from rtdw_cli.warehouse.sweeping.sweep import sweep_partition

_ENTRY = ("stage-spool", "kind")
_SWEPT_AFTER_ROWS = 100_000


class Spooler:
    def __init__(
        self,
        feed: StagingFeed,
        schedule: Schedule,
        table: str,
        options: ReadOptions,
        on_reject: Callable[[Reject], None],
    ) -> None:
        self._feed = feed
        self._folder = feed.warehouse.folder
        self._lists_changes = feed.settings.mode == "changes" and not feed.settings.query
        self._schedule = schedule
        self._table = table
        self._options = options
        self._on_reject = on_reject

    def run(self) -> Outcome:
        """Load in one thread and cut cycles in this one. What arrived whole is staged, come what may."""
        catalog = self._feed.warehouse.catalog
        if catalog.seq and catalog.entry(*_ENTRY) is None:
            raise UsageError(
                f"{self._folder} is a warehouse, not a spool.", "To stage from it, leave out the -."
            )
        if catalog.seq and catalog.entry(*_ENTRY) == "journal" and not self._lists_changes:
            raise UsageError(
                f"{self._folder} holds changes but not whole tables, so it is only for --mode changes.",
                "For another mode or a --query, use another folder.",
            )
        self._feed.begin()
        loaded: Future[Outcome] = Future()
        loader = threading.Thread(target=self._load_into, args=(loaded,), daemon=True)
        loader.start()
        if not self._schedule.follow:
            loader.join()
        try:
            Runner(self._feed, self._schedule, self._tidy).run(loaded.done)
        except Failure as error:
            kept = "What was read is kept in the spool, so don't send it again: to stage it, give </dev/null."
            error.remedy = "\n".join(filter(None, [error.remedy, kept]))
            raise
        return loaded.result()

    def _load_into(self, loaded: "Future[Outcome]") -> None:
        try:
            with Warehouse.open(self._folder) as spool:
                outcome = self._load(spool)
            loaded.set_result(outcome)
        except Exception as error:
            loaded.set_exception(error)

    def _load(self, spool: Warehouse) -> Outcome:
        loader = Loader(spool, self._on_reject)
        first, read = read_stdin(loader, self._table, self._options, source_shape)
        if first is None:
            return loader.finish()
        is_journal = self._settle_kind(spool, first)
        events = _continued(spool, itertools.chain([first, Pause()], read), is_journal)
        if self._schedule.rows and not isinstance(first, Open):
            events = _in_portions(events, self._schedule.rows)
        loader.load(as_journal(events) if is_journal else events, at_once=not self._schedule.follow)
        return loader.finish()

    def _settle_kind(self, spool: Warehouse, first: Event) -> bool:
        """Whether the spool is a journal. Otherwise it mirrors the tables, and needs all their rows."""
        has_snapshot = (
            isinstance(first, Open) and bool(first.token) and not first.files and first.after is None
        )
        with spool.catalog.transaction():
            kind = spool.catalog.entry(*_ENTRY) if spool.catalog.seq else None
            kind = kind or ("journal" if self._lists_changes and not has_snapshot else "mirror")
            spool.catalog.put_entry(*_ENTRY, kind)
        return bool(kind == "journal")

    def _tidy(self) -> None:
        """No one else sweeps a spool."""
        spool = self._feed.warehouse
        segments = (segment for table in self._feed.tables() for segment in spool.catalog.segments(table.id))
        if sum(segment.rows for segment in segments if segment.kind == REALTIME) >= _SWEPT_AFTER_ROWS:
            sweep_partition(spool)


def _continued(spool: Warehouse, events: Iterable[Event], is_journal: bool) -> Iterator[Event]:
    for event in events:
        if isinstance(event, Open):
            yield Pause()  # so that the loader has stored all that came before
            check_continuity(spool, event, is_journal, "staged")
        yield event


def _in_portions(events: Iterable[Event], size: int) -> Iterator[Event]:
    """Plain input has no transactions, so pause it where a cycle is full: the loader commits at a pause."""
    count = 0
    for event in events:
        if isinstance(event, Batch) and event.rows:
            lines = np.sort(np.concatenate([rows.lines for rows in event.rows]))
            for line in lines[size - count - 1 :: size].tolist():
                portion, event = event.split(line + 1)
                yield from (portion, Pause())
            count = (count + len(lines)) % size
        yield event

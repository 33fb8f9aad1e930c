"""Standard input is loaded into a private warehouse, the spool, and dispatched from its log.

So a dead target holds up no other, a restart loses nothing, and a source's position is stored with its rows,
where capture can ask for it as it would any warehouse.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.dispatch import departures, journal
from rtdw_cli.serving.dispatch.resending import note_resending
from rtdw_cli.serving.dispatch.trimming import KIND, trim
from rtdw_cli.serving.spooling import check_continuity, read_stdin
from rtdw_cli.stream.events import Batch, Declared, Event, Open, Pause, Reject
from rtdw_cli.stream.reader import ReadOptions
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.loading.load import Loader, Outcome
from rtdw_cli.warehouse.spools import leave_word

_TRIMMED_AFTER_ROWS = 200_000
_TRIMMED_AFTER_SECONDS = 5
_SILENT_SECONDS = 10


@dataclass
class Spooler:
    folder: Path
    table: str
    options: ReadOptions
    on_reject: Callable[[Reject], None]

    def __post_init__(self) -> None:
        self.loaded: Future[Outcome] = Future()
        self._began = time.monotonic()
        self._has_spoken = self._has_stored = False

    @property
    def is_current(self) -> bool:
        """Whether the sender has had its chance to tell what cleared while nothing was running."""
        is_silent = not self._has_spoken and time.monotonic() - self._began > _SILENT_SECONDS
        return self._has_stored or is_silent or self.loaded.done()

    def prepare(self, warehouse: Path) -> None:
        """Make the spool, and leave word of it in the warehouse, if there is one, for rtdw-admin erase."""
        with Warehouse.open(self.folder, create=True) as spool:
            if spool.catalog.seq and spool.catalog.entry(*KIND) is None:
                raise UsageError(
                    f"{self.folder} is a warehouse, not a spool.", "To dispatch from it, leave out --stdin."
                )
        leave_word(warehouse, self.folder)

    def start(self, needs_tables: bool) -> None:
        """`needs_tables` if some target takes the whole stream, which a journal can't give."""
        if not (self.loaded.running() or self.loaded.done()):
            self.loaded.set_running_or_notify_cancel()
            threading.Thread(target=self._load_all, args=(needs_tables,), daemon=True).start()

    def _load_all(self, needs_tables: bool) -> None:
        try:
            with Warehouse.open(self.folder) as spool:
                spool.collect_garbage()  # what a killed run has left
                outcome = self._load(spool, needs_tables)
            self.loaded.set_result(outcome)
        except Exception as error:
            self.loaded.set_exception(error)

    def _load(self, spool: Warehouse, needs_tables: bool) -> Outcome:
        loader = Loader(spool, self.on_reject)
        first, read = read_stdin(loader, self.table, self.options, journal.source_shape)
        if first is not None:
            self._has_spoken = True
            is_journal = self._settle_kind(spool.catalog, first, needs_tables)
            events = self._watched(spool, itertools.chain([first], read), is_journal)
            if is_journal:
                events = journal.packed(events)
            elif isinstance(first, Batch):  # a stream with control lines speaks for itself
                events = departures.keyed(spool, events)
            loader.load(_trimming(spool, loader, events), at_once=False)
        return loader.finish()

    def _settle_kind(self, catalog: Catalog, first: Event, needs_tables: bool) -> bool:
        """Whether the spool is a journal. Otherwise it mirrors the tables, and so knows every old row."""
        is_whole = isinstance(first, Open) and (first.afresh or (bool(first.token) and first.after is None))
        is_keyed = bool(self.options.key or (isinstance(first, Declared) and first.shape.key))
        is_keyed |= departures.opens_with_departures(first)
        needed = "mirror" if is_whole or is_keyed or needs_tables else None
        with catalog.transaction():
            kind = (catalog.entry(*KIND) if catalog.seq else None) or needed or "journal"
            catalog.put_entry(*KIND, kind)
        if needed and kind != needed:
            raise UsageError(
                f"{self.folder} holds changes but not whole tables, which this input or target needs.",
                "Give it a spool of its own: --spool DIR",
            )
        return bool(kind == "journal")

    def _watched(self, spool: Warehouse, events: Iterable[Event], is_journal: bool) -> Iterator[Event]:
        is_open = is_whole = is_resending = False
        note_resending(spool.catalog, False)
        for event in events:
            if isinstance(event, Open):
                yield Pause()  # so that the loader has stored all that came before
                is_open, is_resending = True, event.afresh
                note_resending(spool.catalog, is_resending)
                if not is_resending:
                    check_continuity(spool, event, is_journal, "dispatched", "Give rtdw-watch no --cursor.")
            is_whole |= isinstance(event, Batch) and bool(event.commits or not is_open)
            if is_resending and isinstance(event, Batch) and event.commits:
                resent, event = event.split(int(event.commit_lines[0]) + 1)
                yield from (resent, Pause())
                note_resending(spool.catalog, is_resending := False)
            yield event
            if isinstance(event, Pause):
                self._has_stored = is_whole


def _trimming(spool: Warehouse, loader: Loader, events: Iterable[Event]) -> Iterator[Event]:
    """On the loader's thread, and when it has stored what it had."""
    changes, at = 0, time.monotonic()
    for event in events:
        yield event
        is_time = isinstance(event, Pause) and time.monotonic() - at > _TRIMMED_AFTER_SECONDS
        if is_time or loader.outcome.changes - changes >= _TRIMMED_AFTER_ROWS:
            yield Pause()
            trim(spool)
            changes, at = loader.outcome.changes, time.monotonic()

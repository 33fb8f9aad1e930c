"""Running many updates on two threads, in steps, so that all their files are synced together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import TypeVar

from rtdw_cli.durable import batches
from rtdw_cli.progress import Report
from rtdw_cli.serving.huge_rows import NO_READING_AHEAD, beware_of_huge_rows
from rtdw_cli.serving.publishing.rows import Rows
from rtdw_cli.serving.publishing.store import Store
from rtdw_cli.serving.publishing.updating import Update
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.records import Segment
from rtdw_cli.warehouse.snapshot import Snapshot

_THREADS = 2
_MEMORY = "750MB"  # for each
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def run_updates(
    updates: Sequence[Update], snapshot: Snapshot, store: Store, scratch: Path, report: Report
) -> None:
    by_table: dict[str, list[Update]] = {}
    for update in updates:
        by_table.setdefault(update.table.name, []).append(update)
    begun = count()

    def eras_of(connection: Connection, name: str) -> list[Era]:
        """The present and the history both need to know which versions have ended, which is costly."""
        eras = Era.all(connection, snapshot.tables[name], snapshot.files(name))
        if any(update.is_behind for update in by_table[name]):
            return [era.with_ends_saved(Path(drafts, f"ends-{era.table.id}-{era.number}")) for era in eras]
        return eras

    def write(connection: Connection, update: Update) -> list[str]:
        report(update.table.label, next(begun), len(updates))
        rows = Rows(connection, eras[update.table.name], update.is_history)
        return update.write(rows, Path(drafts))

    for names in batches(by_table, lambda name: sum(each.size for each in snapshot.segments[name])):
        batch = [update for name in names for update in by_table[name]]
        segments = [segment for name in names for segment in snapshot.segments[name]]
        with TemporaryDirectory(dir=scratch) as drafts, _Crew(Path(drafts), segments) as crew:
            eras = dict(zip(names, crew.map(eras_of, names), strict=True))
            store.sync(chain(*crew.map(write, batch)))
            store.sync(chain(*crew.map(lambda _, update: update.commit(), batch)))


class _Crew(ExitStack):
    """Threads, and as many connections, which they open side by side."""

    def __init__(self, spill: Path, segments: Sequence[Segment]) -> None:
        super().__init__()
        self._open = self.enter_context(ExitStack())  # until the threads have ended
        self._threads = self.enter_context(ThreadPoolExecutor(_THREADS))
        self._free: SimpleQueue[Future[Connection]] = SimpleQueue()
        for number in range(_THREADS):
            self._free.put(self._threads.submit(self._connect, spill / f"spill-{number}", segments))

    def map(self, work: Callable[[Connection, _Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        def with_connection(item: _Item) -> _Result:
            opened = self._free.get()
            try:
                return work(opened.result(), item)
            finally:
                self._free.put(opened)

        return self._threads.map(with_connection, items)

    def _connect(self, spill: Path, segments: Sequence[Segment]) -> Connection:
        connection = self._open.enter_context(connect(spill, _MEMORY)).execute(NO_READING_AHEAD)
        beware_of_huge_rows(connection, segments)
        return connection

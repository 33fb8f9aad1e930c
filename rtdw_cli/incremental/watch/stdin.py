"""Standard input, read ahead on a thread of its own and handed over in whole transactions."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from rtdw_cli.errors import BadData, Failure, TryAgain
from rtdw_cli.incremental.watch.arrivals import Arrivals
from rtdw_cli.incremental.watch.piped import PipedTable
from rtdw_cli.incremental.watch.reading import Wanted
from rtdw_cli.sql.connection import Connection
from rtdw_cli.stream.blocks import STDIN, Input
from rtdw_cli.stream.events import Batch, Declared, Event, Open, Pause, Reject, Truncate
from rtdw_cli.stream.reader import Reader, ReadOptions

_EVENTS_AHEAD = 4
# While input is plentiful, a step waits for more of it: a large step costs little more than a small one.
_PLENTY = 2_000
_LONGEST_DELAY = 0.4
_LULL = 0.03
_SHOWN_REJECTS = 3


class Stdin:
    def __init__(
        self,
        connection: Connection,
        options: ReadOptions,
        default_table: str | None,
        wanted: dict[str, Wanted],
        say: Callable[[str, str | None], None],
    ) -> None:
        self.tables: dict[str, PipedTable] = {}  # those that some query reads, by name in lower case
        self.unread: set[str] = set()  # the others
        self.has_ended = False
        self.position = 0  # the last line of the whole transactions
        self._connection, self._say = connection, say
        self._wanted = wanted
        self._is_read: dict[str, bool] = {}
        self._open: Open | None = None
        self._line = self._rejected = self._count = 0
        self._has_news = self._is_unfinished = False
        self._failure: Exception | None = None
        self._events: queue.Queue[Event | Exception | None] = queue.Queue(_EVENTS_AHEAD)
        threading.Thread(target=self._read_ahead, args=(options, default_table), daemon=True).start()

    def want(self, wanted: dict[str, Wanted]) -> None:
        self._wanted = wanted
        for name in self.tables.keys() & wanted.keys():
            self.tables[name].arrivals.want(wanted[name])

    def wait(self, seconds: float) -> bool:
        """Wait for whole transactions, and tell whether any came in time."""
        deadline = time.monotonic() + seconds
        self._has_news, self._count = False, 0
        while not self.has_ended:
            try:
                event = self._events.get(
                    timeout=_LULL if self._has_news else max(deadline - time.monotonic(), 0)
                )
            except queue.Empty:
                break
            had_news = self._has_news
            try:
                self._take(event)
            except Failure as failure:  # told once the transactions before it have had their effect
                self._failure, self.has_ended = failure, True
            if self._has_news and not had_news:
                deadline = time.monotonic() + _LONGEST_DELAY
            is_lull = isinstance(event, Pause) and self._count < _PLENTY and self._events.empty()
            if (self._has_news and is_lull) or (isinstance(event, Batch) and time.monotonic() > deadline):
                break
        return self._has_news

    def advance(self) -> None:
        for table in self.tables.values():
            table.advance()

    def finish(self) -> None:
        """Raise what was wrong with the input."""
        if self._failure:
            raise self._failure
        if self._is_unfinished:
            raise TryAgain(
                "stdin ended inside a transaction, which was left out; all before it is in the results."
            )
        if self._rejected:
            raise BadData(f"the results leave out {self._rejected:,} bad line{'s' * (self._rejected > 1)}.")

    def _read_ahead(self, options: ReadOptions, default_table: str | None) -> None:
        try:
            reader, source = Reader(replace(options, parses=self._reads)), Input(STDIN, parses=self._reads)
            for event in reader.read(source.blocks(), "stdin", default_table):
                self._events.put(event)
            self._events.put(None)
        except Exception as error:
            self._events.put(error)

    def _reads(self, table: str | None) -> bool:
        """It is settled for good by whichever thread meets the table first."""
        return not table or self._is_read.setdefault(table.lower(), table.lower() in self._wanted)

    def _take(self, event: Event | Exception | None) -> None:
        match event:
            case None:
                self.has_ended = True
            case Exception():
                raise event
            case Open():
                self._open, self._is_unfinished = event, False
                for table in self.tables.values():
                    table.arrivals.roll_back()
            case Declared():
                if declared := self._arrivals(event.table):
                    declared.declare(event.shape)
            case Truncate():
                self._is_unfinished = True
                if truncated := self._arrivals(event.table or ""):
                    truncated.truncate()
            case Batch():
                self._take_batch(event)
        if self._open is None and isinstance(event, (Declared, Truncate, Batch)):
            self._commit()

    def _take_batch(self, batch: Batch) -> None:
        fatal: Reject | None = None
        if batch.rejects and self._open is not None and not self._open.files:
            fatal, batch = batch.rejects[min(batch.rejects)], batch.split(min(batch.rejects))[0]
        if batch.commits:
            whole, batch = batch.split(int(batch.commit_lines[-1]) + 1)
            self._add(whole)
            self._commit()
        self._add(batch)
        if fatal:
            raise BadData(
                f"{fatal.place}: {fatal.reason}; the results stop before this transaction.", _remedy(fatal)
            )

    def _add(self, batch: Batch) -> None:
        for rows in batch.rows:
            self._is_unfinished = True
            self._count += len(rows)
            self._line = max(self._line, int(rows.lines[-1]))
            if table := self._arrivals(rows.table):
                table.add(rows)
        for line in sorted(batch.rejects)[: max(_SHOWN_REJECTS - self._rejected, 0)]:
            reject = batch.rejects[line]
            self._say(f"{reject.place}: {reject.reason}; left out.", _remedy(reject))
        self._rejected += len(batch.rejects)

    def _commit(self) -> None:
        for table in self.tables.values():
            table.arrivals.commit()
        self._has_news, self._is_unfinished, self.position = True, False, self._line

    def _arrivals(self, name: str) -> Arrivals | None:
        label = name.lower()
        if not self._reads(name):
            self.unread.add(label)
            return None
        if label not in self.tables:
            self.tables[label] = PipedTable(self._connection, name, self._wanted.get(label, Wanted()))
        if (other := self.tables[label].name) != name:
            raise BadData(f"stdin has the tables {other} and {name}, which SQL can't tell apart.")
        return self.tables[label].arrivals


def _remedy(reject: Reject) -> str | None:
    return f"To take text in that column: rtdw-watch {reject.flag}" if reject.flag else None

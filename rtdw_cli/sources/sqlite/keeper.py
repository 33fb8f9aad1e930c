"""Keeps the log as long as this warehouse needs it, and no longer."""

import math
import sqlite3
import time

from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.sqlite import changelog, readers
from rtdw_cli.sources.sqlite.changelog import Position
from rtdw_cli.sources.sqlite.database import Database, is_busy
from rtdw_cli.sources.sqlite.readers import Reader

# Pruning is a write, which can get in the application's way. It waits for a lull, up to a point.
_LULL_SECONDS = 0.25
_OVERDUE_ENTRIES = 100_000
_OVERDUE_SECONDS = 5


class Keeper:
    """It writes only on behalf of a loader, so that looking at the stream leaves nothing behind."""

    def __init__(self, handshake: Handshake) -> None:
        self._handshake = handshake
        self._is_enrolled = False
        self._first_needed: int | None = None
        self._released: Position | None = None
        self._released_at = time.monotonic()

    def enrol(self, database: Database, needs: int, patience: float) -> None:
        """Make sure that no other warehouse's capture prunes the log from an entry on."""
        if self._is_enrolled:
            return
        needs = self._first_needed = min(needs, self._first_needed or needs)  # the loader may be late
        with database.reading() as view:
            listed = readers.listed(view)
        self._is_enrolled = any(self._reader(each.needs) == each and each.needs <= needs for each in listed)
        if not self._is_enrolled and self._handshake.is_loaded(patience):
            database.write(lambda connection: readers.enrol(connection, self._reader(needs)))
            self._is_enrolled = True

    def prune(self, database: Database, patience: float, seconds: float = math.inf) -> None:
        """Spend some seconds on deleting what the loader has stored, if this is a good moment."""
        stored = Position.parse(self._handshake.stored().position)
        if stored is None or stored == self._released:
            return
        with database.reading() as view:
            end, backlog = changelog.end(view), self._backlog(view, stored)
        if end is None:
            return
        is_lull = abs(time.time() - end.milliseconds / 1000) > _LULL_SECONDS
        is_overdue = backlog > _OVERDUE_ENTRIES or time.monotonic() - self._released_at > _OVERDUE_SECONDS
        if backlog <= 0:
            self._released = stored
        elif (is_lull or is_overdue) and self._handshake.is_loaded(patience):
            try:
                if readers.release(database, self._reader(), stored, seconds):
                    self._released, self._released_at = stored, time.monotonic()
            except sqlite3.OperationalError as error:
                if not is_busy(error):  # the application comes first; there will be another time
                    raise

    def _reader(self, needs: int = 0) -> Reader:
        return Reader.of(self._handshake, needs)

    def _backlog(self, view: sqlite3.Connection, stored: Position) -> int:
        """How many entries could go, or at least be recorded as no longer needed here."""
        if not changelog.holds(view, stored):
            return 0
        listed, me = readers.listed(view), self._reader()
        recorded = min((each.needs for each in listed if me.takes_over(each)), default=0)
        needed = min([stored.id, *(each.needs for each in listed if not me.takes_over(each))])
        return max(stored.id - recorded, needed - changelog.first_id(view))

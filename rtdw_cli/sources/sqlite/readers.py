"""The warehouses that read a database's log. It is pruned only as far as the slowest has stored."""

import socket
import sqlite3
import time
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.sqlite import changelog
from rtdw_cli.sources.sqlite.database import Database
from rtdw_cli.sources.sqlite.tables import OWN_PREFIX

READERS = f"{OWN_PREFIX}readers"
_SLICE = 5_000  # entries deleted under one lock


class Reader(NamedTuple):
    warehouse_id: str | None
    source: str
    host: str
    folder: str
    needs: int = 0  # the first entry that it still needs

    @classmethod
    def of(cls, handshake: Handshake, needs: int = 0) -> "Reader":
        return cls(handshake.warehouse_id, handshake.source, handshake.host, str(handshake.folder), needs)

    def takes_over(self, other: "Reader") -> bool:
        """Whether the other is this one, or the warehouse that was in this folder before."""
        same_place = (self.host, self.folder) == (other.host, other.folder)
        return self.source == other.source and (same_place or self.warehouse_id == other.warehouse_id)

    def is_gone(self) -> bool:
        return self.host == socket.gethostname() and not Path(self.folder).exists()


def listed(view: sqlite3.Connection) -> list[Reader]:
    if not changelog.exists(view, READERS):
        return []
    return [Reader(*row) for row in view.execute(f"SELECT * FROM {READERS}")]


def create_table(connection: sqlite3.Connection) -> None:
    connection.execute(f"CREATE TABLE IF NOT EXISTS {READERS} ({', '.join(Reader._fields)})")


def store(connection: sqlite3.Connection, readers: list[Reader]) -> None:
    create_table(connection)
    connection.execute(f"DELETE FROM {READERS}")
    connection.executemany(f"INSERT INTO {READERS} VALUES (?, ?, ?, ?, ?)", readers)


def enrol(connection: sqlite3.Connection, reader: Reader) -> int:
    """Record what a reader needs, and give the first entry that any of them does."""
    readers = [reader, *(other for other in listed(connection) if not reader.takes_over(other))]
    store(connection, readers)
    return min(each.needs for each in readers)


def release(database: Database, reader: Reader, stored: changelog.Position, seconds: float) -> bool:
    """Prune in slices, with the lock free for as long again after each. Says whether all of it is done."""

    def prune_slice(connection: sqlite3.Connection) -> bool:
        if not changelog.holds(connection, stored):
            return True
        needed = enrol(connection, reader._replace(needs=stored.id))
        kept = min(needed, changelog.first_id(connection) + _SLICE)
        changelog.delete_before(connection, kept)
        return kept == needed

    deadline = time.monotonic() + seconds
    while (start := time.monotonic()) < deadline:
        if database.write_once(prune_slice):
            return True
        time.sleep(time.monotonic() - start)
    return False

"""Two things that SQLite's write-ahead log leaves to its users."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from rtdw_cli.warehouse.locks import exclusive

Result = TypeVar("Result")

# The statements that write or checkpoint by themselves, outside a transaction.
WRITES = ("INSERT", "UPDATE", "DELETE", "VACUUM main", "PRAGMA wal_checkpoint")
_UNREADY = ("SQLITE_READONLY_RECOVERY", "SQLITE_READONLY_CANTINIT")
_UNREADY_SECONDS = 5
_POLL_SECONDS = 0.001


@contextmanager
def turn(database: Path, seconds: float) -> Iterator[bool]:
    """Keep out other writers and checkpoints, and tell whether that worked in time.

    Before SQLite 3.51.3, a checkpoint that begins while another connection writes can lose that commit and
    damage the file. The lock is on the log, because closing one of the other files would drop SQLite's own.
    """
    deadline = time.monotonic() + seconds
    while True:
        with exclusive(Path(f"{database}-wal"), wait=False) as held:
            if held or time.monotonic() >= deadline:
                yield held
                return
        time.sleep(_POLL_SECONDS)


def once_indexed(read: Callable[[], Result]) -> Result:
    """A reader who may not write can't build the log's index, and must wait while a writer does."""
    deadline = time.monotonic() + _UNREADY_SECONDS
    while True:
        try:
            return read()
        except sqlite3.OperationalError as error:
            if getattr(error, "sqlite_errorname", "") not in _UNREADY or time.monotonic() >= deadline:
                raise
        time.sleep(_POLL_SECONDS)

"""Using the application's database without standing in its way.

Without WAL, a reader holds up every writer. So no lock is held there while the pipe may be full.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from rtdw_cli.errors import Failure, TryAgain, UsageError
from rtdw_cli.faults import fault_point

Result = TypeVar("Result")

OLDEST_SQLITE = (3, 37)  # for PRAGMA table_list
PATIENCE_SECONDS = 30
_BUSY_SECONDS = 0.2  # a commit that waits for readers keeps the application out meanwhile
_COPY_STEP_BYTES = 256 << 20
_COPY_RESTARTS = 5


def quote(name: str) -> str:
    """A name in backticks: in double quotes, SQLite takes that of a missing column for a string."""
    return "`" + name.replace("`", "``") + "`"


def path_of(address: str) -> Path:
    spelled = address.partition("://")[2]
    if not spelled.startswith("/"):
        raise UsageError(
            f"{address} does not have an absolute path.", f"Write sqlite://{Path(spelled).absolute()}"
        )
    return Path(spelled if Path(spelled).exists() else unquote(spelled)).resolve()


def is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def schema_version(view: sqlite3.Connection) -> int:
    return int(view.execute("PRAGMA schema_version").fetchall()[0][0])


class Database:
    def __init__(self, path: Path, patience: float = PATIENCE_SECONDS) -> None:
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise Failure(f"this Python has SQLite {sqlite3.sqlite_version}; capture needs 3.37 or later.")
        self.path = path
        self._patience = patience
        self._connect()

    def _connect(self) -> None:
        if not self.path.is_file():
            raise Failure(f"{self.path}: there is no such database file.")
        self._inode = self.path.stat().st_ino
        self.connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw", uri=True, timeout=_BUSY_SECONDS, isolation_level=None
        )
        # Before 3.51.3, a checkpoint of ours could meet a write of the application's, and damage the file.
        self.connection.execute("PRAGMA wal_autocheckpoint = 0")
        self.has_wal = False

    def reopen(self) -> None:
        self.close()
        self._connect()

    def close(self) -> None:
        self.connection.close()

    def was_replaced(self) -> bool:
        """Whether the path now names another file than the one that is open."""
        return self.path.stat().st_ino != self._inode

    def pulse(self) -> object:
        """A value that changes when someone else commits. Asking takes no lock that a writer could meet."""
        if self.has_wal:
            return self._patiently(lambda: self.connection.execute("PRAGMA data_version").fetchall())
        status = self.path.stat()
        return status.st_mtime_ns, status.st_size

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """One view of the database, to be left soon."""
        self.connection.execute("BEGIN")
        try:
            self._patiently(lambda: self.connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall())
            self.has_wal = self.connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
            yield self.connection
        finally:
            self.connection.rollback()

    @contextmanager
    def frozen(self) -> Iterator[sqlite3.Connection]:
        """One view of the database, for as long as it takes. Without WAL, that is a private copy."""
        with self.reading() as view:
            version = schema_version(view)
            if self.has_wal:
                yield view
                return
        with closing(sqlite3.connect("", isolation_level=None)) as copy:  # a temporary file with no name
            self._copy_to(copy)
            # The copy counts its own schema changes. If the original's count moved, 0 at least says so.
            with self.reading() as view:
                copy.execute(f"PRAGMA schema_version = {version if schema_version(view) == version else 0}")
            yield copy

    def write(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        """Do some work in one transaction, starting over while the application has the lock."""
        return self._patiently(lambda: self.write_once(work))

    def write_once(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        self.connection.execute("BEGIN IMMEDIATE")
        try:
            result = work(self.connection)
            fault_point("commit")
            self.connection.commit()
            return result
        finally:
            self.connection.rollback()

    def _patiently(self, attempt: Callable[[], Result]) -> Result:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return attempt()
            except sqlite3.OperationalError as error:
                if not is_busy(error):
                    raise
            if time.monotonic() > deadline:
                raise TryAgain(f"{self.path}: another program keeps the database locked.", "Try again later.")
            time.sleep(_BUSY_SECONDS)

    def _copy_to(self, copy: sqlite3.Connection) -> None:
        """Copy in steps, with the lock released between them. SQLite starts over if a write gets in."""
        [(page_size,)] = self._patiently(lambda: self.connection.execute("PRAGMA page_size").fetchall())
        pages, steps = _COPY_STEP_BYTES // page_size, 0

        def after_step(status: int, remaining: int, total: int) -> None:
            nonlocal steps
            steps += status == sqlite3.SQLITE_OK
            if steps > total // pages + _COPY_RESTARTS:
                raise TryAgain(
                    f"{self.path} is too large and busy to copy without holding up its writers.",
                    "Let readers and writers work side by side: PRAGMA journal_mode=WAL",
                )
            if remaining:
                time.sleep(_BUSY_SECONDS)

        fault_point("write")
        self.connection.backup(copy, pages=pages, progress=after_step)

"""The catalog: a SQLite file, and the warehouse's one commit point."""

import json
import os
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

from rtdw_cli.errors import Failure, TryAgain
from rtdw_cli.faults import fault_point
from rtdw_cli.stream.shape import Reference, distinct_names
from rtdw_cli.warehouse import wal
from rtdw_cli.warehouse.records import HELD, REJECTS, Frozen, Segment, SourceRecord, StoredColumn, Table

FORMAT = 1
FILE = "catalog.db"
RESTORE = "Restore the folder from a backup, or load a new warehouse from the sources. Nothing was changed."

_APPLICATION_ID = int.from_bytes(b"rtdw")
_BUSY_SECONDS = 60
_POLL_SECONDS = 0.01
_PAGES_A_STEP = 4096
_RUN = "run"
_TABLE_COLUMNS = ("name", "label", "id", "swept_seq", "last_seq")
_SEGMENT_COLUMNS = ", ".join(Segment._fields)
_DEFINITION = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE warehouse (id TEXT NOT NULL, seq INTEGER NOT NULL);
INSERT INTO warehouse VALUES (lower(hex(randomblob(8))), 0);
CREATE TABLE tables (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, label TEXT NOT NULL,
    swept_seq INTEGER NOT NULL DEFAULT 0, last_seq INTEGER NOT NULL, definition TEXT NOT NULL
);
CREATE TABLE segments (
    id INTEGER PRIMARY KEY AUTOINCREMENT, table_id INTEGER NOT NULL, era INTEGER NOT NULL, kind TEXT NOT NULL,
    rows INTEGER NOT NULL, deletes INTEGER NOT NULL, first_seq INTEGER NOT NULL, last_seq INTEGER NOT NULL,
    seq_shift INTEGER NOT NULL, ord_shift INTEGER NOT NULL, size INTEGER NOT NULL, checksum INTEGER NOT NULL,
    file TEXT, bounds TEXT, layout TEXT NOT NULL, data BLOB
);
CREATE INDEX segments_by_table ON segments (table_id);
CREATE TABLE entries (kind TEXT, name TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, name));
PRAGMA journal_mode = WAL;
"""


@contextmanager
def _disk_errors_explained(file: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
            raise Failure(
                f"{file}: {error}; nothing that was committed is lost.",
                "See that the disk is not full and that you may write there, then run the command again.",
            ) from None
        raise


def damaged(folder: Path, what: str, remedy: str = RESTORE) -> Failure:
    return Failure(f"the warehouse {folder} is damaged: {what}.", remedy)


def read_only(folder: Path) -> Failure:
    return Failure(
        f"you may read the warehouse {folder}, but this would write to it.",
        "Run it as the owner. Queries need only read, as do rtdw-tail, -watch and -trend without --cursor.",
    )


def _run_name(first_seq: int) -> str:
    return f"{first_seq:016d}"  # so that names sort as numbers


def _parse_table(columns: Sequence[Any], definition: str) -> Table:
    table = Table(*columns, **json.loads(definition))
    return table._replace(
        columns=tuple(StoredColumn(*column) for column in table.columns),
        keys=tuple(map(tuple, table.keys)),
        erased=tuple((first, end) for first, end in table.erased),
        spared=tuple(Frozen(*point) for point in table.spared),
        expiries=tuple(table.expiries),
        expired_key=table.expired_key and (table.expired_key[0], table.expired_key[1]),
        resent=tuple((first, last) for first, last in table.resent),
        ignored=tuple(table.ignored),
        former_names=tuple(table.former_names),
        references=tuple(Reference(tuple(own), other, tuple(to)) for own, other, to in table.references),
    )


class Catalog:
    """One thread's connection."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._explained():
            self._db = self._connect("rw")
        if self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise damaged(folder, f"{FILE} is not a catalog")
        if (found := self._value("PRAGMA user_version")) > FORMAT:
            raise Failure(
                f"the warehouse {folder} has format {found}, newer than this rtdw's {FORMAT}.",
                "Upgrade rtdw to open it.",
            )
        self.execute("PRAGMA synchronous = FULL")
        self.execute(f"PRAGMA journal_size_limit = {16 << 20}")
        self.id: str = self._value("SELECT id FROM warehouse")
        self._run: tuple[str, str] | None = None
        self._tables: dict[str, tuple[object, Table]] = {}

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / FILE).exists()

    @staticmethod
    def create(path: Path) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        fault_point("write", path)
        with _disk_errors_explained(path), closing(sqlite3.connect(path)) as db:
            db.executescript("PRAGMA synchronous = OFF;" + _DEFINITION)

    def close(self) -> None:
        """The WAL's two files stay, since a reader who may not write in the folder needs them.

        The last connection to close would remove them, unless it is read-only.
        """
        with suppress(sqlite3.Error, OSError), closing(self._connect("ro")) as last, closing(self._db):
            last.execute("PRAGMA user_version")
            with wal.turn(self.folder / FILE, 0) if self._db.total_changes else nullcontext() as held:
                if held:
                    self._db.executescript("PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE)")

    @property
    def is_writable(self) -> bool:
        return os.access(self.folder / FILE, os.W_OK)

    def copy_to(self, other: Self) -> None:
        """Replace all that the other holds, in one transaction."""
        fault_point("commit", other.folder / FILE)
        with other._explained(), other._turn():
            self._db.backup(other._db)
        other.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # `close` would see no change

    def faults(self) -> list[str]:
        """What SQLite finds wrong with the file, and what doesn't fit together in it."""
        found = self.execute("PRAGMA integrity_check") + self.execute(
            "SELECT 'segment ' || id || ' has no table, or is from the future' FROM segments"
            " WHERE table_id NOT IN (SELECT id FROM tables) OR last_seq > (SELECT seq FROM warehouse)"
        )
        return [fault for (fault,) in found if fault != "ok"]

    def execute(self, sql: str, *parameters: object) -> list[Any]:
        if sql.startswith(wal.WRITES) and not self._db.in_transaction:
            fault_point("commit", self.folder / FILE)
        with self._explained(), self._turn() if sql.startswith(wal.WRITES) else nullcontext():
            return wal.once_indexed(lambda: self._db.execute(sql, parameters).fetchall())

    @contextmanager
    def transaction(self, writing: bool = True) -> Iterator[None]:
        with self._turn() if writing else nullcontext():
            self.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            try:
                yield
                if writing:
                    fault_point("commit", self.folder / FILE)
                self.execute("COMMIT")
                if writing:  # a commit that seems to fail may have happened
                    fault_point("committed", self.folder / FILE)
            finally:
                if self._db.in_transaction:
                    self._db.rollback()

    @property
    def seq(self) -> int:
        return int(self._value("SELECT seq FROM warehouse"))

    def advance(self, count: int) -> None:
        if not (self._run and self.entry(_RUN, self._run[0]) == self._run[1]):  # or it was rolled back
            self._run = _run_name(self.seq + 1), os.urandom(6).hex()
            self.put_entry(_RUN, *self._run)
        self.execute("UPDATE warehouse SET seq = seq + ?", count)

    def stamp(self, seq: int) -> str:
        """What tells this `_seq` from the same number in another warehouse, or in this one after a restore.

        Each writer's first commit starts a run with a random mark, and a restored folder has new writers.
        """
        if seq > self.seq:
            return ""
        latest = "SELECT body FROM entries WHERE kind = ? AND name <= ? ORDER BY name DESC LIMIT 1"
        return "-".join(
            [self.id, *(json.loads(mark) for (mark,) in self.execute(latest, _RUN, _run_name(seq)))]
        )

    def wait_past(self, seq: int, seconds: float) -> bool:
        """Wait for a commit later than `seq`, and tell whether one came in time."""
        deadline = time.monotonic() + seconds
        while self.seq <= seq:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def labels(self) -> dict[str, str]:
        """Each table's name in SQL, by its name in the stream."""
        return dict(self.execute("SELECT name, label FROM tables ORDER BY id"))

    def table(self, name: str) -> Table | None:
        """A follower asks for every table at every commit, so only one that has changed is parsed again."""
        listed = ", ".join(_TABLE_COLUMNS)
        for row in self.execute(f"SELECT {listed}, definition FROM tables WHERE name = ?", name):
            if name not in self._tables or self._tables[name][0] != row:
                self._tables[name] = row, _parse_table(row[:-1], row[-1])
            return self._tables[name][1]
        return None

    def tables(self) -> list[Table]:
        """In the order in which they were made. Only in a transaction are all from one moment."""
        return list(filter(None, map(self.table, self.labels())))

    def save_table(self, table: Table) -> int:
        """Store all but `swept_seq`, which is the sweep's, and return the table's id."""
        definition = json.dumps(
            {key: value for key, value in table._asdict().items() if key not in _TABLE_COLUMNS}
        )
        if table.id:
            self.execute(
                "UPDATE tables SET last_seq = ?, definition = ? WHERE id = ?",
                table.last_seq,
                definition,
                table.id,
            )
            return table.id
        label = "rejects" if table.name == REJECTS else self._free_label(table.name)
        insert = "INSERT INTO tables (name, label, last_seq, definition) VALUES (?, ?, ?, ?)"
        self.execute(insert, table.name, label, table.last_seq, definition)
        return int(self._value("SELECT last_insert_rowid()"))

    def drop_table(self, name: str) -> None:
        """With all its history. Keep sweeps out meanwhile, and collect the garbage afterwards."""
        self.execute("DELETE FROM segments WHERE table_id IN (SELECT id FROM tables WHERE name = ?)", name)
        self.execute("DELETE FROM tables WHERE name = ?", name)

    def mark_swept(self, table_id: int, seq: int) -> None:
        self.execute("UPDATE tables SET swept_seq = ? WHERE id = ?", seq, table_id)
        self.execute(
            "DELETE FROM segments WHERE table_id = ? AND kind = 'realtime' AND last_seq <= ?", table_id, seq
        )

    def segments(self, table_id: int) -> list[Segment]:
        found = self.execute(
            f"SELECT {_SEGMENT_COLUMNS} FROM segments WHERE table_id = ? ORDER BY first_seq, id", table_id
        )
        return [Segment(*row) for row in found]

    def all_segments(self) -> list[Segment]:
        return [Segment(*row) for row in self.execute(f"SELECT {_SEGMENT_COLUMNS} FROM segments")]

    def blob(self, segment: Segment) -> bytes:
        return bytes(self._value("SELECT data FROM segments WHERE id = ?", segment.id))

    def files(self) -> set[str]:
        named = {file for (file,) in self.execute("SELECT file FROM segments WHERE file IS NOT NULL")}
        return named.union(*(entry["files"] for entry in self.entries(HELD).values()))

    def add_segment(self, segment: Segment, data: bytes | None) -> None:
        places = ", ".join("?" * (len(segment) + 1))
        self.execute(
            f"INSERT INTO segments ({_SEGMENT_COLUMNS}, data) VALUES ({places})", *segment[:-1], None, data
        )

    def has_segments(self, segments: Sequence[Segment]) -> bool:
        return all(self.execute("SELECT 1 FROM segments WHERE id = ?", segment.id) for segment in segments)

    def remove_segments(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            self.execute("DELETE FROM segments WHERE id = ?", segment.id)

    def shrink(self) -> None:
        """Give back the space of segments that are gone, in steps between which a load can commit."""
        for _ in range(0, self._value("PRAGMA freelist_count"), _PAGES_A_STEP):
            with self._explained(), self._turn():
                self._db.executescript(f"PRAGMA incremental_vacuum({_PAGES_A_STEP})")

    def entry(self, kind: str, name: str) -> Any:
        """A small piece of JSON, or None: a source, a frozen snapshot, a cursor or a definition."""
        found = self.execute("SELECT body FROM entries WHERE kind = ? AND name = ?", kind, name)
        return json.loads(found[0][0]) if found else None

    def entries(self, kind: str) -> dict[str, Any]:
        found = self.execute("SELECT name, body FROM entries WHERE kind = ? ORDER BY name", kind)
        return {name: json.loads(body) for name, body in found}

    def put_entry(self, kind: str, name: str, body: object) -> None:
        self.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", kind, name, json.dumps(body))

    def drop_entry(self, kind: str, name: str) -> None:
        self.execute("DELETE FROM entries WHERE kind = ? AND name = ?", kind, name)

    def source(self, name: str) -> SourceRecord:
        return SourceRecord(**(self.entry("source", name) or {"name": name}))

    def save_source(self, source: SourceRecord) -> None:
        self.put_entry("source", source.name, source._asdict())

    def frozen(self, name: str) -> Frozen | None:
        body = self.entry("frozen", name)
        return body and Frozen(**body)

    def _free_label(self, name: str) -> str:
        start = re.sub(r"(?s)\W.*", "", name, flags=re.ASCII)  # LIKE ignores only ASCII's case
        alike = self.execute("SELECT label FROM tables WHERE label LIKE ?", f"{start}%")
        return distinct_names([name], ["rejects", *(label for (label,) in alike)])[0]

    def _connect(self, mode: str) -> sqlite3.Connection:
        address = f"{(self.folder / FILE).absolute().as_uri()}?mode={mode}"
        return sqlite3.connect(
            address, timeout=_BUSY_SECONDS, isolation_level=None, uri=True, check_same_thread=False
        )

    def _value(self, sql: str, *parameters: object) -> Any:
        return self.execute(sql, *parameters)[0][0]

    def _locked(self) -> TryAgain:
        return TryAgain(f"the warehouse {self.folder} has been locked for {_BUSY_SECONDS} seconds.")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """To write or checkpoint. A transaction already has it."""
        taken = nullcontext(True) if self._db.in_transaction else wal.turn(self.folder / FILE, _BUSY_SECONDS)
        with taken as held:
            if not held:
                raise self._locked()
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith("SQLITE_BUSY"):
                raise self._locked() from None
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or "no such table" in str(error):
                raise damaged(self.folder, f"{FILE} can't be read ({error})") from None
            if name == "SQLITE_READONLY" and not self.is_writable:
                raise read_only(self.folder) from None
            with _disk_errors_explained(self.folder / FILE):
                raise

"""Where one query's objects are, and reading them.

The objects are in a folder that may be served. The rest is private, in the warehouse's `cache` folder:
NAME.db, an index of the objects; NAME.json, a copy of the definition for when the catalog doesn't answer;
and the locks.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from rtdw_cli.errors import Failure
from rtdw_cli.faults import fault_point
from rtdw_cli.serving.cache.definition import Cached

MANIFEST = "_manifest.json"


class Record(NamedTuple):
    """A row of the index."""

    file: str
    size: int
    checksum: int
    seq: int  # that the object says, and is exact at
    stamp: str  # of that _seq
    version: str  # of its tables when it was last computed
    computed_at: float
    # The row is committed before the file is replaced, so for a moment the file is the earlier one.
    earlier_checksum: int | None = None
    earlier_seq: int = 0
    earlier_stamp: str = ""


class Stored(NamedTuple):
    body: bytes
    record: Record


def private_path(warehouse: Path, name: str, suffix: str) -> Path:
    return warehouse / "cache" / f"{name.lower()}.{suffix}"


def copied_definition(warehouse: Path, name: str) -> Cached | None:
    with suppress(OSError, ValueError):
        if name.isidentifier():
            return Cached.from_entry(json.loads(private_path(warehouse, name, "json").read_bytes()))
    return None


class Shelf:
    def __init__(self, warehouse: Path, cached: Cached) -> None:
        self.warehouse, self.cached = warehouse, cached
        self.folder = Path(cached.definition.folder or warehouse / "cache") / cached.name

    def private(self, suffix: str) -> Path:
        return private_path(self.warehouse, self.cached.name, suffix)

    @property
    def is_set_up(self) -> bool:
        """For this very plan. A restore, or someone clearing the folder, undoes that."""
        copy = copied_definition(self.warehouse, self.cached.name)
        is_ours = copy is not None and copy.mark == self.cached.mark
        return is_ours and self.private("db").exists() and (self.folder / MANIFEST).exists()

    @contextmanager
    def index(self) -> Iterator[sqlite3.Connection]:
        # Only a writer may make the WAL's files. Without them, the main file has all.
        has_wal = os.access(self.private("db"), os.W_OK) or self.private("db-wal").exists()
        address = self.private("db").absolute().as_uri() + ("?mode=rw" if has_wal else "?immutable=1")
        try:
            with closing(sqlite3.connect(address, timeout=60, uri=True)) as index, index:
                yield index
                if index.in_transaction:
                    fault_point("commit", self.private("db"))
        except sqlite3.DatabaseError as error:
            raise Failure(
                f"{self.private('db')}: {error}.",
                f"To start afresh: rtdw-cache run --rebuild {self.cached.name}",
            ) from None

    def read(self, file: str, is_use: bool = True) -> Stored | None:
        """An object, if it is there and as it was written."""
        try:
            with (self.folder / file).open("rb") as opened:
                body = opened.read()
                if is_use:  # eviction goes by the time of access, which few file systems keep up themselves
                    with suppress(PermissionError):
                        os.utime(opened.fileno(), ns=(time.time_ns(), os.fstat(opened.fileno()).st_mtime_ns))
        except (FileNotFoundError, PermissionError):
            return None
        try:
            with self.index() as index:
                row = index.execute("SELECT * FROM objects WHERE file = ?", [file]).fetchone()
        except Failure:
            if self.is_set_up:
                raise
            return None  # it is being cleared
        if row is None:
            return None
        record, checksum = Record(*row), crc32(body)
        if checksum == record.checksum:
            return Stored(body, record)
        if checksum == record.earlier_checksum:
            return Stored(
                body, Record(file, len(body), checksum, record.earlier_seq, record.earlier_stamp, "", 0)
            )
        return None

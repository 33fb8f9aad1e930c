"""Writing one query's objects: whole, only if they differ, with the right modes, and within its bound."""

import json
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from rtdw_cli import durable
from rtdw_cli.errors import UsageError
from rtdw_cli.serving.cache.definition import Cached
from rtdw_cli.serving.cache.freshness import State
from rtdw_cli.serving.cache.shelf import MANIFEST, Record, Shelf, Stored
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.catalog import Catalog

BLOCK = 4096  # a file takes up whole blocks, so a small one counts as this much
_DRAFTS = ".drafts"
_AFTER_EVICTION = 0.9  # of the bound, so that not every miss has to evict
_INDEX = f"""
    PRAGMA journal_mode = WAL;
    CREATE TABLE objects ({", ".join(Record._fields)}, PRIMARY KEY (file)) WITHOUT ROWID;
"""
_ON_DISK = f"(max(size, 1) + {BLOCK - 1}) / {BLOCK} * {BLOCK}"


class Moment(NamedTuple):
    """When objects were computed."""

    state: State
    seq: int


class Fresh(NamedTuple):
    file: str
    render: Callable[[int], bytes]  # its contents, saying a _seq
    rows: int


class Put(NamedTuple):
    objects: list[Stored]
    written: int
    left_out: int  # for want of room


def on_disk(size: int) -> int:
    return -(-max(size, 1) // BLOCK) * BLOCK


class Store(Shelf):
    def __init__(self, catalog: Catalog, cached: Cached) -> None:
        super().__init__(catalog.folder, cached)
        self._catalog = catalog

    @property
    def manifest(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads((self.folder / MANIFEST).read_bytes()))
        return {}

    def claim(self) -> None:
        """Make the folder, or see that it is ours: everything in it will be ours to remove."""
        if self.cached.definition.folder and self.folder.resolve().is_relative_to(self.warehouse.resolve()):
            raise UsageError(
                "--dir must be outside the warehouse.", "Without it, the objects are kept inside."
            )
        for folder in (*reversed(self.folder.parents), self.folder):
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
                self._admit(folder, 0o700)
        if not self._is_ours and any(path.name != _DRAFTS for path in self.folder.iterdir()):
            raise UsageError(
                f"{self.folder} has files that this warehouse's cache did not write.",
                "Remove them, or choose another name or --dir.",
            )

    def folds_case(self) -> bool:
        (self.folder / _DRAFTS).mkdir(0o700, exist_ok=True)
        return (self.folder / _DRAFTS.upper()).exists()

    def set_up(self) -> None:
        """Start with no objects. Nobody else may be writing."""
        self.claim()
        self._forget()
        self.private("db").touch(0o600)
        with self.index() as index:
            index.executescript(_INDEX)
        self._empty()
        self._admit(self.folder, 0o700)
        self.write_manifest(None)
        above = self.folder.parent
        is_shut = self.cached.definition.group is not None and not above.stat().st_mode & 0o011
        if is_shut and all((each / MANIFEST).exists() for each in above.iterdir()):
            self._admit(above, 0o700)  # it was made for private objects, whose own folders keep them so
        self.write_definition()

    def write_definition(self) -> None:
        with self._writing():
            self._write({f"_default.{self.cached.definition.format}": self.cached.default_bytes})
        with durable.replacing(self.private("json")) as draft:
            draft.touch(0o600)
            durable.write(draft, json.dumps(self.cached.entry).encode())

    def remove(self) -> None:
        self._forget()
        if self._is_ours:
            with suppress(FileNotFoundError):
                self._empty()
                shutil.rmtree(self.folder)

    def write_manifest(self, moment: Moment | None) -> None:
        """Say which `_seq` a whole run left every object exact at."""
        manifest: dict[str, object] = {"name": self.cached.name, "warehouse": self._catalog.id}
        if moment:
            manifest |= {"_seq": moment.seq, "version": moment.state.version, "computed_at": moment.state.at}
        with self._writing():
            self._write({MANIFEST: json.dumps(manifest).encode() + b"\n"})

    def put(self, batch: Sequence[Fresh], moment: Moment, evict: bool = False) -> Put:
        """Store objects. One whose rows are as they were keeps its file, and the `_seq` that it says."""
        stamp_of, bound = cache(self._catalog.stamp), self.cached.definition.max_size
        objects, changed, outgrown, records = [], {}, [], []
        with self._writing():
            with self.index() as index:
                listed = json.dumps([each.file for each in batch])
                rows = index.execute(
                    "SELECT * FROM objects WHERE file IN (SELECT value FROM json_each(?))", [listed]
                )
                earlier = {row[0]: Record(*row) for row in rows}
                room = bound - self._used(index)
                for file, render, _ in batch:
                    old = earlier.get(file)
                    if (
                        old
                        and old.stamp == stamp_of(old.seq)
                        and (body := self._if_same(old, render)) is not None
                    ):
                        record = old._replace(version=moment.state.version, computed_at=moment.state.at)
                    else:
                        body = render(moment.seq)
                        record = _record(file, body, moment, stamp_of(moment.seq), old)
                        growth = on_disk(len(body)) - (on_disk(old.size) if old else 0)
                        if evict and growth > room and on_disk(len(body)) <= bound:
                            room += self._evict(index, growth - room, file)
                        if growth > room:
                            outgrown.append(file)
                        else:
                            room -= growth
                            changed[file] = body
                    objects.append(Stored(body, record))
                    records.append(record)
                places = ", ".join("?" * len(Record._fields))
                index.executemany(f"INSERT OR REPLACE INTO objects VALUES ({places})", records)
                self._delete(index, outgrown)
            self._write(changed)
        return Put(objects, len(changed), len(outgrown))

    def remove_older(self, moment: Moment) -> int:
        """Remove the objects that were not computed at this moment or since."""
        with self._writing(), self.index() as index:
            rows = index.execute(
                "SELECT file FROM objects WHERE computed_at < ? AND (version != ? OR ?)",
                [moment.state.at, moment.state.version, self.cached.plan.reads.unseen],
            )
            older = [file for (file,) in rows]
            self._delete(index, older)
        return len(older)

    def is_whole(self) -> bool:
        present = {entry.name for entry in os.scandir(self.folder)}
        with self.index() as index:
            return present.issuperset(file for (file,) in index.execute("SELECT file FROM objects"))

    def usage(self) -> tuple[int, int]:
        """How many objects there are, and the bytes that they take up."""
        with self.index() as index:
            return index.execute("SELECT count(*) FROM objects").fetchone()[0], self._used(index)

    @property
    def _is_ours(self) -> bool:
        return self.cached.definition.folder is None or self.manifest.get("warehouse") == self._catalog.id

    def _forget(self) -> None:
        for suffix in ("json", "db", "db-wal", "db-shm"):
            self.private(suffix).unlink(missing_ok=True)

    def _empty(self) -> None:
        """The manifest stays, so that the folder is still known to be ours if this is cut short."""
        for path in self.folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != MANIFEST:
                path.unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with locks.exclusive(self.folder):
            yield

    def _if_same(self, old: Record, render: Callable[[int], bytes]) -> bytes | None:
        body = render(old.seq)
        with suppress(FileNotFoundError):
            if crc32(body) == old.checksum and (self.folder / old.file).read_bytes() == body:
                return body
        return None

    def _write(self, bodies: dict[str, bytes]) -> None:
        drafts, group = self.folder / _DRAFTS, self.cached.definition.group
        shutil.rmtree(drafts, ignore_errors=True)  # a killed writer's
        drafts.mkdir(0o700)
        try:
            for file, body in bodies.items():
                descriptor = os.open(f"{drafts}/{file}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                with os.fdopen(descriptor, "wb", buffering=0):
                    durable.write_all(descriptor, body)
                    if group is not None:
                        self._admit(descriptor, 0o600)
            durable.move_all(drafts, bodies, self.folder)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)

    def _admit(self, target: Path | int, mode: int) -> None:
        """Give the owner a mode, and the group, if there is one, the same but for writing."""
        if (group := self.cached.definition.group) is not None:
            os.chown(target, -1, group)
            mode |= (mode & 0o500) >> 3
        os.chmod(target, mode)  # noqa: PTH101 (it may be a descriptor)

    def _used(self, index: sqlite3.Connection) -> int:
        return int(index.execute(f"SELECT total({_ON_DISK}) FROM objects").fetchone()[0])

    def _evict(self, index: sqlite3.Connection, needed: int, spared: str) -> int:
        """Remove the objects that have gone unread longest, and tell how many bytes that freed."""

        def last_read(row: tuple[str, int]) -> int:
            with suppress(FileNotFoundError):
                return (self.folder / row[0]).stat().st_atime_ns
            return 0

        wanted = needed + int(self.cached.definition.max_size * (1 - _AFTER_EVICTION)) // BLOCK * BLOCK
        rows = index.execute(f"SELECT file, {_ON_DISK} FROM objects WHERE file != ?", [spared])
        evicted, freed = [], 0
        for file, size in sorted(rows, key=last_read):
            if freed >= wanted:
                break
            evicted.append(file)
            freed += size
        self._delete(index, evicted)
        return freed

    def _delete(self, index: sqlite3.Connection, files: Sequence[str]) -> None:
        for file in files:
            (self.folder / file).unlink(missing_ok=True)
        index.executemany("DELETE FROM objects WHERE file = ?", zip(files))


def _record(file: str, body: bytes, moment: Moment, stamp: str, old: Record | None) -> Record:
    record = Record(file, len(body), crc32(body), moment.seq, stamp, moment.state.version, moment.state.at)
    if old is None:
        return record
    return record._replace(earlier_checksum=old.checksum, earlier_seq=old.seq, earlier_stamp=old.stamp)

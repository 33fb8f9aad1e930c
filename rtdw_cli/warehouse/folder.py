"""The warehouse folder: opening it, and how files enter and leave it."""

import errno
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self

from rtdw_cli.durable import copy_access, move, rename, sync, sync_all, write
from rtdw_cli.errors import Failure
from rtdw_cli.temporary import clear_abandoned, private_folder
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.catalog import FILE, Catalog, damaged, read_only
from rtdw_cli.warehouse.integrity import CHANGED, checksum_of, fault_in
from rtdw_cli.warehouse.records import REALTIME, Segment, Table
from rtdw_cli.warehouse.snapshot import Snapshot

INLINE_BYTES = 128 << 10  # a smaller real-time segment goes in the catalog, which saves two fsyncs
# The catalog writes all it holds twice, so a large commit to many tables is better off as files.
_INLINE_BYTES_IN_ALL, _TINY_BYTES = 8 << 20, 16 << 10
PARTITIONS = ("realtime", "static")
CHECK = "For the way back: rtdw-admin check"


class Written(NamedTuple):
    """A segment that the catalog doesn't name yet, and its contents."""

    segment: Segment
    contents: Path | bytes


class Warehouse:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.catalog = Catalog(self.folder)
        self._cleanup = ExitStack()
        self._cleanup.callback(self.catalog.close)
        self._unpacked: dict[int, Path] = {}
        self._snapshots = 0

    @classmethod
    def open(cls, folder: Path, create: bool = False) -> Self:
        if not Catalog.exists(folder):
            if any(any((folder / part).glob("*.parquet")) for part in PARTITIONS) and not Catalog.exists(
                folder
            ):
                raise damaged(folder, f"it has data files but no {FILE}")
            if not create:
                raise Failure(
                    f"there is no warehouse at {folder}.", "rtdw-load makes one. To name another: -w DIR"
                )
            _create(folder)
        return cls(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._cleanup.close()
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
            path = Path(str(error.filename)).absolute()
            is_data = path.parent.name in PARTITIONS  # which is only ever opened to be read
            if path.is_relative_to(self.folder) and not (is_data or self.catalog.is_writable):
                raise read_only(self.folder) from error

    @cached_property
    def temporary(self) -> Path:
        """A private folder outside the warehouse, for a reader's own files."""
        return self._cleanup.enter_context(private_folder())

    @cached_property
    def scratch(self) -> Path:
        """This writer's folder for unfinished files. If the process dies, the next sweep clears it."""
        with locks.exclusive(self.folder / "scratch"):
            folder = Path(tempfile.mkdtemp(dir=self.folder / "scratch"))
            self._cleanup.enter_context(locks.exclusive(folder))
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def new_file(self) -> Path:
        return self.scratch / f"{os.urandom(8).hex()}.parquet"

    @contextmanager
    def snapshot(self, wanted: Callable[[str, str], bool] = lambda name, label: True) -> Iterator[Snapshot]:
        """The wanted tables at one `_seq`. Their files stay for as long as this is open."""
        with locks.pinned(self.folder / "pins"):
            with self.catalog.transaction(writing=False):
                seq = self.catalog.seq
                found = (
                    self.catalog.table(name)
                    for name, label in self.catalog.labels().items()
                    if wanted(name, label)
                )
                tables: dict[str, Table] = {table.name: table for table in found if table}
                segments = {name: self.catalog.segments(table.id) for name, table in tables.items()}
                paths = {segment.id: self._path(segment) for each in segments.values() for segment in each}
            if not self._snapshots:
                for id_ in self._unpacked.keys() - paths.keys():
                    self._unpacked.pop(id_).unlink(missing_ok=True)
            self._snapshots += 1
            try:
                yield Snapshot(seq, tables, segments, paths)
            except Exception as error:
                # DuckDB tells of a damaged file in many ways. A checksum says for certain which it is.
                if re.search("(?i)parquet|thrift|TProtocol|decompress|corrupt|encoding", str(error)):
                    self.verify(segment for each in segments.values() for segment in each)
                raise
            finally:
                self._snapshots -= 1

    def seal(self, written: Written) -> Written:
        """Make a segment's contents durable, ready for `publish`."""
        return self.seal_all([written])[0]

    def seal_all(self, drafts: Sequence[Written]) -> list[Written]:
        sizes = [len(it) if isinstance(it, bytes) else it.stat().st_size for _, it in drafts]
        is_much = sum(size for size in sizes if size <= INLINE_BYTES) > _INLINE_BYTES_IN_ALL
        inline = _TINY_BYTES if is_much else INLINE_BYTES
        contents = [
            _as_blob(it) if segment.kind == REALTIME and size <= inline else self._as_file(it)
            for (segment, it), size in zip(drafts, sizes, strict=True)
        ]
        return [
            Written(segment._replace(size=size, checksum=checksum), it)
            for (segment, _), it, size, checksum in zip(
                drafts, contents, sizes, _synced(contents), strict=True
            )
        ]

    def publish(self, sealed: Iterable[Written]) -> None:
        """Name segments in the catalog. Call it in a write transaction, lest they be taken for strays."""
        touched = set()
        for segment, contents in sealed:
            if isinstance(contents, bytes):
                self.catalog.add_segment(segment, contents)
                continue
            partition = "realtime" if segment.kind == REALTIME else "static"
            file = f"{partition}/{segment.table_id}-{segment.kind}-{contents.name}"
            self.move_in(contents, file)
            touched.add(partition)
            self.catalog.add_segment(segment._replace(file=file), None)
        for partition in touched:
            sync(self.folder / partition)

    def move_in(self, draft: Path, file: str) -> None:
        """Whoever may read the catalog may read the file. Sync its partition before naming it."""
        copy_access(self.folder / FILE, draft)
        rename(draft, self.folder / file)

    def collect_garbage(self) -> None:
        """Remove the files that nothing needs: those replaced, and those left by a process that died."""
        with locks.exclusive(self.folder / "pins"):
            present = {
                f"{part}/{path.name}"
                for part in PARTITIONS
                for path in (self.folder / part).glob("*-*-*.parquet")
            }
            with self.catalog.transaction():  # waits for any writer that has moved a file in
                unnamed = present - self.catalog.files()
            locks.remove_when_unpinned(self.folder / "pins", self.folder, unnamed)
        with locks.exclusive(self.folder / "scratch"):
            for folder in (self.folder / "scratch").iterdir():
                with suppress(FileNotFoundError), locks.exclusive(folder, wait=False) as abandoned:
                    if abandoned:
                        shutil.rmtree(folder, ignore_errors=True)
        clear_abandoned()

    def _as_file(self, contents: Path | bytes) -> Path:
        if isinstance(contents, Path):
            return contents
        write(path := self.new_file(), contents)
        return path

    def _path(self, segment: Segment) -> Path:
        if segment.file:
            return self.folder / segment.file
        if segment.id not in self._unpacked:
            data = self.blob(segment)
            self._unpacked[segment.id] = self.temporary / f"{segment.id}.parquet"
            write(self._unpacked[segment.id], data)
        return self._unpacked[segment.id]

    def blob(self, segment: Segment) -> bytes:
        """The contents of a segment that is in the catalog, checked."""
        data = self.catalog.blob(segment)
        if zlib.crc32(data) != segment.checksum:
            raise damaged(self.folder, f"segment {segment.id} in {FILE} {CHANGED}", CHECK)
        return data

    def verify(self, segments: Iterable[Segment]) -> None:
        """Check files against their checksums, as before rewriting them, which would hide any damage."""
        for segment in segments:
            if segment.file and (fault := fault_in(self.folder / segment.file, segment)):
                raise damaged(self.folder, f"{segment.file} {fault}", CHECK)


def _as_blob(contents: Path | bytes) -> bytes:
    if isinstance(contents, bytes):
        return contents
    data = contents.read_bytes()
    contents.unlink()
    return data


def _synced(contents: Sequence[Path | bytes]) -> list[int]:
    """Sync those that are files, and give the checksums of all."""
    checksums = (zlib.crc32(it) if isinstance(it, bytes) else checksum_of(it) for it in contents)
    if not (files := [it for it in contents if isinstance(it, Path)]):
        return list(checksums)
    from concurrent.futures import ThreadPoolExecutor  # a query has no need of it

    with ThreadPoolExecutor(1) as beside:
        summing = beside.submit(lambda: list(checksums))
        sync_all(files)
    return summing.result()


def _create(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with locks.exclusive(folder):
        if Catalog.exists(folder):
            return
        if not any(folder.iterdir()):
            with suppress(PermissionError):  # someone else's folder; all that goes in it is private anyway
                folder.chmod(0o700)
        for name in (*PARTITIONS, "pins", "scratch"):
            (folder / name).mkdir(0o700, exist_ok=True)
        (folder / "pins" / locks.CURRENT_PIN).touch(0o600)
        with tempfile.TemporaryDirectory(dir=folder / "scratch") as scratch:
            draft = Path(scratch, FILE)
            Catalog.create(draft)
            move(draft, folder / FILE)
        sync(folder.absolute().parent)

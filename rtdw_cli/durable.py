"""Making files survive a power cut. Every fsync and rename of ours is here, behind a fault point."""

import os
import select
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from rtdw_cli.faults import fault_point

_SYNCS_AT_ONCE = 16
# For more, it pays to flush their whole file system, though that waits for other programs' writes too.
_MANY_FILES = 5_000
_BATCH_BYTES = 256 << 20
_Item = TypeVar("_Item")


def write(path: Path, data: bytes) -> None:
    with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
        write_all(descriptor, data)


def write_all(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    left = memoryview(data)
    fault_point("write", partly=lambda: _write_half(descriptor, left))
    while len(left):
        left = left[os.write(descriptor, left) :]


def end_torn_line(descriptor: int) -> None:
    """A writer that was killed may have left half a line in a file, which must not spoil the next."""
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size:
        with (
            suppress(PermissionError, FileNotFoundError),
            _opened(Path(f"/dev/fd/{descriptor}")) as readable,
        ):
            if os.pread(readable, 1, status.st_size - 1) not in (b"\n", b""):
                os.write(descriptor, b"\n")


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names, to the disk."""
    fault_point("sync", path)
    _flush(path)


def sync_all(paths: Collection[Path]) -> None:
    """As `sync`, for any number of files and folders, in no order."""
    if len(paths) > _MANY_FILES:
        for path in {path.stat().st_dev: path for path in paths}.values():
            _sync_file_system(path)
    elif len(paths) < _SYNCS_AT_ONCE:
        for path in paths:
            sync(path)
    else:  # the disk commits them together
        from concurrent.futures import ThreadPoolExecutor

        for path in paths:
            fault_point("sync", path)
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
            list(threads.map(_flush, paths))


def batches(items: Iterable[_Item], size_of: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    """Groups to write and then sync together, none so large that a kill would waste much work."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def sync_stdout() -> None:
    """If it is a file. Call it before recording that something has been written there."""
    if stat.S_ISREG(os.fstat(1).st_mode):
        fault_point("sync")
        os.fsync(1)


def rename(draft: Path, path: Path) -> None:
    """For those who sync the file before, and its folder after."""
    fault_point("rename", path)
    draft.replace(path)


def link(file: Path, name: Path) -> None:
    fault_point("link", name)
    name.hardlink_to(file)


def copy_access(model: Path, path: Path) -> None:
    """Give a new file the group and mode of another and, under sudo, its owner."""
    access = model.stat()
    with suppress(PermissionError):  # not one of our groups: then it stays ours alone
        path.chmod(0o600)
        os.chown(path, -1 if os.geteuid() else access.st_uid, access.st_gid)
        path.chmod(access.st_mode & 0o666)


def move(draft: Path, path: Path) -> None:
    """Put a finished file in another's place: after a power cut, one or the other is there whole."""
    sync(draft)
    rename(draft, path)
    sync(path.parent)


def move_all(drafts: Path, names: Collection[str], folder: Path) -> None:
    """As `move`, for many files of one folder. Each is whole, but they don't arrive together."""
    if len(names) > _MANY_FILES:
        _sync_file_system(drafts)
    else:
        sync_all([drafts / name for name in names])
    for name in names:
        fault_point("rename", folder)
        os.replace(f"{drafts}/{name}", f"{folder}/{name}")  # noqa: PTH105 (a Path costs more than the move)
    if names:
        sync(folder)


def exchange(draft: Path, folder: Path) -> None:
    """Swap a finished folder with another in one step."""
    here, exchanging = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    fault_point("rename", folder)
    _call_linux("renameat2", folder, here, os.fsencode(draft), here, os.fsencode(folder), exchanging)
    sync(folder.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden path to write at, which becomes `path` if the block succeeds. One writer at a time."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)  # a killed writer's
    try:
        yield draft
        move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    """A descriptor, whose errors name the path."""
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def _sync_file_system(path: Path) -> None:
    with _opened(path) as descriptor:
        fault_point("sync", path)
        _call_linux("syncfs", path, descriptor)  # os.sync would not tell of a failure


def _write_half(descriptor: int, data: memoryview) -> None:
    """As a fault may. A small write to a pipe is never torn."""
    if len(data) > select.PIPE_BUF or stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.write(descriptor, data[: len(data) // 2])


def _call_linux(function: str, path: Path, *arguments: int | bytes) -> None:
    import ctypes

    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))

"""Making files survive a power cut."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FEW_FILES = 500  # for more, flushing the whole system is quicker than flushing each


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_access(model: Path, path: Path) -> None:
    """Give a new file the group and mode of another."""
    access = model.stat()
    with suppress(PermissionError):  # not one of our groups: then it stays ours alone
        path.chmod(0o600)
        os.chown(path, -1, access.st_gid)
        path.chmod(access.st_mode & 0o666)


def move(draft: Path, path: Path) -> None:
    """Put a finished file in another's place: after a power cut, one or the other is there whole."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def move_all(drafts: Path, names: Collection[str], folder: Path) -> None:
    """As `move`, for many files of one folder. Each is whole, but they don't arrive together."""
    if len(names) > _FEW_FILES:
        os.sync()
    else:
        for name in names:
            sync(drafts / name)
    for name in names:
        os.replace(f"{drafts}/{name}", f"{folder}/{name}")  # noqa: PTH105 (a Path costs more than the move)
    if names:
        sync(folder)


def exchange(draft: Path, folder: Path) -> None:
    """Swap a finished folder with another in one step, which only Linux's renameat2 can do."""
    import ctypes

    here, exchanging = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    library = ctypes.CDLL(None, use_errno=True)
    if library.renameat2(here, os.fsencode(draft), here, os.fsencode(folder), exchanging):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))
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

"""Locks that the kernel releases when their process dies."""

import fcntl
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rtdw_cli.durable import copy_access, link, rename, write

CURRENT_PIN = "current"


@contextmanager
def exclusive(path: Path, wait: bool = True) -> Iterator[bool]:
    """Lock a file or folder, and tell whether that worked, as it always does with `wait`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except BlockingIOError:
            held = False
        yield held
    finally:
        os.close(descriptor)


@contextmanager
def by_name(path: Path, names: Iterable[str]) -> Iterator[None]:
    """Lock names against other processes, each by a byte of one file, in an order that can't deadlock."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        for offset in sorted(zlib.crc32(name.encode()) for name in names):
            fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, offset)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def pinned(pins: Path) -> Iterator[None]:
    """Keep every file that the catalog names from now on."""
    while True:
        descriptor = os.open(pins / CURRENT_PIN, os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:  # else it was retired and removed before we had it
                yield
                return
        finally:
            os.close(descriptor)


def remove_when_unpinned(pins: Path, root: Path, unnamed: set[str]) -> None:
    """Remove files that the catalog no longer names, once all who might have seen them there are done.

    The current pin is retired with their list in it. Later readers take a new one, and never hold this up.
    """
    retired = sorted(path for path in pins.iterdir() if path.name.isdigit())
    if fresh := unnamed.difference(*(path.read_text().split() for path in retired)):
        retired.append(pins / f"{max([time.time_ns(), *(int(path.name) + 1 for path in retired)]):020}")
        _retire(pins, retired[-1])
        write(retired[-1], "\n".join(fresh).encode())
    for pin in retired:
        with exclusive(pin, wait=False) as free:
            if not free:
                return
            for name in unnamed.intersection(pin.read_text().split()):
                (root / name).unlink(missing_ok=True)
            pin.unlink()


def _retire(pins: Path, name: Path) -> None:
    """There is a current pin at every moment, since a reader may not be allowed to make one."""
    current, successor = pins / CURRENT_PIN, pins / "next"
    current.touch(0o600)
    successor.touch()
    copy_access(current, successor)
    link(current, name)
    rename(successor, current)

"""Making files survive a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(draft: Path, path: Path) -> None:
    """Put a finished file in another's place: after a power cut, one or the other is there whole."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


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

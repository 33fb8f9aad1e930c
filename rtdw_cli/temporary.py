"""Private folders under $TMPDIR. Each is locked while in use, so that a killed command's can be cleared."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "rtdw-scratch-"


@contextmanager
def private_folder() -> Iterator[Path]:
    clear_abandoned()
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        with _claimed(folder) as is_ours:  # or another command has taken it for abandoned already
            if is_ours:
                yield folder
                return


def clear_abandoned() -> None:
    with suppress(OSError):  # some systems let nobody list /tmp
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if folder.lstat().st_uid == os.geteuid():
                    with _claimed(folder):
                        pass


@contextmanager
def _claimed(folder: Path) -> Iterator[bool]:
    """Lock a folder unless it is in use or gone, and if so remove it afterwards."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = None
    is_ours = False
    try:
        if descriptor is not None:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = folder.exists()
        yield is_ours
    finally:
        if is_ours:
            shutil.rmtree(folder, ignore_errors=True)
        if descriptor is not None:
            os.close(descriptor)

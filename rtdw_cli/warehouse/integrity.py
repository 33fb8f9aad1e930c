"""Whether stored bytes are still those that were written."""

import zlib
from pathlib import Path

from rtdw_cli.warehouse.records import Segment

CHANGED = "is not as it was written"


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while data := file.read(1 << 20):
            checksum = zlib.crc32(data, checksum)
    return checksum


def fault_in(path: Path, segment: Segment, by_size: bool = False) -> str | None:
    """What is wrong with a segment's file, in words that follow its name."""
    try:
        if (size := path.stat().st_size) != segment.size:
            return f"has {size:,} bytes, not {segment.size:,}"
        return None if by_size or checksum_of(path) == segment.checksum else CHANGED
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"can't be read ({error.strerror})"

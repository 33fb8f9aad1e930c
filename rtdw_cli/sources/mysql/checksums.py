"""The CRC-32 after each event. The server sends its files as they are on the disk, and checks nothing."""

import zlib

import numpy as np

from rtdw_cli.errors import Failure
from rtdw_cli.sources.mysql.binlog import Events

CHECKSUM_BYTES = 4
_BETWEEN = 5  # two events: a packet's header, and a zero
_ONES = 0xFFFFFFFF


class Damaged(Failure):
    def __init__(self, file: str, how: str) -> None:
        super().__init__(
            f"the server's binary log {file} is damaged: {how}.",
            "To take a new snapshot, and keep only the difference, run again with --resync.",
        )


def verify(events: Events) -> None:
    """Of events that follow each other, as the server sent them."""
    if _are_all_sound(events):
        return
    for start, end, offset in zip(events.starts, events.ends, events.offsets(), strict=True):
        stated = int.from_bytes(events.block.data[end : end + CHECKSUM_BYTES], "little")
        if zlib.crc32(events.block.data[start:end]) != stated:
            raise Damaged(events.file, f"the event that ends at {offset} fails its checksum")


def _are_all_sound(events: Events) -> bool:
    """In one pass: but for CRC-32's inversions, an event with its sum leaves no remainder, as zeros do."""
    first = events.starts[0]
    data = events.block.bytes[first : events.ends[-1] + CHECKSUM_BYTES].copy()
    words = np.ndarray(len(data) - 3, "<u4", data, strides=1)
    words[events.starts - first] ^= _ONES
    words[events.ends - first] ^= _ONES
    words[events.starts[1:] - first - _BETWEEN] = 0
    return zlib.crc32(data.data, _ONES) == _ONES

"""How far each file has been read, and how to know that file again.

Names and inodes are used again, so a mark is believed only if the content agrees.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

import msgspec

from rtdw_cli.progress import Report, unreported
from rtdw_cli.stream.blocks import Input, codec_of, is_transcoded

EDGE_BYTES = 4096
_WHOLLY_CHECKED_BYTES = 64 << 20

Stamp = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Mark(msgspec.Struct, omit_defaults=True, eq=False):
    """Offsets and checksums are of the content, decompressed and in UTF-8. None of the rows is kept here."""

    path: str
    original: str  # its path before any rotation, which names its table
    inode: int | None = None  # None once the file has gone
    stamp: Stamp | None = None  # of the file when nothing in it was left to read
    offset: int = 0
    line: int = 1
    checksum: int = 0
    head: tuple[int, int] = (0, 0)  # the length and checksum of the first bytes
    tail: tuple[int, int] = (0, 0)  # and of those just before the offset
    unended: int = 0  # the length of a last record that was sent with no line end, and so may yet grow
    memo: dict[str, Any] = {}

    def advance(self, data: bytes) -> None:
        if not self.offset:
            self.head = _summary(data[:EDGE_BYTES])
        self.tail = _summary(data[-EDGE_BYTES:])
        self.checksum = crc32(data, self.checksum)
        self.offset += len(data)


def _summary(data: bytes) -> tuple[int, int]:
    return len(data), crc32(data)


class Content:
    """An open file's content, from any offset."""

    def __init__(self, path: str, descriptor: int, encoding: str | None) -> None:
        self.path, self.descriptor = path, descriptor
        self.is_compressed = codec_of(os.pread(descriptor, 16, 0)) is not None
        self._encoding = encoding
        self._is_plain = not self.is_compressed and not is_transcoded(encoding)

    def open(self, start: int = 0, report: Report = unreported) -> tuple[Input, Iterator[bytes]]:
        """One reading at a time, since they share the descriptor's position."""
        sought = start if self._is_plain else 0
        os.lseek(self.descriptor, sought, os.SEEK_SET)
        source = Input(self.path, report, self.descriptor)
        return source, _after(source.chunks(self._encoding), start - sought)

    def first(self, length: int = EDGE_BYTES) -> bytes:
        return os.pread(self.descriptor, length, 0) if self._is_plain else next(self.open()[1], b"")[:length]

    def summary(self, limit: int | None = None) -> tuple[int, int]:
        """The length and checksum of the content, or of so much of it."""
        length = checksum = 0
        for chunk in self.open()[1]:
            part = chunk if limit is None else chunk[: limit - length]
            length, checksum = length + len(part), crc32(part, checksum)
            if length == limit:
                break
        return length, checksum

    def begins_as(self, mark: Mark) -> bool:
        return _summary(self.first(mark.head[0])) == mark.head

    def continues(self, mark: Mark, thorough: bool) -> bool:
        """Whether it begins with all that the mark has read. Of a large file, the two ends are compared."""
        if not self.begins_as(mark):
            return False
        if self._is_plain and not (thorough and mark.offset <= _WHOLLY_CHECKED_BYTES):
            return _summary(os.pread(self.descriptor, mark.tail[0], mark.offset - mark.tail[0])) == mark.tail
        return self.summary(mark.offset) == (mark.offset, mark.checksum)


def _after(chunks: Iterable[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(count - len(chunk), 0)

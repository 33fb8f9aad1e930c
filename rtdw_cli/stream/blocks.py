"""Input as blocks of whole lines: as much as has arrived, and never a wait for more."""

import codecs
import contextlib
import fcntl
import io
import lzma
import os
import re
import select
import stat
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import PurePath
from typing import NamedTuple

import pyarrow as pa

from rtdw_cli.errors import BadData, Failure
from rtdw_cli.progress import Report, unreported
from rtdw_cli.stream.formats import original_path, refuse_all_but_lines
from rtdw_cli.stream.memory import reuse_buffers

Parses = Callable[[str | None], bool]  # by a table's name, or None for rows that name none

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 256 << 20
STDIN = "-"
_PIPE_BYTES = 1 << 20
_FIRST_BYTES = 256 << 10  # the first block settles the types, the slow way
_TAIL_BYTES = 16 << 10
_REFILL_SECONDS = 0.01
_BYTES_A_COLUMN = 20 << 10
_MOST_GROWTH = 8
_SAMPLED_LINES = 128
_LINE = re.compile(rb'\n\{(?:"_table": ?"([^"]*)")?.*')
_CODECS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5",
    "bz2": rb"BZh\d(?:1AY|\x17r)",
    "xz": rb"\xfd7zXZ",
    "lz4": rb"\x04\x22\x4d\x18",
}


def widen_pipe(descriptor: int) -> None:
    """The usual 64 kB would make both ends take turns. This is a no-op on anything but a Linux pipe."""
    with contextlib.suppress(OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def block_bytes(columns: int, least: int = BLOCK_BYTES, growth: int = 4) -> int:
    """Each column of each table in a block costs the same few calls, so many need a larger block to pay."""
    return min(max(columns * _BYTES_A_COLUMN, least), least * growth)


def _columns_in(chunk: bytes, parses: Parses) -> int:
    """About how many its tables have between them, from a sample of its lines."""
    starts = range(0, len(chunk), len(chunk) // _SAMPLED_LINES)
    lines = (_LINE.search(chunk, start, start + _TAIL_BYTES) for start in starts)
    found = {line[1]: line[0].count(b'":') for line in lines if line}
    counts = {name.decode(errors="replace") if name else None: count for name, count in found.items()}
    return sum(map(counts.__getitem__, filter(parses, counts)))


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _CODECS.items() if re.match(magic, head)), None)


def is_transcoded(encoding: str | None) -> bool:
    return encoding is not None and codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig")


class Named(NamedTuple):
    """In place of an `Input`, where the blocks come from elsewhere."""

    name: str


class Input:
    """A file or standard input, which may be compressed."""

    def __init__(
        self,
        path: str,
        report: Report = unreported,
        descriptor: int | None = None,
        parses: Parses = lambda table: True,
    ) -> None:
        """A `descriptor` is the file, open already and perhaps still being written. It is left open.

        Blocks grow with the columns of the tables that the caller `parses`.
        """
        self._parses = parses
        self.name = "stdin" if path == STDIN else path
        self.stem = None if path == STDIN else PurePath(original_path(path)).stem
        self._report = report
        self._may_grow = descriptor is not None
        self._codec: str | None = None
        opened = 0 if path == STDIN else path if descriptor is None else descriptor
        try:
            self._file = open(opened, "rb", buffering=0, closefd=isinstance(opened, str))  # noqa: SIM115
        except OSError as error:
            raise Failure(f"{path}: {error.strerror}.") from None
        status = os.fstat(self._file.fileno())
        self.is_file = stat.S_ISREG(status.st_mode)
        self.is_pipe = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
        self._size = status.st_size if self.is_file else None
        self._done = self._file.tell() if self.is_file else 0
        self._unread = b""
        self.closed = False
        widen_pipe(self._file.fileno())
        reuse_buffers()

    def read(self, size: int) -> bytes:
        """What has arrived of the raw input, up to `size`. It waits only for the first byte."""
        if self._unread:
            data, self._unread = self._unread[:size], self._unread[size:]
            return data
        parts = [self._file.read(self._to_line_end(size) if self.is_file else min(size, _PIPE_BYTES))]
        count = len(parts[0])
        while parts[-1] and count < size and not self.is_file:
            # So much at once is a backlog, whose writer needs a moment to fill the pipe again.
            if not select.select([self._file], [], [], _REFILL_SECONDS * (count >= _PIPE_BYTES // 2))[0]:
                break
            parts.append(self._file.read(min(size - count, _PIPE_BYTES)))
            count += len(parts[-1])
        self._done += count
        if self.is_file:
            self._report(self.name, self._done, self._size)
        return b"".join(parts)

    def _to_line_end(self, size: int) -> int:
        """A little less, if that ends with a line: such a chunk is a block as it is, with no copy."""
        if size < BLOCK_BYTES:
            return size
        tail = os.pread(self._file.fileno(), _TAIL_BYTES, self._done + size - _TAIL_BYTES)
        end = tail.rfind(b"\n") + 1
        return size - _TAIL_BYTES + end if end and len(tail) == _TAIL_BYTES else size

    def close(self) -> None:
        self._file.close()

    def seekable(self) -> io.FileIO | None:
        """The file itself, if its first chunk has shown it to be a plain one."""
        return self._file if self.is_file and not self._codec else None

    def blocks(self) -> Iterator[bytes]:
        """Each block ends with a line end, but for the last if the input doesn't."""
        chunks = self.chunks()
        head = next(chunks, b"")
        refuse_all_but_lines(self.name, head)
        lines = whole_records(chain([head], chunks), self.name, lambda data: data.rfind(b"\n") + 1)
        for number, (block, _) in enumerate(lines):
            if block := block if number else block.removeprefix(codecs.BOM_UTF8):
                yield block

    def chunks(self, encoding: str | None = None) -> Iterator[bytes]:
        """The content as it arrives, decompressed and in UTF-8."""
        if not encoding or not is_transcoded(encoding):
            yield from self._decompressed()
            return
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            for data in self._decompressed():
                if text := decoder.decode(data):
                    yield text.encode()
            decoder.decode(b"", final=not self._may_grow)
        except UnicodeError as error:
            raise BadData(
                f"{self.name} is not {encoding} ({error}).", "Name another: --encoding NAME"
            ) from None

    def _decompressed(self) -> Iterator[bytes]:
        with self._file:
            is_start = not self._done
            self._unread = self.read(_FIRST_BYTES if self.is_file else BLOCK_BYTES)
            codec = self._codec = codec_of(self._unread) if is_start else None
            read = self.read
            if codec == "xz":
                read = lzma.LZMAFile(self).read  # type: ignore[arg-type]  # noqa: SIM115
            elif codec:
                read = pa.CompressedInputStream(pa.PythonFile(self, "r"), codec).read
            try:
                size = BLOCK_BYTES
                while chunk := read(size):
                    yield chunk
                    if len(chunk) >= _FIRST_BYTES // 2:
                        size = block_bytes(_columns_in(chunk, self._parses), growth=_MOST_GROWTH)
            except (OSError, EOFError, lzma.LZMAError) as error:
                if getattr(error, "errno", None):
                    raise
                raise BadData(f"{self.name}: the {codec} data is cut short or damaged ({error}).") from None


def whole_records(
    chunks: Iterable[bytes], name: str, records_end: Callable[[bytes], int], unfinished: str = ""
) -> Iterator[tuple[bytes, bool]]:
    """Blocks of whole records, each with True. Whatever follows the last record's end comes with False."""
    started: list[bytes] = []
    held = tried = 0
    for chunk in chunks:
        started.append(chunk)
        held += len(chunk)
        # A very long record is not searched again for every chunk of it.
        if (
            held < 2 * BLOCK_BYTES
            or held >= min(tried * 2, MAX_LINE_BYTES)
            or (len(chunk) < _PIPE_BYTES and b"\n" in chunk)
        ):
            data = b"".join(started)
            # A record that is over the limit by less than a chunk has its end in here.
            if len(data) > MAX_LINE_BYTES and not records_end(data[: MAX_LINE_BYTES + 1]):
                end = 0
            elif end := records_end(data):
                yield data[:end], True
            held = tried = len(data) - end
            started = [data[end:]] if held else []
        if held > MAX_LINE_BYTES:
            if unfinished and b"".join(started).find(b"\n", 0, MAX_LINE_BYTES) >= 0:  # a record of many lines
                raise BadData(f"{name}: {unfinished} after the limit of {MAX_LINE_BYTES >> 20} MB.")
            raise BadData(
                f"{name}: a line is longer than the limit of {MAX_LINE_BYTES >> 20} MB.",
                "The input must have one JSON object, or one CSV record, a line.",
            )
    data = b"".join(started)
    if end := records_end(data) if held > tried else 0:
        yield data[:end], True
    if data[end:]:
        yield data[end:], False

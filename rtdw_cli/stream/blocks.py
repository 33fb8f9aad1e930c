"""Input as blocks of whole lines: as much as has arrived, and never a wait for more."""

import codecs
import contextlib
import fcntl
import os
import select
import stat
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from rtdw_cli.errors import BadData, Failure
from rtdw_cli.progress import Report, unreported

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 256 << 20
STDIN = "-"
_PIPE_BYTES = 1 << 20
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}


def widen_pipe(descriptor: int) -> None:
    """The usual 64 kB would make both ends take turns. This is a no-op on anything but a Linux pipe."""
    with contextlib.suppress(OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


class Input:
    """A file or standard input, which may be gzip or zstd."""

    def __init__(self, path: str, report: Report = unreported) -> None:
        self.name = "stdin" if path == STDIN else path
        self.stem = None if path == STDIN else _stem(path)
        self._report = report
        try:
            self._file = open(0 if path == STDIN else path, "rb", buffering=0, closefd=path != STDIN)  # noqa: SIM115
        except OSError as error:
            raise Failure(f"{path}: {error.strerror}.") from None
        status = os.fstat(self._file.fileno())
        self.is_file = stat.S_ISREG(status.st_mode)
        self._size = status.st_size if self.is_file else None
        self._done = 0
        self._unread = b""
        self.closed = False
        widen_pipe(self._file.fileno())

    def read(self, size: int) -> bytes:
        """What has arrived of the raw input, up to `size`. It waits only for the first byte."""
        if self._unread:
            data, self._unread = self._unread[:size], self._unread[size:]
            return data
        parts = [self._file.read(size if self.is_file else min(size, _PIPE_BYTES))]
        count = len(parts[0])
        while parts[-1] and count < size and select.select([self._file], [], [], 0)[0]:
            parts.append(self._file.read(min(size - count, _PIPE_BYTES)))
            count += len(parts[-1])
        self._done += count
        if self.is_file:
            self._report(self.name, self._done, self._size)
        return b"".join(parts)

    def close(self) -> None:
        self._file.close()

    def blocks(self) -> Iterator[bytes]:
        """Each block ends with a line end, but for the last if the input doesn't."""
        started: list[bytes | memoryview] = []
        for number, data in enumerate(self._decompressed()):
            if number == 0:
                data = data.removeprefix(codecs.BOM_UTF8)
            end = data.rfind(b"\n") + 1
            if end:
                yield b"".join([*started, memoryview(data)[:end]])
                started = []
            started.append(data[end:])
            if not end and sum(map(len, started)) > MAX_LINE_BYTES:
                raise BadData(
                    f"{self.name}: a line is longer than the limit of {MAX_LINE_BYTES >> 20} MB.",
                    "The input must have one JSON object a line.",
                )
        if rest := b"".join(started):
            yield rest

    def _decompressed(self) -> Iterator[bytes]:
        with self._file:
            self._unread = self.read(BLOCK_BYTES)
            codec = _CODECS.get(self._unread[:2])
            source = pa.CompressedInputStream(pa.PythonFile(self, "r"), codec) if codec else self
            try:
                yield from iter(lambda: source.read(BLOCK_BYTES), b"")
            except OSError as error:
                if error.errno:
                    raise
                raise BadData(f"{self.name}: the {codec} data is cut short or damaged ({error}).") from None


def _stem(path: str) -> str:
    name = Path(path)
    return (name.with_suffix("") if name.suffix.lower() in (".gz", ".zst", ".zstd") else name).stem

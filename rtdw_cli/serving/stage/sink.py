"""A file that DuckDB writes through a pipe, so that encoding and checksum cost no second pass."""

import codecs
import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from rtdw_cli.durable import write_all
from rtdw_cli.serving.stage.layout import Layout
from rtdw_cli.stream.blocks import widen_pipe

_CHUNK_BYTES = 1 << 20


class Sink:
    """Takes UTF-8, and writes it in the layout's encoding with `line_end` for each line feed."""

    def __init__(self, path: Path, layout: Layout, line_end: str) -> None:
        self.size = 0
        self._line_end = line_end
        self._encoding = layout.encoding
        self._is_utf8 = layout.is_utf8
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._encoder = codecs.getincrementalencoder(layout.encoding)()
        self._from_ascii = None if layout.is_utf8 else _ascii_table(layout)
        self._hash = hashlib.sha256()
        self._file = path.open("xb", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    @contextmanager
    def inlet(self) -> Iterator[str]:
        """A path to write. A failure on this side is raised in place of the broken pipe that it causes."""
        reading, writing = os.pipe()
        widen_pipe(writing)
        with ThreadPoolExecutor(1) as thread:
            drained = thread.submit(self._drain, reading)
            try:
                yield f"/dev/fd/{writing}"
            finally:
                os.close(writing)
                drained.result()

    def _drain(self, descriptor: int) -> None:
        with open(descriptor, "rb", buffering=0) as pipe:
            while chunk := pipe.read(_CHUNK_BYTES):
                data = self._encode(chunk)
                self._hash.update(data)
                write_all(self._file.fileno(), data)
                self.size += len(data)

    def _encode(self, chunk: bytes) -> bytes:
        if self._is_utf8:
            data = chunk
        elif self._from_ascii and chunk.isascii():
            data = chunk.translate(self._from_ascii)
        else:
            data = self._encoder.encode(self._decoder.decode(chunk))
        if self._line_end == "\n":
            return data
        return data.replace("\n".encode(self._encoding), self._line_end.encode(self._encoding))


def _ascii_table(layout: Layout) -> bytes | None:
    """For `bytes.translate`, which is several times as fast as a codec."""
    table = bytes(range(128)).decode().encode(layout.encoding, "ignore")
    return table * 2 if layout.is_single_byte and len(table) == 128 else None

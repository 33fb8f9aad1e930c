"""Rows out of SQLite a column at a time, in bounded memory."""

import marshal
import sqlite3
from collections.abc import Callable
from itertools import chain
from typing import TypeVar

from rtdw_cli.sources.sqlite.cells import Cells, Value

Result = TypeVar("Result")

CHUNK_BYTES = 4 << 20
_STEP_ROWS = 16  # each step is weighed only after it is read
_STEP_BYTES = 256 << 10


class Chunk:
    """A cursor's next rows: about `budget` bytes of them, or all that are left."""

    def __init__(self, cursor: sqlite3.Cursor, budget: int = CHUNK_BYTES) -> None:
        self._width = len(cursor.description)
        self._values: list[Value] = []
        self.size = 0
        step = 1
        while self.size < budget and (rows := cursor.fetchmany(step)):
            size = len(marshal.dumps(rows, 2))  # the quickest way to weigh them
            self.size += size
            self._values.extend(chain.from_iterable(rows))
            step = max(1, min(2 * step, _STEP_ROWS, step * _STEP_BYTES // size))

    def __len__(self) -> int:
        return len(self._values) // self._width

    def columns(self) -> list[Cells]:
        return [Cells.of(self._values[place :: self._width]) for place in range(self._width)]


def despite_bad_text(view: sqlite3.Connection, read: Callable[[], Result]) -> Result:
    """Read and, on meeting text that is not UTF-8, read again the slow way, which gives that as bytes."""
    try:
        return read()
    except sqlite3.OperationalError as error:
        if "Could not decode to UTF-8" not in str(error):
            raise
    view.text_factory = _text_or_bytes
    return read()


def _text_or_bytes(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data

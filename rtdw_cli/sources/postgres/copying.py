"""The COPY protocol, which carries both a table's rows and the replication log, read by the block."""

import io
import select
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Protocol

import psycopg
import pyarrow as pa
import pyarrow.csv
from psycopg.errors import error_from_result
from psycopg.pq import DiagnosticField, ExecStatus

from rtdw_cli.sources.postgres.server import Connection
from rtdw_cli.stream.arrays import whole

BLOCK_BYTES = 2 << 20
_DRY = (0, b"")
_PATIENCE_SECONDS = 60
_CSV = pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)


class Pause(Protocol):
    """Sleeps, or less if a descriptor gets data."""

    def __call__(self, seconds: float, wake_on: Sequence[int] = ()) -> None: ...


Texts = dict[str, pa.StringArray]  # columns by name, as PostgreSQL prints them


class Copy:
    """The messages that a command sends, gathered in `data` with their `sizes`."""

    def __init__(self, db: Connection, command: str) -> None:
        self._link = db.pgconn
        self._next: Callable[[], tuple[int, memoryview]] = partial(db.pgconn.get_copy_data, 1)
        self.socket = db.fileno()
        self.data = bytearray()
        self.sizes: list[int] = []
        self.is_over = False
        self.has_begun = False
        self._link.send_query(command.encode())
        while self._link.flush():
            select.select([], [self.socket], [])

    def gather(self, size: int = BLOCK_BYTES) -> bool:
        """Add what has arrived, up to a block, without waiting. Returns whether there was any."""
        count = len(self.sizes)
        while not self.is_over and len(self.data) < size:
            self._link.consume_input()
            if not self.has_begun and not self._begin():
                break
            if not self._drain():
                break
        return len(self.sizes) > count

    def take(self) -> tuple[bytearray, list[int]]:
        taken = self.data, self.sizes
        self.data, self.sizes = bytearray(), []
        return taken

    def _drain(self) -> bool:
        """Take libpq's messages, in a loop that runs in C and keeps no object for the collector to scan."""
        drained = io.BytesIO()
        sizes: list[int] = []
        try:
            sizes.extend(map(drained.write, map(itemgetter(1), iter(self._next, _DRY))))
        except psycopg.OperationalError:
            # The loop can't stop at the end mark, an empty message, so it stops at the error after it.
            if not sizes or sizes.pop():
                raise
            self._finish()
        self.sizes += sizes
        self.data += drained.getbuffer()
        return bool(sizes)

    def _begin(self) -> bool:
        if not self._link.is_busy() and (result := self._link.get_result()):
            if result.status not in (ExecStatus.COPY_OUT, ExecStatus.COPY_BOTH):
                self._finish()
                raise error_from_result(result)
            self.has_begun = True
        return self.has_begun

    def _finish(self) -> None:
        self.is_over = True
        for result in iter(self._link.get_result, None):
            if result.status == ExecStatus.FATAL_ERROR:
                if not result.error_field(DiagnosticField.SQLSTATE):  # it is libpq's, not the server's
                    raise psycopg.OperationalError("the server closed it")
                raise error_from_result(result)


def copy_out(db: Connection, query: str, names: Sequence[str], pause: Pause) -> Iterator[Texts]:
    """A query's rows, block by block."""
    copy = Copy(db, f"COPY ({query}) TO STDOUT (FORMAT csv)")
    while not copy.is_over:
        copy.data += b"\n"  # a line to skip, lest Arrow take a first value's U+FEFF for a byte order mark
        while not copy.is_over and len(copy.data) < BLOCK_BYTES:
            if not copy.gather() and not copy.is_over:
                pause(_PATIENCE_SECONDS, [copy.socket])
        data, sizes = copy.take()
        if sizes:
            yield _parse(data, names)


def _parse(data: bytearray, names: Sequence[str]) -> Texts:
    reading = pyarrow.csv.ReadOptions(
        use_threads=False, block_size=len(data) + 1, skip_rows=1, column_names=names
    )
    converting = pyarrow.csv.ConvertOptions(
        check_utf8=False,
        column_types=dict.fromkeys(names, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    table = pyarrow.csv.read_csv(pa.BufferReader(data), reading, _CSV, converting)
    return dict(zip(names, map(whole, table.columns), strict=True))

"""One poll of one table: the rows that have changed, or all of them."""

import hashlib
from collections.abc import Iterator
from datetime import datetime, timedelta

import duckdb
import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from rtdw_cli.progress import Report
from rtdw_cli.sources.pacing import Pace
from rtdw_cli.sources.polling.view import Reading
from rtdw_cli.stream.arrays import INSTANT
from rtdw_cli.stream.events import INSERT, UPDATE, Rows, Truncate
from rtdw_cli.stream.shape import Column, Shape
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer, row_lines

Digests = NDArray[np.uint64]

_MOST_DIGESTS = 200_000  # a table with more rows in its overlap is extracted whole, which needs none
_NO_DIGESTS: Digests = np.empty(0, np.uint64)


class Mark(Struct, frozen=True, omit_defaults=True):
    """Where a poll left a table. It is stored with the position."""

    definition: str
    types: dict[str, str]
    column: str | None = None  # without one, the next poll is an extract
    since: datetime | None = None  # every change yet to be committed is stamped with this time or later
    sent: bytes = b""  # digests of the rows from there on; for a table with no key, one of all its rows


class Sender:
    def __init__(self, writer: Writer, table: Reading, microseconds: int, report: Report, pace: Pace) -> None:
        self._pace = pace
        self._writer, self._table, self._microseconds, self._report = writer, table, microseconds, report
        self._definition = hashlib.blake2s(table.definition.encode(), digest_size=8).hexdigest()

    def poll(self, last: Mark | None, column: str | None, overlap: timedelta) -> Mark:
        if last and last.definition != self._definition:
            last = None
        if last:
            self._table.widen(last.types)
        if not self._table.schema.key:
            return self._poll_bag(last)
        if not column:
            self._extract()
            return self._mark()
        newest = self._table.newest(column)
        since = newest and newest - min(overlap, newest - datetime(1000, 1, 1))
        sent = None
        if last and last.column == column:
            since = max(filter(None, (since, last.since)), default=None)
            sent = self._send_changes(last)
        if sent is None:
            self._extract()
        if sent is None or len(sent) > _MOST_DIGESTS:
            sent = np.concatenate([_NO_DIGESTS, *map(self._digests, self._table.blocks(column, since))])
        if len(sent) > _MOST_DIGESTS:
            return self._mark()
        return self._mark(column, since, np.sort(sent).tobytes())

    def _poll_bag(self, last: Mark | None) -> Mark:
        """The warehouse can't net two extracts that have no key, so one is sent only if it differs."""
        sums = [self._digests(values).sum() for values in self._table.blocks(None, None)]
        total = np.array(sums, np.uint64).sum().tobytes()
        if not last or last.sent != total:
            self._extract()
        return self._mark(sent=total)

    def _send_changes(self, last: Mark) -> Digests | None:
        """Returns the digests of all rows read, or None if a value has outgrown its type."""
        schema, known, read = self._table.schema, np.frombuffer(last.sent, np.uint64), [_NO_DIGESTS]
        is_declared = False
        for values in self._fitting(last.column, last.since):
            read.append(self._digests(values))
            if (is_new := ~np.isin(read[-1], known)).any():
                if not is_declared:
                    self._writer.control(schema)
                    is_declared = True
                self._writer.rows(self._rows(values.filter(pa.array(is_new)), UPDATE))
        return np.concatenate(read) if self._table.schema == schema else None

    def _extract(self) -> None:
        schema = None
        while schema != self._table.schema:
            schema, count = self._table.schema, 0
            self._writer.control(schema)
            self._writer.control(Truncate(schema.table, self._microseconds, instant(self._microseconds)))
            for values in self._fitting(None, None):
                for piece in self._pace.pieces(len(values)):
                    self._writer.rows(self._rows(values[piece], INSERT))
                count += len(values)
                self._report(schema.table or "", count, None)
            self._report(schema.table or "", count, count)

    def _fitting(self, column: str | None, since: datetime | None) -> Iterator[pa.Table]:
        """The blocks up to the first that needs a wider type. The rest are read only for their types."""
        schema = self._table.schema
        return (values for values in self._table.blocks(column, since) if self._table.schema == schema)

    def _rows(self, values: pa.Table, op: int, is_stamped: bool = True) -> Rows:
        schema, count = self._table.schema, len(values)
        shape = Shape({name: Column(type_) for name, type_ in schema.columns.items()})
        stamps = [pa.scalar(self._microseconds, type_) for type_ in (pa.int64(), INSTANT)]
        tx, ts = (pa.repeat(stamp, count) if is_stamped else None for stamp in stamps)
        return Rows(schema.table or "", shape, values, np.full(count, op), np.arange(count), tx, ts)

    def _digests(self, values: pa.Table) -> Digests:
        lines = pa.table({"line": row_lines(self._rows(values, INSERT, is_stamped=False))})
        hashed = duckdb.from_arrow(lines.__arrow_c_stream__()).select("md5_number_lower(line)")
        digests: Digests = hashed.to_arrow_table()[0].to_numpy()
        return digests

    def _mark(self, column: str | None = None, since: datetime | None = None, sent: bytes = b"") -> Mark:
        return Mark(self._definition, self._table.schema.columns, column, since, sent)

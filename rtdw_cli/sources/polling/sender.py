"""One poll of one table: the rows that have changed, or all of them.

There is no log to tell what became of the rows that a cut-off poll had sent. The server's checksum of them
tells whether they still stand.
"""

import hashlib
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

import duckdb
import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from rtdw_cli.progress import Report
from rtdw_cli.sources.pacing import Pace
from rtdw_cli.sources.polling.view import Key, Reading
from rtdw_cli.stream.arrays import INSTANT
from rtdw_cli.stream.events import INSERT, UPDATE, Rows, Truncate
from rtdw_cli.stream.shape import Column, Shape
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer, row_lines

Digests = NDArray[np.uint64]

_MOST_DIGESTS = 200_000  # a table with more rows in its overlap is extracted whole, which needs none
_CHECKSUMS = 2**64  # their sums wrap around
_NO_DIGESTS: Digests = np.empty(0, np.uint64)


class Mark(Struct, frozen=True, omit_defaults=True):
    """Where a poll left a table. It is stored with the position."""

    definition: str
    types: dict[str, str]
    column: str | None = None  # without one, the next poll is an extract
    since: datetime | None = None  # every change yet to be committed is stamped with this time or later
    sent: bytes = b""  # digests of the rows from there on; for a table with no key, one of all its rows
    # Only in a hold:
    copied: Key = ()  # the last key that an unfinished extract has sent
    checksum: int | None = None  # of the rows that an extract has sent


class Sender:
    def __init__(
        self,
        writer: Writer,
        table: Reading,
        microseconds: int,
        report: Report,
        pace: Pace,
        hold: Callable[[Mark], None],
    ) -> None:
        self._pace, self._hold = pace, hold
        self._writer, self._table, self._microseconds, self._report = writer, table, microseconds, report
        self._definition = hashlib.blake2s(table.definition.encode(), digest_size=8).hexdigest()

    def poll(self, last: Mark | None, column: str | None, overlap: timedelta) -> Mark:
        if last and last.definition != self._definition:
            last = None
        if last:
            self._table.widen(last.types)
        if not self._table.schema.key:
            return self._poll_bag(last)
        newest = self._table.newest(column) if column else None
        since = newest and newest - min(overlap, newest - datetime(1000, 1, 1))
        is_followed = bool(last and column and last.column == column)
        if last and is_followed:
            since = max(filter(None, (since, last.since)), default=None)
        sent = checksum = None
        if last and last.checksum is not None:
            checksum = self._resume(last, is_followed, column, since)
        elif last and is_followed:
            sent = self._send_changes(last)
        if sent is None and checksum is None:
            checksum = self._extract(column, since)
        if column and (sent is None or len(sent) > _MOST_DIGESTS):
            sent = self._overlap(column, since, is_paced=sent is None)
        if sent is None or len(sent) > _MOST_DIGESTS:
            return replace(self._mark(), checksum=checksum)
        return replace(self._mark(column, since, np.sort(sent).tobytes()), checksum=checksum)

    def _poll_bag(self, last: Mark | None) -> Mark:
        """The warehouse can't net two extracts that have no key, so one is sent only if it differs."""
        sums = [self._digests(values).sum() for values in self._paced(self._table.blocks(None, None))]
        total = np.array(sums, np.uint64).sum().tobytes()
        if not last or last.sent != total:
            self._extract(None, None)
        return self._mark(sent=total)

    def _overlap(self, column: str, since: datetime | None, is_paced: bool) -> Digests:
        blocks = self._table.blocks(column, since)
        return np.concatenate([_NO_DIGESTS, *map(self._digests, self._paced(blocks) if is_paced else blocks)])

    def _resume(
        self, last: Mark, is_followed: bool, column: str | None, since: datetime | None
    ) -> int | None:
        """Bring a held extract up to date and finish it. Returns its checksum, or None if it can't be."""
        checksum = self._table.checksum(last.copied) % _CHECKSUMS
        if checksum != last.checksum and not (is_followed and self._send_changes(last) is not None):
            return None
        if not last.copied:
            return checksum
        self._writer.control(self._table.schema)
        return self._send_rest(replace(self._mark(column, since), copied=last.copied, checksum=checksum))

    def _send_changes(self, last: Mark) -> Digests | None:
        """Returns the digests of all rows read, or None if a value has outgrown its type."""
        schema, known, read = self._table.schema, np.frombuffer(last.sent, np.uint64), [_NO_DIGESTS]
        is_declared = False
        blocks = self._table.blocks(last.column, last.since, last.copied)
        for values in blocks if last.checksum is None else self._paced(blocks):
            if self._table.schema != schema:  # the rest are read only for their types
                continue
            read.append(self._digests(values))
            if (is_new := ~np.isin(read[-1], known)).any():
                if not is_declared:
                    self._writer.control(schema)
                    is_declared = True
                self._writer.rows(self._rows(values.filter(pa.array(is_new)), UPDATE))
        return np.concatenate(read) if self._table.schema == schema else None

    def _extract(self, column: str | None, since: datetime | None) -> int:
        """Returns its checksum."""
        while True:
            schema = self._table.schema
            self._writer.control(schema)
            self._writer.control(Truncate(schema.table, self._microseconds, instant(self._microseconds)))
            if (checksum := self._send_rest(self._mark(column, since))) is not None:
                return checksum

    def _send_rest(self, begun: Mark) -> int | None:
        """Returns the whole extract's checksum, or None if a value has outgrown its type."""
        schema, count, checksum = self._table.schema, 0, begun.checksum or 0
        for values, checksums, key_at in self._table.extract(begun.copied):
            for piece in self._pace.pieces(len(values), values.get_total_buffer_size()):
                if self._table.schema != schema:  # the rest are read only for their types
                    continue
                self._writer.rows(self._rows(values[piece], INSERT))
                checksum = (checksum + int(checksums[piece].to_numpy().sum())) % _CHECKSUMS
                count += piece.stop - piece.start
                self._report(schema.table or "", count, None)
                if (key := key_at(piece.stop - 1)) and self._pace.calls_for_hold():
                    self._hold(replace(begun, copied=key, checksum=checksum))
        self._report(schema.table or "", count, count)
        return checksum if self._table.schema == schema else None

    def _paced(self, blocks: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for values in blocks:
            self._pace.wait(len(values))
            yield values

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

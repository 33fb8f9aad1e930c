"""Blocks of the log into lines of the stream."""

import struct
from itertools import pairwise

import numpy as np

from rtdw_cli.errors import Failure
from rtdw_cli.sources.event_tables import Moment
from rtdw_cli.sources.postgres import pgoutput
from rtdw_cli.sources.postgres.changes import Changes, TableDecoder
from rtdw_cli.sources.postgres.columns import Outgrown
from rtdw_cli.sources.postgres.events import Events
from rtdw_cli.sources.postgres.generated import Generator, Unreadable
from rtdw_cli.sources.postgres.pgoutput import Layout, Messages
from rtdw_cli.sources.postgres.tracker import Tracker
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices, groups
from rtdw_cli.stream.events import Batch, Rows, Schema, Truncate
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer

# To cut out a table's values, Arrow sets aside room for all that lies between them. So many do better apart.
_MANY_TABLES = 16


class Relay:
    def __init__(self, tracker: Tracker, generator: Generator, writer: Writer, events: Events) -> None:
        self._tracker, self._generator, self._writer = tracker, generator, writer
        self._events = events
        self._layouts: dict[int, list[Layout]] = {}
        self._decoders: dict[int, TableDecoder] = {}
        self._declared: dict[int, Schema] = {}
        self._xid = self._time = 0  # of the transaction in which the last block ended

    def decode(self, messages: Messages) -> Batch:
        """Write a block up to its last break. The rest is returned, to take a commit line."""
        try:
            messages.check_kinds()
            return self._decode(messages)
        except (LookupError, ValueError, OverflowError, struct.error) as error:
            raise Failure(
                f"PostgreSQL sent a change that can't be read ({error}); its transaction was not stored.",
                "Run capture again. If this recurs, take a new snapshot: --resync",
            ) from error

    def _decode(self, messages: Messages) -> Batch:
        breaks = self._breaks(messages)
        batch = Batch()
        for start, stop in pairwise([-1, *breaks, len(messages)]):
            if start >= 0:
                self._writer.batch(batch)
                self._take_break(messages, start)
            batch = self._batch(messages, start + 1, stop)
        return batch

    def _breaks(self, messages: Messages) -> list[int]:
        """The truncates and the changes of layout. A table's first Relation, or a repeat, parts no rows."""
        breaks, changed = messages.find(pgoutput.TRUNCATE).tolist(), set()
        for index in messages.find(pgoutput.RELATION).tolist():
            oid, layout = messages.relation(index)
            if self._layouts.setdefault(oid, layout) != layout or oid in changed:
                changed.add(oid)
                breaks.append(index)
        return sorted(breaks)

    def declare(self, oid: int) -> None:
        """Write a table's schema, unless it is the one last written."""
        schema = self._tracker.tables[oid].schema
        if self._declared.get(oid) != schema:
            self._writer.control(schema)
            self._declared[oid] = schema

    def _take_break(self, messages: Messages, index: int) -> None:
        if messages.kinds[index] == pgoutput.RELATION:
            oid, self._layouts[oid] = messages.relation(index)
            return
        for oid in filter(self._is_read, messages.truncated(index)):
            self.declare(oid)
            self._writer.control(Truncate(self._tracker.tables[oid].name, self._xid, instant(self._time)))

    def _batch(self, block: Messages, start: int, stop: int) -> Batch:
        messages = block[start:stop]
        begins = messages.find(pgoutput.BEGIN)
        xids = np.concatenate([[self._xid], messages.xids(begins)])
        times = np.concatenate([[self._time], messages.times(begins)])
        self._xid, self._time = int(xids[-1]), int(times[-1])
        found = messages.find(pgoutput.INSERT, pgoutput.UPDATE, pgoutput.DELETE)
        transactions: Indices = np.searchsorted(begins, found)
        by_table = groups(messages.oids(found))
        if len(by_table) > _MANY_TABLES:
            block = block.rearranged(found[np.concatenate(list(by_table.values()))] + start)
        changes = Changes(block, found + start, xids[transactions], times[transactions])
        emitted = messages.find(pgoutput.MESSAGE)
        batch = self._events.decode(
            (Moment(index + start, int(xids[turn]), int(times[turn])), messages.message(index))
            for index, turn in zip(emitted.tolist(), np.searchsorted(begins, emitted), strict=True)
        )
        for oid, places in by_table.items():
            batch.rows.extend(self._rows(oid, changes.pick(places)))
        return batch

    def _rows(self, oid: int, changes: Changes) -> list[Rows]:
        tracker = self._tracker
        while self._is_read(oid):
            decoder = self._decoder(oid)
            try:
                if decoder.layout != self._layouts[oid]:
                    raise Unreadable
                return decoder.decode(changes)
            except Unreadable:
                tracker.mute(oid)
            except Outgrown as outgrown:
                tracker.tables[oid] = decoder.table.widen(outgrown.column, outgrown.type)
                if outgrown.type == types.TEXT:  # the old rows must be spelled as the new ones will be
                    tracker.mute(oid)
        return []

    def _decoder(self, oid: int) -> TableDecoder:
        table = self._tracker.tables[oid]
        if oid not in self._decoders or self._decoders[oid].table is not table:
            self._decoders[oid] = TableDecoder(table, self._generator)
            self.declare(oid)
        return self._decoders[oid]

    def _is_read(self, oid: int) -> bool:
        return oid in self._tracker.tables and oid not in self._tracker.muted

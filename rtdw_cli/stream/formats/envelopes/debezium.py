"""Debezium's change events, with or without their schemas."""

import base64
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE, Truncate
from rtdw_cli.stream.formats.envelopes.changes import (
    NO_ROW,
    NULL,
    ROW,
    Changes,
    Coded,
    Int64,
    are_objects,
    coded,
    coded_together,
    each,
    instants,
    ops_of,
    texts,
    ticks,
)
from rtdw_cli.stream.formats.envelopes.connect_types import columns_of
from rtdw_cli.stream.formats.envelopes.envelope import Envelope
from rtdw_cli.stream.formats.envelopes.translation import PLACES_PER_MESSAGE, Translation, Unusable
from rtdw_cli.stream.spelling import instant

_OPS = {"c": INSERT, "r": INSERT, "u": UPDATE, "d": DELETE}
_NOT_SENT = b"__debezium_unavailable_value"
_NO_ROWS = {"ddl", "tableChanges", "status"}  # the members of schema changes and of transactions' edges
_NO_OLD_ROW = (
    "this delete names no row: the table's replica identity sends none "
    "(on the source: ALTER TABLE ... REPLICA IDENTITY DEFAULT, with a primary key, or FULL)"
)


class _Source(msgspec.Struct, frozen=True, gc=False):
    table: str | None = None
    db: str | None = None
    schema: str | None = None
    ts_ms: Int64 | None = None


class _Event(msgspec.Struct, gc=False):
    op: str | None = None
    before: msgspec.Raw = NULL
    after: msgspec.Raw = NULL
    source: _Source = _Source()
    ts_ms: Int64 | None = None
    status: str | None = None
    # With its schema, the event is wrapped.
    schema: msgspec.Raw = NULL
    payload: "_Event | None" = None


class _Events(NamedTuple):
    """A block's, by the column."""

    ops: Indices
    after: pa.StringArray
    before: pa.StringArray | None
    times: Indices
    addresses: Coded[tuple[str | None, ...]]
    schemas: Coded[bytes] | None
    others: dict[int, _Event]  # those that change no row, by their index


class Debezium(Envelope[_Event]):
    parser = msgspec.json.Decoder(_Event)
    marks = (b"BEGIN", b"END")
    placeholders = (b'"%s"' % _NOT_SENT, b'["%s"]' % _NOT_SENT, b'"%s"' % base64.b64encode(_NOT_SENT))

    def is_in_transaction(self, message: _Event) -> bool | None:
        return {"BEGIN": True, "END": False}.get((message.payload or message).status or "")

    def translate(self, message: _Event, place: int, into: Translation) -> None:
        if message.op == "t":
            source = message.source
            stamp = source.ts_ms or message.ts_ms
            ts = instant(stamp * 1000) if stamp else None
            into.control(place, Truncate(self.table_name(source.table, source.db, source.schema), ts=ts))
        elif message.op != "m":
            members = ROW.decode(into.message(place))
            names = set(msgspec.json.decode(members["payload"]) or ()) if "payload" in members else {*members}
            if not (names & _NO_ROWS and (message.status in (None, "BEGIN", "END"))) and names - {"ts_ms"}:
                raise Unusable('this is not a Debezium event: it has no "op" of c, r, u, d or t')

    def gather(self, messages: list[_Event]) -> _Events:
        events, schemas = messages, None
        if any(map(attrgetter("payload"), messages)):
            events = [message.payload or message for message in messages]
            schemas = coded(list(map(bytes, each(messages, "schema"))))
        ops, sources = ops_of(each(events, "op"), _OPS), each(events, "source")
        times = ticks(each(sources, "ts_ms"), 1000)
        if not times.all():  # a snapshot's rows may have no source time, and take the connector's
            times = np.where(times, times, ticks(each(events, "ts_ms"), 1000))
        return _Events(
            ops,
            texts(each(events, "after")),
            None if (ops <= INSERT).all() else texts(each(events, "before")),
            times,
            coded_together(each(sources, "table"), each(sources, "db"), each(sources, "schema")),
            schemas,
            {index: events[index] for index in np.flatnonzero(ops == NO_ROW).tolist()},
        )

    def translate_all(self, messages: _Events, places: Indices, into: Translation) -> None:
        ops, rows, before, times, addresses, schemas, others = messages
        self.translate_each(others, places, ops == NO_ROW, into)
        if (is_delete := ops == DELETE).any():
            rows = pc.if_else(is_delete, before, rows)
        changes, has_row = Changes(places, ops, rows, instants(times), before), are_objects(rows)
        for table, run in self.runs(changes, addresses, schemas.codes if schemas else None, into):
            try:
                columns = columns_of(schemas.values[schemas.codes[run[0]]]) if schemas else {}
            except ValueError as error:
                into.reject_all(places[run], str(error))
                continue
            place = int(places[run[0]])
            key = self.origin.key_beside(place // PLACES_PER_MESSAGE)
            into.declare(place, table, {name: it.type for name, it in columns.items()}, key)
            empty = run[~has_row[run]]
            into.reject_all(places[empty[is_delete[empty]]], _NO_OLD_ROW, table)
            into.reject_all(places[empty[~is_delete[empty]]], '"after" is not a row', table)
            into.changes(table, changes.take(run[has_row[run]]), columns)

"""Debezium's change events, with or without their schemas."""

import base64
from collections.abc import Hashable, Sequence
from operator import attrgetter

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream.arrays import (
    INSTANT,
    Bytes,
    Indices,
    Mask,
    find,
    groups,
    joined_bytes,
    mask,
    offsets_of,
    spread,
    strings,
)
from rtdw_cli.stream.events import DELETE, INSERT, OPS, UPDATE, Truncate
from rtdw_cli.stream.formats.envelopes.connect_types import Logical, columns_of, respelled
from rtdw_cli.stream.formats.envelopes.envelope import Envelope
from rtdw_cli.stream.formats.envelopes.translation import NULL, Translation, Unusable, Values
from rtdw_cli.stream.shape import escape
from rtdw_cli.stream.spelling import Piece, as_text, concatenate, instant

_OPS = {"c": INSERT, "r": INSERT, "u": UPDATE, "d": DELETE}
_NOT_SENT = b"__debezium_unavailable_value"  # stands for a large value that an update left alone
_PLACEHOLDERS = {b'"%s"' % _NOT_SENT, b'["%s"]' % _NOT_SENT, b'"%s"' % base64.b64encode(_NOT_SENT)}
_NEEDS_MENDING = r'"_+(?:table|op|tx|ts|before|unchanged|debezium_unavailable_value)"|"X19kZWJleml1bV91'
_BLANKS = (b"null", b'""', b"0", b"0.0", b"false")
_NO_ROWS = {"ddl", "tableChanges", "status"}  # the members of schema changes and of transactions' edges
_ROW = msgspec.json.Decoder(Values)
_LAST_MILLISECOND = 253_402_300_799_999
_NO_OLD_ROW = (
    "this delete names no row: the table's replica identity sends none "
    "(on the source: ALTER TABLE ... REPLICA IDENTITY DEFAULT, with a primary key, or FULL)"
)
_KEY_ONLY = (
    "the table has no key here, and its replica identity seems to send only the key of a deleted row; "
    "give --key beside --format"
)


class _Source(msgspec.Struct, frozen=True, gc=False):
    table: str | None = None
    db: str | None = None
    schema: str | None = None
    ts_ms: int | None = None


class _Event(msgspec.Struct, gc=False):
    op: str | None = None
    before: msgspec.Raw = NULL
    after: msgspec.Raw = NULL
    source: _Source = _Source()
    ts_ms: int | None = None
    status: str | None = None
    # With its schema, the event is wrapped.
    schema: msgspec.Raw = NULL
    payload: "_Event | None" = None


class Debezium(Envelope[_Event]):
    parser = msgspec.json.Decoder(_Event)
    marks = (b"BEGIN", b"END")

    def is_in_transaction(self, message: _Event) -> bool | None:
        return {"BEGIN": True, "END": False}.get((message.payload or message).status or "")

    def translate(self, message: _Event, place: int, into: Translation) -> None:
        """Only what is not a change of one row comes this way."""
        if message.op == "t":
            stamp = message.source.ts_ms or message.ts_ms
            ts = instant(stamp * 1000) if stamp else None
            into.control(place, Truncate(self._table_of(message), ts=ts))
        elif message.op != "m":
            members = _ROW.decode(into.message(place))
            names = set(msgspec.json.decode(members["payload"]) or ()) if "payload" in members else {*members}
            if not (names & _NO_ROWS and (message.status in (None, "BEGIN", "END"))) and names - {"ts_ms"}:
                raise Unusable('this is not a Debezium event: it has no "op" of c, r, u, d or t')

    def translate_all(self, messages: list[_Event], places: Indices, into: Translation) -> None:
        if not messages:
            return
        events, schemas = messages, [bytes(NULL)] * len(messages)
        if is_wrapped := any(map(attrgetter("payload"), messages)):
            events = [message.payload or message for message in messages]
            schemas = list(map(bytes, map(attrgetter("schema"), messages)))
        letters = pa.array(list(map(attrgetter("op"), events)), pa.string())
        ops = np.array([*_OPS.values(), -1])[pc.index_in(letters, pa.array(_OPS)).fill_null(-1).to_numpy()]
        others = np.flatnonzero(ops < 0)
        super().translate_all([events[index] for index in others], places[others], into)

        tables = _codes(list(map(attrgetter("source.table", "source.db", "source.schema"), events)))
        versions = _codes(schemas) if is_wrapped else np.zeros(len(events), np.int64)
        before, after = (_texts(list(map(attrgetter(name), events))) for name in ("before", "after"))
        times = _times(events)
        for code, indices in groups(np.where(ops < 0, -1, tables)).items():
            if code < 0:
                continue
            for run in np.split(indices, np.flatnonzero(np.diff(versions[indices])) + 1):
                arrays = [
                    array if len(run) == len(events) else array.take(run) for array in (before, after, times)
                ]
                try:
                    table, columns = self._table_of(events[run[0]]), columns_of(schemas[run[0]])
                except (Unusable, ValueError) as error:
                    for place in places[run].tolist():
                        into.reject(place, str(error))
                    continue
                into.declare(
                    int(places[run[0]]), table, {name: each.type for name, each in columns.items()}, None
                )
                self._changes(table, columns, places[run], ops[run], arrays, into)

    def _table_of(self, event: _Event) -> str:
        source = event.source
        return self.table_name(source.table, ".".join(filter(None, [source.db, source.schema])))

    def _changes(
        self,
        table: str,
        columns: dict[str, Logical],
        places: Indices,
        ops: Indices,
        arrays: Sequence[pa.StringArray],
        into: Translation,
    ) -> None:
        before, after, times = arrays
        is_delete = ops == DELETE
        rows = pc.if_else(is_delete, before, after) if is_delete.any() else after
        is_good = _are_objects(rows)
        for index in np.flatnonzero(~is_good).tolist():
            reason = _NO_OLD_ROW if is_delete[index] else '"after" is not a row'
            into.reject(int(places[index]), reason, table)
        if is_delete.any() and not self.origin.reader.table(table).shape.key:
            for index in np.flatnonzero(is_good & is_delete).tolist():
                if _is_only_a_key(rows[index].as_py(), into.message(int(places[index]))):
                    is_good[index] = False
                    into.reject(int(places[index]), _KEY_ONLY, table)
        if not is_good.all():
            places, ops = places[is_good], ops[is_good]
            rows, before, times = (array.filter(is_good) for array in (rows, before, times))
        if not len(places):
            return
        op = OPS[ops[0]] if (ops == ops[0]).all() else pa.array(OPS).take(ops)
        pieces: list[Piece] = [f'{{"_table":{msgspec.json.encode(table).decode()},"_op":"', op, '",', times]
        rows, unchanged = _mended(rows)
        updates = np.flatnonzero((ops == UPDATE) & _are_objects(before))
        if len(updates):
            old = concatenate(['"_before":', respelled(_mended(before.take(updates))[0], columns), ","])
            pieces.append(spread(old, updates, len(places)).fill_null(""))
        members = pc.binary_replace_slice(respelled(rows, columns).view(pa.binary()), 0, 1, b"")
        into.rows(places, concatenate([*pieces, unchanged, members.view(pa.string()), "\n"]))


def _codes(values: Sequence[Hashable]) -> Indices:
    """A number for each value, the same for equal ones."""
    if values.count(values[0]) == len(values):
        return np.zeros(len(values), np.int64)
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return np.fromiter(map(codes.__getitem__, values), np.int64, len(values))


def _texts(values: list[msgspec.Raw]) -> pa.StringArray:
    ends = np.cumsum(np.fromiter(map(len, values), np.int64, len(values)))
    return strings(b"".join(values), np.concatenate([[0], ends]))


def _are_objects(texts: pa.StringArray) -> Mask:
    is_object: Mask = np.frombuffer(texts.buffers()[2], np.uint8)[offsets_of(texts)[:-1]] == ord("{")
    return is_object


def _times(events: list[_Event]) -> pa.StringArray:
    """Each event's `_ts` member. A snapshot's rows may have no source time, and take the connector's."""

    def milliseconds(name: str) -> Indices:
        stamps = np.array(list(map(attrgetter(name), events)), np.float64)  # None becomes NaN
        return np.where((stamps > 0) & (stamps <= _LAST_MILLISECOND), stamps, 0).astype(np.int64)

    stamps = milliseconds("source.ts_ms")
    if not stamps.all():
        stamps = np.where(stamps, stamps, milliseconds("ts_ms"))
    if not stamps.any():
        return pa.repeat("", len(events))
    text = as_text(pa.array(stamps * 1000, mask=stamps == 0).view(INSTANT), "timestamptz")
    return concatenate(['"_ts":"', text, '",']).fill_null("")


def _may_need_mending(data: Bytes) -> Mask:
    """A quick first test for `_NEEDS_MENDING`."""
    found: Mask = (data[:-1] == ord('"')) & ((data[1:] == ord("_")) | (data[1:] == ord("X")))
    return found


def _mended(rows: pa.StringArray) -> tuple[pa.StringArray, Piece]:
    """The rows with reserved names escaped and placeholders left out, and the `_unchanged` of each."""
    if not len(find(np.frombuffer(joined_bytes(rows), np.uint8), _may_need_mending, overlap=1)):
        return rows, ""
    is_odd = mask(pc.match_substring_regex(rows, _NEEDS_MENDING))
    mended, members = [], []
    for text in rows.filter(is_odd).to_pylist():
        row = {escape(name): value for name, value in _ROW.decode(text).items()}
        unchanged = [name for name, value in row.items() if bytes(value) in _PLACEHOLDERS]
        mended.append(msgspec.json.encode({name: row[name] for name in row if name not in unchanged}))
        members.append(b'"_unchanged":%s,' % msgspec.json.encode(unchanged) if unchanged else b"")
    if not mended:
        return rows, ""
    listed = spread(pa.array(members, pa.string()), np.flatnonzero(is_odd), len(rows)).fill_null("")
    return pc.replace_with_mask(rows, is_odd, pa.array(mended, pa.string())), listed


def _is_only_a_key(row: str, message: bytes) -> bool:
    """PostgreSQL's connector blanks the other columns, and a table with no key would then keep the row."""
    blanks = [bytes(value) in _BLANKS for value in _ROW.decode(row).values()]
    return b'"postgresql"' in message and 2 * sum(blanks) >= len(blanks)

"""Maxwell's row events. They carry no types, so those are inferred."""

import msgspec
import numpy as np

from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE
from rtdw_cli.stream.formats.envelopes.changes import (
    NO_ROW,
    NULL,
    Changes,
    Int64,
    are_objects,
    coded_together,
    codes,
    each,
    instants,
    lengths,
    ops_of,
    overlaid,
    texts,
    ticks,
)
from rtdw_cli.stream.formats.envelopes.envelope import Envelope
from rtdw_cli.stream.formats.envelopes.translation import Translation, Unusable

_OPS = {"insert": INSERT, "bootstrap-insert": INSERT, "update": UPDATE, "delete": DELETE}
_NO_ROWS = ("bootstrap-", "table-", "database-", "heartbeat")


class _Event(msgspec.Struct, gc=False):
    type: str
    database: str | None = None
    table: str | None = None
    ts: Int64 | None = None
    xid: int | None = None
    commit: bool = False
    data: msgspec.Raw = NULL
    old: msgspec.Raw = NULL  # of an update: the columns that it changed
    primary_key_columns: tuple[str, ...] | None = None


class Maxwell(Envelope[_Event]):
    parser = msgspec.json.Decoder(_Event)
    marks = (b'"xid"', b'"commit"')

    def is_in_transaction(self, message: _Event) -> bool | None:
        return None if message.xid is None else not message.commit

    def translate(self, message: _Event, place: int, into: Translation) -> None:
        if message.type in _OPS or not message.type.startswith(_NO_ROWS):
            raise Unusable(f"this Maxwell event, of type {message.type!r}, has no row to apply")

    def translate_all(self, messages: list[_Event], places: Indices, into: Translation) -> None:
        data = each(messages, "data")
        rows = texts(data)
        has_row = are_objects(rows) & (lengths(data) > len("{}"))
        ops = np.where(has_row, ops_of(each(messages, "type"), _OPS), NO_ROW)
        self.translate_each(messages, places, ops == NO_ROW, into)
        before = overlaid(rows, texts(each(messages, "old")), ops == UPDATE)
        changes = Changes(places, ops, rows, instants(ticks(each(messages, "ts"), 1_000_000)), before)
        keys = each(messages, "primary_key_columns")
        addresses = coded_together(each(messages, "table"), each(messages, "database"))
        for table, run in self.runs(changes, addresses, codes(keys), into):
            into.declare(int(places[run[0]]), table, {}, keys[run[0]])
            into.changes(table, changes.take(run))

"""Maxwell's row events. They carry no types, so those are inferred."""

import msgspec

from rtdw_cli.stream.formats.envelopes.envelope import Envelope
from rtdw_cli.stream.formats.envelopes.translation import Translation, Unusable, Values
from rtdw_cli.stream.spelling import instant

_OPS = {"insert": "insert", "bootstrap-insert": "insert", "update": "update", "delete": "delete"}
_NO_ROWS = ("bootstrap-", "table-", "database-", "heartbeat")


class _Event(msgspec.Struct, gc=False):
    type: str
    database: str | None = None
    table: str | None = None
    ts: int | None = None
    xid: int | None = None
    commit: bool = False
    data: Values | None = None
    old: msgspec.Raw = msgspec.Raw(b"{}")  # of an update: the columns that it changed
    primary_key_columns: list[str] | None = None


class Maxwell(Envelope[_Event]):
    parser = msgspec.json.Decoder(_Event)
    marks = (b'"xid"', b'"commit"')

    def is_in_transaction(self, message: _Event) -> bool | None:
        return None if message.xid is None else not message.commit

    def translate(self, message: _Event, place: int, into: Translation) -> None:
        op = _OPS.get(message.type)
        if op is None and message.type.startswith(_NO_ROWS):
            return
        if op is None or not message.data:
            raise Unusable(f"this Maxwell event, of type {message.type!r}, has no row to apply")
        table = self.table_name(message.table, message.database)
        before = message.data | msgspec.json.decode(message.old, type=Values) if op == "update" else None
        ts = instant(message.ts * 1_000_000) if message.ts else None
        into.declare(place, table, {}, message.primary_key_columns)
        into.row(place, table, op, ts, message.data, before)

"""Canal's flat messages: several rows in each, and every value as text beside its MySQL type."""

import re
from functools import lru_cache

import msgspec

from rtdw_cli.stream import types
from rtdw_cli.stream.events import Truncate
from rtdw_cli.stream.formats.envelopes.envelope import Envelope
from rtdw_cli.stream.formats.envelopes.translation import (
    ANY_DECIMAL,
    Translation,
    Unusable,
    Values,
    decimal_type,
    raw,
)
from rtdw_cli.stream.spelling import instant

_OPS = {"INSERT": "insert", "INIT": "insert", "UPDATE": "update", "DELETE": "delete"}
_TYPES = {
    **{name: name for name in ("tinyint", "smallint", "integer", "bigint", "date", "json")},
    **dict.fromkeys(("int", "mediumint"), "integer"),
    **dict.fromkeys(("float", "double", "real"), "double"),
    **dict.fromkeys(("datetime", "timestamp"), "timestamp"),  # both come with no zone
    **dict.fromkeys(("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob"), "blob"),
    "year": "smallint",
}
_TYPE = re.compile(r"(\w*)\s*(?:\((\d+)(?:,\s*(\d+))?\))?")


class _Message(msgspec.Struct, rename="camel", gc=False):
    type: str
    database: str | None = None
    table: str | None = None
    es: int | None = None  # the source's time, in milliseconds
    is_ddl: bool = False
    pk_names: list[str] | None = None
    mysql_type: dict[str, str] | None = None
    data: list[Values] | None = None
    old: list[Values | None] | None = None  # of an update: the columns that it changed


class Canal(Envelope[_Message]):
    parser = msgspec.json.Decoder(_Message)

    def translate(self, message: _Message, place: int, into: Translation) -> None:
        ts = instant(message.es * 1000) if message.es else None
        if message.type == "TRUNCATE":
            into.control(place, Truncate(self.table_name(message.table, message.database), ts=ts))
            return
        if message.is_ddl or message.type in ("QUERY", "TIDB_WATERMARK"):
            return
        if message.type not in _OPS or message.data is None:
            raise Unusable(f"this Canal message, of type {message.type!r}, has no rows to apply")
        table, op = self.table_name(message.table, message.database), _OPS[message.type]
        columns = {name: _type(spelled) for name, spelled in (message.mysql_type or {}).items()}
        blobs = [name for name, type_ in columns.items() if type_ == "blob"]
        olds = message.old if op == "update" and message.old else [None] * len(message.data)
        changes = [
            (_with_blobs(row, blobs), _with_blobs(row | (old or {}), blobs) if op == "update" else None)
            for row, old in zip(message.data, olds, strict=True)
        ]
        into.declare(place, table, columns, message.pk_names)
        for row, before in changes:
            into.row(place, table, op, ts, row, before)


@lru_cache(maxsize=1024)
def _type(spelled: str) -> str:
    name, precision, scale = _TYPE.findall(spelled.lower())[0]
    if name in ("decimal", "numeric"):
        return decimal_type(int(precision), int(scale or 0)) if precision else ANY_DECIMAL
    type_ = _TYPES.get(name, types.TEXT)
    return f"u{type_}" if type_ in types.INTEGERS and "unsigned" in spelled.lower() else type_


def _with_blobs(row: Values, blobs: list[str]) -> Values:
    """Canal sends each byte as the character of that number."""
    texts = {name: msgspec.json.decode(row[name], type=str | None) for name in blobs if name in row}
    return row | {name: raw(text.encode("latin-1")) for name, text in texts.items() if text is not None}

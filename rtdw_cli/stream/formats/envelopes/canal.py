"""Canal's flat messages: several rows in each, and every value as text beside its MySQL type."""

import base64
import re
from functools import lru_cache, partial
from itertools import chain, compress

import msgspec
import numpy as np

from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.cells import STRING
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE, Truncate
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
from rtdw_cli.stream.formats.envelopes.respelling import Logical, distinct
from rtdw_cli.stream.formats.envelopes.translation import ANY_DECIMAL, Translation, Unusable, decimal_type
from rtdw_cli.stream.spelling import instant

_OPS = {"INSERT": INSERT, "INIT": INSERT, "UPDATE": UPDATE, "DELETE": DELETE}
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
    es: Int64 | None = None  # the source's time, in milliseconds
    is_ddl: bool = False
    pk_names: tuple[str, ...] | None = None
    mysql_type: msgspec.Raw = NULL
    data: list[msgspec.Raw] | None = None
    old: list[msgspec.Raw] | None = None  # of an update: the columns that it changed


class Canal(Envelope[_Message]):
    parser = msgspec.json.Decoder(_Message)

    def translate(self, message: _Message, place: int, into: Translation) -> None:
        if message.type == "TRUNCATE":
            ts = instant(message.es * 1000) if message.es else None
            into.control(place, Truncate(self.table_name(message.table, message.database), ts=ts))
        elif not (message.is_ddl or message.type in ("QUERY", "TIDB_WATERMARK")):
            raise Unusable(f"this Canal message, of type {message.type!r}, has no rows to apply")

    def translate_all(self, messages: list[_Message], places: Indices, into: Translation) -> None:
        ops = ops_of(each(messages, "type"), _OPS)
        has_rows = (ops != NO_ROW) & np.array([it.data is not None and not it.is_ddl for it in messages])
        self.translate_each(messages, places, ~has_rows, into)
        messages, places, ops = list(compress(messages, has_rows.tolist())), places[has_rows], ops[has_rows]
        data = each(messages, "data")
        counts = lengths(data)
        if not counts.any():
            return
        olds = [it.old if it.old and it.type == "UPDATE" else [NULL] * len(it.data or ()) for it in messages]
        is_bad = lengths(olds) != counts
        for index in np.flatnonzero(is_bad).tolist():
            olds[index] = [NULL] * counts[index]
        owners = np.repeat(np.arange(len(messages)), counts)  # each row's message
        rows = texts(list(chain.from_iterable(data)))
        is_bad[owners[~are_objects(rows)]] = True
        into.reject_all(
            places[is_bad], 'this message is malformed ("data" and "old" must list the same rows)'
        )

        ops = np.where(is_bad, NO_ROW, ops)[owners]
        before = overlaid(rows, texts(list(chain.from_iterable(olds))), ops == UPDATE)
        times = instants(ticks(each(messages, "es"), 1000)[owners])
        changes = Changes(places[owners], ops, rows, times, before)
        addresses = coded_together(each(messages, "table"), each(messages, "database"))
        layouts = list(zip(map(bytes, each(messages, "mysql_type")), each(messages, "pk_names"), strict=True))
        for table, run in self.runs(changes, addresses.take(owners), codes(layouts)[owners], into):
            spelled, key = layouts[owners[run[0]]]
            try:
                columns = _columns(spelled)
            except ValueError as error:
                into.reject_all(changes.places[run], f"this message is malformed ({error})")
                continue
            into.declare(
                int(changes.places[run[0]]), table, {name: it.type for name, it in columns.items()}, key
            )
            into.changes(table, changes.take(run), columns)


@lru_cache(maxsize=1024)
def _columns(mysql_types: bytes) -> dict[str, Logical]:
    spelled = msgspec.json.decode(mysql_types, type=dict[str, str] | None) or {}
    blob = Logical("blob", partial(distinct, STRING, _base64))
    return {name: blob if (type_ := _type(it)) == "blob" else Logical(type_) for name, it in spelled.items()}


def _type(spelled: str) -> str:
    name, precision, scale = _TYPE.findall(spelled.lower())[0]
    if name in ("decimal", "numeric"):
        return decimal_type(int(precision), int(scale or 0)) if precision else ANY_DECIMAL
    type_ = _TYPES.get(name, types.TEXT)
    return f"u{type_}" if type_ in types.INTEGERS and "unsigned" in spelled.lower() else type_


def _base64(text: str) -> str:
    """Canal sends each byte as the character of that number."""
    return base64.b64encode(text.encode("latin-1")).decode()

"""The output of PostgreSQL's wal2json: format 1, a transaction a line, and format 2, a change a line."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import msgspec

from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.events import OPS, Truncate
from rtdw_cli.stream.formats.envelopes.envelope import Envelope
from rtdw_cli.stream.formats.envelopes.translation import (
    ANY_DECIMAL,
    NULL,
    Translation,
    Unusable,
    Values,
    decimal_type,
    raw,
)
from rtdw_cli.stream.shape import escape

_KINDS = {"I": "insert", "U": "update", "D": "delete", "T": "truncate", "M": "message", "B": "", "C": ""}
_TYPES = {
    **{name: name for name in ("smallint", "integer", "bigint", "boolean", "uuid", "json", "time")},
    **{name: name for name in types.MOMENTS},
    **{"int2": "smallint", "int4": "integer", "int8": "bigint", "oid": "uinteger", "bool": "boolean"},
    **{"real": "float", "float4": "float", "double precision": "double", "float8": "double"},
    **{"jsonb": "json", "bytea": "blob", "numeric": ANY_DECIMAL},
    "time without time zone": "time",
    "timestamp without time zone": "timestamp",
    "timestamp with time zone": "timestamptz",
}
_ISO_MOMENT = re.compile(rb'null|"(?:\d{4,}-|-?infinity)')


class _Column(msgspec.Struct, gc=False):
    name: str
    type: str = ""
    value: msgspec.Raw = NULL


class _Keys(msgspec.Struct, gc=False):
    pknames: list[str] = []
    keynames: list[str] = []
    keytypes: list[str] = []
    keyvalues: list[msgspec.Raw] = []


class _Entry(msgspec.Struct, gc=False):
    """A change in format 1."""

    kind: str
    schema: str | None = None
    table: str | None = None
    columnnames: list[str] = []
    columntypes: list[str] = []
    columnvalues: list[msgspec.Raw] = []
    oldkeys: _Keys = msgspec.field(default_factory=_Keys)
    pk: _Keys = msgspec.field(default_factory=_Keys)


class _Message(msgspec.Struct, gc=False):
    timestamp: str | None = None
    change: list[_Entry] | None = None  # format 1; the rest is format 2
    action: str | None = None
    schema: str | None = None
    table: str | None = None
    columns: list[_Column] = []
    identity: list[_Column] = []
    pk: list[_Column] = []


class _Change(NamedTuple):
    kind: str
    table: str
    new: list[_Column]
    old: list[_Column]
    key: list[str]


class Wal2json(Envelope[_Message]):
    parser = msgspec.json.Decoder(_Message)
    marks = (b'"B"', b'"C"')
    _keys: dict[str, list[str]]  # that the block's old rows give away

    def is_in_transaction(self, message: _Message) -> bool | None:
        return {"B": True, "C": False}.get(message.action or "")

    def translate_all(self, messages: list[_Message], places: Indices, into: Translation) -> None:
        by_table = defaultdict(list)
        for message in messages:
            try:
                for change in _changes(message):
                    by_table[change.table].append(change)
            except (Unusable, ValueError):
                continue  # it is rejected in its turn
        self._keys = {table: self._key_of(table, changes) for table, changes in by_table.items()}
        super().translate_all(messages, places, into)

    def translate(self, message: _Message, place: int, into: Translation) -> None:
        ts = message.timestamp if _ISO_MOMENT.match(raw(message.timestamp)) else None
        for change in _changes(message):
            table = self.table_name(change.table)
            if change.kind == "truncate":
                into.control(place, Truncate(table, ts=ts))
                continue
            columns = self._columns(table, change)
            new, old = _values(change.new), _values(change.old)
            if change.kind == "delete" and not old:
                raise Unusable("this delete names no row: the table's replica identity sends none")
            into.declare(place, table, columns, change.key or self._keys[change.table])
            if change.kind != "update":
                into.row(place, table, change.kind, ts, new or old)
                continue
            # A large value that an update leaves alone is not among its columns.
            new = {name: value for name, value in old.items() if name not in new} | new
            unsent = self._known(table) - set(map(escape, new))
            into.row(place, table, "update", ts, new, old, sorted(unsent))

    def _columns(self, table: str, change: _Change) -> dict[str, str]:
        """All that this input has shown of the table's columns."""
        columns: dict[str, str] = self.origin.memo.setdefault("columns", {}).setdefault(table, {})
        for column in change.new or change.old:
            if type_ := _type(column.type):
                # In another DateStyle, nothing tells the day from the month.
                is_styled = type_ in types.MOMENTS and not _ISO_MOMENT.match(column.value)
                is_text = is_styled or (type_ in types.MOMENTS and columns.get(column.name) == types.TEXT)
                columns[column.name] = types.TEXT if is_text else type_
        return columns

    def _known(self, table: str) -> set[str]:
        seen = self.origin.memo.get("columns", {}).get(table, ())
        return {*self.origin.reader.table(table).shape.columns, *map(escape, seen)}

    def _key_of(self, table: str, changes: list[_Change]) -> list[str]:
        """Without include-pk, old rows that lack columns show the key, unless those may have been null."""
        identities = {tuple(column.name for column in change.old) for change in changes if change.old}
        if not table or len(identities) != 1 or self.origin.reader.table(table).shape.key:
            return []
        [identity] = identities
        rows = [{escape(each.name) for each in change.new if each.value != NULL} for change in changes]
        omitted = self._known(table).union(*rows) - set(map(escape, identity))
        inserted = [row for row, change in zip(rows, changes, strict=True) if change.kind == "insert"]
        is_key = all(row & omitted for row in inserted) or _names_a_row_by_part(changes, identity)
        return list(identity) if omitted and is_key else []


def _names_a_row_by_part(changes: list[_Change], identity: tuple[str, ...]) -> bool:
    """Whether some old row is a part of an earlier row, and the whole of none."""

    def image(columns: list[_Column]) -> frozenset[tuple[str, bytes]]:
        return frozenset((each.name, bytes(each.value)) for each in columns if each.value != NULL)

    wholes, parts = set(), set()
    for change in changes:
        if change.old and (old := image(change.old)) in parts and old not in wholes:
            return True
        wholes.add(image(change.new))
        parts.add(image([column for column in change.new if column.name in identity]))
    return False


def _changes(message: _Message) -> list[_Change]:
    if message.change is not None:
        changes = [
            _Change(
                entry.kind,
                _qualified(entry.schema, entry.table),
                _zipped(entry.columnnames, entry.columntypes, entry.columnvalues),
                _zipped(entry.oldkeys.keynames, entry.oldkeys.keytypes, entry.oldkeys.keyvalues),
                entry.pk.pknames,
            )
            for entry in message.change
        ]
    elif message.action in _KINDS:
        table, key = _qualified(message.schema, message.table), [column.name for column in message.pk]
        changes = [_Change(_KINDS[message.action], table, message.columns, message.identity, key)]
    else:
        raise Unusable('this is not wal2json output: it has neither a "change" nor a known "action"')
    if unknown := {change.kind for change in changes} - {*_KINDS.values()}:
        raise Unusable(f"{min(unknown)!r} is not a kind of change")
    return [change for change in changes if change.kind in (*OPS, "truncate")]


def _qualified(schema: str | None, table: str | None) -> str:
    return f"{schema}.{table}" if table and schema not in (None, "public") else table or ""


def _zipped(names: list[str], spelled_types: list[str], values: list[msgspec.Raw]) -> list[_Column]:
    return [_Column(*each) for each in zip(names, spelled_types or [""] * len(names), values, strict=True)]


def _values(columns: list[_Column]) -> Values:
    return {
        column.name: _from_hex(column.value) if column.type == "bytea" else column.value for column in columns
    }


def _from_hex(value: msgspec.Raw) -> msgspec.Raw:
    digits = msgspec.json.decode(value, type=str | None)
    return NULL if digits is None else raw(bytes.fromhex(digits.removeprefix("\\x")))


@lru_cache(maxsize=1024)
def _type(spelled: str) -> str | None:
    if size := re.fullmatch(r"numeric\((\d+),(-?\d+)\)", spelled):
        return decimal_type(int(size[1]), int(size[2]))
    return _TYPES.get(re.sub(r"\(\d+\)", "", spelled), types.TEXT) if spelled else None

"""The output of PostgreSQL's wal2json: format 1, a transaction a line, and format 2, a change a line."""

from collections.abc import Sequence
from itertools import chain, compress

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices, matching, only
from rtdw_cli.stream.events import DELETE, INSERT, OPS, UPDATE, Truncate
from rtdw_cli.stream.formats.envelopes.changes import (
    NO_ROW,
    NULL,
    Changes,
    Values,
    coded_together,
    codes,
    decoded,
    each,
    lengths,
    ops_of,
    overlaid,
    texts,
)
from rtdw_cli.stream.formats.envelopes.envelope import Envelope
from rtdw_cli.stream.formats.envelopes.translation import Translation, Unusable
from rtdw_cli.stream.formats.envelopes.wal2json_rows import ISO_MOMENT, Images, columns_of, images
from rtdw_cli.stream.shape import escape

_OPS = {kind: op for op, name in enumerate(OPS) for kind in (name, name[0].upper())}
_NO_ROWS = ("B", "C", "M", "message")
_NO_OLD_ROW = "this delete names no row: the table's replica identity sends none"

Layout = tuple[dict[str, str | None], dict[str, str | None], tuple[str, ...]]  # new and old columns, and key


class _Column(msgspec.Struct, gc=False):
    name: msgspec.Raw
    type: msgspec.Raw = NULL
    value: msgspec.Raw = NULL


class _KeyColumn(msgspec.Struct, frozen=True, gc=False):
    name: str


class _Keys(msgspec.Struct, frozen=True, gc=False):
    pknames: tuple[str, ...] = ()
    keynames: tuple[msgspec.Raw, ...] = ()
    keytypes: tuple[msgspec.Raw, ...] = ()
    keyvalues: tuple[msgspec.Raw, ...] = ()


class _Entry(msgspec.Struct, gc=False):
    """A change in format 1."""

    action: str = msgspec.field(name="kind")
    schema: str | None = None
    table: str | None = None
    columnnames: tuple[msgspec.Raw, ...] = ()
    columntypes: tuple[msgspec.Raw, ...] = ()
    columnvalues: tuple[msgspec.Raw, ...] = ()
    oldkeys: _Keys = _Keys()
    pk: _Keys = _Keys()

    def __post_init__(self) -> None:
        old = self.oldkeys
        if len(self.columnnames) != len(self.columnvalues) or len(old.keynames) != len(old.keyvalues):
            raise ValueError("the names and the values differ in number")


class _Message(msgspec.Struct, gc=False):
    timestamp: str | None = None
    change: list[_Entry] | None = None  # format 1; the rest is format 2
    action: str | None = None
    schema: str | None = None
    table: str | None = None
    columns: tuple[_Column, ...] = ()
    identity: tuple[_Column, ...] = ()
    pk: tuple[_KeyColumn, ...] = ()


class Wal2json(Envelope[_Message]):
    parser = msgspec.json.Decoder(_Message)
    marks = (b'"B"', b'"C"')

    def is_in_transaction(self, message: _Message) -> bool | None:
        return {"B": True, "C": False}.get(message.action or "")

    def translate(self, message: _Message, place: int, into: Translation) -> None:
        if message.action in ("T", "truncate"):
            table = self.table_name(_qualified(message.schema, message.table))
            into.control(place, Truncate(table, ts=message.timestamp))
        elif message.action not in _NO_ROWS:
            raise Unusable('this is not wal2json output: it has neither a "change" nor a known "action"')

    def translate_all(self, messages: list[_Message], places: Indices, into: Translation) -> None:
        times = pa.array(each(messages, "timestamp"), pa.string())
        times = only(times, matching(times, ISO_MOMENT))
        is_format_2 = np.array([message.change is None for message in messages])
        if singles := list(compress(messages, is_format_2.tolist())):
            new, old = (_from_columns(each(singles, name)) for name in ("columns", "identity"))
            keys = each(singles, "pk")
            names = {key: tuple(each(key, "name")) for key in set(keys)}
            keys = list(map(names.__getitem__, keys))
            self._changes(singles, places[is_format_2], times.filter(is_format_2), new, old, keys, into)
        transactions = [message.change or () for message in messages]
        if entries := list(chain.from_iterable(transactions)):
            owners = np.repeat(np.arange(len(messages)), lengths(transactions))
            new, old = _from_lists(entries, "column"), _from_lists(entries, "oldkeys.key")
            own_places, keys = places[owners] + np.arange(len(entries)), each(entries, "pk.pknames")
            self._changes(entries, own_places, times.take(owners), new, old, keys, into)

    def _changes(
        self,
        entries: Sequence[_Message | _Entry],
        places: Indices,
        times: pa.StringArray,
        new: Images,
        old: Images,
        keys: list[tuple[str, ...]],
        into: Translation,
    ) -> None:
        actions = each(entries, "action")
        ops = ops_of(actions, _OPS)
        others = np.flatnonzero((ops == NO_ROW) & (ops_of(actions, dict.fromkeys(_NO_ROWS, 0)) == NO_ROW))
        rest = [
            _Message(ts, None, entries[index].action, entries[index].schema, entries[index].table)
            for index, ts in zip(others.tolist(), times.take(others).to_pylist(), strict=True)
        ]
        self.translate_each(rest, places[others], np.ones(len(rest), np.bool_), into)

        spelled = list(zip(new.layouts.to_pylist(), old.layouts.to_pylist(), keys, strict=True))
        numbers, layouts = codes(spelled), list(map(_layout, dict.fromkeys(spelled)))
        is_bad = new.is_bad | old.is_bad | np.array([layout is None for layout in layouts])[numbers]
        into.reject_all(
            places[is_bad & (ops != NO_ROW)], "this message is malformed (in a column of its row)"
        )
        known = [layout or ({}, {}, ()) for layout in layouts]
        is_nameless = (ops == DELETE) & ~is_bad & np.array([not before for _, before, _ in known])[numbers]
        into.reject_all(places[is_nameless], _NO_OLD_ROW)
        ops = np.where(is_bad | is_nameless, NO_ROW, ops)

        # A large value that an update leaves alone is not among its columns, but may be among the old ones.
        lacks = np.array([bool(before.keys() - after.keys()) for after, before, _ in known])[numbers]
        rows = pc.if_else(ops == DELETE, old.rows, new.rows)
        if (takes_old := lacks & (ops == UPDATE)).any():
            rows = pc.if_else(takes_old, overlaid(old.rows, new.rows, takes_old), rows)
        before = pc.if_else(pc.equal(old.rows, "{}"), "null", old.rows)
        changes = Changes(places, ops, rows, times, before)
        homes = coded_together(each(entries, "schema"), each(entries, "table"))
        names = coded_together([_qualified(*home) for home in homes.values]).take(homes.codes)
        for table, run in self.runs(changes, names, None, into):
            self._send(table, changes.take(run), numbers[run], known, into)

    def _send(
        self, table: str, changes: Changes, numbers: Indices, layouts: list[Layout], into: Translation
    ) -> None:
        """Declare the columns as they come to light. `numbers` gives each change's layout."""
        columns: dict[str, str] = self.origin.memo.setdefault("columns", {}).setdefault(table, {})
        found_key = self._key_of(table, changes, [layouts[number] for number in set(numbers.tolist())])
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        unsent: dict[int, bytes | None] = {}  # by layout, since the columns last changed
        lists = []
        for start, number in zip(starts.tolist(), numbers[starts].tolist(), strict=True):
            if number not in unsent:
                new, old, key = layouts[number]
                typed = {
                    name: types.TEXT if type_ in types.MOMENTS and columns.get(name) == types.TEXT else type_
                    for name, type_ in (new or old).items()
                    if type_
                }
                if not typed.items() <= columns.items() or any(layouts[it][2] != key for it in unsent):
                    unsent.clear()
                columns |= typed
                into.declare(int(changes.places[start]), table, columns, key or found_key)
                names = sorted(self._known(table) - set(map(escape, new | old)))
                unsent[number] = msgspec.json.encode(names) if names else None
            lists.append(unsent[number])
        unchanged = pa.array(lists, pa.string()).take(np.cumsum(np.diff(numbers, prepend=-1) != 0) - 1)
        into.changes(table, changes._replace(unchanged=only(unchanged, changes.ops == UPDATE)))

    def _known(self, table: str) -> set[str]:
        seen = self.origin.memo.get("columns", {}).get(table, ())
        return {*self.origin.reader.table(table).shape.columns, *map(escape, seen)}

    def _key_of(self, table: str, changes: Changes, layouts: list[Layout]) -> list[str]:
        """Without include-pk, old rows that lack columns show the key, unless those may have been null."""
        identities = {tuple(old) for _, old, _ in layouts if old}
        has_key = self.origin.reader.table(table).shape.key or all(key for _, _, key in layouts)
        if len(identities) != 1 or has_key:
            return []
        [identity] = identities
        named = set(map(escape, identity))
        if self._known(table).union(*(map(escape, new) for new, _, _ in layouts)) <= named:
            return []
        rows = list(map(_without_nulls, decoded(changes.rows)))
        omitted = self._known(table).union(*(map(escape, row) for row in rows)) - named
        inserted = compress(rows, (changes.ops == INSERT).tolist())
        is_key = all(omitted.intersection(map(escape, row)) for row in inserted)
        return list(identity) if omitted and (is_key or _names_a_row_by_part(changes, rows, identity)) else []


def _without_nulls(row: Values) -> dict[str, bytes]:
    return {name: bytes(value) for name, value in row.items() if value != NULL}


def _names_a_row_by_part(changes: Changes, rows: list[dict[str, bytes]], identity: tuple[str, ...]) -> bool:
    """Whether some old row is a part of an earlier row, and the whole of none."""
    assert changes.before is not None
    wholes, parts = set(), set()
    for op, row, before in zip(changes.ops.tolist(), rows, changes.before.to_pylist(), strict=True):
        old = msgspec.json.decode(before, type=Values | None)
        if old and (image := frozenset(_without_nulls(old).items())) in parts and image not in wholes:
            return True
        if op != DELETE:
            wholes.add(frozenset(row.items()))
            parts.add(frozenset(item for item in row.items() if item[0] in identity))
    return False


def _layout(spelled: tuple[str, str, tuple[str, ...]]) -> Layout | None:
    try:
        return columns_of(spelled[0]), columns_of(spelled[1]), spelled[2]
    except ValueError:
        return None


def _qualified(schema: str | None, table: str | None) -> str:
    return f"{schema}.{table}" if table and schema not in (None, "public") else table or ""


def _from_columns(rows: list[tuple[_Column, ...]]) -> Images:
    columns = list(chain.from_iterable(rows))
    return images(lengths(rows), *(texts(each(columns, part)) for part in ("name", "type", "value")))


def _from_lists(entries: list[_Entry], stem: str) -> Images:
    names, spelled, cells = (each(entries, stem + part) for part in ("names", "types", "values"))
    counts = lengths(names)
    for index in np.flatnonzero(lengths(spelled) != counts).tolist():  # they are optional
        spelled[index] = [NULL] * counts[index]
    return images(counts, *(texts(list(chain.from_iterable(lists))) for lists in (names, spelled, cells)))

"""The stream's lines that one block of messages comes to."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import INSTANT, Bytes, Indices, Mask, find, joined_bytes, mask, spread
from rtdw_cli.stream.events import OPS, UPDATE, Control, Reject, Schema
from rtdw_cli.stream.formats.envelopes.changes import Changes, are_objects, byte_at, decoded, encoded
from rtdw_cli.stream.formats.envelopes.respelling import Logical, respelled
from rtdw_cli.stream.shape import RESERVED, escape
from rtdw_cli.stream.spelling import Piece, as_text, concatenate, quoted
from rtdw_cli.stream.writer import in_order

PLACES_PER_MESSAGE = 2**32
ANY_DECIMAL = "decimal(38,18)"  # for a column whose values each have a scale of their own
_ENCODER = msgspec.json.Encoder()


class Unusable(Exception):
    """A message that is kept in rejects."""


class Translated(NamedTuple):
    text: bytes
    origins: Indices  # for each line, the index of its message
    times: Indices  # and a `_ts` that it does not spell, in microseconds, or 0


class Translation:
    """Lines go in order of `place`. A message's places begin at its index times `PLACES_PER_MESSAGE`."""

    def __init__(
        self,
        messages: pa.StringArray,
        schemas: dict[str, Schema],
        placeholders: Collection[bytes],
        is_relayed: bool,
    ) -> None:
        """`schemas` holds each table's latest schema line, from one block to the next.

        Unless the lines are relayed, instants go beside them, which saves spelling and parsing each.
        """
        self._is_relayed = is_relayed
        self._times: list[Indices] = []  # for each part
        self._placeholders = placeholders
        self._messages = messages.view(pa.binary())
        self._schemas = schemas
        self._places: list[int] = []
        self._lines: list[bytes] = []
        self._parts: list[tuple[Indices, pa.StringArray]] = []

    def control(self, place: int, line: Control) -> None:
        self._add(place, line)

    def declare(self, place: int, table: str, columns: Mapping[str, str], key: Sequence[str] | None) -> None:
        """Without a key, the table keeps the one that it has, or that --key gives."""
        named = {escape(name): type_ for name, type_ in columns.items()}
        line = Schema(table, tuple(map(escape, key)) if key else None, named)
        if (key or named) and self._schemas.get(table) != line:
            self._schemas[table] = line
            self._add(place, line)

    def changes(self, table: str, changes: Changes, columns: Mapping[str, Logical] | None = None) -> None:
        """Each of its rows must be an object."""
        places, ops = changes.places, changes.ops
        if not len(places):
            return
        op = OPS[ops[0]] if (ops == ops[0]).all() else pa.array(OPS).take(ops)
        pieces: list[Piece] = [f'{{"_table":{_ENCODER.encode(table).decode()},"_op":"', op, '",']
        times = np.zeros(len(places), np.int64)
        if changes.times.type == INSTANT and not self._is_relayed:
            times = changes.times.view(pa.int64()).fill_null(0).to_numpy()
        elif changes.times.null_count < len(places):
            pieces += _member("_ts", quoted(as_text(changes.times, "timestamptz")))
        if changes.before is not None:
            updates = np.flatnonzero((ops == UPDATE) & are_objects(changes.before))
            if len(updates):
                old = respelled(self._mended(changes.before.take(updates))[0], columns or {})
                pieces += _member("_before", spread(old, updates, len(places)))
        rows, unchanged = self._mended(changes.rows)
        for names in (unchanged, changes.unchanged):
            pieces += [] if names is None else _member("_unchanged", names)
        rows = respelled(rows, columns or {})
        members = pc.binary_replace_slice(rows.view(pa.binary()), 0, 1, b"").view(pa.string())
        lines = concatenate([*pieces, members, "\n"])
        if (byte_at(1, rows) != ord('"')).any():  # a row may be empty
            lines = pc.replace_substring_regex(lines, r",\s*\}\n$", "}\n")
        self._parts.append((places, lines))
        self._times.append(times)

    def reject_all(self, places: Indices, reason: str, table: str | None = None) -> None:
        """A message that several of the places are in is kept once."""
        for index in dict.fromkeys((places // PLACES_PER_MESSAGE).tolist()):
            self.reject(index * PLACES_PER_MESSAGE, reason, table)

    def reject(self, place: int, reason: str, table: str | None = None) -> None:
        self._add(place, Reject("", reason, self.message(place), table))

    def message(self, place: int) -> bytes:
        return bytes(self._messages[place // PLACES_PER_MESSAGE].as_py().rstrip(b"\r\n"))

    def finish(self) -> Translated:
        parts, times = self._parts, self._times
        if self._lines:
            parts = [(np.array(self._places), pa.array(self._lines, pa.binary()).view(pa.string())), *parts]
            times = [np.zeros(len(self._lines), np.int64), *times]
        if not parts:
            return Translated(b"", np.empty(0, np.int64), np.empty(0, np.int64))
        places = np.concatenate([places for places, _ in parts])
        order = np.argsort(places, kind="stable")
        origins = places[order] // PLACES_PER_MESSAGE
        return Translated(in_order(parts).to_pybytes(), origins, np.concatenate(times)[order])

    def _mended(self, rows: pa.StringArray) -> tuple[pa.StringArray, pa.StringArray | None]:
        """The rows with reserved names escaped and placeholders left out, and the `_unchanged` of each."""
        starts = {b'"_', *(value.lstrip(b"[")[:2] for value in self._placeholders)}

        def may_need_mending(data: Bytes) -> Mask:
            found: Mask = (data[:-1] == ord('"')) & reduce(or_, (data[1:] == it[1] for it in starts))
            return found

        if not len(find(np.frombuffer(joined_bytes(rows), np.uint8), may_need_mending, overlap=1)):
            return rows, None
        patterns = [
            *(f'"_*{name}"' for name in RESERVED),
            *(rf"\Q{it.decode()}\E" for it in self._placeholders),
        ]
        is_odd = mask(pc.match_substring_regex(rows, "|".join(patterns)))
        if not is_odd.any():
            return rows, None
        mended, lists = [], []
        for sent in decoded(rows.filter(is_odd)):
            row = {escape(name): value for name, value in sent.items()}
            unsent = [name for name, value in row.items() if bytes(value) in self._placeholders]
            mended.append({name: row[name] for name in row if name not in unsent})
            lists.append(_ENCODER.encode(unsent) if unsent else None)
        unchanged = spread(pa.array(lists, pa.string()), np.flatnonzero(is_odd), len(rows))
        return pc.replace_with_mask(rows, is_odd, encoded(mended)), unchanged

    def _add(self, place: int, line: object) -> None:
        self._places.append(place)
        self._lines.append(_ENCODER.encode(line) + b"\n")


def decimal_type(precision: int, scale: int) -> str:
    """Past the most digits that a decimal has, a value that needs more is rejected."""
    if scale > types.MAX_DIGITS:
        return types.TEXT
    digits = max(precision - scale, 0) + max(scale, 0)
    return f"decimal({min(max(digits, 1), types.MAX_DIGITS)},{max(scale, 0)})"


def _member(name: str, values: pa.StringArray) -> list[Piece]:
    """It is left out where its value is null."""
    pieces: list[Piece] = [f'"{name}":', values, ","]
    return [concatenate(pieces).fill_null("")] if values.null_count else pieces

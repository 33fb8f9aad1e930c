"""The key or reference of each row, with no parsing of the other columns."""

from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream.arrays import Indices, joined_bytes, offsets_of
from rtdw_cli.stream.lines import decode_lines
from rtdw_cli.stream.routing import Routed

Columns = tuple[str, ...]
Key = str | int | float | bool | None
SEPARATOR = "\x1f"  # between the parts of a composite key
_MOST_DIGITS = 18


class Keys(NamedTuple):
    """For each of a table's rows in a block."""

    lines: list[int]
    written: list[Key]  # null for a delete, and where a part is null or absent
    deletes: list[int]  # the lines of those


@cache
def _decoder(columns: Columns) -> "msgspec.json.Decoder[Any]":
    """It skips all other columns, and so is over twice as fast as Arrow's parser."""
    names = {"op": "_op"} | {f"part{index}": column for index, column in enumerate(columns)}
    fields = [(name, Key, None) for name in names]
    return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=names, gc=False))


def _joined(parts: tuple[Key, ...]) -> str | None:
    spelled = (str(part).lower() if isinstance(part, bool) else str(part) for part in parts)
    return None if None in parts else SEPARATOR.join(spelled)


def _after(lines: pa.BinaryArray, places: Indices, text: bytes) -> Indices | None:
    """Where a text ends in each of some lines, if all of them have it."""
    found: Indices = pc.find_substring(lines, text).to_numpy()[places]
    return None if found.min() < 0 else offsets_of(lines)[places] + found + len(text)


def _integers(routed: Routed, places: Indices, column: str) -> Indices | None:
    """The usual case, twice as fast: flat rows, no deletes, and a whole number in each."""
    lines = routed.lines.view(pa.binary())
    data = np.frombuffer(joined_bytes(lines), np.uint8)
    if np.count_nonzero(data == ord("{")) != len(lines):
        return None
    ops = _after(lines, places, b',"_op":"')
    at = _after(lines, places, b"," + msgspec.json.encode(column) + b":")
    if ops is None or at is None or (data.take(ops, mode="clip") == ord("d")).any():
        return None
    numbers, is_open = np.zeros(len(places), np.int64), np.ones(len(places), np.bool_)
    for length in range(_MOST_DIGITS + 1):
        characters = data.take(at + length, mode="clip")
        digits = characters - np.uint8(ord("0"))
        ends = is_open & (digits > 9)
        if ends.any() and not (length and np.isin(characters[ends], list(b",}")).all()):
            return None
        is_open &= ~ends
        if not is_open.any():
            return numbers
        numbers = np.where(is_open, numbers * 10 + digits, numbers)
    return None


def parse_keys(routed: Routed, table: str, columns: Columns) -> Keys:
    places = routed.rows[table]
    if not columns[1:] and (integers := _integers(routed, places, columns[0])) is not None:
        return Keys(places.tolist(), integers.tolist(), [])
    rows, bad = decode_lines(routed.pick(places), _decoder(columns))
    for index in sorted(bad):  # the loader will say what is wrong with them
        rows.insert(index, _decoder(columns).decode(b"{}"))
    parts = map(attrgetter(*(f"part{index}" for index in range(len(columns)))), rows)
    written: list[Any] = list(map(_joined, parts) if columns[1:] else parts)
    ops = list(map(attrgetter("op"), rows))
    deletes = [index for index, op in enumerate(ops) if op == "delete"] if "delete" in ops else []
    for index in deletes:
        written[index] = None
    return Keys(places.tolist(), written, places[deletes].tolist())

"""Row events: where their rows and values lie. An array of places steps over many events at once."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rtdw_cli.sources.mysql import binlog
from rtdw_cli.sources.mysql.binlog import Events, packed_integer
from rtdw_cli.sources.mysql.block import Block
from rtdw_cli.sources.mysql.tables import Name
from rtdw_cli.stream.arrays import Indices, Mask
from rtdw_cli.stream.events import UPDATE

TINY, SHORT, LONG, FLOAT, DOUBLE, LONGLONG, INT24, DATE, YEAR = 1, 2, 3, 4, 5, 8, 9, 10, 13
VARCHAR, BIT, TIMESTAMP, DATETIME, TIME, PACKED_BLOB, PACKED_VARCHAR = 15, 16, 17, 18, 19, 140, 141
VECTOR, JSON, DECIMAL, ENUM, SET, BLOB, STRING, GEOMETRY = 242, 245, 246, 247, 248, 252, 254, 255

_FIXED = {TINY: 1, SHORT: 2, INT24: 3, LONG: 4, LONGLONG: 8, DATE: 3, YEAR: 1}
_WHOLE_SECONDS = {TIMESTAMP: 4, DATETIME: 5, TIME: 3}
_BLOBS = (BLOB, PACKED_BLOB, GEOMETRY, JSON, VECTOR)
_LABEL_FIELDS = {5: SET, 6: ENUM}
OPS = np.zeros(256, np.int64)
OPS[list(binlog.OPS)] = list(binlog.OPS.values())


class Unreadable(Exception):
    """The log does not tell what happened to a table's rows, so only a snapshot can."""


class Field(NamedTuple):
    """How a column is logged: in `size` bytes or, with a `prefix`, in as many as that says."""

    kind: int
    size: int = 0
    prefix: int = 0
    digits: int = 0  # of a decimal, before the point
    scale: int = 0  # of a decimal or of seconds, after the point
    labels: tuple[bytes, ...] | None = None  # only with binlog_row_metadata=FULL


class Cells(NamedTuple):
    """Where a column's values lie, less their prefixes."""

    starts: Indices
    ends: Indices
    valid: Mask | None  # None if none is null

    def pick(self, rows: Indices | Mask) -> "Cells":
        return Cells(self.starts[rows], self.ends[rows], None if self.valid is None else self.valid[rows])


def mapped_name(body: bytes) -> tuple[Name, int]:
    """The table that a table map is about, and where its name ends."""
    middle = 10 + body[8]
    end = middle + 1 + body[middle]
    return (body[9 : middle - 1].decode(), body[middle + 1 : end].decode()), end + 1


@lru_cache(maxsize=4096)
def mapped_fields(body: bytes) -> list[Field]:
    count, place = packed_integer(body, mapped_name(body)[1])
    kinds = body[place : place + count]
    _, place = packed_integer(body, place + count)
    fields = []
    for kind in kinds:
        field, used = _field(kind, *body[place : place + 2].ljust(2))
        fields.append(field)
        place += used
    place += (count + 7) // 8
    while place < len(body):
        size, start = packed_integer(body, place + 1)
        if kind := _LABEL_FIELDS.get(body[place], 0):
            _add_labels(fields, kind, body, start)
        place = start + size
    return fields


def decimal_groups(digits: int, scale: int) -> list[int]:
    """A decimal is stored in groups of nine digits, counted from the point. These are their lengths."""
    return [size for size in (digits % 9, *[9] * (digits // 9 + scale // 9), scale % 9) if size]


def group_bytes(digits: int) -> int:
    return min((digits + 1) // 2, 4)


class Images:
    """The rows of some events of one table, in order. An update has two: the old row and the new."""

    def __init__(self, events: Events, fields: list[Field], starts: Indices) -> None:
        self.block, self.fields, self.starts = events.block, fields, starts
        self.events: Indices = np.searchsorted(events.starts, starts, "right") - 1
        self.ops: Indices = OPS[events.kinds[self.events]]
        self.olds: Indices = np.flatnonzero(self.ops == UPDATE)[0::2]  # each is followed by its new row
        self.cells = self._walk(starts)

    def _walk(self, places: Indices) -> list[Cells]:
        nulls = bits(self.block, places, len(self.fields))
        has_nulls = np.logical_or.reduce(nulls).tolist()
        places = places + (len(self.fields) + 7) // 8
        cells = []
        for index, field in enumerate(self.fields):
            valid = ~nulls[:, index] if has_nulls[index] else None
            if field.prefix:
                sizes = self.block.little(places, field.prefix)
                starts = places + (field.prefix if valid is None else field.prefix * valid)
                places = starts + (sizes if valid is None else sizes * valid)
            else:
                starts, places = places, places + (field.size if valid is None else field.size * valid)
            cells.append(Cells(starts, places, valid))
        return cells


def bits(block: Block, places: Indices, count: int) -> Mask:
    return np.unpackbits(block.grid(places, (count + 7) // 8), 1, count, "little").view(np.bool_)


def _field(kind: int, first: int, second: int) -> tuple[Field, int]:
    """A column's form, from the next two bytes of the table map's details, and how many of them it used."""
    if kind in _FIXED:
        return Field(kind, _FIXED[kind]), 0
    if kind in (FLOAT, DOUBLE):
        return Field(kind, first), 1
    if kind in _WHOLE_SECONDS:
        return Field(kind, _WHOLE_SECONDS[kind] + (first + 1) // 2, scale=first), 1
    if kind in _BLOBS:
        return Field(kind, prefix=first), 1
    if kind in (VARCHAR, PACKED_VARCHAR):
        return Field(kind, prefix=2 if second else 1), 2
    if kind == BIT:
        return Field(kind, second + (first > 0)), 2
    if kind == DECIMAL:
        size = sum(map(group_bytes, decimal_groups(first - second, second)))
        return Field(kind, size, digits=first - second, scale=second), 2
    if kind == STRING and first in (ENUM, SET):
        return Field(first, second), 2
    if kind == STRING:  # two bits of its length are kept, inverted, in the byte of its kind
        size = second + ((~first & 0x30) << 4)
        return Field(kind, size, prefix=1 if size < 256 else 2), 2
    raise Unreadable


def _add_labels(fields: list[Field], kind: int, body: bytes, place: int) -> None:
    for index, field in enumerate(fields):
        if field.kind == kind:
            labels = []
            count, place = packed_integer(body, place)
            for _ in range(count):
                size, start = packed_integer(body, place)
                labels.append(body[start : (place := start + size)])
            fields[index] = field._replace(labels=tuple(labels))

"""Many changes at once, as columns of JSON text. Each format brings its messages to this form."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter, or_
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream.arrays import INSTANT, Indices, Mask, joined_bytes, offsets_of, places_of, strings

H = TypeVar("H", bound=Hashable)
Values = dict[str, msgspec.Raw]  # a row, with each value spelled as it came
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

NULL = msgspec.Raw(b"null")
NO_ROW = -1  # in place of the op of a message that changes no row
ROW = msgspec.json.Decoder(Values)
_ENCODER = msgspec.json.Encoder()
_YEAR_10000 = 253_402_300_800_000_000  # in microseconds


class Coded(NamedTuple, Generic[H]):
    """Values of which few differ."""

    codes: Indices
    values: list[H]  # by code

    def take(self, indices: Indices) -> "Coded[H]":
        return Coded(self.codes[indices], self.values)


class Changes(NamedTuple):
    places: Indices
    ops: Indices
    rows: pa.StringArray  # the new row, or the one to delete
    times: pa.Array  # instants, or their text
    before: pa.StringArray | None = None  # it counts where the op is an update and this is an object
    unchanged: pa.StringArray | None = None  # JSON lists of the columns that were not sent

    def take(self, indices: Indices) -> "Changes":
        """The indices must rise."""
        if len(indices) == len(self.places):
            return self
        return Changes._make(None if array is None else array.take(indices) for array in self)


def each(items: Iterable[object], *names: str) -> list[Any]:
    """An attribute of every item, or a tuple of several."""
    return list(map(attrgetter(*names), items))


def lengths(items: Sequence[Any]) -> Indices:
    return np.fromiter(map(len, items), np.int64, len(items))


def codes(values: Sequence[Hashable]) -> Indices:
    """A number for each value, the same for equal ones. They count from 0 in order of appearance."""
    if _are_equal(values):
        return np.zeros(len(values), np.int64)
    numbers = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return np.fromiter(map(numbers.__getitem__, values), np.int64, len(values))


def coded(values: Sequence[H]) -> Coded[H]:
    numbers = codes(values)
    return Coded(numbers, [values[first] for first in np.unique(numbers, return_index=True)[1].tolist()])


def coded_together(*columns: Sequence[H]) -> Coded[tuple[H, ...]]:
    """The same for rows of several columns. It makes no tuples while all rows are alike."""
    if all(map(_are_equal, columns)):
        return Coded(
            np.zeros(len(columns[0]), np.int64), list(zip(*(each[:1] for each in columns), strict=True))
        )
    return coded(list(zip(*columns, strict=True)))


def _are_equal(values: Sequence[Hashable]) -> bool:
    return not values or (values[0] == values[-1] and values.count(values[0]) == len(values))


def ops_of(kinds: Sequence[str | None], ops: Mapping[str, int]) -> Indices:
    found: Indices = np.array([ops.get(kind or "", NO_ROW) for kind in dict.fromkeys(kinds)], np.int64)
    return found[codes(kinds)]


def texts(values: Sequence[msgspec.Raw]) -> pa.StringArray:
    if values and values[0] is NULL and values.count(NULL) == len(values):
        return pa.repeat("null", len(values))
    return strings(b"".join(values), np.concatenate([[0], np.cumsum(lengths(values))]))


def byte_at(place: int, values: pa.StringArray) -> Any:
    return np.frombuffer(values.buffers()[2], np.uint8)[offsets_of(values)[:-1] + place]


def are_objects(values: pa.StringArray) -> Mask:
    is_object: Mask = byte_at(0, values) == ord("{")
    return is_object


def ticks(stamps: Sequence[int | None], microseconds: int) -> Indices:
    """Times since the epoch, in units of so many microseconds, as microseconds. 0 stands for none."""
    found = np.array(stamps, np.float64)  # None becomes NaN
    is_time = (found > 0) & (found < _YEAR_10000 // microseconds)
    return np.where(is_time, found, 0).astype(np.int64) * microseconds


def instants(microseconds: Indices) -> pa.TimestampArray:
    return pa.array(microseconds, mask=microseconds == 0).view(INSTANT)


def decoded(objects: pa.StringArray) -> list[Values]:
    return ROW.decode_lines(joined_bytes(objects))


def encoded(rows: Iterable[object]) -> pa.StringArray:
    lines = _ENCODER.encode_lines(rows)
    ends = np.concatenate([[0], places_of(b"\n", lines) + 1])
    return pc.binary_slice(strings(lines, ends).view(pa.binary()), 0, -1).view(pa.string())


def overlaid(rows: pa.StringArray, members: pa.StringArray, where: Mask) -> pa.StringArray:
    """Some of the rows with the members of another object, which replace any of the same name."""
    where = where & are_objects(rows) & are_objects(members)
    if not where.any():
        return rows
    both = map(or_, decoded(rows.filter(where)), decoded(members.filter(where)))
    return pc.replace_with_mask(rows, where, encoded(both))

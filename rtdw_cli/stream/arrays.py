"""Arrow arrays for our types, and the steps between Arrow and numpy that many modules take."""

from collections.abc import Callable
from functools import cache

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import types

Mask = npt.NDArray[np.bool_]
Indices = npt.NDArray[np.int64]
Bytes = npt.NDArray[np.uint8]

INSTANT = pa.timestamp("us", "UTC")
_PIECE_BYTES = 480 << 10
_ARROW = {
    "boolean": pa.bool_(),
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "integer": pa.int32(),
    "bigint": pa.int64(),
    "utinyint": pa.uint8(),
    "usmallint": pa.uint16(),
    "uinteger": pa.uint32(),
    "ubigint": pa.uint64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "blob": pa.binary(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": INSTANT,
}


@cache
def arrow_type(type_: str) -> pa.DataType:
    """How a column is held in memory. JSON, UUIDs, intervals and lists are held as their text."""
    size = types.decimal_size(type_)
    return pa.decimal128(*size) if size else _ARROW.get(type_, pa.string())


def whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The array in one piece, copied only if it is in several."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def mask(booleans: pa.Array | pa.ChunkedArray) -> Mask:
    """Where an array is true, as opposed to false or null."""
    if booleans.null_count:
        booleans = booleans.fill_null(False)
    return np.asarray(booleans.to_numpy(zero_copy_only=False), dtype=np.bool_)


def matching(text: pa.Array, pattern: str) -> Mask:
    """Where the whole of a text matches a regular expression."""
    return mask(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def only(array: pa.Array, keep: Mask) -> pa.Array:
    """The array, with null wherever `keep` is false."""
    return array if keep.all() else pc.if_else(pa.array(keep), array, pa.scalar(None, array.type))


def spread(values: pa.Array, places: Indices, length: int) -> pa.Array:
    """An array that has the values at the given rising places, and null elsewhere."""
    if len(places) == length:
        return values
    source = np.full(length, -1)
    source[places] = np.arange(len(places))
    return values.take(pa.array(source, mask=source < 0))


def strings(data: bytes | Bytes, offsets: Indices) -> pa.StringArray:
    """Stretches of a buffer as an array, with no copy and no check that they are UTF-8."""
    return pa.StringArray.from_buffers(
        len(offsets) - 1, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)
    )


def stretches(data: Bytes, starts: Indices, ends: Indices, valid: Mask | None = None) -> pa.StringArray:
    """The bytes between rising pairs of places, unchecked."""
    # The buffer, seen as strings that alternate between a value and the gap up to the next.
    edges = np.empty(2 * len(ends), np.int64)
    edges[0::2], edges[1::2] = starts, ends
    values = pa.array(np.arange(0, len(edges), 2), mask=None if valid is None or valid.all() else ~valid)
    return strings(data, edges).take(values)


def offsets_of(text: pa.Array) -> npt.NDArray[np.int32]:
    return np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, text.offset * 4)


def joined_bytes(text: pa.Array) -> pa.Buffer:
    """All of an array's text end to end, with no copy."""
    if not len(text) or text.buffers()[2] is None:
        return pa.py_buffer(b"")
    offsets = offsets_of(text)
    return text.buffers()[2][int(offsets[0]) : int(offsets[-1])]


def find(data: Bytes, test: Callable[[Bytes], Mask], overlap: int = 0, width: int = 1) -> Indices:
    """The places that pass a test, which sees `overlap` bytes ahead and answers for every `width`.

    It works on pieces whose temporaries stay in the processor's cache, which is four times as fast.
    """
    if len(data) <= _PIECE_BYTES:
        return np.flatnonzero(test(data)) * width
    pieces = range(0, len(data), _PIECE_BYTES)
    return np.concatenate(
        [np.flatnonzero(test(data[at : at + _PIECE_BYTES + overlap])) * width + at for at in pieces]
    )


def places_of(character: bytes, data: bytes) -> Indices:
    if character not in data:
        return np.empty(0, np.int64)
    return find(np.frombuffer(data, np.uint8), lambda piece: piece == character[0])


def count_line_ends(data: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def groups(codes: Indices) -> dict[int, Indices]:
    """For each distinct code, the rising places that have it."""
    if not len(codes):
        return {}
    if codes[0] == codes[-1] and (codes == codes[0]).all():
        return {int(codes[0]): np.arange(len(codes))}
    # numpy sorts 16-bit integers by radix.
    order = np.argsort(codes.astype(np.int16) if np.abs(codes).max() < 2**15 else codes, kind="stable")
    return {
        int(codes[places[0]]): places for places in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    }

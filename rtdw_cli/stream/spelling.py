"""How the stream spells values, a column at a time."""

import binascii
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import casts, types
from rtdw_cli.stream.arrays import joined_bytes, mask, offsets_of

Piece: TypeAlias = str | pa.StringArray  # of every line: the same text, or one for each

_SHORT_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR_1, _YEAR_10000 = -719_162, 2_932_897  # in days since the epoch
_DAY = 86_400_000_000
_SHORT_COLUMN = 2_000  # in values; the calls that spell it cost more than a copy
_NULL = pa.scalar("null", pa.string())


def instant(microseconds: int) -> str:
    """A `_ts`, from microseconds since the Unix epoch."""
    return (_EPOCH + timedelta(microseconds=microseconds)).isoformat().replace("+00:00", "Z")


def concatenate(pieces: list[Piece]) -> pa.StringArray:
    """The pieces end to end, for each line; null where any is."""
    merged: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, str) and merged and isinstance(merged[-1], str):
            merged[-1] += piece
        else:
            merged.append(piece)
    arguments = [
        pa.scalar(piece, pa.string()) if isinstance(piece, str) else piece for piece in [*merged, ""]
    ]
    return pc.binary_join_element_wise(*arguments)


def quoted(text: pa.StringArray) -> pa.StringArray:
    """Each text as a JSON string."""
    return concatenate(['"', _escaped(text), '"'])


def json_pieces(array: pa.Array, type_: str) -> list[Piece]:
    """A column's values as JSON. One of any type may be given as its text, which is taken on trust."""
    if array.null_count == len(array):
        return ["null"]
    text = as_text(array, type_)
    if type_ == "boolean" or type_ in types.INTEGERS or type_ in types.FLOATS:
        text = _quoted_where_unsafe(text, type_)
        return [text.fill_null(_NULL) if text.null_count else text]
    if array.null_count:
        return [quoted(text).fill_null(_NULL)]
    return ['"', _escaped(text), '"']


def json_pieces_of_each(columns: list[tuple[pa.Array, str]]) -> list[list[Piece]]:
    """The same for many columns. Short ones of one type are spelled together, whatever their tables."""
    spelled: list[list[Piece]] = [[] for _ in columns]
    alike = defaultdict(list)
    for place, (array, type_) in enumerate(columns):
        if array.null_count < len(array) < _SHORT_COLUMN:
            alike[type_, array.type, array.null_count > 0].append(place)
        else:
            spelled[place] = json_pieces(array, type_)
    for (type_, *_), places in alike.items():
        arrays, start = [columns[place][0] for place in places], 0
        pieces = json_pieces(pa.concat_arrays(arrays), type_)
        for place, count in zip(places, map(len, arrays), strict=True):
            spelled[place] = [it if isinstance(it, str) else it.slice(start, count) for it in pieces]
            start += count
    return spelled


def as_text(array: pa.Array, type_: str) -> pa.StringArray:
    """A column's values as the text that reads back as them."""
    if array.type == pa.string():
        return array
    if type_ == "blob":
        encoded = (
            None if value is None else binascii.b2a_base64(value, newline=False)
            for value in array.to_pylist()
        )
        return pa.array(encoded, pa.string(), size=len(array))
    if type_ in types.MOMENTS:
        return _moments(array, type_)
    size = types.decimal_size(type_)
    if type_ == "time" or (size and size[1] > 6):  # Arrow refuses 24:00, and gives small decimals an exponent
        return casts.evaluate("x::VARCHAR", array)
    return array.cast(pa.string())


def _escaped(text: pa.StringArray) -> pa.StringArray:
    data = np.frombuffer(joined_bytes(text), np.uint8)
    special = data[(data < ord(" ")) | (data == ord('"')) | (data == ord("\\"))]
    # From the highest code down, so that the backslash is doubled before others bring their own.
    for code in np.flatnonzero(np.bincount(special))[::-1]:
        text = pc.replace_substring(text, chr(code), _SHORT_ESCAPES.get(chr(code), f"\\u{code:04x}"))
    return text


def _quoted_where_unsafe(text: pa.StringArray, type_: str) -> pa.StringArray:
    """JSON has no NaN or infinity, and jq would round an integer past 2^53."""
    if type_ in types.FLOATS and (np.frombuffer(joined_bytes(text), np.uint8) | 32 == ord("n")).any():
        for spelled, name in (("nan", "NaN"), ("inf", "Infinity"), ("-inf", "-Infinity")):
            text = pc.if_else(pc.equal(text, spelled), name, text)
        return pc.if_else(pc.match_substring(text, "n", ignore_case=True), quoted(text), text)
    if type_ in ("bigint", "ubigint") and np.diff(offsets_of(text)).max() >= len(
        str(types.LARGEST_SAFE_INTEGER)
    ):
        sizes = pc.ascii_ltrim(text, "-").cast(pa.uint64())
        return pc.if_else(
            pc.greater(sizes, pa.scalar(types.LARGEST_SAFE_INTEGER, pa.uint64())), quoted(text), text
        )
    return text


def _moments(array: pa.Array, type_: str) -> pa.StringArray:
    ticks = array.view(pa.int32() if type_ == "date" else pa.int64())
    unit = 1 if type_ == "date" else _DAY
    extremes = pc.min_max(ticks).as_py()
    zone = "Z" if type_ == "timestamptz" else ""
    if array.null_count < len(array) and (
        extremes["min"] < _YEAR_1 * unit or extremes["max"] >= _YEAR_10000 * unit
    ):
        text = casts.evaluate("x::VARCHAR", array)
        padded = pc.replace_substring_regex(text, r"\.\d+", r"\000000")  # a fraction always has six digits
        text = pc.replace_substring_regex(padded, r"(\.\d{6})0*", r"\1")
        return pc.replace_substring_regex(text, r"(\d) (\d[\d:.]*)(?:\+00)?$", rf"\1T\2{zone}")
    if type_ == "date":
        return array.cast(pa.string())
    # The rows of a transaction share a time, so each run is spelled once.
    runs = pc.run_end_encode(ticks)
    text = runs.values.view(pa.timestamp("us")).cast(pa.string()).view(pa.binary())
    text = pc.binary_replace_slice(text, 10, 11, "T")
    on_the_second = pc.ends_with(text, ".000000")
    if mask(on_the_second).any():
        text = pc.if_else(on_the_second, pc.binary_slice(text, 0, 19), text)
    text = concatenate([text.view(pa.string()), zone])
    return (
        text
        if len(text) == len(array)
        else pc.run_end_decode(pa.RunEndEncodedArray.from_arrays(runs.run_ends, text))
    )

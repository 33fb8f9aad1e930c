"""Text into typed values, exactly: what would be rounded or cut comes out as null."""

import binascii
import decimal
from collections.abc import Callable

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import casts, types
from rtdw_cli.stream.arrays import arrow_type, joined_bytes, mask, matching, offsets_of, only

NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
CLOCK = r"\d\d:\d\d(?::\d\d(?:\.\d{1,6}0*)?)?"
ZONE = r"(?:[Zz]|[+-]\d\d(?::?\d\d){0,2})"
_DAY = r"-?\d{4,7}-\d\d-\d\d(?: \(BC\))?"
_SPELLINGS = {
    "date": rf"{_DAY}(?:[Tt ]00:00:00(?:\.0+)?)?|-?(?i:infinity)",
    "timestamp": rf"{_DAY}(?:[Tt ]{CLOCK}[Zz]?)?|-?(?i:infinity)",
    "timestamptz": rf"{_DAY}(?:[Tt ]{CLOCK}{ZONE}?)?|-?(?i:infinity)",
    **{
        f"timestamp_{unit}": rf"{_DAY}(?:[Tt ][\d:]+(?:\.\d{{0,{digits}}}0*)?[Zz]?)?|-?(?i:infinity)"
        for unit, digits in (("s", 0), ("ms", 3), ("ns", 9))
    },
    "time": CLOCK,
    "timetz": f"{CLOCK}{ZONE}?",
    "bignum": r"[+-]?\d+",
    "hugeint": r"[+-]?\d+",
    "uhugeint": r"\+?\d+",
}
_NOT_FINITE = r"[+-]?(?i:nan|inf|infinity)"
_UUID = "-".join(f"[0-9a-f]{{{count}}}" for count in (8, 4, 4, 4, 12))
SURE_DIGITS = 15  # so many always survive a double
_SURELY_KEPT = {"double": rf"[+-]?[\d.]{{1,{SURE_DIGITS}}}(?:[eE][+-]?\d\d?)?", "float": r"[+-]?[\d.]{1,6}"}
_JSON = msgspec.json.Decoder(msgspec.Raw)


def parse(text: pa.Array, type_: str) -> pa.Array:
    if type_ in (types.TEXT, types.UNKNOWN):
        return text
    if text.null_count == len(text):
        return pa.nulls(len(text), arrow_type(type_))
    if type_ in types.FLOATS:
        return floats(text, type_)
    if types.is_number(type_):
        return _exact_numbers(text, type_)
    if type_ == "boolean":
        return only(text, matching(text, "(?i:true|false|0|1)")).cast(pa.bool_())
    if type_ == "blob":
        return each(text, lambda value: binascii.a2b_base64(value, strict_mode=True), pa.binary())
    if type_ == "json":
        return _json(text)
    if type_ in types.MOMENTS:
        return _moments(text, type_)
    if type_ == "uuid" and matching(text, _UUID).sum() + text.null_count == len(text):
        return text
    if types.is_nested(type_):
        return _nested(text, type_)
    return _by_duckdb(text, type_)


def _nested(text: pa.Array, type_: str) -> pa.Array:
    """DuckDB's cast checks the structure, but it would round the items, so each is parsed as well."""
    text = casts.evaluate(f"CASE WHEN TRY(x::JSON::{type_}) IS NOT NULL THEN x END", text)
    kept = np.ones(len(text), np.bool_)
    for listing, item_type in casts.items(type_):
        if item_type not in (types.TEXT, "json"):
            lists = casts.evaluate(listing, text)
            items = lists.flatten()
            lost = mask(items.is_valid()) & mask(parse(items, item_type).is_null())
            if item_type == "boolean":
                lost &= ~matching(items, "[tf]")  # as PostgreSQL's arrays have them
            kept[pc.list_parent_indices(lists).to_numpy()[lost]] = False
    return only(text, kept)


def _by_duckdb(text: pa.Array, type_: str) -> pa.Array:
    if type_ in _SPELLINGS:  # DuckDB would round the others
        text = pc.ascii_upper(only(text, matching(text, _SPELLINGS[type_])))
    elif type_ == "interval":  # it has too many spellings to list, and would be cut to the microsecond
        text = only(text, ~matching(text, r".*\.\d{6}\d*[1-9].*"))
    held = arrow_type(type_)
    return casts.evaluate(
        f"TRY_CAST(x AS {type_})" + ("::VARCHAR" if held == pa.string() else ""), text
    ).cast(held)


def _moments(text: pa.Array, type_: str) -> pa.Array:
    try:
        return text.cast(arrow_type(type_))
    except pa.ArrowInvalid:
        return _by_duckdb(text, type_)


def _exact_numbers(text: pa.Array, type_: str) -> pa.Array:
    # Arrow's own cast reads "0x10", and wraps a decimal of too many digits around.
    precision, scale = types.decimal_size(type_) or (20, 0)
    has_letters = (np.frombuffer(joined_bytes(text), np.uint8) > ord("9")).any()
    if not has_letters and np.diff(offsets_of(text)).max() + scale <= types.MAX_DIGITS:
        try:
            return text.cast(arrow_type(type_))
        except pa.ArrowInvalid:
            pass
    unusual = matching(text, NUMBER) & ~matching(text, rf"-?(?:0|[1-9]\d*)(?:\.\d{{0,{scale}}})?")
    if unusual.any():
        text = pc.replace_with_mask(text, unusual, each(text.filter(unusual), _plain_number, pa.string()))
    whole = rf"(?:0|\d{{1,{precision - scale}}})" if precision > scale else "0"
    numbers = only(text, matching(text, rf"-?{whole}(?:\.\d{{0,{scale}}})?")).cast(
        pa.decimal128(precision, scale)
    )
    if type_ in types.INTEGERS:
        bits, signed = types.INTEGERS[type_]
        low, high = (pa.scalar(decimal.Decimal(bound)) for bound in (-(2**bits) * signed, 2**bits))
        numbers = only(numbers, mask(pc.and_(pc.greater_equal(numbers, low), pc.less(numbers, high))))
    return numbers.cast(arrow_type(type_))


def _plain_number(spelled: str) -> str:
    """The number with no exponent and no needless zeros."""
    number = decimal.Decimal(spelled)
    if abs(number.adjusted()) > types.MAX_DIGITS:
        raise ValueError(spelled)
    plain = f"{number:f}"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def floats(text: pa.Array, type_: str, padded: bool = True) -> pa.Array:
    """The floats that print as the number sent: in the fewest digits or, if `padded`, as C's %.17g does."""
    try:
        numbers = text.cast(arrow_type(type_))
    except pa.ArrowInvalid:
        text = only(text, matching(text, f"{NUMBER}|{_NOT_FINITE}"))
        numbers = text.cast(arrow_type(type_))
    shortest = numbers.cast(pa.string())
    doubtful = mask(pc.not_equal(shortest, text))
    if doubtful.any():
        doubtful &= ~matching(text, f"{_SURELY_KEPT[type_]}|{_NOT_FINITE}")
    if not doubtful.any():
        return numbers

    def is_kept(sent: str, printed: str, held: float) -> bool:
        try:
            number = decimal.Decimal(sent)
        except decimal.InvalidOperation:
            return False
        if number == decimal.Decimal(printed):
            return True
        return padded and abs(held) < types.LARGEST_SAFE_INTEGER and number == decimal.Decimal(f"{held:.17g}")

    kept = ~doubtful
    kept[doubtful] = list(
        map(is_kept, *(array.filter(doubtful).to_pylist() for array in (text, shortest, numbers)))
    )
    return only(numbers, kept)


def _json(text: pa.Array) -> pa.Array:
    try:
        list(map(_JSON.decode, text.drop_null().cast(pa.binary()).to_pylist()))
    except (ValueError, RecursionError):
        return each(text, lambda value: _JSON.decode(value) and value, pa.string())
    return text


def each(text: pa.Array, convert: Callable[[str], object], type_: pa.DataType) -> pa.Array:
    """The slow way, for what no kernel does."""

    def attempt(value: str | None) -> object:
        try:
            return None if value is None else convert(value)
        except (ValueError, ArithmeticError, RecursionError):
            return None

    return pa.array(map(attempt, text.to_pylist()), type_, size=len(text))

"""Which type a column has in the stream, and how PostgreSQL's text is spelled there.

A column starts with the most useful type for its declaration. Some values fit no such type (NaN in a
numeric, an array of two dimensions): they raise `Outgrown`, and the column moves to one that holds them.
"""

import binascii
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.sources.postgres.copying import Texts
from rtdw_cli.sources.postgres.tables import Table
from rtdw_cli.stream import shape, types, values
from rtdw_cli.stream.arrays import arrow_type, joined_bytes, mask, matching, offsets_of

_SCALARS = {
    "bool": ("boolean", "boolean"),
    "int2": ("smallint", "plain"),
    "int4": ("integer", "plain"),
    "int8": ("bigint", "plain"),
    "oid": ("uinteger", "plain"),
    "float4": ("float", "float"),
    "float8": ("double", "float"),
    "bytea": ("blob", "bytes"),
    "uuid": ("uuid", "plain"),
    "json": ("json", "json"),
    "jsonb": ("json", "json"),
    "date": ("date", "moment"),
    "timestamp": ("timestamp", "moment"),
    "timestamptz": ("timestamptz", "moment"),
    "time": ("time", "plain"),
    "timetz": ("timetz", "plain"),
    "interval": ("interval", "interval"),
}
AS_TEXT = (types.TEXT, "plain")
_FIRST_DECIMAL = "decimal(10,0)"
_DEEP_JSON = pa.scalar(500, pa.int32())  # characters; a shorter document can't be nested too deeply
_T, _TRUE, _FALSE, _NEGATIVE_ZERO = pa.array(["t", "true", "false", "-0"], pa.string())
_MARK = "\0"  # PostgreSQL's text never holds it


class Outgrown(Exception):
    def __init__(self, type_: str = types.TEXT) -> None:
        self.type = type_  # one that holds the value
        self.column = ""


def scalar_type(name: str, modifier: int, money_scale: int) -> tuple[str, str]:
    """The stream's type and the spelling, for one of PostgreSQL's own types."""
    if name == "money":
        return f"decimal(19,{money_scale})", "money"
    if name != "numeric":
        return _SCALARS.get(name, AS_TEXT)
    if modifier >= 0:
        precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 0x400) - 0x400
        digits = max(precision - scale, 0) + max(scale, 0)
        if digits <= types.MAX_DIGITS:
            return f"decimal({digits},{max(scale, 0)})", "decimal"
    return _FIRST_DECIMAL, "growing decimal"


def array_type(element: str, spelling: str) -> tuple[str, str]:
    """A list of the elements' type where their text reads as it, and otherwise a list of their text."""
    is_typed = spelling in ("plain", "boolean", "float", "moment", "decimal")
    return f"{element if is_typed else types.TEXT}[]", "array"


def spell(table: Table, texts: Texts) -> dict[str, pa.Array]:
    """The selected columns among the texts, by their names in the stream."""
    spelled = {}
    for column in table.selected:
        if (text := texts.get(column.name)) is None:
            continue
        type_ = table.type_of(column)
        if type_ != types.TEXT and text.null_count < len(text):
            try:
                text = SPELLINGS[column.spelling](text, type_)
            except Outgrown as outgrown:
                outgrown.column = column.name
                raise
        spelled[shape.escape(column.name)] = text
    return spelled


def widen_and_spell(table: Table, texts: Texts) -> tuple[Table, pa.Table]:
    """The table with the types that the texts need, and their values."""
    while True:
        try:
            return table, pa.table(spell(table, texts))
        except Outgrown as outgrown:
            table = table.widen(outgrown.column, outgrown.type)


def _holds(text: pa.Array, character: str) -> bool:
    return bool((np.frombuffer(joined_bytes(text), np.uint8) == ord(character)).any())


def _loadable(text: pa.Array, type_: str) -> pa.Array:
    """The text, if the loader will take all of it."""
    if values.parse(text, type_).null_count > text.null_count:
        raise Outgrown
    return text


def _boolean(text: pa.Array, type_: str) -> pa.Array:
    return pc.if_else(pc.equal(text, _T), _TRUE, _FALSE)


def _float(text: pa.Array, type_: str) -> pa.Array:
    negative_zero = pc.equal(text, _NEGATIVE_ZERO)  # JSON parsers read that as the integer 0
    return pc.if_else(negative_zero, "-0.0", text) if mask(negative_zero).any() else text


def _decimal(text: pa.Array, type_: str) -> pa.Array:
    if _holds(text, "N") or _holds(text, "I"):
        raise Outgrown
    return text


def _growing_decimal(text: pa.Array, type_: str) -> pa.Array:
    digits = pc.ascii_ltrim(_decimal(text, type_).drop_null(), "-")
    lengths, points = np.diff(offsets_of(digits)), pc.find_substring(digits, ".").to_numpy()
    wholes = np.where(points < 0, lengths, points)
    scale = max(int((lengths - wholes).max()) - 1, 0)
    precision = int(wholes.max()) + scale
    needed = types.common(type_, f"decimal({precision},{scale})")
    if needed != type_:
        raise Outgrown(needed if precision <= types.MAX_DIGITS else types.TEXT)
    return text


def _money(text: pa.Array, type_: str) -> pa.Array:
    """Whatever the locale's symbols, the digits are the amount in its smallest unit."""
    units = pc.replace_substring_regex(text, r"\D", "").cast(pa.decimal128(19, 0))
    signed = pc.if_else(pc.match_substring_regex(text, r"[-(]"), pc.negate(units), units)
    return signed.view(arrow_type(type_))


def _bytes(text: pa.Array, type_: str) -> pa.Array:
    digits = pc.binary_slice(text.fill_null("").view(pa.binary()), len(r"\x"), 2**31 - 1)
    buffers = [pa.py_buffer(offsets_of(digits) // 2), pa.py_buffer(binascii.a2b_hex(joined_bytes(digits)))]
    blobs = pa.Array.from_buffers(pa.binary(), len(text), [None, *buffers])
    return pc.if_else(text.is_valid(), blobs, pa.scalar(None, pa.binary()))


def _json(text: pa.Array, type_: str) -> pa.Array:
    may_have_surrogate = pc.match_substring(text, "\\u")
    _loadable(text.filter(pc.or_(may_have_surrogate, pc.greater(pc.binary_length(text), _DEEP_JSON))), type_)
    return text


def _moment(text: pa.Array, type_: str) -> pa.Array:
    if _holds(text, "B"):
        text = pc.replace_substring_regex(text, r"^(\S+)(.*) BC$", r"\1 (BC)\2")
    near_the_end = pc.starts_with(text, "294")  # PostgreSQL's last year is 294276, and DuckDB's 294247
    if mask(near_the_end).any():
        _loadable(text.filter(near_the_end), type_)
    return text


def _interval(text: pa.Array, type_: str) -> pa.Array:
    return _loadable(pc.replace_substring(text, "+", ""), type_)


def _array(text: pa.Array, type_: str) -> pa.Array:
    """As a JSON list of the elements' text."""
    if (matching(text, r"(?s)(\{\{|\[).*")).any():  # several dimensions, or a first index other than 1
        raise Outgrown
    inside = pc.binary_slice(text.view(pa.binary()), 1, -1).view(pa.string())
    # Marks go around each bare element, and in a pair after each quoted one, whose escapes are JSON's.
    marked = pc.replace_substring_regex(inside, r'(?s)("(?:[^"\\]|\\.)*")|([^,"]+)', rf"\1{_MARK}\2{_MARK}")
    bare = type_.removesuffix("[]") in ("smallint", "integer")
    for old, new in ((_MARK * 2, ""), (f"{_MARK}NULL{_MARK}", "null"), (_MARK, "" if bare else '"')):
        marked = pc.replace_substring(marked, old, new)
    data = np.frombuffer(joined_bytes(marked), np.uint8)
    for code in np.unique(data[data < ord(" ")]):
        marked = pc.replace_substring(marked, chr(code), f"\\u{code:04x}")
    listed = pc.binary_join_element_wise("[", marked, "]", "")
    return listed if bare or type_ == f"{types.TEXT}[]" else _loadable(listed, type_)


SPELLINGS: dict[str, Callable[[pa.Array, str], pa.Array]] = {
    "plain": lambda text, type_: text,
    "boolean": _boolean,
    "float": _float,
    "decimal": _decimal,
    "growing decimal": _growing_decimal,
    "money": _money,
    "bytes": _bytes,
    "json": _json,
    "moment": _moment,
    "interval": _interval,
    "array": _array,
}

"""SQLite lets any column hold any value. These functions find a type that holds a column's exactly."""

import re
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import types, values
from rtdw_cli.stream.arrays import arrow_type, joined_bytes, matching
from rtdw_cli.stream.types import TEXT, UNKNOWN

Value = int | float | str | bytes | None

_DECIMAL = re.compile(r"(?:decimal|numeric|number)\s*\(\s*(\d+)\s*(?:,\s*(\d+)\s*)?\)")
# The first word that a declared type contains decides, as it does for SQLite's own affinities.
_DECLARED = {
    "int": "bigint",
    "char": TEXT,
    "clob": TEXT,
    "text": TEXT,
    "blob": "blob",
    "real": "double",
    "floa": "double",
    "doub": "double",
    "bool": "boolean",
    "json": "json",
    "timestamp": "timestamp",
    "datetime": "timestamp",
    "date": "date",
    "num": "decimal(18,0)",
    "dec": "decimal(18,0)",
}
_DAY = r"\d{4}-\d\d-\d\d"
_MOMENTS = {
    "date": _DAY,
    "timestamp": rf"{_DAY}(?:[T ]{values.CLOCK})?",
    "timestamptz": rf"{_DAY}(?:[T ]{values.CLOCK}{values.ZONE}?)?",
}
# In a key, each time may have only one spelling: two rows must never become one.
_KEY_MOMENTS = {"date": _DAY, "timestamp": rf"{_DAY} (?:[01]\d|2[0-3]):\d\d:\d\d"}
_CLASSES: dict[str, set[type]] = {"bigint": {int}, "boolean": {int}, "double": {int, float}, "blob": {bytes}}


class Cells(NamedTuple):
    values: list[Value] | pa.Array
    classes: set[type]  # of those that are not null

    @classmethod
    def of(cls, column: list[Value]) -> "Cells":
        return cls(column, set(map(type, column)) - {type(None)})

    @classmethod
    def held(cls, array: pa.Array, class_: type) -> "Cells":
        return cls(array, {class_} if array.null_count < len(array) else set())

    def listed(self) -> list[Value]:
        return self.values if isinstance(self.values, list) else list(self.values.to_pylist())


def declared_type(spelled: str) -> str:
    """The type that a column's declaration suggests."""
    spelled = spelled.lower()
    if size := _DECIMAL.fullmatch(spelled):
        precision, scale = int(size[1]), int(size[2] or 0)
        if 0 < precision <= types.MAX_DIGITS and scale <= precision:
            return f"decimal({precision},{scale})"
    return next((type_ for word, type_ in _DECLARED.items() if word in spelled), TEXT)


def usual_class(type_: str) -> type | None:
    """The class that SQLite gives a column's values, for the types where that is an integer or a text."""
    if type_ in ("bigint", "boolean"):
        return int
    return str if type_ in (TEXT, "json", *types.MOMENTS) else None


def fit(cells: Cells, current: str, declared: str, in_key: bool) -> tuple[str, pa.Array]:
    """The cells in the current type or, if that can't hold them, in one that holds its values too."""
    if not cells.classes:
        return current, pa.nulls(len(cells.values), pa.string())
    first = current
    if current == UNKNOWN:
        suggested = declared_type(declared)
        has_word = suggested != TEXT or cells.classes == {str}
        first = suggested if has_word else _natural_type(cells)
    if (array := _convert(cells, first, in_key)) is not None:
        return first, array
    for type_ in _alternatives(cells, first, settled=current != UNKNOWN):
        if (array := _convert(cells, type_, in_key)) is not None:
            return type_, array
    return TEXT, _as_text(cells)


def may_collide(cells: Cells, type_: str, declared: str) -> bool:
    """Whether values that SQLite tells apart could be one in the type, as 1 and '1' are in text."""
    if type_ not in (TEXT, "json"):
        return False
    converts_numerals = declared.lower() not in ("", "any") and declared_type(declared) != "blob"
    return bytes in cells.classes or (bool(cells.classes - {str}) and not converts_numerals)


def _natural_type(cells: Cells) -> str:
    if cells.classes <= {int, float}:
        return "double" if float in cells.classes else "bigint"
    return "blob" if cells.classes == {bytes} else TEXT


def _alternatives(cells: Cells, misfit: str, settled: bool) -> list[str]:
    """Types to try before text. Once a column has held values, they must hold those too."""
    if misfit in types.MOMENTS and cells.classes == {str}:
        return list(types.MOMENTS[types.MOMENTS.index(misfit) + 1 :])
    exact = "bigint" if misfit == "boolean" else misfit
    wider = []
    if cells.classes <= {int, float} and (exact == "bigint" or types.decimal_size(exact)):
        wider = [exact, types.common(exact, _decimal_type(_numerals(cells)))]
    return [type_ for type_ in wider if type_ != TEXT] + ([] if settled else [_natural_type(cells)])


def _convert(cells: Cells, type_: str, in_key: bool) -> pa.Array | None:
    """The cells as an array for the stream's writer, if the type holds every one of them."""
    if type_ == TEXT:
        return _as_text(cells)
    if type_ == "json":
        text = _as_text(cells)
        return text if values.parse(text, type_).null_count == text.null_count else None
    if type_ in types.MOMENTS:
        spelling = (_KEY_MOMENTS if in_key else _MOMENTS).get(type_)
        return _moments(_as_text(cells), type_, spelling) if spelling and cells.classes == {str} else None
    if types.decimal_size(type_):
        if not cells.classes <= {int, float}:
            return None
        numerals = _numerals(cells)
        return numerals.cast(arrow_type(type_)) if types.widens(_decimal_type(numerals), type_) else None
    if not cells.classes <= _CLASSES[type_]:
        return None
    if type_ == "boolean":
        flags = pa.array(cells.values, pa.int64())
        return flags.cast(pa.bool_()) if set(flags.unique().to_pylist()) <= {0, 1, None} else None
    try:
        return pa.array(cells.values, arrow_type(type_))
    except pa.ArrowInvalid:  # an integer that a double would round
        return None


def _moments(text: pa.Array, type_: str, spelling: str) -> pa.Array | None:
    if matching(text, spelling).sum() + text.null_count < len(text):
        return None
    moments = values.parse(text, type_)
    return moments if moments.null_count == text.null_count else None


def _numerals(cells: Cells) -> pa.Array:
    """Numbers in their fewest digits, with no exponent."""
    try:
        text = pa.array(cells.values, arrow_type(_natural_type(cells))).cast(pa.string())
        if b"e" not in joined_bytes(text).to_pybytes():
            return text
    except pa.ArrowInvalid:  # an integer that a double would round
        pass
    spelled = [None if value is None else f"{Decimal(repr(value)).normalize():f}" for value in cells.listed()]
    return pa.array(spelled, pa.string())


def _decimal_type(numerals: pa.Array) -> str:
    """The smallest decimal that holds the numerals, or text if none does."""
    if pc.any(pc.match_substring(numerals, "nf")).as_py():  # infinity
        return TEXT
    digits = pc.ascii_ltrim(numerals.drop_null(), "-0")
    lengths, points = pc.binary_length(digits).to_numpy(), pc.find_substring(digits, ".").to_numpy()
    whole = int(np.where(points < 0, lengths, points).max())
    scale = int(np.where(points < 0, 0, lengths - points - 1).max())
    return f"decimal({max(whole + scale, 1)},{scale})" if whole + scale <= types.MAX_DIGITS else TEXT


def _as_text(cells: Cells) -> pa.Array:
    if cells.classes == {str}:
        return pa.array(cells.values, pa.string())
    return pa.array(map(_spell, cells.listed()), pa.string(), size=len(cells.values))


def _spell(value: Value) -> str | None:
    """A value among others of another class. Bytes are spelled as SQLite's own literal."""
    if isinstance(value, bytes):
        return f"X'{value.hex().upper()}'"
    return None if value is None else str(value)

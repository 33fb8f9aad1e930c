"""Column types, by DuckDB's names in lower case, and which of them can hold which."""

import re
from functools import cache

from rtdw_cli.errors import BadData, UsageError

TEXT = "varchar"
UNKNOWN = "null"  # of an undeclared column that has held nothing but nulls
LARGEST_SAFE_INTEGER = 2**53  # past this, a double has gaps between integers
MAX_DIGITS = 38
MAX_TYPE_DEPTH = 10  # each level makes the SQL that reads it several deeper

# The bits of magnitude, and whether there is a sign.
INTEGERS = {
    "tinyint": (7, True),
    "utinyint": (8, False),
    "smallint": (15, True),
    "usmallint": (16, False),
    "integer": (31, True),
    "uinteger": (32, False),
    "bigint": (63, True),
    "ubigint": (64, False),
}
FLOATS = ("float", "double")
MOMENTS = ("date", "timestamp", "timestamptz")  # each widens to the next
_NATIVE = {*INTEGERS, *FLOATS, *MOMENTS, "boolean", TEXT, "blob", "uuid", "time"}
_ALIASES = {
    "text": TEXT,
    "int": "integer",
    "timestamp with time zone": "timestamptz",
    "time with time zone": "timetz",
}
_DECIMAL = re.compile(r"decimal\((\d+),(\d+)\)")


def canonical(name: str) -> str:
    """The one spelling of a type. It is safe to write into SQL."""
    lowered = _ALIASES.get(name.lower(), name.lower())
    size = decimal_size(lowered)
    if lowered in _NATIVE or lowered == "json" or (size and size[1] <= size[0] and 0 < size[0] <= MAX_DIGITS):
        return lowered

    import duckdb

    from rtdw_cli.stream.casts import connection, depth

    try:
        parsed = connection().sqltype(name)
    except duckdb.Error:
        raise BadData(
            f"{name[:100]!r} is not a type.", "Use DuckDB's names, such as text, bigint or decimal(12,2)."
        ) from None
    if depth(parsed) > MAX_TYPE_DEPTH:
        raise BadData(f"a type can nest at most {MAX_TYPE_DEPTH} deep.", "Declare the column as json.")
    spelled = str(parsed)
    if spelled.startswith(("STRUCT", "MAP", "UNION", "ENUM")):
        return spelled  # field names and labels keep their case
    return _ALIASES.get(spelled.lower(), spelled.lower())


@cache
def decimal_size(type_: str) -> tuple[int, int] | None:
    """A decimal's precision and scale; None for other types."""
    match = _DECIMAL.fullmatch(type_)
    return (int(match[1]), int(match[2])) if match else None


def is_number(type_: str) -> bool:
    return type_ in INTEGERS or type_ in FLOATS or decimal_size(type_) is not None


def is_nested(type_: str) -> bool:
    return type_.endswith("]") or type_.lower().startswith(("struct", "map", "union"))


def stored_as(type_: str) -> str:
    """The type in files. What Parquet can't hold exactly is kept as text, and cast when read."""
    return type_ if type_ in _NATIVE or decimal_size(type_) else TEXT


def widens(narrow: str, wide: str) -> bool:
    """Whether every value of one type is also a value of the other."""
    if narrow in (wide, UNKNOWN) or wide == TEXT:
        return True
    if narrow in MOMENTS and wide in MOMENTS:
        return MOMENTS.index(narrow) < MOMENTS.index(wide)
    if narrow in INTEGERS and wide in INTEGERS:
        (bits, signed), (wide_bits, wide_signed) = INTEGERS[narrow], INTEGERS[wide]
        return bits <= wide_bits and signed <= wide_signed
    if wide == "double":
        return narrow in INTEGERS and 2 ** INTEGERS[narrow][0] <= LARGEST_SAFE_INTEGER
    digits, wide_digits = _digits(narrow), _digits(wide)
    if digits and wide_digits and wide not in INTEGERS:
        return digits[0] <= wide_digits[0] and digits[1] <= wide_digits[1]
    return False


def common(one: str, other: str) -> str:
    """The narrowest type that holds both; text, if no other does."""
    if widens(other, one):
        return one
    if widens(one, other):
        return other
    digits, other_digits = _digits(one), _digits(other)
    if digits and other_digits:
        whole, scale = map(max, digits, other_digits)
        if whole + scale <= MAX_DIGITS:
            return f"decimal({whole + scale},{scale})"
    return TEXT


def _digits(type_: str) -> tuple[int, int] | None:
    """An exact number's digits before and after the point."""
    if type_ in INTEGERS:
        return len(str(2 ** INTEGERS[type_][0])), 0
    size = decimal_size(type_)
    return (size[0] - size[1], size[1]) if size else None


def parse_declarations(options: list[str]) -> dict[str, str]:
    """The types that options of the form COLUMN=TYPE declare."""
    declared = {}
    for option in options:
        column, _, type_ = option.rpartition("=")
        if not column:
            raise UsageError(f"--type {option}: expected COLUMN=TYPE, such as total=text.")
        try:
            declared[column] = canonical(type_.strip())
        except BadData as error:
            raise UsageError(f"--type {option}: {error}", error.remedy) from None
    return declared

"""Which fields of delimited text are numbers, booleans or strings, as JSON would have said.

Inference then treats them as it does any cells. A field's kind depends only on its column so far.
"""

import shlex
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.errors import UsageError
from rtdw_cli.stream import casts, types, values
from rtdw_cli.stream.arrays import Mask, joined_bytes, mask, matching, offsets_of, only
from rtdw_cli.stream.cells import BOOLEAN, NULL, NUMBER, STRING, Cells
from rtdw_cli.stream.formats import FormatOptions
from rtdw_cli.stream.shape import Column
from rtdw_cli.stream.spelling import Piece, json_pieces, quoted
from rtdw_cli.stream.table_reader import text_flag

_BOOLEAN = "(?i:true|false)"
_JSON_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d+(?:[eE][+-]?\d+)?|[eE][+-]\d+)?"
_GAPS = " '\u00a0\u202f\u2019"  # between thousands, beside the comma or the point
# Postcodes, article numbers and telephone numbers, some of which look like integers.
_CODE = r"0\d+|\+\d{7,}|\d+(?:-\d+)+|[A-Za-z][A-Za-z _-]*\d[\w -]*|\d+[A-Za-z][\w-]*"
# Words that stand where a number is missing, and so say nothing of their column.
_NO_NUMBER = r"(?i:n/?\.?a\.?|nan|-?inf(?:inity)?|null|none|nil|\\N|#.*|(?:grand |sub)?totals?:?|sum:?)"
_COMMA_NUMBER = (
    rf"[+-]?(?:\d+|\d{{1,3}}(?:[.{_GAPS}]\d{{3}})+),\d+(?:[eE][+-]\d+)?|[+-]?\d{{1,3}}(?:,\d{{3}})+"
)
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LOCAL_DATE = (
    r"(?:\d\d?[/.-]\d\d?[/.-](?:19|20)\d\d|\d\d?/\d\d?/\d\d|[0-3]\d\.[01]\d\.\d\d|\d{4}/\d\d?/\d\d?"
    rf"|\d\d?[ -]{_MONTH}[ -]\d\d(?:\d\d)?|{_MONTH} \d\d?, \d{{4}})(?:,? \d\d?:\d\d.*)?"
)


class Unclear(Exception):
    """A field that could be read in more ways than one."""

    def __init__(self, index: int, what: str, remedy: str) -> None:
        self.index, self.what, self.remedy = index, what, remedy


class Fields(NamedTuple):
    """One column's."""

    cells: Cells
    bare: pa.StringArray | None = None  # the text of cells that are all numbers, and were parsed
    first_text: int | None = None  # the first that shows a column of integers to be text

    def as_json(self) -> list[Piece]:
        if self.bare is not None:
            return [self.bare.fill_null("null")]
        text = self.cells.values
        if self.cells.kind == STRING:
            return json_pieces(text, types.TEXT)
        if (is_string := self.cells.kinds == STRING).any():
            text = pc.if_else(is_string, quoted(text), text)
        return [text.cast(pa.string()).fill_null("null")]


def _holds_only_integers(column: Column) -> bool:
    """Such a column can still turn into text with every value as it was written."""
    return not column.declared and column.type in ("bigint", "decimal(38,0)")


class Classifier:
    def __init__(self, options: FormatOptions, delimiter: str, doubted: dict[str, str]) -> None:
        """`doubted` has the columns that have so far held only words such as NA, each with its first."""
        self._doubted = doubted
        self._options = options
        self._suggests_decimal_comma = delimiter == ";" and not options.decimal_mark

    def classify(self, name: str, column: Column, text: pa.StringArray, on_trial: int) -> Fields:
        """Among the first `on_trial` fields, any word shows integers to be text. After them, only a code."""
        if self._options.nulls:
            text = only(text, ~mask(pc.is_in(text, pa.array(self._options.nulls))))
        if text.null_count == len(text):
            return Fields(Cells(text))
        type_ = self._first_type(name, text) if column.type == types.UNKNOWN else column.type
        if name in self._doubted and not column.declared:
            self._settle_doubt(name, text)
        if types.is_number(type_):
            return self._numbers(name, column, _trimmed(text), on_trial)
        if type_ == "boolean":
            return _booleans(_trimmed(text))
        if type_ in types.MOMENTS:
            return Fields(Cells(self._in_iso_8601(_trimmed(text))))
        return Fields(Cells(text))

    def _first_type(self, name: str, text: pa.StringArray) -> str:
        index = int(mask(text.is_valid()).argmax())
        first = _trimmed(text.slice(index, 1))
        if first.null_count:
            return types.TEXT
        if matching(self._in_iso_8601(first), r"\d{4}-\d\d-\d\d(?:[T ]\d\d:[\d:.Z+-]+)?")[0]:
            return "date"
        if matching(first, _LOCAL_DATE)[0]:
            raise Unclear(
                index,
                "a date that is not in ISO 8601",
                "Give its form, as in --date-format %d/%m/%Y or --date-format '%m/%d/%y %H:%M'\n"
                + _as_text(name),
            )
        if self._as_numbers(first)[1][0] or self._depends_on_mark(first)[0]:
            return "bigint"
        if matching(first, _NO_NUMBER)[0]:
            self._doubted[name] = first[0].as_py()
        return "boolean" if matching(first, _BOOLEAN)[0] else types.TEXT

    def _settle_doubt(self, name: str, text: pa.StringArray) -> None:
        others = np.flatnonzero(mask(text.is_valid()) & ~matching(text, _NO_NUMBER))
        if not len(others):
            return
        word = self._doubted.pop(name)
        if word not in self._options.nulls and self._as_numbers(text.take(others[:1]))[1][0]:
            remedy = f"To read that as null: --null {shlex.quote(word)}\n{_as_text(name)}"
            raise Unclear(int(others[0]), f"a number, though it began with {word}", remedy)

    def _numbers(self, name: str, column: Column, text: pa.StringArray, on_trial: int) -> Fields:
        is_settled = column.type not in (types.UNKNOWN, "bigint")
        parsed = _plain_numbers(text, points=self._options.decimal_mark != ",")
        if parsed is not None and (parsed.type == pa.int64() or column.type == "double"):
            return Fields(Cells(parsed), text)
        unclear = np.zeros(len(text), np.bool_)
        if parsed is None:
            spelled, is_number = self._as_numbers(text)
            unclear = self._depends_on_mark(text)
        else:
            spelled, is_number = text, mask(text.is_valid())
        if self._suggests_decimal_comma and not is_settled:
            first = int(mask(pc.match_substring(text, ".")).argmax())
            unclear[first] |= matching(text.slice(first, 1), r"-?[1-9]\d{0,2}\.\d{3}")[0]
        kinds = np.where(is_number, NUMBER, np.where(mask(text.is_valid()), STRING, NULL)).astype(np.uint8)
        may_turn = column.type == types.UNKNOWN or _holds_only_integers(column)
        first_text = _first_text(text, kinds == STRING, on_trial) if may_turn else None
        if unclear[:first_text].any():
            raise Unclear(
                int(unclear.argmax()),
                "a number that depends on the decimal mark",
                f"For 1.234,56: --decimal-comma\nFor 1,234.56: --decimal-point\n{_as_text(name)}",
            )
        return Fields(Cells(spelled, kinds), first_text=first_text)

    def _depends_on_mark(self, text: pa.StringArray) -> Mask:
        if self._options.decimal_mark:
            return np.zeros(len(text), np.bool_)
        return matching(text, _COMMA_NUMBER)

    def _as_numbers(self, text: pa.StringArray) -> tuple[pa.StringArray, Mask]:
        """The fields with each number as JSON spells it, and which those are."""
        mark = self._options.decimal_mark or "."
        gaps = f"[{'.' if mark == ',' else ','}{_GAPS}]"
        is_number = matching(text, _JSON_NUMBER.replace(r"\.", f"[{mark}]"))
        spelled = pc.replace_substring(text, ",", ".") if mark == "," else text
        if is_number.sum() + text.null_count < len(text):
            fraction = rf"(?:[{mark}]\d+)" + ("?" if self._options.decimal_mark else "")
            grouped = rf"[+-]?[1-9]\d{{0,2}}(?:{gaps}\d{{3}})+{fraction}"
            is_loose = matching(text, rf"{grouped}|[+-]?[{mark}]\d+|\+(?:0|[1-9]\d{{0,5}})(?:[{mark}]\d+)?")
            if is_loose.any():
                tidy = pc.replace_substring(pc.replace_substring_regex(text, rf"^\+|{gaps}", ""), mark, ".")
                spelled = pc.if_else(is_loose, pc.replace_substring_regex(tidy, r"^(-?)\.", r"\10."), spelled)
                is_number = is_number | is_loose
            spelled = pc.if_else(is_number, spelled, text)
        return spelled, is_number

    def _in_iso_8601(self, text: pa.StringArray) -> pa.StringArray:
        if not self._options.date_formats:
            return text
        import duckdb

        attempts = []
        for form in self._options.date_formats:
            moment = "try_strptime(x, '" + form.replace("'", "''") + "')"
            kept = "" if any(hour in form for hour in ("%H", "%I", "%-H", "%-I", "%X", "%c")) else "::DATE"
            attempts.append(
                f"CASE WHEN year({moment}) >= 100 THEN {moment}{kept}::VARCHAR END"
            )  # %Y takes 24
        try:
            return casts.evaluate(f"coalesce({', '.join(attempts)}, x)", text)
        except duckdb.Error as error:
            raise UsageError(f"--date-format: {str(error).partition('Error: ')[2]}") from None


def _first_text(text: pa.StringArray, is_string: Mask, on_trial: int) -> int | None:
    places = np.flatnonzero(is_string)
    if not len(places):
        return None
    strings = text.take(places)
    is_word = mask(pc.match_substring_regex(strings, r"\pL")) & ~matching(strings, _NO_NUMBER)
    found = places[matching(strings, _CODE) | (is_word & (places < on_trial))]
    return int(found[0]) if len(found) else None


def _as_text(name: str) -> str:
    return f"To keep it as text: {text_flag(name)}"


def _trimmed(text: pa.StringArray) -> pa.StringArray:
    """Without padding, and null where nothing else is left."""
    data, offsets = np.frombuffer(text.buffers()[2] or b"\0", np.uint8), offsets_of(text)
    edges = np.minimum(data.take(offsets[:-1], mode="clip"), data.take(offsets[1:] - 1, mode="clip"))
    if edges.min() > ord(" ") and np.count_nonzero(np.diff(offsets)) + text.null_count == len(text):
        return text
    text = pc.ascii_trim(text, " \t")
    return only(text, mask(pc.not_equal(text, "")))


def _booleans(text: pa.StringArray) -> Fields:
    lowered = pc.ascii_lower(text)
    is_true = pc.equal(lowered, "true")
    fits = mask(pc.or_(is_true, pc.equal(lowered, "false")))
    if fits.sum() + text.null_count == len(text):
        return Fields(Cells(is_true), lowered)
    kinds = np.where(fits, BOOLEAN, np.where(mask(text.is_valid()), STRING, NULL)).astype(np.uint8)
    return Fields(Cells(pc.if_else(fits, lowered, text), kinds))


def _plain_numbers(text: pa.StringArray, points: bool) -> pa.Array | None:
    """The fast way, for when every field is a number as JSON spells it, and one that is held exactly."""
    data = np.frombuffer(joined_bytes(text), np.uint8)
    if not len(data) or data.min() < ord("-") or data.max() > ord("9"):
        return None
    has_points = bool((data == ord(".")).any())
    offsets = offsets_of(text) - offsets_of(text)[0]
    starts, stops = offsets[:-1], offsets[1:]
    if text.null_count:
        starts, stops = starts[stops > starts], stops[stops > starts]
    starts = starts + (data[starts] == ord("-"))
    first = data.take(starts, mode="clip")
    zeros = starts[(first == ord("0")) & (stops - starts > 1)]
    if (data[zeros + 1] != ord(".")).any():
        return None
    if has_points and (
        not points
        or (stops - starts).max() > values.SURE_DIGITS
        or min(first.min(), data[stops - 1].min()) < ord("0")
    ):
        return None
    try:
        return text.cast(pa.float64() if has_points else pa.int64())
    except pa.ArrowInvalid:
        return None

"""SQL that spells a layout's fields. It raises an error for a value that it would have to cut or round."""

from collections.abc import Sequence
from typing import NamedTuple

from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.stage.layout import Field
from rtdw_cli.sql import spelling
from rtdw_cli.sql.quoting import literal
from rtdw_cli.stream.types import MAX_DIGITS

MISFIT = "rtdw misfit: "  # marks our errors among DuckDB's

_QUICK_DIGITS = 18  # DuckDB holds such a decimal in 64 bits
_DOUBLE_DIGITS = 15
_SHOWN_CHARACTERS = 60


class Value(NamedTuple):
    sql: str
    type: DuckDBPyType


class Cell(NamedTuple):
    """A field and its value."""

    field: Field
    value: Value

    @property
    def is_number(self) -> bool:
        return self.field.is_numeric or spelling.is_number(self.value.type)

    def text(self, fixed: bool, spreadsheet: bool = False) -> str:
        """Before any padding. A null stays null, unless the field has a spelling for it."""
        field, (value, type_) = self
        if field.is_numeric:
            text = self._number(point=not fixed if field.point is None else field.point)
        elif field.format is not None:
            text = self._date(field.format)
        elif field.true is not None and field.false is not None:
            text = (
                f"CASE WHEN {value} IS NULL THEN NULL"
                f" WHEN {value}::VARCHAR IN ('true', '1') THEN {literal(field.true)}"
                f" WHEN {value}::VARCHAR IN ('false', '0') THEN {literal(field.false)}"
                f" ELSE {self._refusal('is not a boolean')} END"
            )
        else:
            text = (spelling.for_spreadsheet if spreadsheet else spelling.as_text)(value, type_)
        return text if field.null is None else f"coalesce({text}, {literal(field.null)})"

    def exact(self, decimals: int) -> str:
        """The value as a decimal with that many places."""
        value = self.value.sql
        refusal = self._refusal(f"is not a number that {decimals} decimals and its width can hold")
        return f"CASE WHEN {value} IS NOT NULL THEN coalesce({self._decimal(decimals)}, {refusal}) END"

    def _decimal(self, decimals: int) -> str:
        """Null where it would not be exact."""
        value, type_ = self.value
        is_narrow = (self.field.width or MAX_DIGITS) + decimals <= _QUICK_DIGITS
        target = f"DECIMAL({_QUICK_DIGITS if is_narrow else MAX_DIGITS}, {decimals})"
        cast, through_text = f"TRY_CAST({value} AS {target})", f"TRY_CAST({value}::VARCHAR AS {target})"
        if type_.id in ("float", "double"):
            # What counts is the number as it prints: 0.1 has one decimal, though no float is a tenth.
            printed = f"CASE WHEN {through_text}::VARCHAR::{type_} = {value} THEN {through_text} END"
            if type_.id == "float" or decimals > _DOUBLE_DIGITS:
                return printed
            return (
                f"CASE WHEN abs({value}) >= 1e{_DOUBLE_DIGITS - decimals} THEN {printed}"
                f" WHEN round({value} * 1e{decimals}) / 1e{decimals} = {value} THEN {cast} END"
            )
        if type_.id == "decimal":
            return f"CASE WHEN trunc({value}, {decimals}) = {value} THEN {cast} END"
        if spelling.is_number(type_):
            return cast
        digits = rf"[+-]?\d+(\.\d{{0,{decimals}}}0*)?"
        return f"CASE WHEN regexp_full_match({value}::VARCHAR, '{digits}') THEN {through_text} END"

    def _number(self, point: bool) -> str:
        decimals, value = self.field.decimals or 0, self.value.sql
        digits = f"abs({self.exact(decimals)})::VARCHAR"
        if decimals and not point:
            digits = f"coalesce(nullif(ltrim(replace({digits}, '.', ''), '0'), ''), '0')"
        if not spelling.is_number(self.value.type):
            value = f"TRY_CAST({value}::VARCHAR AS DOUBLE)"

        def by_sign(positive: str, negative: str) -> str:
            return f"CASE WHEN {value} < 0 THEN {negative} ELSE {positive} END"

        match self.field.sign:
            case "leading":
                text = by_sign("'+'", "'-'") + f" || {digits}"
            case "trailing":
                text = f"{digits} || " + by_sign("'+'", "'-'")
            case "overpunch":  # COBOL's zoned decimal: the last digit carries the sign
                zone = by_sign("'{ABCDEFGHI'", "'}JKLMNOPQR'")
                text = f"left({digits}, -1) || ({zone})[right({digits}, 1)::INTEGER + 1]"
            case "none":
                text = by_sign(digits, self._refusal("is negative, and the field has no sign"))
            case _:
                text = by_sign(digits, f"'-' || {digits}")
        return f"CASE WHEN {self.value.sql} IS NOT NULL THEN {text} END"

    def _date(self, pattern: str) -> str:
        value, type_ = self.value
        if type_.id == "time":
            moment = f"(DATE '1970-01-01' + {value})"
        elif type_.id == "date" or type_.id.startswith("timestamp"):
            moment = value
        elif type_.id == "varchar" or str(type_) == '"NULL"':
            moment = f"TRY_CAST({value} AS TIMESTAMPTZ)"
        else:
            raise UsageError(f"the layout gives {self.field.name} a date format, but its type is {type_}.")
        return (
            f"CASE WHEN isfinite({moment}) THEN strftime({moment}, {literal(pattern)})"
            f" WHEN {value} IS NOT NULL THEN {self._refusal('is not a date')} END"
        )

    def _refusal(self, reason: str) -> str:
        return f"error({_complaint(self.field, self.value.sql, reason)})"


def delimited(cells: Sequence[Cell], rows: str, spreadsheet: bool) -> str:
    """A SELECT of each field's text. A width here is only a limit."""
    checked = [_limited(cell, f"t{place}") for place, cell in enumerate(cells)]
    return f"SELECT {', '.join(checked)} FROM {texts(cells, rows, False, spreadsheet)}"


def fixed_width(cells: Sequence[Cell], rows: str, is_utf8: bool, at_least: int = 0) -> str:
    """A SELECT of whole records. Padding never cuts, so a record's length checks all its fields."""
    size = "strlen" if is_utf8 else "length"
    length = record_length([cell.field for cell in cells], is_utf8)
    padded = [_padded(cell, f"t{place}", size) for place, cell in enumerate(cells)]
    complaints = [
        f"WHEN {size}(t{place}) > {cell.field.width} THEN {_too_wide(cell, f't{place}')}"
        for place, cell in enumerate(cells)
        if cell.field.width
    ] + [
        f"WHEN {_breaks_line(f't{place}')} THEN {_complaint(cell.field, f't{place}', 'has a line break')}"
        for place, cell in enumerate(cells)
    ]
    return f"""
        SELECT CASE WHEN {size}(record) > {length} OR {_breaks_line("record")}
            THEN error(CASE {" ".join(complaints)} END) ELSE record END
            {f"|| repeat(' ', {at_least - length})" if at_least > length else ""}
        FROM (SELECT *, concat({", ".join(padded)}) AS record FROM {texts(cells, rows, True)})
    """


def texts(cells: Sequence[Cell], rows: str, fixed: bool, spreadsheet: bool = False) -> str:
    """The rows with their fields as t0, t1 and so on."""
    listed = ", ".join(f"{cell.text(fixed, spreadsheet)} AS t{place}" for place, cell in enumerate(cells))
    return f"(SELECT {listed} FROM {rows})"


def record_length(fields: Sequence[Field], is_utf8: bool) -> int:
    """In bytes. A constant's width may be left to its text."""
    return sum(
        field.width or len((field.text or "").encode() if is_utf8 else field.text or "") for field in fields
    )


def _limited(cell: Cell, text: str) -> str:
    if cell.field.width is None:
        return text
    return (
        f"CASE WHEN length({text}) > {cell.field.width} THEN error({_too_wide(cell, text)}) ELSE {text} END"
    )


def _padded(cell: Cell, text: str, size: str) -> str:
    field = cell.field
    if field.width is None:
        return text
    on_right = field.align == "right" if field.align else cell.is_number or (field.pad or "").isdigit()
    pad = field.pad or ("0" if cell.is_number and on_right else " ")
    filling = f"repeat({literal(pad)}, {field.width} - {size}({text}))"
    padded = f"{filling} || {text}" if on_right else f"{text} || {filling}"
    if pad.isdigit():  # zeros go between the sign and the digits
        signed = f"starts_with({text}, '-') OR starts_with({text}, '+')"
        padded = f"CASE WHEN {signed} THEN {text}[1] || {filling} || {text}[2:] ELSE {padded} END"
        if field.null is not None and not field.null.isdigit():
            spaced = f"repeat(' ', {field.width} - {size}({text})) || {text}"
            padded = f"if({text} = {literal(field.null)}, {spaced}, {padded})"
    return f"coalesce({padded}, repeat(' ', {field.width}))"


def _breaks_line(text: str) -> str:
    return "(" + " OR ".join(f"contains({text}, chr({code}))" for code in (10, 13, 0x85)) + ")"


def _too_wide(cell: Cell, text: str) -> str:
    return _complaint(cell.field, text, f"does not fit a width of {cell.field.width}")


def _complaint(field: Field, value: str, reason: str) -> str:
    text = f"{value}::VARCHAR"
    shown = f"to_json(left({text}, {_SHOWN_CHARACTERS}) || if(length({text}) > {_SHOWN_CHARACTERS}, '…', ''))"
    return f"concat({literal(f'{MISFIT}{field.name}: ')}, {shown}::VARCHAR, {literal(' ' + reason)})"

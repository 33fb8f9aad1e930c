"""Layout files: the records of a flat file, field by field. docs/stage.md describes them."""

import codecs
from pathlib import Path
from typing import Annotated, Literal

import ebcdic  # type: ignore[import-untyped]  # noqa: F401  (adds code pages that Python lacks, such as cp1047)
import msgspec

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.files import read_sql
from rtdw_cli.stream.types import MAX_DIGITS
from rtdw_cli.toml_files import parse_toml

_LINE_ENDS = {"lf": "\n", "crlf": "\r\n", "cr": "\r", "nel": "\x85", "none": ""}

Character = Annotated[str, msgspec.Meta(pattern=r"\A[ -~]\Z")]


class Field(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    column: str | None = None
    text: str | None = None
    value: Literal["table", "cycle", "created", "first_seq", "last_seq", "rows", "records"] | None = None
    sum: str | None = None

    width: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None = None
    align: Literal["left", "right"] | None = None
    pad: Character | None = None
    decimals: Annotated[int, msgspec.Meta(ge=0, lt=MAX_DIGITS)] | None = None
    point: bool | None = None
    sign: Literal["minus", "leading", "trailing", "overpunch", "none"] | None = None
    format: str | None = None
    true: str | None = None
    false: str | None = None
    null: str | None = None

    def __post_init__(self) -> None:
        if [self.column, self.text, self.value, self.sum].count(None) != 3:
            raise ValueError("A field needs just one of `column`, `text`, `value` and `sum`")
        if [self.true, self.false].count(None) == 1:
            raise ValueError("`true` and `false` go together")
        if sum([self.is_numeric, self.format is not None, self.true is not None]) > 1:
            raise ValueError("A field is a number, a date or a boolean, but this has the options of two")
        if self.point and self.decimals is None:
            raise ValueError("`point` needs `decimals`")
        if self.align == "left" and (self.pad or "").isdigit():
            raise ValueError("Padding with digits on the right would change a number")

    @property
    def is_numeric(self) -> bool:
        return self.decimals is not None or self.sign is not None

    @property
    def name(self) -> str:
        return self.column or self.value or (f"the sum of {self.sum}" if self.sum else self.text or "")


class Records(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    header: tuple[Field, ...] = ()
    fields: tuple[Field, ...] = ()
    trailer: tuple[Field, ...] = ()

    def __post_init__(self) -> None:
        if any(field.column is not None for field in (*self.header, *self.trailer)):
            raise ValueError("A header or trailer has no `column`; for a control total, use `sum`")
        if any(field.sum is not None or field.value in ("rows", "records") for field in self.fields):
            raise ValueError("Counts and sums belong in `header` or `trailer`")


class Layout(Records, frozen=True):
    """Its own records are for tables that have none under `tables`."""

    encoding: str = "utf-8"
    line_end: Literal["lf", "crlf", "cr", "nel", "none"] = "lf"
    delimiter: Annotated[str, msgspec.Meta(pattern=r"\A[\t !#-~]\Z")] | None = None
    headings: bool = True
    tables: dict[str, Records] = {}

    def records(self, table: str) -> Records:
        own = self.tables.get(table, Records())
        return Records(own.header or self.header, own.fields or self.fields, own.trailer or self.trailer)

    @property
    def has_widths(self) -> bool:
        return any(field.width for records in (self, *self.tables.values()) for field in records.fields)

    @property
    def ending(self) -> str:
        if self.line_end == "nel" and "A".encode(self.encoding) == b"\xc1":
            return b"\x15".decode(self.encoding)  # some EBCDIC code pages call this byte a line feed
        return _LINE_ENDS[self.line_end]

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name == "utf-8"

    @property
    def is_single_byte(self) -> bool:
        decoder = codecs.getincrementaldecoder(self.encoding)
        return all(len(decoder("replace").decode(bytes([byte]))) == 1 for byte in range(256))

    def check(self, fixed: bool) -> None:
        try:
            "".encode(self.encoding)
            b"a".decode(self.encoding, "replace")  # idna, for one, is not an encoding of files
        except (LookupError, ValueError):
            raise UsageError(
                f"the layout's encoding, {self.encoding!r}, is unknown.",
                "Name one such as utf-8, latin-1 or cp1252; for EBCDIC, cp037, cp500, cp1047 or cp1140.",
            ) from None
        try:
            self.ending.encode(self.encoding)
        except UnicodeEncodeError:
            raise UsageError(f"{self.encoding} has no line_end {self.line_end}.") from None
        if not fixed:
            if self.line_end not in ("lf", "crlf"):
                raise UsageError("in csv and tsv, the layout's line_end must be lf or crlf.")
            return
        if not self.is_utf8 and not self.is_single_byte:
            raise UsageError(
                f"fixed width needs utf-8 or an encoding of one byte a character, not {self.encoding}."
            )
        for records in (self, *self.tables.values()):
            for field in (*records.header, *records.fields, *records.trailer):
                if field.width is None and field.text is None:
                    raise UsageError(f"the layout gives {field.name} no width.")


def read_layout(path: Path) -> str:
    """The text of a layout file, once it is known to be one."""
    text = read_sql(path)
    parse_layout(text, str(path))
    return text


def parse_layout(text: str, name: str) -> Layout:
    try:
        return msgspec.convert(parse_toml(text, name), Layout)
    except msgspec.ValidationError as error:
        raise UsageError(f"{name}: {error}.".replace("`$.", "`")) from None

"""Writing one flat file: its header, its rows and its trailer."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import duckdb
import msgspec

from rtdw_cli.errors import BadData, UsageError
from rtdw_cli.serving.stage import fields
from rtdw_cli.serving.stage.extracts import Extract
from rtdw_cli.serving.stage.fields import MISFIT, Cell, Value
from rtdw_cli.serving.stage.layout import Field
from rtdw_cli.serving.stage.settings import Settings
from rtdw_cli.serving.stage.sink import Sink
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import literal

_REMEDY = (
    "Nothing of this cycle was staged. Change the layout, or reshape the value with --query, and run again."
)


class Label(NamedTuple):
    """What a file may say of itself."""

    table: str
    cycle: int
    created: datetime
    first_seq: int
    last_seq: int


class Contents(NamedTuple):
    columns: list[str]
    rows: int
    bytes: int
    sha256: str


class FlatFile:
    def __init__(self, connection: Connection, settings: Settings, extract: Extract, label: Label) -> None:
        self._connection = connection
        self._settings = settings
        self._layout = settings.layout
        self._records = settings.layout.records(label.table)
        self._is_fixed = settings.format == "fixed"
        self._extract = extract
        self._label = label
        types = extract.types or connection.sql(f"FROM {extract.rows}").types
        self._columns = {
            heading: Value(f"v{place}", types[place]) for place, heading in enumerate(extract.headings)
        }
        if self._is_fixed and not self._records.fields:
            raise UsageError(
                f"the layout has no fields for {label.table}.", "Add them, or name the tables to stage."
            )
        self._fields = self._records.fields or tuple(Field(heading) for heading in extract.headings)
        self._cells = [self._cell(field) for field in self._fields]

    def write(self, path: Path) -> Contents:
        headings = [field.name for field in self._fields]
        try:
            line_end = self._layout.ending if self._is_fixed else "\n"
            with Sink(path, self._layout, line_end) as sink, sink.inlet() as inlet:
                header = self._records.header
                # A count that comes before the rows needs a pass of its own.
                counted = self._count() if any(each.value in ("rows", "records") for each in header) else 0
                self._copy_record(inlet, header, counted)
                if self._has_headings:
                    self._copy_record(inlet, [Field(text=heading) for heading in headings], 0)
                with self._extract.ordered() as ordered:
                    rows = self._copy(inlet, self._cells, self._named(ordered))
                self._copy_record(inlet, self._records.trailer, rows)
        except duckdb.Error as error:
            if "format specifier" in (reason := str(error).partition("\n")[0]) and MISFIT not in reason:
                raise UsageError(f"a format in the layout: {reason.partition('Error: ')[2]}") from None
            if MISFIT not in str(error):
                raise
            raise self._misfit(str(error).partition(MISFIT)[2].partition("\n")[0]) from None
        except UnicodeEncodeError as error:
            raise self._misfit(self._unencodable(error.object[error.start])) from None
        return Contents(headings, rows, sink.size, sink.sha256)

    @property
    def _has_headings(self) -> bool:
        return self._layout.headings and not self._is_fixed and bool(self._fields)

    def _copy_record(self, inlet: str, record: Sequence[Field], rows: int) -> None:
        if record:
            self._copy(inlet, [self._cell(field, rows) for field in record], "range(1)")

    def _copy(self, inlet: str, cells: Sequence[Cell], rows: str) -> int:
        if not cells:
            return 0
        if self._is_fixed:
            length = fields.record_length(self._fields, self._layout.is_utf8)
            select = fields.fixed_width(cells, rows, self._layout.is_utf8, at_least=length)
            options = "QUOTE '', ESCAPE ''"
        else:
            select = fields.delimited(cells, rows, self._settings.spreadsheet)
            delimiter = self._layout.delimiter or ("\t" if self._settings.format == "tsv" else ",")
            options = f"DELIMITER {literal(delimiter)}, NEW_LINE {literal(self._layout.ending)}"
        copy = f"COPY ({select}) TO '{inlet}' (FORMAT csv, HEADER false, USE_TMP_FILE false, {options})"
        return int(self._connection.execute(copy).fetchall()[0][0])

    def _cell(self, field: Field, rows: int = 0) -> Cell:
        if field.column is not None:
            return Cell(field, self._column(field.column))
        if field.sum is not None:
            return self._total(field, field.sum)
        others = [self._records.header, self._has_headings, self._records.trailer]
        facts = self._label._asdict() | {"rows": rows, "records": rows + sum(map(bool, others))}
        fact = facts[field.value] if field.value else field.text
        type_ = {int: "BIGINT", str: "VARCHAR", datetime: "TIMESTAMPTZ"}[type(fact)]
        return Cell(field, Value(f"CAST({literal(str(fact))} AS {type_})", self._connection.sqltype(type_)))

    def _total(self, field: Field, name: str) -> Cell:
        """An exact sum, by default with the decimals that the column has in the rows."""
        column = self._column(name)
        in_rows = next((each for each in self._fields if each.column == name), Field(name))
        if field.decimals is None and in_rows.decimals is not None:
            field = msgspec.structs.replace(field, decimals=in_rows.decimals)
        decimals = field.decimals
        if decimals is None:
            decimals = int(str(column.type.children[1][1])) if column.type.id == "decimal" else 0
        addend = Cell(Field(name, width=in_rows.width), column).exact(decimals)
        total = self._connection.sql(
            f"SELECT coalesce(sum({addend}), 0) FROM {self._named(self._extract.rows)}"
        )
        type_ = total.types[0]
        return Cell(field, Value(f"CAST('{total.fetchall()[0][0]:f}' AS {type_})", type_))

    def _count(self) -> int:
        return int(self._connection.execute(f"SELECT count(*) FROM {self._extract.rows}").fetchall()[0][0])

    def _column(self, name: str) -> Value:
        if name not in self._columns:
            raise UsageError(
                f"the layout names the column {name}, which {self._label.table} does not have.",
                f"Its columns: {', '.join(self._columns)}",
            )
        return self._columns[name]

    def _named(self, rows: str) -> str:
        listed = ", ".join(
            f"#{place} AS {value.sql}" for place, value in enumerate(self._columns.values(), 1)
        )
        return f"(SELECT {listed} FROM {rows})"

    def _unencodable(self, character: str) -> str:
        texts = fields.texts(self._cells, self._named(self._extract.rows), self._is_fixed)
        [found] = self._connection.execute(
            f"SELECT bool_or(contains(COLUMNS(*), {literal(character)})) FROM {texts}"
        ).fetchall()
        name = next((field.name for field, has in zip(self._fields, found, strict=True) if has), "its header")
        return f"{name}: {self._layout.encoding} has no {character!r} (U+{ord(character):04X})"

    def _misfit(self, complaint: str) -> BadData:
        return BadData(f"cycle {self._label.cycle}: {self._label.table}: {complaint}.", _REMEDY)

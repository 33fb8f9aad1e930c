"""Rendering an object. DuckDB spells the rows, and what is left for each object is to join them."""

import io
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.serving.cache.definition import Definition
from rtdw_cli.serving.cache.keys import Key
from rtdw_cli.sql import spelling
from rtdw_cli.sql.output import csv_header, for_parquet
from rtdw_cli.sql.quoting import literal
from rtdw_cli.stream.shape import distinct_names

# A parser would turn a bare CR into a line feed, and in an attribute any white space into a space.
_XML_ESCAPES = {
    "&": "&amp;",
    "<": "&lt;",
    ">": "&gt;",
    '"': "&quot;",
    "\r": "&#13;",
    "\n": "&#10;",
    "\t": "&#9;",
}
_QUOTED = r'^$|[",\r\n]'  # in CSV, where an empty field with no quotes is NULL
_XML_TABLE = str.maketrans(_XML_ESCAPES)
_NOT_XML = "[\\x00-\\x08\\x0b\\x0c\\x0e-\\x1f\ufffe\uffff]"


class Head(NamedTuple):
    name: str
    parameters: Key


class Renderer:
    def __init__(self, definition: Definition, columns: Sequence[str], types: Sequence[DuckDBPyType]) -> None:
        self.definition, self.columns, self.types = definition, columns, types

    def cells(self, values: Sequence[str]) -> list[str]:
        """From the SQL of a row's values, that of the columns which `render` gets."""
        raise NotImplementedError

    def render(self, rows: pa.Table, head: Head, seq: int | None) -> bytes:
        """The default has no `_seq`."""
        raise NotImplementedError


class Json(Renderer):
    def cells(self, values: Sequence[str]) -> list[str]:
        return [
            spelling.json_object(
                list(zip(self.columns, map(spelling.as_json, values, self.types), strict=True))
            )
        ]

    def render(self, rows: pa.Table, head: Head, seq: int | None) -> bytes:
        about = {"name": head.name, "parameters": head.parameters, "_seq": seq}
        return f'{_to_json(about)[:-1]},"rows":[{",".join(lines(rows))}]}}\n'.encode()


class Csv(Renderer):
    def cells(self, values: Sequence[str]) -> list[str]:
        fields = [
            f"""if(regexp_matches({text}, '{_QUOTED}'), '"' || replace({text}, '"', '""') || '"', {text})"""
            for text in map(spelling.for_spreadsheet, values, self.types)
        ]
        return ["concat(" + ", ',', ".join(fields) + ", chr(10))"]

    def render(self, rows: pa.Table, head: Head, seq: int | None) -> bytes:
        return (csv_header(self.columns) + "".join(lines(rows))).encode()


class Xml(Renderer):
    def cells(self, values: Sequence[str]) -> list[str]:
        fields = []
        for name, text in zip(self.columns, map(spelling.as_text, values, self.types), strict=True):
            text = f"regexp_replace({text}, '{_NOT_XML}', '\ufffd', 'g')"
            for character, escape in _XML_ESCAPES.items():
                text = f"replace({text}, chr({ord(character)}), '{escape}')"
            opening, absent = f'<field name="{_xml(name)}">', _element("field", name, None)
            fields.append(f"coalesce({literal(opening)} || {text} || '</field>', {literal(absent)})")
        return [f"concat('<row>', {', '.join(fields)}, '</row>', chr(10))"]

    def render(self, rows: pa.Table, head: Head, seq: int | None) -> bytes:
        at = "" if seq is None else f' _seq="{seq}"'
        parts = [
            f'<?xml version="1.0" encoding="UTF-8"?>\n<object name="{head.name}"{at}>\n',
            *(_element("parameter", name, text) + "\n" for name, text in head.parameters.items()),
            *lines(rows),
            "</object>\n",
        ]
        return "".join(parts).encode()


class Parquet(Renderer):
    def cells(self, values: Sequence[str]) -> list[str]:
        return list(map(for_parquet, values, self.types))

    def render(self, rows: pa.Table, head: Head, seq: int | None) -> bytes:
        import pyarrow.parquet as pq

        about = {"name": head.name, "parameters": _to_json(head.parameters), "_seq": _to_json(seq)}
        named = rows.combine_chunks().rename_columns(distinct_names(self.columns))
        file = io.BytesIO()
        pq.write_table(named.replace_schema_metadata(about), file)
        return file.getvalue()


def renderer_for(definition: Definition, columns: Sequence[str], types: Sequence[DuckDBPyType]) -> Renderer:
    kind: type[Renderer]
    if definition.template is not None:
        from rtdw_cli.serving.cache.templates import UsersTemplate

        kind = UsersTemplate
    elif definition.format == "html":
        from rtdw_cli.serving.cache.report import Report

        kind = Report
    else:
        kind = {"json": Json, "csv": Csv, "xml": Xml, "parquet": Parquet}[definition.format]
    return kind(definition, columns, types)


def lines(rows: pa.Table) -> list[str]:
    return rows.column(0).to_pylist()  # type: ignore[no-any-return]


def xml_characters(text: str) -> str:
    """XML has no way to write most control characters."""
    return re.sub(_NOT_XML, "\ufffd", text)


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _xml(text: str) -> str:
    return xml_characters(text).translate(_XML_TABLE)


def _element(tag: str, name: str, text: str | None) -> str:
    opening = f'<{tag} name="{_xml(name)}"'
    return f'{opening} null="true"/>' if text is None else f"{opening}>{_xml(text)}</{tag}>"

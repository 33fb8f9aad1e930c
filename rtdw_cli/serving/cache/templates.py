"""Users' own templates: Jinja, in a sandbox, with every value escaped for the kind of file."""

import json
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType
from jinja2 import ChainableUndefined, StrictUndefined, Template, TemplateSyntaxError, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.cache.definition import Definition
from rtdw_cli.serving.cache.formats import Head, Json, lines, xml_characters
from rtdw_cli.sql.spelling import heading_for_spreadsheet


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`row.items` is the column of that name, if there is one, and not the method."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def parsed(rows: pa.Table) -> list[dict[str, Any]]:
    """Rows that `Json` has spelled, with every digit."""
    return json.loads(f"[{','.join(lines(rows))}]", parse_float=Decimal)  # type: ignore[no-any-return]


class UsersTemplate(Json):
    def __init__(self, definition: Definition, columns: Sequence[str], types: Sequence[DuckDBPyType]) -> None:
        super().__init__(definition, columns, types)
        # A misspelt name is an error, but where there are no rows it is no mistake that one is missing.
        self._strict, self._lenient = self._compiled(StrictUndefined), self._compiled(ChainableUndefined)

    def render(self, rows: pa.Table, head: Head, seq: int | None) -> bytes:
        records = parsed(rows)
        first = records[0] if records else {}
        own = {
            "rows": records,
            "row": first,
            "columns": self.columns,
            "parameters": head.parameters,
            "_seq": seq,
        }
        try:
            return (self._strict if records else self._lenient).render(head.parameters | first | own).encode()
        except Exception as error:  # a template can raise whatever Python can
            if seq is None:
                return b""
            asked = " ".join(f"{name}={text!r}" for name, text in head.parameters.items())
            raise Failure(
                f"the template fails{f' for {asked}' if asked else ''}: {error}.",
                f"It has rows, row, parameters and _seq; the columns are {', '.join(self.columns)}.",
            ) from None

    def _compiled(self, undefined: type[Undefined]) -> Template:
        format_ = self.definition.format
        sandbox = _Sandbox(
            autoescape=format_ not in ("txt", "json", "csv"),
            undefined=undefined,
            finalize={"json": _in_json, "csv": _in_csv, "txt": _as_text}.get(format_, _in_markup),
            keep_trailing_newline=True,
        )
        sandbox.policies["json.dumps_kwargs"] = {"default": str}
        try:
            return sandbox.from_string(self.definition.template or "")
        except TemplateSyntaxError as error:
            raise UsageError(f"the template, line {error.lineno}: {error.message}") from None


def _as_text(value: Any) -> Any:
    return "" if value is None else f"{value:f}" if isinstance(value, Decimal) else value


def _in_markup(value: Any) -> Any:
    return xml_characters(value) if type(value) is str else _as_text(value)


def _in_json(value: Any) -> Any:
    """Text is escaped for between quotes; the template writes those."""
    if isinstance(value, Markup | Undefined | Decimal):
        return value
    spelled = json.dumps(value, ensure_ascii=False, default=str)
    return spelled[1:-1] if isinstance(value, str) else spelled


def _in_csv(value: Any) -> Any:
    """A whole field."""
    if not isinstance(value, str | list | dict):
        return _as_text(value)
    text = heading_for_spreadsheet(str(value))
    return '"' + text.replace('"', '""') + '"' if any(each in text for each in '",;\t\r\n') else text

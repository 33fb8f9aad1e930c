"""What goes into a cycle, and in what form. Each cycle keeps its own, so that it can be issued again."""

import re
from functools import cached_property
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.stage.layout import Layout, parse_layout

Mode = Literal["changes", "net", "full"]
Format = Literal["csv", "tsv", "fixed"]

_READS_CHANGES = re.compile(r'\bchanges"?\s*\.', re.IGNORECASE)


class Settings(msgspec.Struct, frozen=True, dict=True):
    mode: Mode = "changes"
    format: Format = "csv"
    tables: tuple[str, ...] = ()  # none means all
    query: str | None = None
    query_name: str = "query"
    layout_text: str = ""
    tz: str = "UTC"
    spreadsheet: bool = False

    @cached_property
    def layout(self) -> Layout:
        return parse_layout(self.layout_text, "the layout")


def choose_settings(
    mode: Mode | None,
    format_: Format | None,
    tables: tuple[str, ...],
    query: str | None,
    query_name: str,
    layout_text: str,
    tz: str,
    spreadsheet: bool,
) -> Settings:
    """Fill in the mode and format that the rest implies, and refuse what doesn't go together."""
    layout = parse_layout(layout_text, "the layout")
    format_ = format_ or ("fixed" if layout.has_widths else "csv")
    reads_changes = query is None or bool(_READS_CHANGES.search(query))
    mode = mode or ("changes" if reads_changes else "full")
    if query is not None and not (query.strip() and query_name):
        raise UsageError("--query and --name can't be empty.")
    if query and tables:
        raise UsageError("name tables or give --query, not both.")
    if query and (mode == "changes") != reads_changes:
        raise UsageError(
            "a --query reads changes.TABLE in --mode changes, and in no other mode.",
            "For every change: --query 'select _op, id, total from changes.orders'\n"
            "For what has changed in the result of any query: --mode net",
        )
    if format_ == "fixed" and not layout_text:
        raise UsageError("--format fixed needs the fields' widths.", "Give them in a file: --layout FILE")
    if format_ == "fixed" and spreadsheet:
        raise UsageError("--spreadsheet is for csv and tsv.")
    try:
        ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"{tz!r} is not a time zone.", "Name one such as UTC or Europe/Oslo.") from None
    layout.check(format_ == "fixed")
    return Settings(mode, format_, tables, query, query_name, layout_text, tz, spreadsheet)

"""DuckDB's messages, made fit for users."""

import re
from collections.abc import Iterable

from rtdw_cli.warehouse.records import Table

_STORED_COLUMN = re.compile(r" when casting from source column (c\d+)$")
_LISTED_COLUMNS = 3


def reason_of(error: Exception) -> str:
    """Without the kind of error, or the SQL that DuckDB quotes."""
    return str(error).partition("\n")[0].partition("Error: ")[2]


def in_users_terms(message: str, tables: Iterable[Table]) -> str:
    """It may name a column as our files do, and each of the tables may have one stored under that name."""
    if not (stored := _STORED_COLUMN.search(message)):
        return message
    columns = [(table, column) for table in tables for column in table.live_columns]
    if any(column.label == stored[1] for _, column in columns):
        return message
    names = sorted(f"{table.label}.{column.label}" for table, column in columns if column.alias == stored[1])
    named = f" when casting {' or '.join(names)}" if 0 < len(names) <= _LISTED_COLUMNS else ""
    return message[: stored.start()] + named

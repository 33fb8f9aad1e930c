"""DuckDB's messages, which may name a column as our files do."""

import re
from collections.abc import Iterable

from rtdw_cli.warehouse.records import Table

_STORED_COLUMN = re.compile(r" when casting from source column (c\d+)$")
_LISTED_COLUMNS = 3


def in_users_terms(message: str, tables: Iterable[Table]) -> str:
    """Each of the tables may have a column that is stored under that name."""
    if not (stored := _STORED_COLUMN.search(message)):
        return message
    columns = [(table, column) for table in tables for column in table.live_columns]
    if any(column.label == stored[1] for _, column in columns):
        return message
    names = sorted(f"{table.label}.{column.label}" for table, column in columns if column.alias == stored[1])
    named = f" when casting {' or '.join(names)}" if 0 < len(names) <= _LISTED_COLUMNS else ""
    return message[: stored.start()] + named

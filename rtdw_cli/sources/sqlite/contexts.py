"""A template's condition and context as queries of their own, with `old` and `new` in temporary tables."""

import re
import sqlite3
from functools import cached_property

from rtdw_cli.sources.sqlite.cells import Value
from rtdw_cli.sources.sqlite.database import quote
from rtdw_cli.sources.sqlite.fetching import despite_bad_text
from rtdw_cli.sources.sqlite.replica import Change, insert
from rtdw_cli.sources.sqlite.tables import OWN_PREFIX, Table, column_types, describe
from rtdw_cli.sources.templates import Template

_NAME = r"""(?:"[^"]*")+|(?:`[^`]*`)+|\[[^]]*]|\w+"""
# Comments, strings and other names are matched only so as to be passed over.
_FIELD = re.compile(rf"--[^\n]*|/\*.*?\*/|'[^']*'|(old|new)\s*\.\s*(\*|{_NAME})|{_NAME}", re.I | re.S)


class Context:
    """Its methods raise sqlite3.Error if the template doesn't fit the database."""

    def __init__(self, connection: sqlite3.Connection, name: str, template: Template) -> None:
        self._connection, self._prefix = connection, f"{OWN_PREFIX}{name}_"
        self._table: Table = describe(connection, template.table)
        self._spelled: dict[str, str] = {}  # the column that each subquery stands for
        definitions = ", ".join(
            f"{quote(slot)} {self._table.columns.get(slot, '')}".removesuffix(" ANY")
            for slot in self._table.slots
        )
        for row in ("old", "new"):
            connection.execute(f"CREATE TEMP TABLE IF NOT EXISTS {self._prefix}{row} ({definitions})")
        self._condition = f"SELECT 1 WHERE ({self._bind(template.when)}\n)"
        self._query = self._bind(template.query)
        self.reads: set[str] = set()

    @cached_property
    def columns(self) -> list[tuple[str, str]]:
        """With their declared types. Asking also fills `reads`, with the tables' names in lower case."""
        connection = self._connection
        connection.set_authorizer(self._note_read)
        try:
            connection.execute(f"EXPLAIN {self._condition}").fetchall()
            connection.execute(f"EXPLAIN SELECT * FROM ({self._query}\n)").fetchall()
        finally:
            connection.set_authorizer(None)
        connection.execute(f"CREATE TEMP VIEW {self._prefix}view AS {self._query}")
        # SQLite tells two columns of one name apart by a suffix.
        return [
            (self._spelled.get(column, re.sub(r":\d+$", "", column)), declared)
            for column, declared in column_types(connection, f"{self._prefix}view").items()
        ]

    def rows(self, change: Change) -> list[tuple[Value, ...]] | None:
        """The event's rows, or None if the condition does not hold."""
        run = self._connection.execute
        for row, image in (("old", change.old), ("new", change.new)):
            run(f"DELETE FROM {self._prefix}{row}")
            if image:
                insert(self._connection, f"{self._prefix}{row}", image)
        if not run(self._condition).fetchall():
            return None
        return despite_bad_text(self._connection, lambda: run(self._query).fetchall())

    def _bind(self, sql: str) -> str:
        def field(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0]
            names = self._table.columns if match[2] == "*" else [match[2].strip('"`[]')]
            row = match[1].lower()
            found = {f"(SELECT {row}.{quote(name)} FROM {self._prefix}{row} {row})": name for name in names}
            self._spelled |= found
            return ", ".join(found)

        return _FIELD.sub(field, sql)

    def _note_read(self, action: int, table: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ and table:
            self.reads.add(table.lower())
        return sqlite3.SQLITE_OK

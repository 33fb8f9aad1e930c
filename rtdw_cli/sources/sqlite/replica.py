"""A private copy of the database, which the log can wind to any of its entries."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rtdw_cli.faults import fault_point
from rtdw_cli.sources.sqlite import changelog
from rtdw_cli.sources.sqlite.cells import Value
from rtdw_cli.sources.sqlite.changelog import CONFLICT, KINDS, LOG
from rtdw_cli.sources.sqlite.database import Database, quote
from rtdw_cli.sources.sqlite.fetching import despite_bad_text
from rtdw_cli.sources.sqlite.tables import Table
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE

Row = dict[str, Value]
Layouts = dict[int, tuple[Table, Sequence[str]]]  # by trigger number: the table, and what its slots hold

_SPAN = 2_000  # entries read under one lock


class Change(NamedTuple):
    id: int
    table: Table
    what: int
    old: Row | None
    new: Row | None


class Replica:
    """Only the tables in `layouts` are wound. It is a temporary file with no name."""

    def __init__(self, database: Database, layouts: Layouts, at: int) -> None:
        self.connection = sqlite3.connect("", isolation_level=None)
        self.layouts, self._at = layouts, at
        with database.frozen() as view:
            fault_point("write")
            view.backup(self.connection)
        run = self.connection.execute
        run("PRAGMA ignore_check_constraints = ON")
        run("BEGIN")  # never committed, which spares the disk
        for (name,) in run("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
            run(f"DROP TRIGGER {quote(name)}")
        self._writable = {
            table.name: {name for (name,) in run("SELECT name FROM pragma_table_info(?)", [table.name])}
            | set(table.identity)
            for table, _ in layouts.values()
        }
        end = changelog.end(self.connection)
        for start in reversed(range(at, end.id if end else at, _SPAN)):
            for change in reversed(read_changes(self.connection, layouts, start, start + _SPAN)):
                self._replace(change.table, change.new, change.old)

    def wind(self, database: Database, last: int) -> Iterator[Change]:
        """Move on to an entry. Each change is given when the copy is as that change left the database."""
        for start in range(self._at, last, _SPAN):
            with database.reading() as view:
                changes = read_changes(view, self.layouts, start, min(start + _SPAN, last))
            for change in changes:
                if change.what != CONFLICT:  # if the row was evicted, the next REPLACE here evicts it too
                    self._replace(change.table, change.old, change.new)
                    yield change
        self._at = last

    def _replace(self, table: Table, old: Row | None, new: Row | None) -> None:
        if old:
            same = " AND ".join(f"{quote(name)} = ?" for name in table.identity)
            identity = [old[name] for name in table.identity]
            self.connection.execute(f"DELETE FROM {quote(table.name)} WHERE {same}", identity)
        if new:
            written = {name: each for name, each in new.items() if name in self._writable[table.name]}
            insert(self.connection, quote(table.name), written)


def insert(connection: sqlite3.Connection, target: str, row: Row) -> None:
    names, marks = ", ".join(map(quote, row)), ", ".join("?" * len(row))
    connection.execute(f"REPLACE INTO {target} ({names}) VALUES ({marks})", list(row.values()))


def read_changes(view: sqlite3.Connection, layouts: Layouts, after: int, last: int) -> list[Change]:
    numbers = ",".join(map(str, layouts))
    query = f"SELECT * FROM {LOG} WHERE id > ? AND id <= ? AND abs(kind) / {KINDS} IN ({numbers})"
    changes = []
    for id_, kind, _, *images in despite_bad_text(
        view, lambda: view.execute(query, [after, last]).fetchall()
    ):
        number, what = divmod(abs(kind), KINDS)
        table, slots = layouts[number]
        first, second = (dict(zip(slots, images[start::2], strict=False)) for start in (0, 1))
        old, new = {INSERT: (None, first), UPDATE: (second, first), DELETE: (first, None)}.get(
            what, (first, None)
        )
        changes.append(Change(id_, table, what, old, new))
    return changes

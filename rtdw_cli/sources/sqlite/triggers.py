"""The triggers. They only copy raw values, so they can neither fail a write nor round one."""

import re
import sqlite3
from collections.abc import Iterable
from dataclasses import replace

from rtdw_cli.errors import Failure
from rtdw_cli.sources.sqlite import changelog
from rtdw_cli.sources.sqlite.changelog import CONFLICT, KINDS, LOG, MAX_SLOTS, NOW
from rtdw_cli.sources.sqlite.database import quote
from rtdw_cli.sources.sqlite.tables import OWN_PREFIX, Table, Term, UniqueIndex
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE

_OWN_NAME = re.compile(rf"{OWN_PREFIX}(\d+)_\w+")
_HIT = f"{OWN_PREFIX}hit"


def installed_numbers(view: sqlite3.Connection, tables: list[Table]) -> list[int | None]:
    found = _triggers_by_table(view) if changelog.exists(view) else {}
    return [_installed_number(table, found.get(_folded(table.name), [])) for table in tables]


def _installed_number(table: Table, found: list[tuple[str, str]]) -> int | None:
    """The number under which a table's changes are logged, if its triggers are as they should be.

    They must also be its newest, which fire first. Otherwise a trigger of the application that
    changes the row again would have its change logged before the one that caused it.
    """
    if not found or not (own := _OWN_NAME.fullmatch(found[-1][0])):
        return None
    expected = _statements(table, int(own[1]))
    own_count = sum(bool(_OWN_NAME.fullmatch(name)) for name, _ in found)
    newest = [sql for _, sql in found[-own_count:]]
    return int(own[1]) if newest in (expected, expected + key_statements(table, int(own[1]))) else None


def check_width(table: Table) -> None:
    if len(table.slots) > MAX_SLOTS:
        most = MAX_SLOTS - (len(table.slots) - len(table.columns))  # a rowid takes a slot too
        raise Failure(
            f"{table.name} has {len(table.columns):,} columns; capture takes at most {most}.",
            f"Add --exclude {table.name}",
        )


def install(connection: sqlite3.Connection, tables: list[Table]) -> None:
    """Give each table new triggers under a new number, which tells every reader to copy it again."""
    if not changelog.exists(connection):
        remove_all(connection)  # any that are left would write past the columns of a new log
    changelog.make_room(connection, max((len(table.slots) for table in tables), default=0))
    found = _triggers_by_table(connection)
    for table in tables:
        names, number = [name for name, _ in found.get(_folded(table.name), [])], changelog.mark(connection)
        _remove(connection, names)
        had_keys = any(name.startswith(OWN_PREFIX) and name.endswith("_key") for name in names)
        for statement in _statements(table, number) + (key_statements(table, number) if had_keys else []):
            connection.execute(statement)


def remove_all(connection: sqlite3.Connection) -> None:
    found = connection.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall()
    _remove(connection, [name for (name,) in found])


def _remove(connection: sqlite3.Connection, names: Iterable[str]) -> None:
    for name in filter(_OWN_NAME.fullmatch, names):
        connection.execute(f"DROP TRIGGER {quote(name)}")


def _triggers_by_table(view: sqlite3.Connection) -> dict[bytes, list[tuple[str, str]]]:
    """Their names and SQL, oldest first. They are read at once, since sqlite_master has no index."""
    found: dict[bytes, list[tuple[str, str]]] = {}
    listing = "SELECT tbl_name, name, sql FROM sqlite_master WHERE type = 'trigger' ORDER BY rowid"
    for table, name, sql in view.execute(listing):
        found.setdefault(_folded(table), []).append((name, sql))
    return found


def _folded(name: str) -> bytes:
    """SQLite ignores the case of ASCII letters only."""
    return name.encode().lower()


def key_statements(table: Table, number: int) -> list[str]:
    """Triggers that note a row before a REPLACE overwrites it under its own INTEGER PRIMARY KEY.

    Only templates need that row, to wind the table back. The kind is negative, so all else passes it over.
    """
    if any(tuple(term.column for term in index.terms) == table.identity for index in table.unique):
        return []
    key = UniqueIndex(tuple(Term(quote(name), "BINARY", name) for name in table.identity))
    bodies = _conflict_bodies(replace(table, unique=(key,)), -(number * KINDS + CONFLICT))
    return _creations(table, number, bodies, "_key")


def _statements(table: Table, number: int) -> list[str]:
    def log(what: int, images: str, rows: str) -> str:
        return _log(table, number * KINDS + what, images, rows)

    new, old = (", ".join(_value(table, row, name) for name in table.slots) for row in ("new", "old"))
    bodies = {
        "AFTER INSERT": log(INSERT, "a", new),
        "AFTER UPDATE": log(UPDATE, "ab", f"{new}, {old}"),
        "AFTER DELETE": log(DELETE, "a", old),
    }
    if table.unique:
        bodies |= _conflict_bodies(table, number * KINDS + CONFLICT)
    return _creations(table, number, bodies)


def _log(table: Table, kind: int, images: str, rows: str) -> str:
    columns = ", ".join(f"{image}{slot}" for image in images for slot in range(len(table.slots)))
    return f"INSERT INTO {LOG} (kind, at, {columns}) SELECT {kind}, {NOW}, {rows}"


def _conflict_bodies(table: Table, kind: int) -> dict[str, str]:
    itself = f"({_identity(table, _HIT)}) = ({_identity(table, 'old')})"
    return {
        "BEFORE INSERT": _log(table, kind, "a", _conflicting_rows(table)),
        "BEFORE UPDATE": _log(table, kind, "a", f"{_conflicting_rows(table)} AND NOT {itself}"),
    }


def _creations(table: Table, number: int, bodies: dict[str, str], suffix: str = "") -> list[str]:
    return [
        f"CREATE TRIGGER {OWN_PREFIX}{number}_{event.lower().replace(' ', '_')}{suffix} {event}"
        f" ON {quote(table.name)} BEGIN {body}; END"
        for event, body in bodies.items()
    ]


def _value(table: Table, row: str, column: str) -> str:
    """A column of the old or new row.

    SQLite refuses to drop a column that a trigger needs. So the name has a NULL to fall back on,
    one query further out, and the application's migration goes through.
    """
    if column in table.identity:
        return f"{row}.{quote(column)}"
    return f"(SELECT (SELECT {row}.{quote(column)}) FROM (SELECT NULL AS {quote(column)}) AS {row})"


def _identity(table: Table, row: str) -> str:
    return ", ".join(f"{row}.{quote(name)}" for name in table.identity)


def _conflicting_rows(table: Table) -> str:
    """The rest of a SELECT for the rows that a unique index could not hold beside the new one."""
    alias = quote(table.name if table.name.lower() not in ("new", "old") else "live")
    source, hit = f"{quote(table.name)} AS {alias}", _identity(table, _HIT)
    values = ", ".join(
        f"(SELECT {quote(name)} FROM {source} WHERE ({_identity(table, alias)}) = ({hit}))"
        for name in table.slots
    )
    fallbacks = ", ".join(f"NULL AS {quote(name)}" for name in table.columns)
    conflicts = " OR ".join(
        f"({hit}) = (SELECT {_identity(table, alias)} FROM {source} WHERE {_collides(table, index)})"
        for index in table.unique
    )
    return f"{values} FROM (SELECT {fallbacks}) CROSS JOIN {quote(table.name)} AS {_HIT} WHERE ({conflicts})"


def _collides(table: Table, index: UniqueIndex) -> str:
    equal = [
        f"({term.sql}) = {_of_new(table, term, index.condition)} COLLATE {quote(term.collation)}"
        for term in index.terms
    ]
    return " AND ".join([*equal, f"({index.condition})"] if index.condition else equal)


def _of_new(table: Table, term: Term, condition: str | None) -> str:
    """A term's value for the new row. An expression may fail on rows that a partial index leaves out."""
    if term.column is not None:
        return _value(table, "new", term.column)
    row = ", ".join(f"{_value(table, 'new', name)} AS {quote(name)}" for name in table.columns)
    return f"(SELECT {term.sql} FROM (SELECT {row}) AS {quote(table.name)} WHERE {condition or 1})"

"""The log table that the triggers fill, and positions in it.

An entry has a `kind`, which is its table's number times four plus what happened, and raw copies of
the row: in a0, a1, ... and, for an update, as it was before in b0, b1, ...
"""

import sqlite3
from typing import NamedTuple

from rtdw_cli.sources.sqlite.database import quote
from rtdw_cli.sources.sqlite.tables import OWN_PREFIX, Table, column_types
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE

LOG = f"{OWN_PREFIX}changes"
CONFLICT = 3  # beside the stream's three operations: a row that is in the way of the one being written
KINDS = 4
MARK = -1  # the kind of an entry that is about no row
MAX_SLOTS = 998  # twice this fits SQLite's 2,000 columns
NOW = "julianday('now')"
_UNIX_EPOCH_DAY = 2440587.5


class Position(NamedTuple):
    """An entry. Its time tells it from one with the same id in a restored or different database."""

    id: int
    milliseconds: int

    def __str__(self) -> str:
        return f"{self.id}-{self.milliseconds}"

    @classmethod
    def parse(cls, text: str | None) -> "Position | None":
        number, _, milliseconds = (text or "").partition("-")
        return (
            cls(int(number), int(milliseconds)) if number.isdecimal() and milliseconds.isdecimal() else None
        )


def exists(view: sqlite3.Connection, table: str = LOG) -> bool:
    return bool(view.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall())


def make_room(connection: sqlite3.Connection, slots: int) -> None:
    """Create the log, or widen it. Its columns have no type, so that they convert nothing."""
    connection.execute(f"CREATE TABLE IF NOT EXISTS {LOG} (id INTEGER PRIMARY KEY AUTOINCREMENT, kind, at)")
    for slot in range(len(_value_columns(connection)) // 2, slots):
        connection.execute(f"ALTER TABLE {LOG} ADD COLUMN a{slot}")
        connection.execute(f"ALTER TABLE {LOG} ADD COLUMN b{slot}")


def mark(connection: sqlite3.Connection) -> int:
    """Add an entry, for a number that this log has never given before."""
    return connection.execute(f"INSERT INTO {LOG} (kind, at) VALUES ({MARK}, {NOW})").lastrowid or 0


def end(view: sqlite3.Connection) -> Position | None:
    return _position(view, f"(SELECT max(id) FROM {LOG})")


def holds(view: sqlite3.Connection, position: Position | None) -> bool:
    """Whether the log goes on from a position. Pruning spares the entry at the position, to show that."""
    return position is not None and _position(view, str(position.id)) == position


def first_id(view: sqlite3.Connection) -> int:
    return int(view.execute(f"SELECT coalesce(min(id), 0) FROM {LOG}").fetchall()[0][0])


def delete_before(connection: sqlite3.Connection, kept: int) -> None:
    connection.execute(f"DELETE FROM {LOG} WHERE id < ?", [kept])
    blanks = "".join(f", {column} = NULL" for column in _value_columns(connection))
    connection.execute(f"UPDATE {LOG} SET kind = {MARK}{blanks} WHERE id = ?", [kept])


def numbers_with_conflicts(view: sqlite3.Connection, after: int) -> set[int]:
    query = f"SELECT DISTINCT kind / {KINDS} FROM {LOG} WHERE id > ? AND kind % {KINDS} = {CONFLICT}"
    return {number for (number,) in view.execute(query, [after])}


def evictions(view: sqlite3.Connection, table: Table, number: int, after: int) -> list[int]:
    """The ids of the conflicts that ended with the row being replaced, for which no trigger fires.

    A row survived its conflict if the next thing heard of it is that it was there to be changed,
    or, with nothing more heard, if it is in the table now.
    """
    base = number * KINDS
    places = [table.slots.index(name) for name in table.identity]
    new, old = (", ".join(f"{image}{place}" for place in places) for image in "ab")
    still_there = " AND ".join(
        f"{quote(name)} = heard.a{place} AND {quote(name)} = heard.a{place} COLLATE BINARY"
        for name, place in zip(table.identity, places, strict=True)
    )
    query = f"""
        WITH {OWN_PREFIX}conflicts AS MATERIALIZED (
            SELECT {new} FROM {LOG} WHERE id > :after AND kind = {base + CONFLICT}
        )
        SELECT id FROM (
            SELECT *, lead(what) OVER (PARTITION BY {new} ORDER BY id, what DESC) AS next FROM (
                SELECT id, iif(kind = {base + UPDATE}, {INSERT}, kind - {base}) AS what, {new} FROM {LOG}
                WHERE id > :after AND kind BETWEEN {base} AND {base + CONFLICT}
                    AND ({new}) IN {OWN_PREFIX}conflicts
                UNION ALL
                SELECT id, {DELETE}, {old} FROM {LOG}
                WHERE id > :after AND kind = {base + UPDATE} AND ({old}) IN {OWN_PREFIX}conflicts
            )
        ) AS heard
        WHERE what = {CONFLICT} AND coalesce(
            next = {INSERT}, NOT EXISTS (SELECT 1 FROM {quote(table.name)} AS live WHERE {still_there})
        )"""
    return [entry for (entry,) in view.execute(query, {"after": after})]


def _position(view: sqlite3.Connection, id_: str) -> Position | None:
    found = exists(view) and view.execute(f"SELECT id, at FROM {LOG} WHERE id = {id_}").fetchall()
    return Position(found[0][0], round((found[0][1] - _UNIX_EPOCH_DAY) * 86_400_000)) if found else None


def _value_columns(view: sqlite3.Connection) -> list[str]:
    return list(column_types(view, LOG))[3:]

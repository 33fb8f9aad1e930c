"""The log table that the triggers fill, and positions in it.

An entry has a `kind`, which is its table's number times four plus what happened, and raw copies of
the row: in a0, a1, ... and, for an update, as it was before in b0, b1, ...
"""

import sqlite3
from typing import NamedTuple

from rtdw_cli.sources.sqlite.tables import OWN_PREFIX, column_types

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


def _position(view: sqlite3.Connection, id_: str) -> Position | None:
    found = exists(view) and view.execute(f"SELECT id, at FROM {LOG} WHERE id = {id_}").fetchall()
    return Position(found[0][0], round((found[0][1] - _UNIX_EPOCH_DAY) * 86_400_000)) if found else None


def _value_columns(view: sqlite3.Connection) -> list[str]:
    return list(column_types(view, LOG))[3:]

"""The application's tables, as SQLite describes them."""

import re
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rtdw_cli.errors import Failure
from rtdw_cli.sources.sqlite.database import quote

OWN_PREFIX = "_rtdw_"
_ROWID_NAMES = ("rowid", "_rowid_", "oid")
_TOKEN = re.compile(r"""--[^\n]*|/\*.*?(?:\*/|$)|'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]|\w+|.""", re.DOTALL)


class Term(NamedTuple):
    """One part of a unique index."""

    sql: str
    collation: str
    column: str | None  # None for an expression


class UniqueIndex(NamedTuple):
    terms: tuple[Term, ...]
    condition: str | None = None  # of a partial index


class ForeignKey(NamedTuple):
    columns: tuple[str, ...]
    table: str
    to: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, str]  # with their declared types
    key: tuple[str, ...]
    identity: tuple[str, ...]  # what tells rows apart for certain: the rowid, where there is one
    unique: tuple[UniqueIndex, ...]  # through which a REPLACE can evict a row
    references: tuple[ForeignKey, ...]

    @property
    def slots(self) -> list[str]:
        """What the triggers copy of a row."""
        return list(dict.fromkeys([*self.columns, *self.identity]))


def table_names(view: sqlite3.Connection, kind: str = "table") -> list[str]:
    """The names of ordinary tables, or of another kind, in the order they were created."""
    listed = {name for _, name, found, *_ in view.execute("PRAGMA main.table_list") if found == kind}
    return [
        name
        for (name,) in view.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid")
        if name in listed and not name.startswith(("sqlite_", OWN_PREFIX))
    ]


def column_types(view: sqlite3.Connection, table: str) -> dict[str, str]:
    return dict(view.execute("SELECT name, type FROM pragma_table_xinfo(?)", [table]))


def describe(view: sqlite3.Connection, name: str) -> Table:
    columns = column_types(view, name)
    key = tuple(
        column
        for (column,) in view.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", [name])
    )
    indexes = view.execute(
        'SELECT name, origin, partial FROM pragma_index_list(?) WHERE "unique" ORDER BY name', [name]
    ).fetchall()
    unique = [_unique_index(view, index, is_partial) for index, _, is_partial in indexes]
    [(without_rowid,)] = view.execute("SELECT wr FROM pragma_table_list(?) WHERE schema = 'main'", [name])
    identity = key
    if not without_rowid and (not key or any(origin == "pk" for _, origin, _ in indexes)):
        rowid = _rowid_name(name, columns)
        identity = (rowid,)
        unique.append(UniqueIndex((Term(rowid, "BINARY", rowid),)))
    return Table(name, columns, key, identity, tuple(unique), tuple(_references(view, name)))


def _rowid_name(table: str, columns: dict[str, str]) -> str:
    taken = {column.lower() for column in columns}
    for name in _ROWID_NAMES:
        if name not in taken:
            return name
    raise Failure(f"the columns of {table} hide its rowid under all three names.", f"Add --exclude {table}")


def _references(view: sqlite3.Connection, table: str) -> Iterator[ForeignKey]:
    """Foreign keys, with names in the case that their tables have them in, which REFERENCES need not use."""
    parts: dict[tuple[int, str], list[tuple[str, str | None]]] = {}
    for number, parent, column, to in view.execute(
        """SELECT link.id, parent.name, link."from",
               (SELECT name FROM pragma_table_xinfo(parent.name) WHERE name = link."to" COLLATE NOCASE)
           FROM pragma_foreign_key_list(?) AS link
           JOIN sqlite_master AS parent ON parent.type = 'table' AND parent.name = link."table" COLLATE NOCASE
           ORDER BY link.id DESC, link.seq""",
        [table],
    ):
        parts.setdefault((number, parent), []).append((column, to))
    for (_, parent), pairs in parts.items():
        yield ForeignKey(tuple(column for column, _ in pairs), parent, tuple(to for _, to in pairs if to))


def _unique_index(view: sqlite3.Connection, index: str, is_partial: bool) -> UniqueIndex:
    parts = view.execute("SELECT name, coll FROM pragma_index_xinfo(?) WHERE key", [index]).fetchall()
    sql = ""
    if is_partial or any(column is None for column, _ in parts):  # finding it reads the whole schema
        [(sql,)] = view.execute("SELECT sql FROM sqlite_master WHERE type = 'index' AND name = ?", [index])
    expressions, condition = _split_index(sql)
    terms = (
        Term(expressions[place] if column is None else quote(column), collation, column)
        for place, (column, collation) in enumerate(parts)
    )
    return UniqueIndex(tuple(terms), condition)


def _split_index(sql: str) -> tuple[list[str], str | None]:
    """The terms and the WHERE clause of a CREATE INDEX, which no pragma gives."""
    tokens = (" " if token.startswith(("--", "/*")) else token for token in _TOKEN.findall(sql))
    terms, depth = [""], 0
    for token in tokens:
        depth -= token == ")"
        if token == ")" and not depth:
            break
        if token == "," and depth == 1:
            terms.append("")
        elif depth:
            terms[-1] += token
        depth += token == "("
    condition = "".join(tokens).strip()[len("WHERE") :]
    return [re.sub(r"(?i)\b(asc|desc)\s*$", "", term) for term in terms], condition or None

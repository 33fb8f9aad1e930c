"""The database's tables as they are now."""

import re
from collections import defaultdict
from typing import NamedTuple

import pymysql

from rtdw_cli.sources.mysql.columns import stream_type
from rtdw_cli.sources.mysql.server import Connection, code_of, quoted
from rtdw_cli.sources.mysql.tables import Cascade, Column, Name, Table
from rtdw_cli.sources.selection import Selection
from rtdw_cli.sources.source import Problem
from rtdw_cli.stream.events import ForeignKey
from rtdw_cli.stream.shape import escape

_TABLES = """
    SELECT table_name, table_type, engine, table_rows FROM information_schema.tables
    WHERE table_schema = {} AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') ORDER BY 1
"""
_COLUMNS = """
    SELECT table_name, column_name, ordinal_position, lower(data_type), column_type, numeric_precision,
        numeric_scale, character_set_name, collation_name, column_key
    FROM information_schema.columns WHERE table_schema = {} ORDER BY ordinal_position
"""
_NAME = r"`(?:[^`]|``)+`"
_NAMES = rf"(?:{_NAME}|[ ,])+"
_ACTION = "(RESTRICT|CASCADE|SET NULL|NO ACTION|SET DEFAULT)"
_FOREIGN_KEY = re.compile(
    rf"^  CONSTRAINT {_NAME} FOREIGN KEY \(({_NAMES})\) REFERENCES ({_NAME}(?:\.{_NAME})?) \(({_NAMES})\)"
    rf"(?: ON DELETE {_ACTION})?(?: ON UPDATE {_ACTION})?",
    re.MULTILINE,
)
_PRIMARY_KEY = re.compile(rf"^  PRIMARY KEY \(((?:{_NAME}|\(\d+\)|[^`)])+)\)", re.MULTILINE)
_JSON_CHECK = re.compile(rf"CHECK \(json_valid\(({_NAME})\)\)")  # which is all that JSON is in MariaDB
_DENIED, _GONE = (1142, 1143), (1049, 1146)


class _Link(NamedTuple):
    """A foreign key."""

    columns: tuple[str, ...]
    parent: Name
    to: tuple[str, ...]
    on_delete: str
    on_update: str


class _Described(NamedTuple):
    name: str
    ordinal: int
    kind: str
    declared: str
    precision: int | None
    scale: int | None
    charset: str | None
    collation: str | None
    key: str


class Survey:
    def __init__(self, db: Connection, database: str, selection: Selection) -> None:
        self._db, self._database, self._selection = db, database, selection
        self._columns: dict[str, dict[str, list[_Described]]] = {}
        self._definitions: dict[Name, str] = {}
        self.tables: dict[str, Table] = {}
        self.obstacles: list[Problem] = []  # of the selected tables that can't be captured
        self.estimates: dict[str, int] = {}  # of the rows of every table, selected or not
        # From 9.6, MySQL logs what a foreign key does.
        self._logs_cascades = (
            db.variables("innodb_native_foreign_keys").get("innodb_native_foreign_keys") == "OFF"
        )
        for name, kind, engine, rows in db.rows(_TABLES.format(db.literal(database))):
            self.estimates[name] = rows or 0
            if selection.has_table(name) and self._columns_of((database, name)):
                self._add(name, kind, engine)

    def verify_selection(self) -> None:
        self._selection.verify(
            {
                name: [each.name for each in self._columns_of((self._database, name))]
                for name in self.estimates
            }
        )

    def _add(self, name: str, kind: str, engine: str) -> None:
        own = self._database, name
        described, definition, sql_name = self._columns_of(own), self._definition(own), quoted(*own)
        primary = _PRIMARY_KEY.search(definition)
        key = _names(primary[1]) if primary else tuple(each.name for each in described if each.key == "PRI")
        selected = self._selection.columns_of(name, [each.name for each in described], key)
        json = {_names(found)[0] for found in _JSON_CHECK.findall(definition)}
        columns = tuple(_column(each, each.name in json) for each in described if each.name in selected)
        obstacle = None
        if not definition:
            obstacle = "may not be read by this user", f"GRANT SELECT ON {sql_name} TO ..."
        elif kind == "SYSTEM VERSIONED":
            obstacle = "is system-versioned", f"ALTER TABLE {sql_name} DROP SYSTEM VERSIONING"
        elif engine != "InnoDB" and not (key and engine in ("MyISAM", "Aria")):
            obstacle = (
                f"is stored by {engine}, which has no snapshots",
                f"ALTER TABLE {sql_name} ENGINE=InnoDB",
            )
        elif unread := next((column for column in columns if not column.type), None):
            obstacle = (
                f"has the column {unread.name}, whose type {unread.declared} can't be read from the log",
                f"ALTER TABLE {sql_name} MODIFY {quoted(unread.name)} ...",
            )
        if obstacle:
            remedy = f"Leave it out with --exclude, or run:\n  {obstacle[1]};"
            self.obstacles.append(Problem(f"{name} {obstacle[0]}.", remedy))
        elif columns:
            references = tuple(
                ForeignKey(tuple(map(escape, link.columns)), link.parent[1], tuple(map(escape, link.to)))
                for link in self._links(own)
                if link.parent[0] == self._database
                and self._selection.has_table(link.parent[1])
                and set(link.columns) <= set(selected)
            )
            self.tables[name] = Table(
                *own, columns, described[-1].ordinal, key, references, self._cascades(own)
            )

    def _cascades(self, table: Name) -> tuple[Cascade, ...]:
        """Every change that reaches a table through foreign keys, however many."""
        # A change is to a column of a table or, with None, deletes its row.
        causes: set[tuple[Name, str | None]] = set()
        effects = [(table, None), *((table, each.name.lower()) for each in self._columns_of(table))]
        while effects and not self._logs_cascades:
            child, column = effects.pop()
            for link in self._links(child):
                is_linked = any(column == each.lower() for each in link.columns)
                found: set[tuple[Name, str | None]] = set()
                if (link.on_delete == "SET NULL" and is_linked) or (
                    link.on_delete == "CASCADE" and not column
                ):
                    found.add((link.parent, None))
                if link.on_update in ("CASCADE", "SET NULL") and is_linked:
                    found.update((link.parent, each.lower()) for each in link.to)
                effects += found - causes
                causes |= found
        return tuple(
            Cascade(
                parent,
                (parent, None) in causes,
                tuple(
                    each.ordinal - 1
                    for each in self._columns_of(parent)
                    if (parent, each.name.lower()) in causes
                ),
            )
            for parent in sorted({parent for parent, _ in causes})
        )

    def _links(self, table: Name) -> list[_Link]:
        links = []
        for columns, parent, to, *actions in _FOREIGN_KEY.findall(self._definition(table)):
            *_, database, name = table[0], *_names(parent)
            links.append(_Link(_names(columns), (database, name), _names(to), *actions))
        return links

    def _definition(self, table: Name) -> str:
        """Empty if it can't be seen. MariaDB shows foreign keys nowhere else to a user who may only read."""
        if table not in self._definitions:
            try:
                self._definitions[table] = _text(self._db.rows(f"SHOW CREATE TABLE {quoted(*table)}")[0][1])
            except pymysql.Error as error:
                if code_of(error) not in (*_DENIED, *_GONE):
                    raise
                self._definitions[table] = ""
        return self._definitions[table]

    def _columns_of(self, table: Name) -> list[_Described]:
        database, name = table
        if database not in self._columns:
            self._columns[database] = defaultdict(list)
            for owner, *column in self._db.rows(_COLUMNS.format(self._db.literal(database))):
                self._columns[database][owner].append(_Described(*column))
        return self._columns[database][name]


def _column(found: _Described, is_json: bool) -> Column:
    kind, declared = _text(found.kind), _text(found.declared)
    type_ = stream_type(kind, declared, found.precision, found.scale) or ""
    if is_json and found.charset and kind.endswith("text"):
        type_ = "json"
    return Column(found.name, found.ordinal - 1, kind, declared, type_, found.charset, found.collation)


def _names(listed: str) -> tuple[str, ...]:
    return tuple(name[1:-1].replace("``", "`") for name in re.findall(_NAME, listed))


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value

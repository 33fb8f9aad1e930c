"""Polling PostgreSQL, which takes only the right to SELECT."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property, partial

import pyarrow as pa
from msgspec.structs import replace

from rtdw_cli.sources.polling.view import Block, Key, Pause, Reading, View
from rtdw_cli.sources.postgres.catalog import Relation
from rtdw_cli.sources.postgres.columns import widen_and_spell
from rtdw_cli.sources.postgres.copying import Texts, copy_out
from rtdw_cli.sources.postgres.server import Connection, Server, explained, value
from rtdw_cli.sources.postgres.snapshot import Snapshot, is_intact
from rtdw_cli.sources.postgres.survey import Survey, compare_key, quoted
from rtdw_cli.sources.postgres.tables import Copied, Table
from rtdw_cli.sources.selection import Selection
from rtdw_cli.sources.source import Problem
from rtdw_cli.stream.events import Schema
from rtdw_cli.stream.shape import escape

_OPEN_SECONDS = """
    SELECT coalesce(extract(epoch FROM clock_timestamp() - min(xact_start)), 0)::float8 FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend'
"""
_MIGRATION_SECONDS = 0.1
_CHECKSUM = ""  # a name that no column can have


class Database:
    def __init__(self, address: str) -> None:
        self._server = Server(address)

    @cached_property
    def name(self) -> str:
        with explained(), self._server.connect() as db:
            return db.info.dbname

    @contextmanager
    def view(self, selection: Selection, pause: Pause) -> Iterator[View]:
        with explained(), self._server.connect() as db, self._server.connect() as outside:
            while True:
                open_seconds = value(db, _OPEN_SECONDS)
                db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
                snapshot, survey = Snapshot(db, 0), _Survey(db, selection, "")
                survey.verify_selection()
                tables = survey.tables.values()
                if snapshot.lock(tables) and is_intact(tables, _Survey(outside, selection, "")):
                    break
                db.execute("ROLLBACK")
                pause(_MIGRATION_SECONDS, ())
            readings: dict[str, Reading] = {
                table.name: _Reading(db, table, survey.key_casts(table), pause) for table in tables
            }
            yield View(snapshot.microseconds, readings, list(survey.obstacles.values()), open_seconds)


class _Survey(Survey):
    """Nothing is published, so a table needs neither a replica identity nor to be ours."""

    def _obstacle(self, relation: Relation) -> Problem | None:
        found = self._access_obstacle(replace(relation, is_owned=True))
        return found and Problem(f"{relation.stream_name} {found.message}", found.remedy)


class _Reading:
    def __init__(self, db: Connection, table: Table, casts: dict[str, str], pause: Pause) -> None:
        self._db, self._table, self._casts, self._pause = db, table, casts, pause
        self._names = [each.name for each in table.selected]
        self._listed = ", ".join(map(quoted, self._names))
        self._checksum = f"hashtextextended(ROW({self._listed})::text, 0)"
        # A rewrite, or TRUNCATE, gives it a new file.
        self.definition = repr((table.oid, table.columns, casts, table.references, table.storage))
        self.columns = {column.name: column.type for column in table.selected}

    @property
    def schema(self) -> Schema:
        return self._table.schema

    def widen(self, types: Mapping[str, str]) -> None:
        for column in self._table.selected:
            if (type_ := types.get(escape(column.name), column.type)) != column.type:
                self._table = self._table.widen(column.name, type_)

    def blocks(self, column: str | None, since: datetime | None, upto: Key = ()) -> Iterator[pa.Table]:
        query = f"SELECT {self._listed} {self._rows('<=', upto)}"
        if column and since:
            query += f" AND ({quoted(column)} >= '{since}' OR {quoted(column)} IS NULL)"
        return map(self._spelled, self._copy(query, self._names))

    def extract(self, after: Key) -> Iterator[Block]:
        query = f"SELECT {self._listed}, {self._checksum} {self._rows('>', after)}"
        if self._table.key:
            self._db.execute(
                "SET LOCAL enable_sort = off"
            )  # a sort would copy the table to the server's disk
            query += f" ORDER BY {', '.join(map(quoted, self._table.key))}"
        for texts in self._copy(query, [*self._names, _CHECKSUM]):
            yield Block(self._spelled(texts), texts[_CHECKSUM].cast(pa.int64()), partial(self._key, texts))

    def checksum(self, upto: Key) -> int:
        return int(value(self._db, f"SELECT coalesce(sum({self._checksum}), 0) {self._rows('<=', upto)}"))

    def newest(self, column: str) -> datetime | None:
        name = quoted(column)
        query = (
            f"SELECT max({name})::timestamp FROM {self._table.sql_target} WHERE {name} BETWEEN '1970-01-01'"
        )
        newest: datetime | None = value(self._db, f"{query} AND now()::{self.columns[column]}")
        return newest

    def _rows(self, operator: str, key: Key) -> str:
        condition = compare_key(operator, Copied(self._casts, key)) if key else "true"
        return f"FROM {self._table.sql_target} WHERE {condition}"

    def _copy(self, query: str, names: list[str]) -> Iterator[Texts]:
        return copy_out(self._db, query, names, self._pause)  # type: ignore[arg-type]

    def _key(self, texts: Texts, row: int) -> Key:
        return tuple(texts[name][row].as_py() for name in self._table.key)

    def _spelled(self, texts: Texts) -> pa.Table:
        self._table, values = widen_and_spell(self._table, texts)
        return values

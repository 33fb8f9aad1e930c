"""Polling MySQL and MariaDB, which takes only the right to SELECT."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import partial

import pyarrow as pa

from rtdw_cli.sources.mysql.columns import Outgrown, spell
from rtdw_cli.sources.mysql.copied import can_resume, copied_up_to, in_key_order, not_copied
from rtdw_cli.sources.mysql.position import Place
from rtdw_cli.sources.mysql.selecting import expression, select, select_query
from rtdw_cli.sources.mysql.server import Connection, Server, explained, quoted
from rtdw_cli.sources.mysql.snapshot import Snapshot
from rtdw_cli.sources.mysql.survey import Survey
from rtdw_cli.sources.mysql.tables import Table
from rtdw_cli.sources.polling.view import Block, Key, Pause, Reading, View
from rtdw_cli.sources.selection import Selection
from rtdw_cli.stream.events import Schema
from rtdw_cli.stream.shape import escape

_MIGRATION_SECONDS = 0.1


class Database:
    def __init__(self, address: str) -> None:
        self._server = Server(address)
        self.name = self._server.database

    @contextmanager
    def view(self, selection: Selection, pause: Pause) -> Iterator[View]:
        with explained(), self._server.connect() as db, self._server.connect() as outside:
            while True:
                survey = Survey(outside, self.name, selection)
                survey.verify_selection()
                db.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")
                snapshot, tables = Snapshot(db, Place("", 0), None), survey.tables
                if snapshot.hold(tables.values()) and Survey(outside, self.name, selection).tables == tables:
                    break
                db.rows("ROLLBACK")
                pause(_MIGRATION_SECONDS, ())
            readings: dict[str, Reading] = {
                name: _Reading(db, table, pause) for name, table in tables.items()
            }
            yield View(snapshot.microseconds, readings, survey.obstacles)


class _Reading:
    def __init__(self, db: Connection, table: Table, pause: Pause) -> None:
        self._db, self._table, self._pause = db, table, pause
        self.definition = repr(table)
        self.columns = {column.name: column.type for column in table.columns}
        parts = (f"ifnull(crc32(CAST({expression(column)} AS BINARY)), '')" for column in table.columns)
        self._checksum = f"crc32(concat_ws(',', {', '.join(parts)}))"

    @property
    def schema(self) -> Schema:
        return self._table.schema

    def widen(self, types: Mapping[str, str]) -> None:
        outgrown = (name for name, type_ in self.columns.items() if types.get(escape(name), type_) != type_)
        self._table = self._table.widen(tuple(outgrown))

    def blocks(self, column: str | None, since: datetime | None, upto: Key = ()) -> Iterator[pa.Table]:
        query = f"{select_query(self._table)} WHERE {self._up_to(upto)}"
        if column and since:
            query += f" AND ({quoted(column)} >= '{since}' OR {quoted(column)} IS NULL)"
        return map(self._spelled, select(self._db, query, self._pause))

    def extract(self, after: Key) -> Iterator[Block]:
        query = select_query(self._table, self._checksum)
        if after:
            query += f" WHERE {not_copied(self._table, after)}"
        if can_resume(self._table):
            query += f" {in_key_order(self._table)}"
        for *texts, checksums in select(self._db, query, self._pause):
            values = self._spelled(texts)
            yield Block(values, checksums.cast(pa.int64()), partial(self._key, values))

    def checksum(self, upto: Key) -> int:
        query = f"SELECT sum({self._checksum}) FROM {self._table.sql_name} WHERE {self._up_to(upto)}"
        return int(self._db.value(query) or 0)

    def newest(self, column: str) -> datetime | None:
        name = quoted(column)
        newest = self._db.value(
            f"SELECT max({name}) FROM {self._table.sql_name} WHERE {name} BETWEEN '1970-01-02' AND now(6)"
        )
        return newest if isinstance(newest, datetime) else None  # 30 February comes as text

    def _up_to(self, key: Key) -> str:
        return f"NOT ({not_copied(self._table, key)})" if key else "true"

    def _key(self, values: pa.Table, row: int) -> Key:
        return copied_up_to(self._table, values[row : row + 1]) if can_resume(self._table) else ()

    def _spelled(self, texts: list[pa.StringArray]) -> pa.Table:
        while True:
            try:
                return pa.table(spell(self._table, texts))
            except Outgrown as outgrown:
                self._table = self._table.widen(outgrown.columns)

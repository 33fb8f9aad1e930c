"""An application on SQLite, and the comparison of its tables with the warehouse's."""

import json
import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal

from tests.toolkit import parse


class App:
    def __init__(self, rtdw, journal="wal", encoding="UTF-8"):
        self.rtdw = rtdw
        self.path = rtdw.folder / "shop.db"
        self.url = f"sqlite://{self.path}"
        self.run(
            f"PRAGMA encoding='{encoding}'; PRAGMA journal_mode={journal}; CREATE TABLE x (a); DROP TABLE x"
        )

    def connect(self, timeout=5):
        connection = sqlite3.connect(self.path, isolation_level=None, timeout=timeout)
        connection.execute("PRAGMA synchronous=OFF")
        return closing(connection)

    def run(self, script):
        with self.connect() as connection:
            connection.executescript(script)

    def rows(self, sql, *parameters):
        with self.connect() as connection:
            return connection.execute(sql, parameters).fetchall()

    def install(self, script, options=""):
        self.run(script)
        return self.sync(f"--install-triggers {options}")

    def sync(self, options="", warehouse="warehouse"):
        """Capture and load, and give the stream that passed between them."""
        result = self.rtdw.shell(
            f"rtdw-capture {self.url} -w {warehouse} {options} | tee stream | rtdw-load -w {warehouse}"
        )
        self.stderr = result.stderr
        return parse((self.rtdw.folder / "stream").read_text())

    def types(self, table):
        return {name: type_.lower() for name, type_, *_ in self.rtdw.rows(f'DESCRIBE "{table}"')}

    def assert_mirrored(self, *tables, warehouse="warehouse"):
        """The tables hold the same rows on both sides. Their values must be of one class a column."""
        tables = tables or [
            name
            for (name,) in self.rows("SELECT name FROM sqlite_master WHERE type = 'table'")
            if not name.startswith(("sqlite_", "_rtdw_"))
        ]
        union = " UNION ALL ".join(
            f"SELECT '{name}', to_json(t)::VARCHAR FROM \"{name}\" t" for name in tables
        )
        loaded = Counter(
            (name, tuple(json.loads(row, parse_float=Decimal).values()))
            for name, row in self.rtdw.rows(union, "-w", warehouse)
        )
        source = Counter(
            (name, tuple(Decimal(repr(value)) if isinstance(value, float) else value for value in row))
            for name in tables
            for row in self.rows(f'SELECT * FROM "{name}"')
        )
        assert loaded == source


def snapshots(stream):
    return [line["_table"] for line in stream if line["_op"] == "truncate"]


def changes(stream, *columns):
    return [
        (line["_op"], *(line[column] for column in columns))
        for line in stream
        if line["_op"] in ("insert", "update", "delete")
    ]

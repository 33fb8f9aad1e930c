"""Which parents have arrived: those passed on in this run, and those that the warehouse has ever held."""

import time
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from rtdw_cli.flow.order.groups import SEPARATOR, Columns
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import SourceRecord, Table

if TYPE_CHECKING:
    from rtdw_cli.sql.connection import Connection

RETRY_SECONDS = 0.5
_MOST_KEYS = 1_000_000  # of a table, in memory. Forgetting is safe: the loader puts them in the warehouse


class Stored:
    """The warehouse, which the loader may not have made yet. Tables go by their names in the stream."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._opened: Warehouse | None = None

    def close(self) -> None:
        if self._opened:
            self._opened.__exit__(None, None, None)

    def source(self, name: str) -> SourceRecord:
        return self._warehouse.catalog.source(name) if self._warehouse else SourceRecord(name)

    def table(self, name: str) -> Table | None:
        return self._warehouse.catalog.table(self._prefix + name) if self._warehouse else None

    def keys(self, name: str, columns: Columns, among: set[str] | None) -> set[str]:
        """Spelled as in the stream. Without `among`, as many as are worth keeping."""
        from rtdw_cli.sql.quoting import identifier, literal
        from rtdw_cli.sql.spelling import as_text
        from rtdw_cli.warehouse.views import TableViews

        assert self._warehouse
        name = self._prefix + name
        with self._warehouse.snapshot(lambda each, label: each == name) as snapshot:
            labels = {column.name: column.label for column in snapshot.tables[name].live_columns}
            if not labels.keys() >= set(columns):
                return set()
            chosen = [identifier(labels[column]) for column in columns]
            versions = f"SELECT {', '.join(chosen)} FROM ({TableViews(self._sql, snapshot, name).history()})"
            parts = map(as_text, chosen, self._sql.sql(versions).types)
            query = f"FROM (SELECT {f' || {literal(SEPARATOR)} || '.join(parts)} AS key FROM ({versions}))"
            if among is None:
                found = self._sql.execute(f"{query} LIMIT {_MOST_KEYS // 2}")
            else:
                wanted = "\x1e".join(among)  # one value binds far faster than a list
                found = self._sql.execute(
                    f"{query} WHERE key IN (SELECT unnest(split(?, chr(30))))", [wanted]
                )
            return {key for (key,) in found.fetchall()}

    @property
    def _warehouse(self) -> Warehouse | None:
        if not self._opened and Catalog.exists(self._folder):
            self._opened = Warehouse(self._folder)
        return self._opened

    @cached_property
    def _sql(self) -> "Connection":
        from rtdw_cli.sql.connection import connect

        assert self._warehouse
        return connect(self._warehouse.temporary / "spill", memory="256MB")


class Parents:
    """The values that have arrived in some columns of one table."""

    def __init__(self, stored: Stored, table: str, columns: Columns) -> None:
        self._stored, self._table, self._columns = stored, table, columns
        self._known: set[str] = set()
        self._is_primed = False
        self._ask_at = 0.0
        self._failed: tuple[int, set[str]] = (0, set())  # what the table lacked, and at which `_seq`

    def add(self, keys: set[str]) -> None:
        if len(self._known) > _MOST_KEYS:
            self._known.clear()
        self._known |= keys

    def missing(self, keys: set[str]) -> set[str]:
        keys = keys - self._known
        if not keys or time.monotonic() < self._ask_at:
            return keys
        table = self._stored.table(self._table)
        if table and not (table.last_seq == self._failed[0] and keys <= self._failed[1]):
            if not self._is_primed:
                self.add(self._stored.keys(self._table, self._columns, None))
                self._is_primed, keys = True, keys - self._known
            if keys:
                self.add(found := self._stored.keys(self._table, self._columns, keys))
                keys = keys - found
            self._failed = (table.last_seq, keys)
        if keys:
            self._ask_at = time.monotonic() + RETRY_SECONDS
        return keys

"""Which parents have arrived: those passed on in this run, and those that the warehouse has ever held."""

import time
from collections.abc import Set
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from rtdw_cli.flow.order.keys import SEPARATOR, Columns, Key
from rtdw_cli.stream.shape import Shape
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.loading import holds
from rtdw_cli.warehouse.loading.receipts import held_line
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

    def hold_id(self, source: str) -> str | None:
        line = held_line(self._warehouse.catalog, source) if self._warehouse else None
        return line.id if line else None

    def held_shapes(self, source: str) -> dict[str, Shape]:
        held = holds.unfinished(self._warehouse.catalog, source) if self._warehouse else None
        return {name.removeprefix(self._prefix): it for name, it in held.shapes.items()} if held else {}

    def keys(self, name: str, columns: Columns, among: set[str] | None = None) -> list[str]:
        """Spelled as in the stream. Without `among`, as many as are worth keeping."""
        from rtdw_cli.sql.quoting import identifier, literal
        from rtdw_cli.sql.spelling import as_text
        from rtdw_cli.warehouse.views import TableViews

        assert self._warehouse
        name = self._prefix + name
        with self._warehouse.snapshot(lambda each, label: each == name) as snapshot:
            labels = {column.name: column.label for column in snapshot.tables[name].live_columns}
            if not labels.keys() >= set(columns):
                return []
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
            return [key for (key,) in found.fetchall()]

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

    def __init__(self, stored: Stored, table: str, columns: Columns, is_held: bool) -> None:
        """A table that `is_held` will reach the warehouse with keys that no input has shown."""
        self._stored, self._table, self._columns = stored, table, columns
        self._known: set[Key] = set()  # each as text, and as it was sent, which spares most keys a conversion
        # Whether `_known` has all that the warehouse had at the start.
        self._is_whole: bool | None = False if is_held else None
        self._awaited: set[str] = set()
        self._ask_at = 0.0
        self._failed: tuple[int, set[str]] = (0, set())  # what the table lacked, and at which `_seq`

    def add(self, keys: Set[Key]) -> None:
        if len(self._known) > 2 * _MOST_KEYS:
            self._known.clear()
            self._is_whole = False
        self._known.update(keys, map(str, keys))

    def missing(self, wanted: Set[Key]) -> set[str]:
        """As text."""
        keys = set(map(str, wanted - self._known)) - self._known
        if keys and self._is_whole is None:
            loaded = self._stored.keys(self._table, self._columns) if self._stored.table(self._table) else []
            self._is_whole = len(loaded) < _MOST_KEYS // 2
            self.add(set(loaded))
            keys = keys - self._known
        if keys and self._is_whole and not keys & self._awaited and time.monotonic() >= self._ask_at:
            # They are most likely just behind, in an input. Only another loader could bring them otherwise.
            self._ask_at, self._awaited = time.monotonic() + RETRY_SECONDS, keys
        if keys and time.monotonic() >= self._ask_at:
            keys = keys - self._look_up(keys)
            if keys:
                self._ask_at, self._awaited = time.monotonic() + RETRY_SECONDS, keys
        return keys

    def _look_up(self, keys: set[str]) -> set[str]:
        table = self._stored.table(self._table)
        if not table or (table.last_seq == self._failed[0] and keys <= self._failed[1]):
            return set()
        self.add(found := set(self._stored.keys(self._table, self._columns, keys)))
        self._failed = (table.last_seq, keys - found)
        return found

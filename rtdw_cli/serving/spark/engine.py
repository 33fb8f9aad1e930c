"""Running a SELECT on Spark, over the published tables at the `_seq` of their manifest."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING

import duckdb
from deltalake import DeltaTable

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.publishing.columns import DELTA_TYPES, held_as
from rtdw_cli.serving.publishing.destination import explained, is_published
from rtdw_cli.serving.publishing.manifest import (
    HISTORY,
    Column,
    Version,
    destinations,
    lineage_of,
    read_manifest,
)
from rtdw_cli.serving.publishing.store import open_store
from rtdw_cli.serving.spark.oracle import type_name
from rtdw_cli.serving.spark.translation import Translation, create_empty_views, translate
from rtdw_cli.serving.spark.values import NULL
from rtdw_cli.sql.casting import in_own_type
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream import types
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.query import Request
from rtdw_cli.warehouse.records import Table

if TYPE_CHECKING:
    from rtdw_cli.serving.spark.server import Server


class Engine:
    def __init__(self, catalog: Catalog, address: str, published: str | None) -> None:
        cursors = sorted(destinations(catalog).values(), key=lambda each: (each.seq, each.moved_at))
        if published is None and not cursors:
            raise Failure(
                "Spark reads published tables, and there are none.", "Run rtdw-sweep --publish URI."
            )
        self._store = open_store(cursors[-1].name if published is None else published)
        self._remedy = f"Run rtdw-sweep --publish {self._store.address}"
        with explained(self._store):
            manifest = read_manifest(self._store)
        if manifest is None or catalog.stamp(manifest.seq) != manifest.stamp:
            raise Failure(f"{self._store.address} does not have this warehouse's tables.", self._remedy)
        self.seq = manifest.seq
        self._manifest = manifest
        self._catalog = catalog
        self._address = address
        self._server: Server | None = None
        self._results = count()
        self._versions: dict[str, tuple[str, Version]] = {}
        for label, entry in manifest.tables.items():
            self._versions.setdefault(label.lower(), (label, entry.present))
            self._versions[f"{HISTORY}.{label}".lower()] = label, entry.history

    def close(self) -> None:
        if self._server:
            self._server.close()

    @contextmanager
    def prepare(
        self,
        warehouse: Warehouse,
        connection: Connection,
        request: Request,
        tell: Callable[[str, str], None],
        explain: bool,
    ) -> Iterator[list[duckdb.Statement]]:
        """For `run_query`. All statements are translated before any is run."""
        if request.as_of is not None:
            raise UsageError("--as-of does not work with --engine.", "Filter history.T by _seq and _end_seq.")
        if any(each.type.name != "SELECT" for each in request.statements):
            raise UsageError("only SELECT statements run on Spark.", "For steps, use WITH.")
        create_empty_views(connection, self._manifest)
        translations = [self._translate(connection, each.query, request.tz) for each in request.statements]
        read = [self._table(name) for each in translations for name in each.views.values()]
        if later := sorted({table.label for table in read if table.last_seq > self.seq}):
            tell(
                f"Spark answers at _seq {self.seq}, before the latest changes to {', '.join(later)}.",
                self._remedy,
            )
        for each in translations if explain else ():
            tell(f"answered by Spark, from {self._store.address} at _seq {self.seq}.", each.sql)
        selects = [self._run(connection, each, request.tz) for each in translations]
        yield [connection.extract_statements(select)[0] for select in selects]

    def seq_for(self, earliest: int) -> int:
        """The first `_seq`, from `earliest` on, at which the tables were as they are published."""
        tables = self._catalog.tables()
        if earliest > self.seq and any(is_published(each) and each.last_seq > self.seq for each in tables):
            raise Failure(
                f"the tables are published at _seq {self.seq}, but the marts are due at {earliest}.",
                self._remedy,
            )
        return max(earliest, self.seq)

    def compute(self, connection: Connection, sql: str, tz: str, local: Collection[str]) -> str:
        """A SELECT of the result. The connection has the tables, and the `local` ones are sent from it."""
        return self._run(connection, self._translate(connection, sql, tz, local), tz)

    def _translate(
        self, connection: Connection, sql: str, tz: str, local: Collection[str] = ()
    ) -> Translation:
        known = {name: version.columns for name, (_, version) in self._versions.items()}
        known |= {label.lower(): _columns(connection, label) for label in local}
        connection.execute("BEGIN")  # so that now() is one instant
        try:
            return translate(connection, sql, known, tz)
        finally:
            connection.execute("ROLLBACK")

    def _run(self, connection: Connection, translation: Translation, tz: str) -> str:
        from rtdw_cli.serving.spark.server import Server  # a refusal need not wait for this slow import

        self._server = self._server or Server(self._address)
        for view, name in translation.views.items():
            if name in self._versions:
                self._table(name)
                version = self._versions[name][1]
                self._server.show_files(view, self._files(version), version.columns)
            else:
                columns = _columns(connection, name)
                rows = connection.sql(f"SELECT {', '.join(map(_as_held, columns))} FROM {identifier(name)}")
                self._server.show_rows(view, rows.to_arrow_table(), columns)
        result = f"rtdw_spark_{next(self._results)}"
        connection.register(result, self._server.run(translation.sql, tz))
        fields = []
        for name, column in zip(translation.names, translation.columns, strict=True):
            value = (
                "NULL"
                if column.type == NULL
                else f"CAST({in_own_type(column.sql, column.type)} AS {column.type})"
            )
            fields.append(f"{value} AS {identifier(name)}")
        return f"SELECT {', '.join(fields)} FROM {result}"

    def _table(self, name: str) -> Table:
        """The warehouse's table that a published one is a copy of."""
        label = self._versions[name][0]
        found = (self._catalog.table(each) for each, its in self._catalog.labels().items() if its == label)
        table = next(found, None)
        if table is None or lineage_of(table) != self._manifest.tables[label].lineage:
            raise Failure(
                f"the published {label} has data that has since been erased or dropped.", self._remedy
            )
        return table

    def _files(self, version: Version) -> list[str]:
        with explained(self._store):
            uris = DeltaTable(self._store.uri(version.path), version=version.version).file_uris()
        address = self._store.address
        root = address.replace("s3://", "s3a://", 1) if address.startswith("s3://") else f"file://{address}"
        return [f"{root}/{version.path}/{uri.rpartition('/')[2]}" for uri in uris]


def _columns(connection: Connection, label: str) -> list[Column]:
    rows = connection.sql(f"FROM {identifier(label)}")
    named = zip(rows.columns, map(type_name, rows.types), strict=True)
    return [Column(name, type_, DELTA_TYPES.get(held_as(type_), held_as(type_))) for name, type_ in named]


def _as_held(column: Column) -> str:
    name = identifier(column.name)
    value = f"to_json({name})" if types.is_nested(column.type) else name
    return f"CAST({value} AS {held_as(column.type)}) AS {name}"

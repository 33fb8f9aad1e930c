"""The warehouse's tables as sources: fetched once, then kept current from the change log."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rtdw_cli.incremental.aggregates.reading import open_views
from rtdw_cli.incremental.watch.aggregated import aggregate_sources
from rtdw_cli.incremental.watch.reading import Wanted
from rtdw_cli.incremental.watch.tables import Held, Source, by_key, new_name, store, store_netted
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, union
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.changes import ChangeLog
from rtdw_cli.warehouse.records import BASE, DELTA, REALTIME, Frozen, Table
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import TableViews, create_views, typed

_LARGEST_PREFETCH = 20_000_000  # values; a larger table is read from its files when it is needed
_SPELLING = threading.Lock()  # views ask side by side, and spelling an image takes the shared connection


class StoredTable:
    def __init__(
        self, connection: Connection, snapshot: Snapshot, name: str, wanted: Wanted, seq: int
    ) -> None:
        self._connection, self._snapshot, self._name, self._seq = connection, snapshot, name, seq
        self._held: Held | None = None
        self._image: str | None = None
        self._changes, self._log = new_name("changes"), new_name("log")
        table = snapshot.tables[name]
        self._eras = len(table.keys)
        columns, key = _outline(table, wanted)
        # A query with no columns, such as count(*), still needs rows.
        self._fields = [identifier(label) for label in columns] or ["_watch_row"]
        self._blank = "" if columns else "true AS "
        self.source = Source(columns, key, self._present, str(table.id))

    def prefetch(self) -> None:
        files = self._snapshot.segments[self._name]
        rows = sum(segment.rows for segment in files if segment.kind in (BASE, DELTA, REALTIME))
        if self._held is None and rows * len(self._fields) <= _LARGEST_PREFETCH:
            self._held = Held(self._connection, f"FROM {self._present()}")

    def fits(self, table: Table, wanted: Wanted) -> bool:
        source = self.source
        return source.lineage == str(table.id) and (source.columns, source.key) == _outline(table, wanted)

    def advance(self, snapshot: Snapshot, seq: int) -> None:
        after, self._seq, self._snapshot, self._image = self._seq, seq, snapshot, None
        table = snapshot.tables[self._name]
        self.source.changes, self.source.has_moved = None, min(table.last_seq, seq) > after
        if not self.source.has_moved:
            return
        is_recent = table.swept_seq <= after and len(table.keys) == self._eras
        if self._held is not None and table.key_columns and is_recent:
            narrow = self._against_held(table, after, self._held)
        else:
            narrow = self._from_files(ChangeLog(self._connection, snapshot, self._name), after)
        self._eras = len(table.keys)
        self.source.changes = store_netted(
            self._connection, self._changes, narrow, self.source.columns.values()
        )
        if self._held is not None and self.source.changes is not None:
            self._held.apply(
                self.source.changes, self._fields, [identifier(name) for name in self.source.key]
            )
        if self._held is not None and self._held.count * len(self._fields) > 2 * _LARGEST_PREFETCH:
            self._held.drop()
            self._held = None

    def drop(self) -> None:
        self._connection.execute(f"DROP TABLE IF EXISTS {self._changes}; DROP TABLE IF EXISTS {self._log}")
        if self._held is not None:
            self._held.drop()

    def _from_files(self, log: ChangeLog, after: int) -> str:
        labels = [column.label for column in log.table.live_columns]
        in_log = dict(zip(labels, distinct_names(labels, ["_weight", "_seq", "_ord", "_ts"]), strict=True))
        fields = [f"{identifier(in_log[label])} AS {identifier(label)}" for label in self.source.columns]
        listed = ", ".join(fields) or "true AS _watch_row"
        return f"(SELECT {listed}, _weight FROM {log.weighted(after, self._seq)})"

    def _against_held(self, table: Table, after: int, held: Held) -> str:
        """The same, several times sooner: the old rows are at hand, so only the latest files are read."""
        kept = (column for column in table.live_columns if column.label in self.source.columns)
        fields = ", ".join(f"{typed(column)} AS {identifier(column.label)}" for column in kept)
        era = Era.all(self._connection, table, self._snapshot.files(self._name))[-1]
        logged = f"{era.log(after)} WHERE _seq <= {self._seq}"
        store(
            self._connection,
            self._log,
            f"SELECT {fields}, _ord AS _watch_ord, _deleted AS _watch_deleted FROM {logged}",
        )
        key = [identifier(name) for name in self.source.key]
        return union(by_key(held.name, self._log, self._fields, key, "_watch_ord", "_watch_deleted"))

    def _present(self) -> str:
        if self._held is not None:
            return self._held.name
        with _SPELLING:
            if self._image is None:
                views = TableViews(self._connection, self._snapshot, self._name, Frozen(self._seq))
                views.columns = views.table.live_columns
                self._image = f"(SELECT {self._blank}{', '.join(self._fields)} FROM ({views.image()}))"
        return self._image


class Stored:
    """The tables that some query reads, all at one `_seq`."""

    def __init__(self, connection: Connection, warehouse: Warehouse) -> None:
        self.warehouse = warehouse
        self.seq = 0
        self.tables: dict[str, StoredTable] = {}  # by label, in lower case
        self._connection = connection
        self._aggregates: dict[str, Source] = {}
        self._snapshot: Snapshot | None = None
        self._step = ExitStack()

    @contextmanager
    def advanced(self, wanted: dict[str, Wanted], to: int | None = None) -> Iterator[None]:
        """Move to the present, or to a given `_seq`. The sources can be read until this closes."""
        with self.warehouse.snapshot(lambda name, label: label.lower() in wanted) as snapshot, self._step:
            after, self.seq = self.seq, snapshot.seq if to is None else to
            aggregates = {name: columns for name, columns in wanted.items() if name.startswith("agg.")}
            catalog = self.warehouse.catalog
            self._aggregates = (
                aggregate_sources(catalog, aggregates, self._aggregates, after) if aggregates else {}
            )
            self._snapshot = snapshot
            earlier, self.tables = self.tables, {}
            for name, table in snapshot.tables.items():
                label = table.label.lower()
                known = earlier.get(label)
                has_gap = self.seq > after and table.has_gap(after)
                if known and known.fits(table, wanted[label]) and not has_gap:
                    self.tables[label] = earlier.pop(label)
                    known.advance(snapshot, self.seq)
                else:
                    self.tables[label] = StoredTable(
                        self._connection, snapshot, name, wanted[label], self.seq
                    )
            for each in earlier.values():
                each.drop()
            yield

    def source(self, label: str) -> Source | None:
        return self._aggregates.get(label) or (self.tables[label].source if label in self.tables else None)

    def expose(self, sql: str, labels: set[str]) -> None:
        """Let the SQL read these tables as rtdw-query would, history and all."""
        assert self._snapshot is not None
        if labels & self._aggregates.keys():
            self._step.enter_context(open_views(self.warehouse, self._connection, sql, str(self.seq)))
            return
        tables = {
            name: table for name, table in self._snapshot.tables.items() if table.label.lower() in labels
        }
        as_of = Frozen(self.seq) if self.seq < self._snapshot.seq else None
        create_views(self._connection, self._snapshot._replace(tables=tables), sql, as_of)


def _outline(table: Table, wanted: Wanted) -> tuple[dict[str, str], tuple[str, ...]]:
    """The types of the columns to keep, and the key."""
    key = tuple(column.label for column in table.key_columns)
    kept = (column for column in table.live_columns if column.label in wanted or column.label in key)
    return {column.label: column.type for column in kept if column.label.lower() != "_weight"}, key

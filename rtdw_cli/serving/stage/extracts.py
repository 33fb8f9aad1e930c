"""The rows of a cycle's files, as SQL: every change, the net changes, or a full extract."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.stage import net
from rtdw_cli.serving.stage.every_change import EveryChange
from rtdw_cli.serving.stage.handover import handed_over
from rtdw_cli.serving.stage.settings import Mode
from rtdw_cli.sql import statements
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.sql.quoting import identifier, union
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.stream.types import FLOATS
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.budget import MEMORY, Budget, has_large_rows, row_bytes
from rtdw_cli.warehouse.following.changes import ChangeLog
from rtdw_cli.warehouse.following.lanes import saved_in_slices
from rtdw_cli.warehouse.following.turns import Chunks
from rtdw_cli.warehouse.records import Frozen, StoredColumn, Table
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import TableViews

_STAMPS = ("_op", "_seq", "_ts")
_CHUNK_BYTES = 4 << 20
# Each step of a query holds 2,048 values of every column. With so many, join and sort can't share one.
_MANY_COLUMNS = 100


class Extract(NamedTuple):
    rows: str  # a relation
    headings: list[str]  # of its first columns; any others are only to sort by
    order: str = ""
    stream: Callable[[], AbstractContextManager[str]] | None = None  # a quicker way to order them
    types: list[DuckDBPyType] | None = None  # of those columns, if it is known without asking

    def ordered(self) -> AbstractContextManager[str]:
        if self.stream:
            return self.stream()
        return nullcontext(f"(FROM {self.rows} ORDER BY {self.order})" if self.order else self.rows)


@dataclass
class Extractor:
    """Reads the warehouse as it was at `upto`. A range always gives the same rows in the same order."""

    warehouse: Warehouse
    connection: Connection
    snapshot: Snapshot
    upto: int
    now: int  # in microseconds; it decides which of an aggregate's buckets are open
    scratch: Path
    cleanup: ExitStack

    @cached_property
    def log_reader(self) -> tuple[Connection, Budget]:
        """The change log is read on a connection of its own, while the other one writes what it gives."""
        connection = self.cleanup.enter_context(connect(self.scratch / "log", MEMORY))
        return connection, Budget(connection, self.scratch)

    def table(self, name: str, mode: Mode, after: int, snapshot: Snapshot | None = None) -> Extract:
        """The `snapshot` is for a table that is not in ours."""
        snapshot = snapshot or self.snapshot
        views = TableViews(self.connection, snapshot, name, Frozen(self.upto))
        if mode == "full":
            sorted_by = _steady_key(views.table) or views.columns
            order = _order_by({f"#{views.columns.index(each) + 1}": each for each in sorted_by})
            return self._sorted(
                f"({views.image()})", [each.label for each in views.columns], order, views.eras
            )
        if mode == "net":
            return self._net(snapshot, views, after)
        return self._every_change(snapshot, name, views.columns, after)

    def query(self, sql: str, mode: Mode, after: int) -> Extract:
        parsed = statements.parse(self.connection, sql)
        if len(parsed) != 1 or parsed[0].type.name != "SELECT":
            raise UsageError("--query takes one SELECT.")
        if mode == "changes":
            self._create_change_views(after)
        new = self._result(parsed[0].query, self.upto)
        headings = self.connection.sql(f"FROM {new}").columns
        if mode != "net":
            return Extract(new, headings)
        old = f"(FROM {new} WHERE false)"
        if after:  # `select *` may have had other columns then
            listed = ", ".join(map(identifier, headings))
            then = self._result(parsed[0].query, after)
            old = f"(SELECT {listed} FROM ({old} UNION ALL BY NAME FROM {then}))"
        differences = [
            f"SELECT 'delete', * FROM (FROM {old} EXCEPT ALL FROM {new})",
            f"SELECT 'insert', * FROM (FROM {new} EXCEPT ALL FROM {old})",
        ]
        return Extract(union(differences), distinct_names(["_op", *headings]), "ALL")

    def _every_change(
        self, snapshot: Snapshot, name: str, columns: list[StoredColumn], after: int
    ) -> Extract:
        changes = EveryChange(*self.log_reader, snapshot, name, columns, (after, self.upto))
        ordered = partial(changes.ordered, self.connection)
        return Extract(changes.unordered(), change_headings(changes.columns), stream=ordered)

    def _net(self, snapshot: Snapshot, views: TableViews, after: int) -> Extract:
        columns = [column for column in views.columns if column.dropped is None]
        if key := _steady_key(views.table):
            if not net.has_ends(views.eras[0], after, self.upto):  # so nothing need be joined, or sorted
                return self._every_change(snapshot, views.table.name, columns, after)
            return self._net_by_key(views.eras[0], columns, ["_ord", *(each.alias for each in key)], after)
        log = ChangeLog(self.connection, snapshot, views.table.name, may_have_gaps=True)
        rows = net.by_row(log, columns, after, self.upto)
        order = ["_op", "_ord", *_order_by({column.alias: column for column in columns})]
        return self._sorted(rows, change_headings(columns), order, views.eras)

    def _net_by_key(self, era: Era, columns: list[StoredColumn], order: list[str], after: int) -> Extract:
        by_key = partial(net.by_key, columns=columns, after=after, upto=self.upto)
        width, headings = row_bytes(era), change_headings(columns)
        size = width * sum(segment.rows for segment, _ in era.files if segment.last_seq > after)
        if len(columns) < _MANY_COLUMNS or size < _CHUNK_BYTES or has_large_rows(era, width):
            return self._sorted(net.with_types(by_key(era), columns), headings, order, [era])
        _, budget = self.log_reader
        rows = net.with_types(saved_in_slices(era, by_key, size, budget, width), columns)
        chunks = partial(net.sorted_in_parts, budget, rows, order, width)
        return Extract(rows, headings, stream=partial(self._handed_over, chunks, rows))

    def _sorted(self, rows: str, headings: list[str], order: list[str], eras: list[Era]) -> Extract:
        extract, width = Extract(rows, headings, ", ".join(order)), max(map(row_bytes, eras), default=0)
        if not eras or not has_large_rows(eras[-1], width):
            return extract
        chunks = partial(self.log_reader[1].read_large, "*", rows, order, _CHUNK_BYTES // width + 1)
        return extract._replace(stream=partial(self._handed_over, chunks, rows))

    @contextmanager
    def _handed_over(self, chunks: Callable[[], Chunks], rows: str) -> Iterator[str]:
        """The `rows`, as the log's reader puts them in order."""
        self.log_reader[0].execute("SET arrow_lossless_conversion = true")
        with handed_over(chunks(), self.connection) as ordered:
            yield ordered or f"(FROM {rows} WHERE false)"

    def _result(self, select: str, seq: int) -> str:
        """A query's rows, kept so that they and their control totals come from one run of it."""
        from rtdw_cli.incremental.aggregates.reading import open_views

        name = f'temp."rtdw.result.{seq}"'
        with open_views(self.warehouse, self.connection, select, str(seq), self.now):
            self.connection.execute(f"CREATE TEMP TABLE IF NOT EXISTS {name} AS {select}")
        return name

    def _create_change_views(self, after: int) -> None:
        self.connection.execute("CREATE SCHEMA changes")
        for name, table in self.snapshot.tables.items():
            changes = self.table(name, "changes", after)
            names = ", ".join(map(identifier, distinct_names([*changes.headings, "_ord"])))
            self.connection.execute(
                f"CREATE VIEW changes.{identifier(table.label)} ({names}) AS FROM {changes.rows}"
                " ORDER BY _ord, COLUMNS(*)"
            )


def _order_by(columns: dict[str, StoredColumn]) -> list[str]:
    """SQL takes 0.0 for -0.0, so which of two rows came first would be left to chance."""
    return [*columns, *(f"signbit({value})" for value, column in columns.items() if column.type in FLOATS)]


def _steady_key(table: Table) -> list[StoredColumn]:
    """A table's key, if it names old rows as well as new ones."""
    return table.key_columns if len(table.keys) == 1 else []


def change_headings(columns: list[StoredColumn]) -> list[str]:
    return distinct_names([*_STAMPS, *(column.label for column in columns)])

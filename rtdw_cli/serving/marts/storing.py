"""Keeping a recipe's rows as the table `mart.NAME`: one base file, and small files of changes over it.

DuckDB writes each file once, as it will stay. Sweeps have nothing to do here, and no old version is kept.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from duckdb import DuckDBPyRelation

from rtdw_cli.errors import UsageError
from rtdw_cli.faults import fault_point
from rtdw_cli.serving.marts.definition import OWNER, Definition
from rtdw_cli.serving.marts.memory import ROW_GROUPS
from rtdw_cli.serving.marts.recipe import Changes, Whole
from rtdw_cli.sql import spelling
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal, read_parquet
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.folder import Warehouse, Written
from rtdw_cli.warehouse.records import BASE, DELTA, Segment, StoredColumn, Table, layout_of

_WORTH_MERGING = 0.2  # changes, as a share of the base's rows
_MOST_DELTAS = 32
_UNSTORABLE = re.compile(r"\b(UNION\(|TUPLE\(|VARIANT(?=[\[,)]|$))")


class Draft(NamedTuple):
    """A mart's next state, which the catalog doesn't name yet."""

    table: Table
    written: Written  # a base, or changes over the base that there is

    @property
    def segment(self) -> Segment:
        """In its place: at the table's last `_seq`."""
        seq = self.table.last_seq
        return self.written.segment._replace(
            table_id=self.table.id, first_seq=seq, last_seq=seq, seq_shift=seq, ord_shift=2 * seq + 1
        )


def publish(warehouse: Warehouse, draft: Draft) -> None:
    """Call it in a transaction."""
    catalog, table = warehouse.catalog, draft.table
    if draft.segment.kind == BASE:
        catalog.remove_segments(catalog.segments(table.id))
    warehouse.publish([draft.written._replace(segment=draft.segment)])
    catalog.mark_swept(table.id, table.last_seq)


def table_for(definition: Definition, result: DuckDBPyRelation, key: Sequence[str]) -> Table:
    """The table that would hold a result."""
    columns = []
    for id_, (name, type_) in enumerate(zip(distinct_names(result.columns), result.types, strict=True), 1):
        if _UNSTORABLE.search(str(type_)):
            raise UsageError(
                f"its column {name} is {type_}, which can't be kept.", "Cast it to text or JSON."
            )
        canonical = types.TEXT if type_.id == "null" else types.canonical(str(type_))
        columns.append(StoredColumn(id_, name, name, canonical, declared=True, past_double=False, added=0))
    ids = {column.label.lower(): column.id for column in columns}
    for name in (*definition.partition, *(name for name, _ in definition.sorting)):
        if name.lower() not in ids:
            listed = ", ".join(column.label for column in columns)
            raise UsageError(f"it has no column {name} to sort or partition by.", f"Its columns: {listed}")
    if ids.keys() == {name.lower() for name in definition.partition}:
        raise UsageError("it can't be partitioned by all its columns.", "Sort by some of them instead.")
    keys = (tuple(ids[name.lower()] for name in key),)
    return Table(definition.table, definition.table, columns=tuple(columns), keys=keys, owner=OWNER)


def is_worth_merging(definition: Definition, segments: Sequence[Segment]) -> bool:
    """Changes lie apart from the base, so a mart with an order is merged at once."""
    deltas = [segment.rows for segment in segments if segment.kind == DELTA]
    base = sum(segment.rows for segment in segments if segment.kind == BASE)
    is_cluttered = len(deltas) >= _MOST_DELTAS or sum(deltas) >= _WORTH_MERGING * base
    return bool(deltas) and (is_cluttered or bool(definition.order))


class Store:
    def __init__(self, warehouse: Warehouse, connection: Connection) -> None:
        self._warehouse = warehouse
        self._catalog = warehouse.catalog
        self._connection = connection

    def write_whole(self, definition: Definition, whole: Whole) -> Draft:
        table = table_for(definition, self._connection.sql(whole.sql), whole.key)
        labels = ", ".join(identifier(column.label) for column in table.columns)
        rows = f"(FROM ({whole.sql}) AS result({labels}) {definition.order})"
        return Draft(table, self._write(table, BASE, f"SELECT {self._fields(table)} FROM {rows}"))

    def write_changes(self, table: Table, changes: Changes) -> Draft | None:
        """None if no row has changed."""
        select = f"SELECT {self._fields(table)}, false AS _deleted FROM ({changes.upserts})"
        if changes.deletes:
            fields = self._fields(table, only=table.key_columns)
            select += f" UNION ALL SELECT {fields}, true FROM ({changes.deletes})"
        written = self._write(table, DELTA, select)
        if not written.segment.rows:
            return None
        # Readers ask only whether a bag's log has deletes, so an upper bound will do.
        return Draft(table, written._replace(segment=written.segment._replace(deletes=written.segment.rows)))

    def merge(self, definition: Definition, table: Table, rows: str) -> None:
        """Make one base of the base and its changes. No row changes, so this takes no `_seq`."""
        select = f"SELECT {self._fields(table)} FROM (FROM {rows} {definition.order})"
        written = self._write(table, BASE, select)
        with self._catalog.transaction():
            publish(self._warehouse, Draft(table, written))

    def _fields(self, table: Table, only: Sequence[StoredColumn] | None = None) -> str:
        """A result's columns as a file holds them."""
        fields = []
        for column, name in zip(table.columns, _layout(table)[1], strict=True):
            value = identifier(column.label) if only is None or column in only else "NULL"
            type_ = self._connection.sqltype(column.type)
            stored = spelling.as_stored(f"CAST({value} AS {column.type})", type_, column.type)
            fields.append(f"{stored} AS {identifier(name)}")
        return ", ".join(fields)

    def _write(self, table: Table, kind: str, select: str) -> Written:
        path = self._warehouse.new_file()
        copy = f"COPY ({select}) TO {literal(str(path))} (FORMAT parquet, PARQUET_VERSION v2, {ROW_GROUPS})"
        fault_point("write", path)
        self._connection.execute(copy).fetchall()  # which gives no count if there is a PIVOT
        [(count,)] = self._connection.execute(f"SELECT count(*) FROM {read_parquet([path])}").fetchall()
        segment = Segment(0, 0, kind, _layout(table)[0], count, deletes=0, first_seq=0, last_seq=0)
        return self._warehouse.seal(Written(segment, path))


def _layout(table: Table) -> tuple[str, list[str]]:
    return layout_of((column, types.stored_as(column.type)) for column in table.columns)

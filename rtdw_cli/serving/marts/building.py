"""Bringing one mart to a `_seq`."""

import time
from pathlib import Path
from typing import NamedTuple

import duckdb
from msgspec.structs import replace

from rtdw_cli.serving.marts.definition import Built, Mart
from rtdw_cli.serving.marts.inputs import (
    NotSwept,
    fingerprints,
    frozen_points,
    has_changes,
    is_unbroken,
    rewound,
    tables_read,
    views_of,
)
from rtdw_cli.serving.marts.planning import view_words
from rtdw_cli.serving.marts.recipe import Inputs, Whole
from rtdw_cli.serving.marts.recipes import recipe_of
from rtdw_cli.serving.marts.stored import Stored
from rtdw_cli.serving.marts.storing import Draft, Store
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.warehouse.folder import Warehouse, Written
from rtdw_cli.warehouse.records import BASE, Table
from rtdw_cli.warehouse.snapshot import Snapshot

_UNPLACED = 2**60  # the place of changes that are not committed yet: after all others


class Outcome(NamedTuple):
    name: str
    seq: int
    rows: int = 0  # that were written
    is_whole: bool = False
    is_behind: bool = False  # its inputs have later changes, which are not swept


class Build:
    def __init__(self, warehouse: Warehouse, mart: Mart, seq: int) -> None:
        self.mart = mart  # as the catalog has it, once `run` has returned
        self._warehouse = warehouse
        self._catalog = warehouse.catalog
        self._seq = seq
        self._unbroken: int | None = None  # see `Inputs.unbroken_since`
        self._recipe = recipe_of(mart)
        self._labels = tables_read(warehouse, self._recipe.reads)

    def run(self, rebuild: bool) -> Outcome:
        built, definition = self.mart.built, self.mart.definition
        with self._warehouse.snapshot(
            lambda name, label: name == definition.table or label.lower() in self._labels
        ) as present:
            snapshot = rewound(present, self._seq)
            loaded = [table for table in present.tables.values() if not table.is_derived]
            outcome = Outcome(
                definition.name, self._seq, is_behind=any(t.last_seq > self._seq for t in loaded)
            )
            inputs = fingerprints(self._catalog, snapshot, self._labels)
            is_alike = built and not rebuild and (built.definition, built.inputs) == (definition, inputs)
            since = built.seq if built and is_alike else None
            if built and not rebuild and built.definition == definition:
                self._unbroken = built.seq if is_unbroken(snapshot, built.inputs, inputs, built.seq) else None
            if since is not None and not (
                self._recipe.is_volatile or has_changes(snapshot, self._labels, since)
            ):
                self._pass()
                return outcome
            with connect(self._warehouse.scratch / "spill", tz=definition.tz) as connection:
                try:
                    table, written = self._compute(connection, snapshot, since)
                except duckdb.BinderException as error:
                    for column in (each for table in loaded for each in table.live_columns):
                        if column.added > self._seq and f'"{column.label.lower()}"' in str(error).lower():
                            raise NotSwept(f"the column {column.label}") from None
                    raise
                if written is None:
                    self._pass()
                    return outcome
                self._commit(connection, snapshot, table, written, inputs)
        return outcome._replace(rows=written.segment.rows, is_whole=written.segment.kind == BASE)

    def _compute(self, connection: Connection, snapshot: Snapshot, since: int | None) -> Draft:
        definition, store = self.mart.definition, Store(self._warehouse, connection)
        previous = Stored(connection, snapshot, definition) if definition.table in snapshot.tables else None
        with views_of(self._warehouse, connection, snapshot, self._recipe.reads, view_words(self.mart)):
            held, frozen = previous.rows if previous else None, frozen_points(self._catalog)
            rows = self._recipe.compute(Inputs(connection, snapshot, since, held, self._unbroken, frozen))
            if isinstance(rows, Whole):
                return store.write_whole(definition, rows)
            return store.write_changes(snapshot.tables[definition.table], rows)

    def _commit(
        self,
        connection: Connection,
        snapshot: Snapshot,
        table: Table,
        written: Written,
        inputs: dict[str, str],
    ) -> None:
        definition, (segment, path) = self.mart.definition, written
        count = segment.rows
        if segment.kind != BASE:
            last = segment._replace(last_seq=_UNPLACED, ord_shift=_UNPLACED)
            segments = {definition.table: [*snapshot.segments[definition.table], last]}
            after = snapshot._replace(segments=segments, paths=snapshot.paths | {last.id: Path(str(path))})
            count = Stored(connection, after, definition).count()

        def also(version: int) -> None:
            built = Built(definition, self._seq, version, count, inputs, time.time())
            self.mart = replace(self.mart, built=built)
            self.mart.save(self._catalog)

        Store(self._warehouse, connection).commit(table, written, self._seq, also)

    def _pass(self) -> None:
        """What was exact at an earlier `_seq` is so at this one too."""
        assert self.mart.built
        self.mart = replace(self.mart, built=replace(self.mart.built, seq=self._seq))
        with self._catalog.transaction():
            self.mart.save(self._catalog)

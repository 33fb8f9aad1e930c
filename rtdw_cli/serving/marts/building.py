"""Bringing one mart to a `_seq`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import duckdb
from msgspec.structs import replace

from rtdw_cli.serving.marts.definition import OWNER, Built, Mart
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
        self._recipe = recipe_of(mart)
        self._labels = tables_read(warehouse, self._recipe.reads)

    def run(self, rebuild: bool) -> Outcome:
        definition = self.mart.definition
        with self._warehouse.snapshot(
            lambda name, label: name == definition.table or label.lower() in self._labels
        ) as present:
            snapshot = rewound(present, self._seq)
            loaded = [table for table in present.tables.values() if not table.is_derived]
            is_behind = any(table.last_seq > self._seq for table in loaded)
            outcome = Outcome(definition.name, self._seq, is_behind=is_behind)
            reads_history = "history" in view_words(self.mart).lower()
            inputs = fingerprints(self._catalog, snapshot, self._labels, reads_history)
            since, unbroken = (None, None) if rebuild else self._starting_points(snapshot, inputs)
            if since is None or self._recipe.is_volatile or has_changes(snapshot, self._labels, since):
                with connect(self._warehouse.scratch / "spill", tz=definition.tz) as connection:
                    with _unswept_columns_explained(loaded, self._seq):
                        table, written = self._compute(connection, snapshot, since, unbroken)
                    if written:
                        self._commit(connection, snapshot, table, written, inputs)
                        segment = written.segment
                        return outcome._replace(rows=segment.rows, is_whole=segment.kind == BASE)
        self._pass(inputs)
        return outcome

    def _starting_points(self, snapshot: Snapshot, inputs: dict[str, str]) -> tuple[int | None, int | None]:
        """`Inputs.since` and `Inputs.unbroken_since`."""
        built = self.mart.built
        if built is None or built.definition != self.mart.definition:
            return None, None
        has_expired = any(
            each.horizon > built.seq for each in snapshot.tables.values() if each.owner != OWNER
        )
        return (
            built.seq if built.inputs == inputs and not has_expired else None,
            built.seq if is_unbroken(snapshot, built.inputs, inputs, built.seq) else None,
        )

    def _compute(
        self, connection: Connection, snapshot: Snapshot, since: int | None, unbroken: int | None
    ) -> Draft:
        definition, store = self.mart.definition, Store(self._warehouse, connection)
        previous = Stored(connection, snapshot, definition) if definition.table in snapshot.tables else None
        with views_of(self._warehouse, connection, snapshot, self._recipe.reads, view_words(self.mart)):
            held, frozen = previous.rows if previous else None, frozen_points(self._catalog)
            rows = self._recipe.compute(Inputs(connection, snapshot, since, held, unbroken, frozen))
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

    def _pass(self, inputs: dict[str, str]) -> None:
        """What was exact at an earlier `_seq` is so at this one too."""
        assert self.mart.built
        self.mart = replace(self.mart, built=replace(self.mart.built, seq=self._seq, inputs=inputs))
        with self._catalog.transaction():
            self.mart.save(self._catalog)


@contextmanager
def _unswept_columns_explained(tables: Sequence[Table], seq: int) -> Iterator[None]:
    try:
        yield
    except duckdb.BinderException as error:
        for column in (each for table in tables for each in table.live_columns):
            if column.added > seq and f'"{column.label.lower()}"' in str(error).lower():
                raise NotSwept(f"the column {column.label}") from None
        raise

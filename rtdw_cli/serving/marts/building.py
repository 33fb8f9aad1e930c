"""Bringing one mart to a `_seq`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import duckdb
from msgspec.structs import replace

from rtdw_cli.serving.marts.batch import Batch, laid_over
from rtdw_cli.serving.marts.definition import OWNER, Built, Mart
from rtdw_cli.serving.marts.inputs import (
    NotSwept,
    fingerprints,
    frozen_points,
    has_changes,
    rewound,
    tables_read,
    views_of,
)
from rtdw_cli.serving.marts.memory import spare_memory
from rtdw_cli.serving.marts.planning import view_words
from rtdw_cli.serving.marts.recipe import Inputs, Whole
from rtdw_cli.serving.marts.recipes import Engine, recipe_of
from rtdw_cli.serving.marts.stored import Stored
from rtdw_cli.serving.marts.storing import Draft, Store
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import BASE, Table
from rtdw_cli.warehouse.snapshot import Snapshot


class Outcome(NamedTuple):
    name: str
    seq: int
    rows: int = 0  # that were written
    is_whole: bool = False
    is_behind: bool = False  # its inputs have later changes, which are not swept


class Build:
    def __init__(
        self, warehouse: Warehouse, batch: Batch, mart: Mart, seq: int, engine: Engine | None = None
    ) -> None:
        self.mart = mart
        self._warehouse = warehouse
        self._catalog = warehouse.catalog
        self._batch = batch
        self._built = mart.built if mart.built and mart.built.definition == mart.definition else None
        self._seq = seq
        self._recipe = recipe_of(mart, engine)
        self._labels = tables_read(warehouse, self._recipe.reads)

    def run(self, rebuild: bool) -> Outcome:
        """Add the mart to the batch, with its new rows if there are any."""
        definition = self.mart.definition
        if any(label.startswith("agg.") for label in self._labels) and self._batch.has_any(self._labels):
            self._batch.commit()  # an aggregate sees only what the catalog names
        with self._batch.snapshot(self._labels | {definition.table.lower()}) as present:
            snapshot = rewound(present, self._seq)
            loaded = [table for table in present.tables.values() if not table.is_derived]
            is_behind = any(table.last_seq > self._seq for table in loaded)
            outcome = Outcome(definition.name, self._seq, is_behind=is_behind)
            reads_history = "history" in view_words(self.mart).lower()
            inputs = fingerprints(self._catalog, snapshot, self._labels, reads_history)
            marts = {
                name: table.changes
                for name, table in snapshot.tables.items()
                if table.owner == OWNER and name != definition.table
            }
            built = self._built
            is_afresh = rebuild or built is None
            since = None if is_afresh else self._since(snapshot, inputs)
            has_new_marts = built is None or built.marts != marts
            is_due = since is None or has_changes(snapshot, self._labels, since)
            draft, count = None, built.rows if built else 0
            if is_due or has_new_marts or self._recipe.is_volatile:
                with connect(self._warehouse.scratch / "spill", tz=definition.tz) as connection:
                    spare_memory(connection, snapshot, definition)
                    with _unswept_columns_explained(loaded, self._seq):
                        draft = self._compute(connection, snapshot, since, has_new_marts)
                    if draft:
                        count = Stored(connection, laid_over(snapshot, draft, self._seq), definition).count()
        built = replace(
            built or Built(definition, 0, 0, 0, inputs, 0, first_seq=self._seq),
            seq=self._seq,
            rows=count,
            inputs=inputs,
            marts=marts,
        )
        self._batch.add(replace(self.mart, built=built), draft, is_afresh)
        if draft is None:
            return outcome
        return outcome._replace(rows=draft.segment.rows, is_whole=draft.segment.kind == BASE)

    def _since(self, snapshot: Snapshot, inputs: dict[str, str]) -> int | None:
        built = self._built
        assert built
        has_expired = any(
            each.horizon > built.seq for each in snapshot.tables.values() if each.owner != OWNER
        )
        return built.seq if built.inputs == inputs and not has_expired else None

    def _compute(
        self, connection: Connection, snapshot: Snapshot, since: int | None, has_new_marts: bool
    ) -> Draft | None:
        definition, store = self.mart.definition, Store(self._warehouse, connection)
        previous = None if since is None else Stored(connection, snapshot, definition).rows
        with views_of(self._warehouse, connection, snapshot, self._recipe.reads, view_words(self.mart)):
            frozen, first_seq = frozen_points(self._catalog), self._built.first_seq if self._built else None
            inputs = Inputs(connection, snapshot, since, previous, frozen, has_new_marts, first_seq)
            rows = self._recipe.compute(inputs)
            if isinstance(rows, Whole):
                return store.write_whole(definition, rows)
            return store.write_changes(snapshot.tables[definition.table], rows)


@contextmanager
def _unswept_columns_explained(tables: Sequence[Table], seq: int) -> Iterator[None]:
    try:
        yield
    except duckdb.BinderException as error:
        for column in (each for table in tables for each in table.live_columns):
            if column.added > seq and f'"{column.label.lower()}"' in str(error).lower():
                raise NotSwept(f"the column {column.label}") from None
        raise

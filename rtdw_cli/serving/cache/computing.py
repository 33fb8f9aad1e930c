"""Running a cached query, for one key or for all of them in one pass, and rendering each key's rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from rtdw_cli.errors import UsageError
from rtdw_cli.incremental.navigator.preparing import with_aggregates
from rtdw_cli.serving.cache.binding import constants, substituted, with_nulls
from rtdw_cli.serving.cache.definition import Cached
from rtdw_cli.serving.cache.formats import Head, renderer_for
from rtdw_cli.serving.cache.freshness import state_of
from rtdw_cli.serving.cache.keys import Key, file_name, key_of
from rtdw_cli.serving.cache.store import BLOCK, Fresh, Moment
from rtdw_cli.sql import spelling
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.query import Request, explain

_KEYS = "_rtdw_keys"
_BATCH_ROWS = 65_536


@contextmanager
def views(
    warehouse: Warehouse, sql: str, tz: str, query: str | None = None
) -> Iterator[tuple[Connection, str]]:
    """A connection with all that the SQL reads, at one `_seq`; and a query, as the navigator has it."""
    try:
        with connect(warehouse.temporary / "spill", tz=tz) as connection:
            request = Request(f"{sql}\n-- rtdw_seq", connection.extract_statements(query or ""), None, tz)
            with with_aggregates(warehouse, connection, request, navigate=query is not None) as routed:
                yield connection, routed[0].query if routed else ""
    except duckdb.Error as error:
        raise explain(warehouse, error) from error


class Computation:
    def __init__(self, connection: Connection, cached: Cached) -> None:
        self.cached, self._connection, self._plan = cached, connection, cached.plan
        self._fields = [f"c{place}" for place in range(1, self._plan.width + 1)]
        types = connection.sql(with_nulls(self._plan.sql, self._plan.types)).types[: len(self._plan.columns)]
        self._renderer = renderer_for(cached.definition, self._plan.columns, types)
        self._cells = ", ".join(self._renderer.cells(self._fields[: len(types)]))
        self._order = [f"c{place} {direction}" for place, direction in self._plan.order or ()]
        self._no_rows = self._fetch(
            f"SELECT * FROM (\n{with_nulls(self._plan.sql, self._plan.types)}\n) LIMIT 0"
        )

    def empty_object(self) -> bytes:
        return self._renderer.render(self._no_rows, Head(self.cached.name, {}), None)

    def one(self, key: Key, query: str | None = None) -> Fresh:
        query = query or substituted(self._plan.sql, constants(key, self._plan.types))
        return self._fresh(key, self._fetch(query))

    def can_be_one_pass(self) -> bool:
        """DuckDB can't join every query to its parameters: not one with LIMIT $n, say."""
        if self._plan.order is None or self._plan.domain is None:
            return False
        self._create_keys(0)
        try:
            self._connection.execute(f"EXPLAIN {self._for_all_keys()}")
        except duckdb.Error:
            return False
        return True

    def every(self) -> Iterator[Fresh]:
        """For each known value, with or without rows. It stops at one more than could ever fit."""
        if not self._plan.types:
            yield self.one({})
        if self._plan.domain is None:
            return
        keys = self._keys(self.cached.definition.max_size // BLOCK + 1)
        if not self._plan.in_one_pass:
            yield from (self.one(key) for key in keys if key)
            return
        done = 0
        for number, rows in _groups(self._connection.sql(self._for_all_keys()).to_arrow_reader(_BATCH_ROWS)):
            yield from (self._fresh(key, self._no_rows) for key in keys[done:number] if key)
            if key := keys[number]:
                yield self._fresh(key, rows)
            done = number + 1
        yield from (self._fresh(key, self._no_rows) for key in keys[done:] if key)

    def _fresh(self, key: Key, rows: pa.Table) -> Fresh:
        render = partial(self._renderer.render, rows, Head(self.cached.name, key))
        return Fresh(file_name(self.cached, key), render, len(rows))

    def _fetch(self, query: str) -> pa.Table:
        order = f" ORDER BY {', '.join(self._order)}" if self._order else ""
        select = f"SELECT {self._cells} FROM (\n{query}\n) AS answer({', '.join(self._fields)}){order}"
        return self._connection.sql(select).to_arrow_reader(_BATCH_ROWS).read_all()

    def _create_keys(self, most: int) -> None:
        names = ", ".join(f"_rtdw_{name}" for name in self._plan.types)
        self._connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE {_KEYS} AS
            SELECT row_number() OVER (ORDER BY {names}) - 1 AS _rtdw, *
            FROM (FROM ({self._plan.domain}) ORDER BY ALL LIMIT {most}) AS domain({names})
        """)

    def _keys(self, most: int) -> Sequence[Key | None]:
        """By number. None is a value that nobody could ask for, such as a date in the year 20000."""
        self._create_keys(most)
        types = self._plan.types
        texts = (spelling.as_text(f"_rtdw_{name}", self._connection.sqltype(types[name])) for name in types)
        keys: list[Key | None] = []
        for row in self._connection.execute(
            f"SELECT {', '.join(texts)} FROM {_KEYS} ORDER BY _rtdw"
        ).fetchall():
            try:
                keys.append(key_of(self.cached, dict(zip(types, row, strict=True))))
            except UsageError:
                keys.append(None)
        return keys

    def _for_all_keys(self) -> str:
        """DuckDB turns the lateral join into joins and groups, so it reads each table once."""
        query = substituted(self._plan.sql, {name: f"{_KEYS}._rtdw_{name}" for name in self._plan.types})
        return f"""
            SELECT {self._cells}, _rtdw
            FROM {_KEYS}, LATERAL (\n{query}\n) AS answer({", ".join(self._fields)})
            ORDER BY {", ".join(["_rtdw", *self._order])}
        """


def _groups(batches: pa.RecordBatchReader) -> Iterator[tuple[int, pa.Table]]:
    """The rows of each number in the last column, which they are sorted by."""
    pieces: list[pa.RecordBatch] = []
    current = -1
    for batch in filter(len, batches):
        numbers, cells = batch.columns[-1].to_numpy(), batch.remove_column(batch.num_columns - 1)
        starts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist()]
        for start, end, number in zip(
            starts, [*starts[1:], len(batch)], numbers[starts].tolist(), strict=True
        ):
            if pieces and number != current:
                yield current, pa.Table.from_batches(pieces)
                pieces = []
            current = number
            pieces.append(cells.slice(start, end - start))
    if pieces:
        yield current, pa.Table.from_batches(pieces)


class Computed(NamedTuple):
    moment: Moment
    objects: Iterator[Fresh]


@contextmanager
def computing(warehouse: Warehouse, cached: Cached, key: Key | None = None) -> Iterator[Computed]:
    """The object of one key, through the navigator, or else those of all keys."""
    plan, tz, catalog = cached.plan, cached.definition.tz, warehouse.catalog
    query = None if key is None else substituted(plan.sql, constants(key, plan.types))
    # Read before the snapshot, so that a commit in between makes the objects stale, not wrongly current.
    state = state_of(catalog, plan.reads, tz)
    with views(warehouse, query or f"{plan.sql}\n{plan.domain or ''}", tz, query) as (connection, routed):
        [(seq,)] = connection.execute("SELECT rtdw_seq()").fetchall()
        is_still = state_of(catalog, plan.reads, tz).version == state.version
        computation = Computation(connection, cached)
        objects = computation.every() if key is None else iter([computation.one(key, routed)])
        yield Computed(Moment(state, state.seq if is_still else seq), objects)

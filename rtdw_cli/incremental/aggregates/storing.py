"""What a refresh has found, as changes to a level's two tables."""

import numpy as np
import pyarrow as pa

from rtdw_cli.incremental.aggregates.definition import GROUP, Level
from rtdw_cli.incremental.aggregates.refresh import Refresh
from rtdw_cli.incremental.core import state
from rtdw_cli.incremental.core.delta import exactly
from rtdw_cli.sql import spelling
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices, arrow_type, mask, whole
from rtdw_cli.stream.events import DELETE, INSERT, Rows
from rtdw_cli.stream.shape import Column, Shape
from rtdw_cli.warehouse.loading.pending import Pending

OWNER = "rtdw-agg"
_BATCH_ROWS = 250_000


class Changes:
    """One commit's worth."""

    def __init__(self, refresh: Refresh, pending: Pending) -> None:
        self._refresh = refresh
        self._connection = refresh.connection
        self._pending = pending
        self._lines = 0

    def add(self, level: Level) -> int:
        """Return how many rows of the level's result change."""
        touched = self._refresh.touched(level)
        if touched is None:
            return 0
        with self._refresh.in_zone():
            self._write(level.state_table, level.plan.state_columns, touched.old, touched.new)
            old_results = state.result(level.plan, touched.old, [GROUP])
            return self._write(level.result_table, level.result_columns, old_results, touched.results)

    def _write(self, table: str, columns: dict[str, str], old: str, new: str) -> int:
        declared = {name: types.canonical(type_) for name, type_ in columns.items()} | {GROUP: types.TEXT}
        shape = Shape(
            {name: Column(type_) for name, type_ in declared.items()},
            key=(GROUP,),
            stated=frozenset(declared),
            complete=True,
        )
        pending, count = self._pending, 0
        if self._refresh.afresh:
            pending.truncate(table, 0, self._take_lines(1)[0], pending.began, source=OWNER)
            pending.declare(table, shape, OWNER)
            changes = f"SELECT *, false FROM {new}"
        else:
            same = " AND ".join(
                f"{exactly(f'new.{identifier(name)}', type_)} IS NOT DISTINCT FROM"
                f" {exactly(f'old.{identifier(name)}', type_)}"
                for name, type_ in declared.items()
            )
            changes = (
                f"SELECT *, false FROM {new} AS new ANTI JOIN {old} AS old ON {same}"
                f" UNION ALL SELECT *, true FROM {old} ANTI JOIN {new} USING ({GROUP})"
            )
        fields = ", ".join(self._as_stored(name, type_) for name, type_ in declared.items())
        schema = pa.schema({name: arrow_type(type_) for name, type_ in declared.items()})
        rows = self._connection.sql(
            f"SELECT {fields}, #{len(declared) + 1} FROM ({changes}) ORDER BY {GROUP}"
        )
        for batch in rows.to_arrow_reader(_BATCH_ROWS):
            *arrays, deleted = batch.columns
            values = pa.table(
                [each.cast(field.type) for each, field in zip(arrays, schema, strict=True)], schema=schema
            )
            ops = np.where(mask(whole(deleted)), DELETE, INSERT)
            stamps = np.zeros(len(ops), np.int64), np.full(len(ops), pending.began)
            pending.add(Rows(table, shape, values, ops, self._take_lines(len(ops))), *stamps, OWNER)
            count += len(ops)
        return count

    def _as_stored(self, name: str, type_: str) -> str:
        value = identifier(name)
        if type_ == "uuid":
            return f"CAST({value} AS VARCHAR)"
        return spelling.as_stored(value, self._connection.sqltype(type_), type_)

    def _take_lines(self, count: int) -> Indices:
        self._lines += count
        return np.arange(self._lines - count, self._lines)

"""Running a plan on rows, and finding the ones on which it fails."""

import json
from dataclasses import dataclass, field

import duckdb
import numpy as np
import pyarrow as pa

from rtdw_cli.flow.transform.images import Image
from rtdw_cli.flow.transform.plan import Output, Plan
from rtdw_cli.flow.transform.scope import BATCH, ROW
from rtdw_cli.stream.arrays import Indices, arrow_type, mask, whole

_NOT_THE_ROWS_FAULT = (
    duckdb.BinderException,
    duckdb.CatalogException,
    duckdb.ParserException,
    duckdb.IOException,
    duckdb.OutOfMemoryException,
    duckdb.InterruptException,
    duckdb.InternalException,
    duckdb.FatalException,
)
_FEW_ROWS = 8


@dataclass(frozen=True)
class Result:
    """What some rows came to. `rows` lacks those that were filtered out, and repeats those multiplied."""

    image: Image
    outputs: list[Output]
    rows: Indices  # in order
    computed: dict[str, pa.Array]
    failed: dict[int, str] = field(default_factory=dict)

    @property
    def multiplied(self) -> Indices:
        repeated: Indices = self.rows[1:][np.diff(self.rows) == 0]
        return repeated

    def among(self, rows: Indices) -> "Result":
        return self._at(np.isin(self.rows, rows, kind="table"))

    def without(self, rows: Indices) -> "Result":
        return self._at(~np.isin(self.rows, rows, kind="table")) if len(rows) else self

    def _at(self, keep: np.ndarray) -> "Result":
        computed = {name: array.filter(keep) for name, array in self.computed.items()}
        return Result(self.image, self.outputs, self.rows[keep], computed)


def evaluate(plan: Plan, image: Image, rows: Indices, outputs: list[Output], filtered: bool = True) -> Result:
    """Unless `filtered`, the joins and the WHERE clause are left out, and every row has a result."""
    computed = [each for each in outputs if not each.copies]
    if not len(rows) or not (computed or (filtered and (plan.scope.filters or plan.scope.join_sql))):
        return Result(
            image, outputs, rows, {each.name: pa.nulls(0, arrow_type(each.type)) for each in computed}
        )
    query = _Query(plan, image, computed, filtered)
    table = query.run(rows)
    found = np.asarray(table.column(0).to_numpy(), np.int64)
    if (np.diff(found) < 0).any():  # a join keeps no order
        order = np.argsort(found, kind="stable")
        table, found = table.take(order), found[order]
    arrays = {each.name: whole(array) for each, array in zip(computed, table.columns[1:], strict=True)}
    return Result(image, outputs, found, arrays, query.failed)


class _Stream:
    """Only a table's stream: given the table itself, DuckDB would import pyarrow.dataset."""

    def __init__(self, table: pa.Table) -> None:
        self.__arrow_c_stream__ = table.__arrow_c_stream__
        self.__arrow_c_schema__ = table.schema.__arrow_c_schema__


class _Query:
    def __init__(self, plan: Plan, image: Image, computed: list[Output], filtered: bool) -> None:
        self._plan, self._image, self._computed, self._filtered = plan, image, computed, filtered
        self._where = plan.where if filtered else "true"
        self._reads = plan.reads if filtered else frozenset().union(*(each.reads for each in computed))
        self.failed: dict[int, str] = {}

    def run(self, rows: Indices, may_probe: bool = True) -> pa.Table:
        try:
            return self._select(rows, [each.sql for each in self._computed], self._where)
        except _NOT_THE_ROWS_FAULT as error:
            raise self._plan.rule.refusal(str(error).partition("\n")[0]) from None
        except duckdb.Error as error:
            # DuckDB's message would quote the value, which may be the very one that the rule hides.
            kind = str(error).partition(":")[0].lower()
        if may_probe and self._probe(rows):
            return self.run(np.setdiff1d(rows, list(self.failed)), may_probe=False)
        if len(rows) > 1:
            parts = np.array_split(rows, 2 if len(rows) > _FEW_ROWS else len(rows))
            return pa.concat_tables(self.run(part, may_probe=False) for part in parts)
        self.failed.update(
            dict.fromkeys(rows.tolist(), f"{self._plan.rule.place} fails on this row ({kind})")
        )
        nothing = [pa.nulls(0, pa.int64()), *(pa.nulls(0, arrow_type(each.type)) for each in self._computed)]
        return pa.table(nothing, self._names(len(nothing)))

    def _probe(self, rows: Indices) -> bool:
        """Find all the failures in one pass. Those in a subquery or a join are left to halving."""
        parts = {"its WHERE clause": f"({self._where}) IS TRUE"}
        parts |= {json.dumps(each.name, ensure_ascii=False): each.sql for each in self._computed}
        fails = [f"TRY(hash({sql})) IS NULL" for sql in parts.values()]
        try:
            table = self._select(rows, fails, f"coalesce(TRY(({self._where}) IS TRUE), true)", typed=False)
        except duckdb.Error:
            return False
        for part, flags in zip(parts, table.columns[1:], strict=True):
            reason = f"{self._plan.rule.place} can't compute {part} for this row"
            self.failed = (
                dict.fromkeys(table.column(0).to_numpy()[mask(flags)].tolist(), reason) | self.failed
            )
        return bool(self.failed)

    def _select(self, rows: Indices, fields: list[str], where: str, typed: bool = True) -> pa.Table:
        scope, image = self._plan.scope, self._image
        columns = {ROW: pa.array(rows)}
        for name in self._reads:
            array = image.typed.get(name, pa.nulls(image.length, pa.string()))
            columns[scope.labels[name]] = array if len(rows) == image.length else array.take(columns[ROW])
        self._plan.connection.register(BATCH, _Stream(pa.table(columns)))
        names = self._names(len(fields) + 1)
        named = [f"{sql} AS {name}" for sql, name in zip([ROW, *fields], names, strict=True)]
        table = self._plan.connection.sql(
            f"{scope.query(named, self._reads, self._filtered)} WHERE {where}"
        ).to_arrow_table()
        if not typed:
            return table
        held = [pa.int64(), *(arrow_type(each.type) for each in self._computed)]
        return table.cast(pa.schema(zip(names, held, strict=True)))

    @staticmethod
    def _names(count: int) -> list[str]:
        return [f"rtdw_{place}" for place in range(count)]

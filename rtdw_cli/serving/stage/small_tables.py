"""The rows of many small tables' files, from one query for a pool of them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from rtdw_cli.serving.stage.every_change import JOURNAL_OP, eras_with
from rtdw_cli.serving.stage.extracts import Extract, Extractor, change_headings
from rtdw_cli.serving.stage.settings import Mode
from rtdw_cli.sql.connection import Connection
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import arrow_type
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.following.pool import Pool, pooled
from rtdw_cli.warehouse.records import Frozen, StoredColumn, Table
from rtdw_cli.warehouse.views import TableViews, typed

_STAMPS = {"_op": types.TEXT, "_seq": "bigint", "_ts": "timestamptz"}
_MANY_ROWS = 1 << 18


class Ready(NamedTuple):
    """A file's rows, in memory and in order."""

    name: str  # the table's
    columns: list[StoredColumn]
    rows: pa.RecordBatch  # with `_STAMPS`, unless it is a full extract

    def extract(self, connection: Connection) -> Extract:
        connection.register("ready", pa.table(self.rows))
        stamps = _STAMPS if "_op" in self.rows.schema.names else {}
        values = [f"{each.alias}::UUID" if each.type == "uuid" else typed(each) for each in self.columns]
        kinds = [types.TEXT if each.type == types.UNKNOWN else each.type for each in self.columns]
        return Extract(
            f"(SELECT {', '.join([*stamps, *values])} FROM ready)",
            change_headings(self.columns) if stamps else [each.label for each in self.columns],
            types=list(map(connection.sqltype, [*stamps.values(), *kinds])),
        )


def ready_tables(extractor: Extractor, mode: Mode, afters: dict[str, int]) -> Iterator[list[Ready]]:
    """Some at a time, those of the tables that are unchanged after their `_seq`, or small."""
    (reader, budget), snapshot, upto = extractor.log_reader, extractor.snapshot, extractor.upto
    columns_of: dict[str, list[StoredColumn]] = {}
    unchanged: list[Ready] = []
    alike: dict[int, list[Era]] = defaultdict(list)
    for name, after in afters.items():
        table, columns = snapshot.tables[name], TableViews(reader, snapshot, name, Frozen(upto)).columns
        columns = columns_of[name] = [each for each in columns if mode != "net" or each.dropped is None]
        if not columns or any(each.name == JOURNAL_OP for each in columns):
            continue
        if mode != "full" and (table.last_seq <= after or not snapshot.files(name)):
            unchanged.append(
                Ready(name, columns, _none(_STAMPS | {each.alias: each.type for each in columns}))
            )
        elif _can_pool(table, columns, mode):
            alike[upto if mode == "full" else after] += eras_with(reader, snapshot, name, columns)
    yield unchanged
    for after, eras in alike.items():
        for pool in pooled(eras, after, mode == "net", budget.scratch):
            if isinstance(pool, Pool):
                names = (member.era.table.name for member in pool.members)
                shared = zip(names, pool.share_out(_answer(extractor, pool, mode, after)), strict=True)
                yield [Ready(name, columns_of[name], rows) for name, rows in shared]


def _can_pool(table: Table, columns: list[StoredColumn], mode: Mode) -> bool:
    """A pool compares values as they are stored, and some types' texts differ or sort otherwise."""
    if len(table.keys) != 1 or (mode == "full" and table.horizon):
        return False
    compared = {"changes": [], "net": columns, "full": table.key_columns or columns}[mode]
    return all(each.type in (types.stored_as(each.type), "json", types.UNKNOWN) for each in compared)


def _answer(extractor: Extractor, pool: Pool, mode: Mode, after: int) -> pa.RecordBatch:
    """The stand-in's own extract."""
    _, budget = extractor.log_reader
    extract = extractor.table(pool.era.table.name, mode, after, pool.snapshot)
    # Changes tie only if they are the deletes of a truncate, which go by key: the first of its columns.
    order = extract.order or f"_ord, #{len(_STAMPS) + 1}, _ts"
    query = f"SELECT {', '.join(extract.headings)} FROM (FROM {extract.rows} ORDER BY {order})"
    none = _none({name: _STAMPS.get(name, "bigint") for name in extract.headings})
    return pa.concat_batches([none, *(chunk.cast(none.schema) for chunk in budget.read(query, _MANY_ROWS))])


def _none(columns: dict[str, str]) -> pa.RecordBatch:
    return pa.record_batch({name: pa.nulls(0, arrow_type(type_)) for name, type_ in columns.items()})

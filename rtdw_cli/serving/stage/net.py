"""The net changes of a range of `_seq`, as relations of `_op`, `_seq`, `_ts`, the columns and `_ord`."""

from itertools import pairwise

from rtdw_cli.sql.connection import run_with_room
from rtdw_cli.stream import types
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.following.budget import Budget
from rtdw_cli.warehouse.following.changes import ChangeLog
from rtdw_cli.warehouse.following.turns import Chunks
from rtdw_cli.warehouse.records import StoredColumn
from rtdw_cli.warehouse.views import typed

_PART_BYTES, _CHUNKS_A_PART = 32 << 20, 8


def has_ends(era: Era, after: int, upto: int) -> bool:
    """Whether the range replaces or deletes any row."""
    if not era.may_have_ended(after):
        return False
    ended = era.narrow.ended(after, upto, only_deleted_values=True)
    return bool(run_with_room(era.connection, f"SELECT 1 FROM {ended} LIMIT 1"))


def by_key(era: Era, columns: list[StoredColumn], after: int, upto: int) -> str:
    """A row for each key that the range leaves otherwise than it found it, stamped by its last change.

    The values are as they are stored; see `with_types`.
    """
    values = "".join(f", {column.alias}" for column in columns)
    new, old = (
        [value for column in columns for value in _compared(column, typed(column, f"{row}.{column.alias}"))]
        for row in ("new", "old")
    )
    differs = " OR ".join(f"{one} IS DISTINCT FROM {other}" for one, other in zip(new, old, strict=True))
    new_values = "".join(f", new.{column.alias}" for column in columns)
    return f"""(
        WITH ended AS MATERIALIZED (FROM {era.ended(after, upto)}),
            -- Of the keys whose last version was deleted.
            last_deletes AS (
                SELECT {era.keys}, _end_seq, _end_ts, _end_ord
                FROM (FROM ended WHERE _end_op = 'delete') AS old
                ANTI JOIN {era.began(after, upto)} AS new ON {_same_key(era)} AND new._ord > old._ord
            )
        SELECT if(old._ord IS NULL, 'insert', 'update') AS _op, new._seq, new._ts{new_values}, new._ord
        FROM (FROM {era.began(after, upto)} ANTI JOIN ended USING ({era.keys}, _ord)) AS new
        LEFT JOIN (FROM ended WHERE _seq <= {after}) AS old ON {_same_key(era)}
        WHERE old._ord IS NULL OR {differs}
        UNION ALL
        SELECT 'delete', last_deletes._end_seq, last_deletes._end_ts{values}, last_deletes._end_ord
        FROM ended JOIN last_deletes USING ({era.keys}) WHERE _seq <= {after}
    )"""


def with_types(rows: str, columns: list[StoredColumn]) -> str:
    values = "".join(f", {typed(column)} AS {column.alias}" for column in columns)
    return f"(SELECT _op, _seq, _ts{values}, _ord FROM {rows})"


def sorted_in_parts(budget: Budget, rows: str, order: list[str], width: int) -> Chunks:
    """By an order that begins with `_ord`. DuckDB needs far more memory to spill a sort of many columns."""
    every = _PART_BYTES // width + 1
    starts = f"SELECT _ord FROM {rows} QUALIFY row_number() OVER (ORDER BY _ord) % {every} = 0 ORDER BY _ord"
    cuts = [cut for chunk in budget.read(starts, every) for cut in chunk["_ord"].to_pylist()]
    for low, high in pairwise([-1, *dict.fromkeys(cuts), 1 << 62]):
        part = f"FROM {rows} WHERE _ord > {low} AND _ord <= {high} ORDER BY {', '.join(order)}"
        yield from budget.read(part, every // _CHUNKS_A_PART + 1)


def by_row(log: ChangeLog, columns: list[StoredColumn], after: int, upto: int) -> str:
    """With no key to go by: an insert for each copy of a row gained, and a delete for each one lost."""
    aliases = ", ".join(column.alias for column in log.table.live_columns)
    weighted = log.weighted(after, upto) + (f" AS weighted({aliases})" if aliases else "")
    values = "".join(f", {column.alias}" for column in columns)
    groups = "".join(f", {value}" for column in columns for value in _compared(column, column.alias))
    return f"""(
        SELECT if(balance < 0, 'delete', 'insert') AS _op, _seq, _ts{values}, _ord,
            unnest(range(abs(balance)))
        FROM (
            SELECT sum(_weight)::BIGINT AS balance,
                max(_seq) AS _seq, max(_ts) AS _ts, max(_ord) AS _ord{values}
            FROM {weighted} GROUP BY (){groups}
        )
    )"""


def _compared(column: StoredColumn, value: str) -> list[str]:
    """SQL takes 0.0 for -0.0 and a month for 30 days, but a change from one to the other is a change."""
    has_spellings = column.type in types.FLOATS or column.type != types.stored_as(column.type)
    return [value, f"{value}::VARCHAR"] if has_spellings else [value]


def _same_key(era: Era) -> str:
    return " AND ".join(f"new.{name} = old.{name}" for name in era.key)

"""The stream's rows as the log holds them: each either puts a whole row or deletes one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import INSTANT, Indices, mask
from rtdw_cli.stream.events import DELETE, UPDATE, Rows
from rtdw_cli.stream.shape import Shape, distinct_names
from rtdw_cli.stream.table_reader import lists_name
from rtdw_cli.warehouse.records import BOOKKEEPING
from rtdw_cli.warehouse.spans import Span


def file_names(shape: Shape) -> dict[str, str]:
    """The name in the file of each column that has a type."""
    names = [name for name, column in shape.columns.items() if column.type != types.UNKNOWN]
    return dict(zip(names, distinct_names(names, BOOKKEEPING), strict=True))


def log_rows(rows: Rows, names: dict[str, str], seqs: Indices, ords: Indices, times: Indices) -> pa.Table:
    """`ords` are odd, which leaves room before each for the delete that an update may bring.

    That is the delete of the old key, if the key has changed, or in a bag, of the old row.
    """
    new = dict(zip(rows.values.column_names, rows.values.columns, strict=True))
    old = (
        dict(zip(rows.before.type.names, rows.before.flatten(), strict=True))
        if rows.before is not None
        else {}
    )
    deleted = rows.ops == DELETE
    displaces = np.zeros(len(rows), np.bool_)
    if rows.before is not None and rows.shape.key:
        for name in old.keys() & set(rows.shape.key):
            new[name] = pc.coalesce(new[name], old[name]) if new[name].null_count else new[name]
            displaces |= mask(pc.not_equal(new[name], old[name])) & ~deleted
        old = {
            name: pc.coalesce(old[name], new[name]) if name in old else new[name] for name in rows.shape.key
        }
    elif rows.before is not None:
        has_before = mask(rows.before.is_valid())
        displaces = has_before & (rows.ops == UPDATE)
        for name in names:
            takes_old = has_before & deleted
            if rows.unchanged is not None:
                takes_old |= has_before & lists_name(rows.unchanged, name)
            if takes_old.any():
                new[name] = pc.if_else(takes_old, old.get(name, pa.scalar(None, new[name].type)), new[name])

    def assemble(
        values: dict[str, pa.Array], ords: Indices, deleted: pa.Array, unchanged: pa.Array | None
    ) -> pa.Table:
        columns = {names[name]: values.get(name) or pa.nulls(len(rows), new[name].type) for name in names}
        columns |= {"_seq": pa.array(seqs), "_ord": pa.array(ords), "_ts": pa.array(times, INSTANT)}
        columns["_deleted"] = deleted
        if not rows.shape.key:
            columns["_row"] = pa.nulls(len(rows), pa.int64())
        elif unchanged is not None:
            columns["_unchanged"] = unchanged
        return pa.table(columns)

    puts = assemble(new, ords, pa.array(deleted), rows.unchanged)
    if not displaces.any():
        return puts
    no_names = None if rows.unchanged is None else pa.nulls(len(rows), rows.unchanged.type)
    return pa.concat_tables(
        [assemble(old, ords - 1, pa.repeat(True, len(rows)), no_names).filter(displaces), puts]
    )


def rising_span(rows: pa.Table, key: list[str]) -> Span | None:
    """The first and last key of log rows that only put, if it is one integer and rises from row to row."""
    if (
        len(key) != 1
        or not pa.types.is_integer(rows[key[0]].type)
        or rows[key[0]].null_count
        or deletes_in(rows)
    ):
        return None
    keys = rows[key[0]].to_numpy()
    return (int(keys[0]), int(keys[-1])) if (keys[1:] > keys[:-1]).all() else None


def deletes_in(rows: pa.Table) -> int:
    return sum(chunk.true_count for chunk in rows["_deleted"].chunks)

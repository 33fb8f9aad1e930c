"""Changes as a subscription sees them: through its condition, and with its columns."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.stream.arrays import Indices, whole
from rtdw_cli.stream.events import DELETE, UPDATE, Rows
from rtdw_cli.stream.shape import Shape

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def as_seen(rows: Rows, places: Indices, ops: Indices) -> Rows:
    """The changes at `places`. An update that is seen as an insert or a delete is only one of its halves."""
    assert rows.tx is not None and rows.ts is not None
    if rows.before is None and np.array_equal(places, np.arange(len(rows))):
        return replace(rows, ops=ops)
    values, before = rows.values.take(places), None
    if rows.before is not None:
        before = rows.before.take(pa.array(places, mask=ops != UPDATE))
        leaves = (ops == DELETE) & (rows.ops[places] == UPDATE)
        if leaves.any():
            old = pa.Table.from_struct_array(rows.before.take(places[leaves]))
            order = np.arange(len(places))
            order[leaves] = len(places) + np.arange(len(old))
            values = pa.concat_tables([values, old]).take(order)
    stamps = rows.tx.take(places), rows.ts.take(places)
    return Rows(rows.table, rows.shape, values, ops, rows.lines[places], *stamps, before)


def with_columns(rows: Rows, columns: tuple[str, ...]) -> Rows:
    """Only those of the columns that the table has, in `_before` too. None at all means all."""
    if not columns:
        return rows
    shape = narrowed(rows.shape, columns)
    names, before = list(shape.columns), None
    if rows.before is not None and names:
        fields = [whole(rows.before.field(name)) for name in names]
        before = pa.StructArray.from_arrays(fields, names, mask=rows.before.is_null())
    return replace(rows, shape=shape, values=rows.values.select(names), before=before)


def lines_with_columns(lines: bytes, columns: tuple[str, ...]) -> bytes:
    """As `with_columns`, for changes that are already spelled."""
    names = ("_table", "_op", "_tx", "_ts", *columns, "_before", "_delivery")
    changes = []
    for members in _MEMBERS.decode_lines(lines):
        change: dict[str, object] = {name: members[name] for name in names if name in members}
        if "_before" in change:
            old = _MEMBERS.decode(members["_before"])
            change["_before"] = {name: old[name] for name in columns if name in old}
        changes.append(change)
    return msgspec.json.Encoder().encode_lines(changes)


def narrowed(shape: Shape, columns: tuple[str, ...]) -> Shape:
    if not columns:
        return shape
    kept = {name: shape.columns[name] for name in columns if name in shape.columns}
    references = tuple(each for each in shape.references if kept.keys() >= set(each.columns))
    return Shape(kept, shape.key if kept.keys() >= set(shape.key) else (), references)

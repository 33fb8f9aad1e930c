"""A stream that begins in mid-history, stored as a journal: each change is a new row that says what happened.

A warehouse would drop the delete of a row that it never had, and take an update of one for an insert.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.errors import BadData
from rtdw_cli.stream.arrays import mask, whole
from rtdw_cli.stream.events import INSERT, OPS, Batch, Declared, Event, Rows, Truncate
from rtdw_cli.stream.shape import Column, Shape

_OWN = "rtdw.journal."
_OP, _HAS_OLD, _OLD = f"{_OWN}op", f"{_OWN}has_old", f"{_OWN}old."
_STAMPS = {_OP: Column("bigint"), _HAS_OLD: Column("boolean")}
_TRUNCATE = len(OPS)


class Truncation(NamedTuple):
    line: int
    seq: int
    text: str


def packed(events: Iterable[Event]) -> Iterator[Event]:
    last_line = 0
    for event in events:
        if isinstance(event, Truncate):
            last_line += 1  # its own line has no number here, but the one after the last row's is free
            entry, at = pa.table({_OP: [_TRUNCATE], _HAS_OLD: [False]}), np.array([last_line])
            yield Batch([Rows(event.table or "", Shape(_STAMPS), entry, np.array([INSERT]), at)])
        elif isinstance(event, Batch):
            last_line = max([last_line, *(int(rows.lines[-1]) for rows in event.rows), *event.rejects])
            yield replace(event, rows=[_entries(rows) for rows in event.rows])
        elif isinstance(event, Declared):
            yield Declared(event.table, _journal_shape(event.shape))
        else:
            yield event


def unpacked(rows: Rows) -> tuple[Rows, list[Truncation]]:
    """The changes as they were sent. Rows that are not a journal's stay as they are."""
    if _OP not in rows.shape.columns:
        return rows, []
    assert rows.tx is not None
    shape, ops = source_shape(rows.shape), rows.values[_OP].to_numpy()
    names, before = list(shape.columns), None
    if names:
        old = [whole(rows.values[_OLD + name]) for name in names]
        before = pa.StructArray.from_arrays(old, names, mask=pa.array(~mask(rows.values[_HAS_OLD])))
    truncates = []
    for place in np.flatnonzero(ops == _TRUNCATE).tolist():
        seq = rows.tx[place].as_py()
        text = msgspec.json.encode(Truncate(rows.table, seq)).decode() + "\n"
        truncates.append(Truncation(int(rows.lines[place]), seq, text))
    return replace(rows, shape=shape, values=rows.values.select(names), ops=ops, before=before), truncates


def source_shape(shape: Shape) -> Shape:
    """A table's shape as the stream had it."""
    return shape._replace(
        columns={name: of for name, of in shape.columns.items() if not name.startswith(_OWN)}
    )


def _journal_shape(shape: Shape) -> Shape:
    old = {_OLD + name: column for name, column in shape.columns.items()}
    return Shape(shape.columns | old | _STAMPS, stated=shape.stated | {_OLD + name for name in shape.stated})


def _entries(rows: Rows) -> Rows:
    if rows.unchanged is not None and len(rows.unchanged.flatten()):
        raise BadData(
            f"an update of {rows.table} leaves out a column as _unchanged, and its value is unknown.",
            "Load the stream into a warehouse, and dispatch from that.",
        )
    new = {name: whole(rows.values[name]) for name in rows.values.column_names}
    sent = (
        {} if rows.before is None else dict(zip(rows.before.type.names, rows.before.flatten(), strict=True))
    )
    old = {_OLD + name: sent.get(name, pa.nulls(len(rows), each.type)) for name, each in new.items()}
    has_old = np.zeros(len(rows), np.bool_) if rows.before is None else mask(rows.before.is_valid())
    entries = pa.table(new | old | {_OP: rows.ops.astype(np.int64), _HAS_OLD: has_old})
    shape = _journal_shape(rows.shape)
    return Rows(rows.table, shape, entries, np.full(len(rows), INSERT), rows.lines, ts=rows.ts)

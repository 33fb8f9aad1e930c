"""A stream as a journal: each change becomes a new row that says what happened.

A warehouse drops the delete of a row that it never had, and takes an update of one for an insert. A stream
that begins in mid-history is full of those, and the consumer needs them as they are.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.errors import BadData
from rtdw_cli.serving.stage.every_change import JOURNAL_OP
from rtdw_cli.stream import types, values
from rtdw_cli.stream.arrays import Mask, mask, whole
from rtdw_cli.stream.events import DELETE, INSERT, OPS, UPDATE, Batch, Declared, Event, Rows, Truncate
from rtdw_cli.stream.shape import Column, Shape
from rtdw_cli.stream.table_reader import lists_name

_OP_COLUMN = {JOURNAL_OP: Column(types.TEXT)}


def as_journal(events: Iterable[Event]) -> Iterator[Event]:
    """Line numbers are doubled, which leaves room before each update for the delete that it may bring."""
    last_line = 0
    for event in events:
        if isinstance(event, Declared):
            yield Declared(event.table, _journal_shape(event.shape))
        elif isinstance(event, Truncate):
            last_line += 1
            yield Batch([_truncate_entry(event, last_line)])
        elif isinstance(event, Batch):
            entries = [_entries(rows) for rows in event.rows]
            rejects = {2 * line + 1: reject for line, reject in event.rejects.items()}
            commit_lines = 2 * event.commit_lines + 1
            last_line = max(
                [last_line, *(int(rows.lines[-1]) for rows in entries), *rejects, *commit_lines[-1:].tolist()]
            )
            yield Batch(entries, event.commits, commit_lines, rejects)
        else:
            yield event


def source_shape(shape: Shape) -> Shape:
    """A journal's shape, as the stream had it."""
    return shape._replace(columns={name: each for name, each in shape.columns.items() if name != JOURNAL_OP})


def _journal_shape(shape: Shape) -> Shape:
    # Never complete: rows that are still to be staged keep a column that the source has dropped since.
    return Shape(shape.columns | _OP_COLUMN, stated=shape.stated)


def _entries(rows: Rows) -> Rows:
    new = {name: whole(rows.values[name]) for name in rows.values.column_names}
    old = {} if rows.before is None else dict(zip(rows.before.type.names, rows.before.flatten(), strict=True))
    has_before = np.zeros(len(rows), np.bool_) if rows.before is None else mask(rows.before.is_valid())
    for name in new.keys() & old.keys():
        takes_old = has_before & (rows.ops == DELETE) & mask(old[name].is_valid())
        if takes_old.any():
            new[name] = pc.if_else(takes_old, old[name], new[name])
    for name in new if rows.unchanged is not None else ():
        if (unsent := lists_name(rows.unchanged, name)).any():
            if name not in old or (unsent & mask(old[name].is_null())).any():
                raise BadData(
                    f"an update of {rows.table} leaves out {name} as _unchanged, and its value is unknown.",
                    "Load the stream into a warehouse, and stage from that.",
                )
            new[name] = pc.if_else(unsent, old[name], new[name])

    displaces = has_before & (rows.ops == UPDATE) & _changes_identity(rows, old, new)
    table = pa.table(new | {JOURNAL_OP: pa.array(OPS).take(np.where(displaces, INSERT, rows.ops))})
    lines, ts = 2 * rows.lines + 1, rows.ts
    if displaces.any():
        gone = {name: old.get(name, pa.nulls(len(rows), new[name].type)) for name in new}
        deletes = pa.table(gone | {JOURNAL_OP: pa.repeat("delete", len(rows))}).filter(displaces)
        lines = np.concatenate([lines, 2 * rows.lines[displaces]])
        order = np.argsort(lines)
        table, lines = pa.concat_tables([table, deletes]).take(order), lines[order]
        ts = None if ts is None else pa.concat_arrays([ts, ts.filter(displaces)]).take(order)
    return Rows(rows.table, _journal_shape(rows.shape), table, np.full(len(lines), INSERT), lines, ts=ts)


def _changes_identity(rows: Rows, old: dict[str, pa.Array], new: dict[str, pa.Array]) -> Mask:
    """Where the new row doesn't name the old one: its key has changed, or the table has none."""
    changed = np.full(len(rows), not rows.shape.key)
    for name in old.keys() & set(rows.shape.key):
        changed |= mask(pc.not_equal(new[name], old[name]))
    return changed


def _truncate_entry(line: Truncate, number: int) -> Rows:
    ts = None if line.ts is None else values.parse(pa.array([line.ts]), "timestamptz")
    entry = pa.table({JOURNAL_OP: ["truncate"]})
    return Rows(line.table or "", Shape(_OP_COLUMN), entry, np.array([INSERT]), np.array([number]), ts=ts)

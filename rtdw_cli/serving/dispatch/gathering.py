"""The log's batches put together into larger ones, since each costs a query for every shape of condition."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from rtdw_cli.stream.events import Batch, Rows
from rtdw_cli.warehouse.following.feed import Change

_BYTES = 8 << 20
_BYTES_A_LINE = 150  # besides its values, once it is spelled


def gathered(events: Iterable[Change]) -> Iterator[Batch]:
    """Each has one `Rows` for a table under one key, and of its commits only the last."""
    waiting: list[Batch] = []
    size = 0
    for event in events:
        if isinstance(event, Batch):
            waiting.append(event)
            size += _BYTES_A_LINE * sum(map(len, event.rows))
            if size <= _BYTES:  # asking takes long
                size += sum(rows.values.nbytes for rows in event.rows)
            if size > _BYTES:
                yield _merged(waiting)
                waiting, size = [], 0
    if waiting:
        yield _merged(waiting)


def halves(batch: Batch) -> list[Batch]:
    middle = int(np.median(np.concatenate([rows.lines for rows in batch.rows]))) + 1
    head, tail = Batch(batch.rows).split(middle)
    return [head, Batch(tail.rows, batch.commits)]


def _merged(batches: list[Batch]) -> Batch:
    tables: dict[tuple[object, ...], list[Rows]] = {}
    for batch in batches:
        for rows in batch.rows:
            tables.setdefault((rows.table, rows.shape.key), []).append(rows)
    commits = [batch.commits[-1] for batch in batches if batch.commits]
    return Batch([_joined(parts) for parts in tables.values()], commits[-1:])


def _joined(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    before = next((rows.before for rows in parts if rows.before is not None), None)
    if before is not None:
        olds = [pa.nulls(len(rows), before.type) if rows.before is None else rows.before for rows in parts]
        before = pa.concat_arrays(olds)
    return Rows(
        parts[0].table,
        parts[0].shape,
        pa.concat_tables([rows.values for rows in parts]),
        np.concatenate([rows.ops for rows in parts]),
        np.concatenate([rows.lines for rows in parts]),
        pa.concat_arrays([rows.tx for rows in parts]),
        pa.concat_arrays([rows.ts for rows in parts]),
        before,
    )

"""The table `rejects`: bad lines, kept whole until they are replayed."""

import uuid

import numpy as np
import pyarrow as pa

from rtdw_cli.stream.arrays import INSTANT, Indices, arrow_type
from rtdw_cli.stream.events import DELETE, INSERT, Reject, Rows
from rtdw_cli.stream.shape import Column, Shape
from rtdw_cli.warehouse.records import REJECT_COLUMNS, REJECTS

_SHAPE = Shape({name: Column(type_) for name, type_ in REJECT_COLUMNS.items()}, key=("id",))


def as_rows(rejects: dict[int, Reject], now: int) -> Rows:
    """Rows of `rejects`, for bad lines by their line numbers."""
    lines = sorted(rejects)
    kept = [rejects[line] for line in lines]
    values = {
        "id": [str(uuid.uuid4()) for _ in kept],
        "table_name": [reject.table for reject in kept],
        "place": [reject.place for reject in kept],
        "reason": [reject.reason for reject in kept],
        "line": [reject.line.decode(errors="backslashreplace") for reject in kept],
        "bytes": [reject.line for reject in kept],
        "replayable": [reject.replayable for reject in kept],
        "rejected_at": pa.repeat(pa.scalar(now, INSTANT), len(kept)),
    }
    table = pa.table(values, pa.schema({name: arrow_type(type_) for name, type_ in REJECT_COLUMNS.items()}))
    return Rows(REJECTS, _SHAPE, table, np.full(len(kept), INSERT), np.array(lines))


def removals(ids: pa.Array, lines: Indices) -> Rows:
    values = {
        name: ids if name == "id" else pa.nulls(len(ids), arrow_type(type_))
        for name, type_ in REJECT_COLUMNS.items()
    }
    return Rows(REJECTS, _SHAPE, pa.table(values), np.full(len(ids), DELETE), lines)

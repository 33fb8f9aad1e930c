"""A result that rtdw-watch sends whole again, as when it restarts, must set off no action again.

Of a table with a key, the spool itself keeps only the difference. This does the same for one without.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rtdw_cli.stream.events import DELETE, INSERT, UPDATE, Rows
from rtdw_cli.stream.writer import row_lines
from rtdw_cli.warehouse.catalog import Catalog

_RANGES = ("dispatch", "resent")
_OPEN_END = 2**62
_KEPT_RANGES = 10_000


def note_resending(catalog: Catalog, is_under_way: bool) -> None:
    """Keep the ranges of `_seq` in which whole tables are replaced. Our own commits may come in between."""
    with catalog.transaction():
        ranges = [[first, min(end, catalog.seq + 1)] for first, end in catalog.entry(*_RANGES) or []]
        if is_under_way:
            ranges.append([catalog.seq + 1, _OPEN_END])
        catalog.put_entry(*_RANGES, ranges[-_KEPT_RANGES:])


def netted(catalog: Catalog, rows: Rows) -> Rows:
    """Rows that are deleted and inserted again cancel, and a result of one row changes by an update."""
    if rows.shape.key or not (rows.ops == DELETE).any():
        return rows
    assert rows.tx is not None
    lowest, highest = rows.tx[0].as_py(), rows.tx[-1].as_py()
    for first, end in catalog.entry(*_RANGES) or []:
        if first <= highest and lowest < end:
            assert rows.tx is not None
            seqs = rows.tx.to_numpy()
            if places := np.flatnonzero((first <= seqs) & (seqs < end)).tolist():
                rows = _net(rows, places)
    return rows


def _net(rows: Rows, places: list[int]) -> Rows:
    bare = Rows(
        rows.table, rows.shape, rows.values.take(places), np.full(len(places), INSERT), np.array(places)
    )
    keep = np.ones(len(rows), np.bool_)
    deleted = defaultdict(list)
    for place, text in zip(places, row_lines(bare).to_pylist(), strict=True):
        if rows.ops[place] == DELETE:
            deleted[text].append(place)
        elif rows.ops[place] == INSERT and deleted[text]:
            keep[[place, deleted[text].pop()]] = False
    if keep.all() and rows.ops[places].tolist() == [DELETE, INSERT]:
        old, new = places
        keep[old], ops = False, rows.ops.copy()
        ops[new] = UPDATE
        values = rows.values.to_struct_array().combine_chunks()
        others = pa.nulls(len(rows), values.type) if rows.before is None else rows.before
        order = np.arange(len(rows))
        order[new] = len(rows) + old
        rows = replace(rows, ops=ops, before=pa.concat_arrays([others, values]).take(order))
    return rows.where(keep)

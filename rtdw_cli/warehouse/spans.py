"""Telling from the catalog alone that a table's changes only add rows, as when it is keyed by a counter.

A log segment has bounds only if its key is one integer, it has no deletes, and no key is in it twice.
"""

import json
from collections.abc import Iterable
from itertools import pairwise

from rtdw_cli.stream import types
from rtdw_cli.warehouse.records import Segment, read_layout

Span = tuple[int, int]  # the lowest and the highest key


def log_bounds(span: Span | None, rows: int) -> str | None:
    """With the count of rows, so that they can never pass for those of a segment made from this one."""
    return span and json.dumps([[str(span[0])], [str(span[1])], rows])


def have_distinct_keys(segments: Iterable[Segment], key: int) -> bool:
    """`key` is the id of the one key column."""
    spans = []
    for segment in segments:
        if not segment.bounds or read_layout(segment.layout)[key][1] not in types.INTEGERS:
            return False
        [low], [high], *counted = json.loads(segment.bounds)
        if counted not in ([], [segment.rows]):
            return False
        spans.append((int(low), int(high)))
    return all(lower[1] < upper[0] for lower, upper in pairwise(sorted(spans)))

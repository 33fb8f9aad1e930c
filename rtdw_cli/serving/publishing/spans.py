"""Which rows go in which file.

A file holds the versions that began in a span of `_ord`. So whatever the key, new rows go in new files, a
version that ends names the one file to rewrite, and rows that change often gather in the newest files. Those
are kept small, and older ones grow with their age.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

_LEAST_ROWS = 32_768
_CROWD = 4  # neighbours that would fit in one file are left alone until there are so many


class Span(NamedTuple):
    low: int
    high: int  # included
    rows: int


def crowded(spans: Sequence[Span], most_rows: int) -> set[Span]:
    """The spans that are worth merging with their neighbours."""
    return {span for group in _filled(spans, (), most_rows) if len(group) >= _CROWD for span in group}


def is_small(span: Span, most_rows: int) -> bool:
    """Whether it fits in a file of any age."""
    return span.rows <= min(_LEAST_ROWS, most_rows)


def cut(pieces: Sequence[Span], kept: Collection[Span], most_rows: int) -> list[Span]:
    """The files for pieces that lie between the spans that are kept."""
    groups = _filled(sorted([*pieces, *kept]), kept, most_rows)
    return [_joined(group) for group in groups if group[0] not in kept]


def _filled(spans: Sequence[Span], alone: Collection[Span], most_rows: int) -> list[list[Span]]:
    """Neighbours in groups of a file's worth: half as many rows as are newer, within limits."""
    groups: list[list[Span]] = []
    newer = room = 0
    for span in reversed(spans):
        if span.rows > room or span in alone or not groups:
            groups.append([])
            room = 0 if span in alone else min(max(newer // 2, _LEAST_ROWS), most_rows)
        groups[-1].append(span)
        room -= span.rows
        newer += span.rows
    return [group[::-1] for group in reversed(groups)]


def _joined(spans: Sequence[Span]) -> Span:
    return Span(spans[0].low, spans[-1].high, sum(span.rows for span in spans))

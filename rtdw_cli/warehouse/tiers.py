"""Choosing small segments to combine, so that each row is rewritten only a few times."""

import math
from collections.abc import Iterable

from rtdw_cli.warehouse.records import Segment


def crowded(segments: Iterable[Segment], fan_in: int) -> list[list[Segment]]:
    """Each group of at least `fan_in` segments whose numbers of rows are within that factor of each other."""
    tiers: dict[int, list[Segment]] = {}
    for segment in segments:
        tiers.setdefault(int(math.log(segment.rows, fan_in) + 1e-9), []).append(segment)
    return [tier for _, tier in sorted(tiers.items()) if len(tier) >= fan_in]

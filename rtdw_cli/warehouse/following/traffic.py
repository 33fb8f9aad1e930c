"""The lanes of many eras at once: the small ones pooled, and each with its share of the memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import Self

import numpy as np
import pyarrow as pa

from rtdw_cli.stream.writer import lines_of_each
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.following.batches import LINE, STAMPS, Piece, sequence_of
from rtdw_cli.warehouse.following.budget import Budget
from rtdw_cli.warehouse.following.conditions import Condition
from rtdw_cli.warehouse.following.lanes import Lane, chunk_rows, shape_of
from rtdw_cli.warehouse.following.pool import Pool, pooled
from rtdw_cli.warehouse.following.turns import Chunks, spooled, turns

# For the current chunks of all lanes together. Each column of a chunk costs the same few calls, however
# short it is, so many columns need more room to pay.
_LEAST_BYTES, _BYTES_A_COLUMN, _MOST_BYTES = 3 << 20, 20 << 10, 16 << 20
_FEW_LANES = 2
_SPELLED_TOGETHER = 16  # tables


@dataclass(frozen=True)
class PooledLane:
    """As a `Lane`, but its changes are worked out already. With no era, they are a whole pool's lines."""

    era: Era | None
    chunks: Chunks
    changes: int
    size = 0  # of what is still to be queried

    def count(self) -> int:
        return self.changes

    def last(self, count: int) -> Self:
        return self

    def start(self, share: int, keeps_connection: bool) -> Chunks:
        return self.chunks


AnyLane = Lane | PooledLane


def lanes_of(
    eras: Sequence[Era], span: tuple[int, int], condition: Condition | None, budget: Budget, spells: bool
) -> list[AnyLane]:
    """A condition needs the values, so with one nothing is pooled.

    If it `spells`, a pool's tables are spelled whole, and then merge as one. Otherwise each costs its calls
    again in every turn.
    """
    # Lines can't tell where a table's key changes.
    can_pool = [not condition and not (spells and len(era.table.keys) > 1) for era in eras]
    lanes: list[AnyLane] = [
        Lane.of(era, *span, condition, budget) for era, can in zip(eras, can_pool, strict=True) if not can
    ]
    share_of = dict(zip(map(id, eras), shares(eras, span[0]), strict=True))
    for each in pooled(list(compress(eras, can_pool)), span[0], False, budget.scratch):
        if not isinstance(each, Pool):
            lanes.append(Lane.of(each, *span, None, budget))
        elif not spells:
            for era, changes in _changes(each, span, budget):
                lanes.append(_waiting(era, changes, share_of[id(era)], budget))
        elif lines := _spelled(_changes(each, span, budget)):
            share = sum(share_of[id(member.era)] for member in each.members)
            lanes.append(_waiting(None, lines, share, budget))
            del lines  # before the next pool is read
    places = {id(era): place for place, era in enumerate(eras)}
    return sorted(lanes, key=lambda lane: places.get(id(lane.era), -1))


def merged(lanes: Sequence[AnyLane], after: int) -> Iterator[dict[int, pa.RecordBatch]]:
    """Their `turns`. One query runs at a time, so the largest lane starts last, and the rest wait on disk."""
    eras = [lane.era for lane in lanes if lane.era]
    share_of = dict(zip(map(id, eras), shares(eras, after), strict=True))
    by_size = sorted(range(len(lanes)), key=lambda index: lanes[index].size)
    streams = {
        index: lanes[index].start(share_of.get(id(lanes[index].era), 0), index == by_size[-1])
        for index in by_size
    }
    return turns([streams[index] for index in range(len(lanes))], _room(eras) * (len(lanes) > _FEW_LANES))


def shares(eras: Sequence[Era], after: int) -> list[int]:
    """The bytes of each one's chunks: mostly by how much it has to give, so that all keep about one pace."""
    sizes = [1 + sum(each.size for each, _ in era.files if each.last_seq > after) for era in eras]
    room, total = _room(eras), sum(sizes)
    return [math.ceil(room * (0.75 * size / total + 0.25 / len(eras))) for size in sizes]


def _room(eras: Sequence[Era]) -> int:
    return min(max(sum(len(era.table.columns) for era in eras) * _BYTES_A_COLUMN, _LEAST_BYTES), _MOST_BYTES)


def _changes(pool: Pool, span: tuple[int, int], budget: Budget) -> Iterator[tuple[Era, pa.RecordBatch]]:
    if answer := Lane.of(pool.era, *span, None, budget).at_once():
        shared = zip(pool.members, pool.share_out(answer), strict=True)
        yield from ((member.era, changes) for member, changes in shared if changes)


def _spelled(changed: Iterator[tuple[Era, pa.RecordBatch]]) -> pa.RecordBatch | None:
    """All their changes, as stamps and lines."""
    pieces = (Piece(era.table.name, shape_of(era), changes) for era, changes in changed)
    parts = []
    while some := list(islice(pieces, _SPELLED_TOGETHER)):
        spelled = lines_of_each([piece.rows(np.arange(len(piece.changes))) for piece in some])
        for piece, lines in zip(some, spelled, strict=True):
            parts.append(piece.changes.select(STAMPS).append_column(LINE, lines))
    return pa.concat_batches(parts) if parts else None


def _waiting(era: Era | None, changes: pa.RecordBatch, share: int, budget: Budget) -> PooledLane:
    order, size = sequence_of(changes), chunk_rows(share, changes.get_total_buffer_size() // len(changes))
    chunks = (changes.take(order[start : start + size]) for start in range(0, len(changes), size))
    return PooledLane(era, spooled(chunks, budget.scratch), len(changes))

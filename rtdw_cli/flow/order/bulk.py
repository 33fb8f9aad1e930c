"""Passing on many transactions at once, in the order that the merge would give them one by one.

It takes only those that are plainly free to go, and stops before the first that needs weighing.
"""

import math
from functools import partial
from itertools import compress, repeat
from operator import is_not
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rtdw_cli.flow.order.groups import Piece
from rtdw_cli.flow.order.keys import Columns, Key
from rtdw_cli.flow.order.lanes import Lane
from rtdw_cli.flow.order.outlet import Outlet
from rtdw_cli.flow.order.references import References
from rtdw_cli.flow.order.runs import Run, Times
from rtdw_cli.stream.arrays import Indices

_LEAST_REACH = 64


class _Share(NamedTuple):
    """The first transactions of a lane's run, and the turn of each among those of all lanes."""

    lane: Lane
    run: Run
    piece: Piece
    turns: Indices


class Bulk:
    def __init__(self, lanes: list[Lane], references: References, outlet: Outlet, tolerance: float) -> None:
        self._lanes, self._references, self._outlet, self._tolerance = lanes, references, outlet, tolerance
        self._reach = _LEAST_REACH  # into each lane; it follows success, so little is looked at in vain

    def advance(self, unfinished: list[Lane], latest: float) -> None:
        """The `unfinished` lanes may yet send more. Nothing goes whose time is after `latest`."""
        times = [self._offer(lane, unfinished, latest) for lane in self._lanes]
        turns = np.empty(sum(map(len, times)), np.int64)
        turns[np.argsort(np.concatenate(times), kind="stable")] = np.arange(len(turns))
        by_lane = np.split(turns, np.cumsum([len(each) for each in times])[:-1])
        count = min(each.item(-1) for each in by_lane)
        count = self._references.before_orphans(count, partial(_keys, self._shares(by_lane, count)))
        if count:
            self._pass(self._shares(by_lane, count))
        self._reach = max(2 * count, self._reach // 2, _LEAST_REACH)

    def _offer(self, lane: Lane, unfinished: list[Lane], latest: float) -> Times:
        """The times of its transactions that are free to go, and last the earliest of any other."""
        run = lane.groups.run
        if not lane.groups:
            return np.array([lane.watermark if lane in unfinished else math.inf])
        if not (run and self._outlet.takes_as_it_is(run.source)):
            return np.array([lane.groups.first.time])
        piece = run.piece(min(len(run), self._reach))
        if self._references.may_gain_parents(piece.tables):
            latest = min([latest, *(it.watermark - self._tolerance for it in unfinished if it is not lane)])
        ripe = int(np.searchsorted(run.times, latest, "right"))
        count = min(ripe, int(run.holders(np.array([self._references.first_loss(piece)]))[0]))
        return np.append(run.times[:count], run.times[min(count, len(run) - 1)])

    def _shares(self, by_lane: list[Indices], count: int) -> list[_Share]:
        """Of the first so many turns."""
        shares = []
        for lane, turns in zip(self._lanes, by_lane, strict=True):
            if (run := lane.groups.run) and (taken := int(np.searchsorted(turns, count))):
                shares.append(_Share(lane, run, run.piece(taken), turns[:taken]))
        return shares

    def _pass(self, shares: list[_Share]) -> None:
        texts = [share.run.texts(len(share.turns)) for share in shares]
        order = np.argsort(np.concatenate([share.turns for share in shares]))
        lasts = [share.run.commits[share.run.first + len(share.turns) - 1] for share in shares]
        self._outlet.commit_many(
            pa.concat_arrays(texts).take(order) if texts[1:] else texts[0],
            {commit.source: commit.position for commit in lasts},
        )
        self._references.note_passed([share.piece for share in shares])
        for share in shares:
            share.lane.groups.drop(len(share.turns))


def _keys(shares: list[_Share], table: str, columns: Columns) -> tuple[Indices, list[Key]]:
    """Those that a table's rows write, but for nulls, by their turns."""
    turns = [np.empty(0, np.int64)]
    keys: list[Key] = []
    for share in (share for share in shares if table in share.piece.tables):
        lines, written = share.piece.placed_keys(table, columns)
        is_given = list(map(is_not, written, repeat(None)))
        turns.append(share.turns[share.run.holders(np.array(lines)[is_given])])
        keys += compress(written, is_given)
    merged = np.concatenate(turns)
    order = np.argsort(merged, kind="stable")
    return merged[order], list(map(keys.__getitem__, order.tolist()))

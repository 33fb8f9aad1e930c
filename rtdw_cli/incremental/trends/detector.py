"""CUSUM: evidence of a departure adds up from bucket to bucket, for all groups at once.

Each group has four tallies: of evidence that it is up, down, silent, or back to normal. A tally begins anew
whenever its score falls to zero, so it also tells when the change began and how large it has been.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rtdw_cli.incremental.trends.baseline import Band, Scale
from rtdw_cli.incremental.trends.timeline import Flags, Floats, Integers

DIRECTIONS = ("up", "down", "silent")
UP, DOWN, SILENT, NORMAL = range(4)
_SCORE, _SINCE, _BUCKETS, _VALUE, _EXPECTED, _SIGMAS, _WEIGHT = range(7)
_TALLIES = (4, 7)
_UNTOUCHED = [NORMAL, 0.0] + [0.0] * (_TALLIES[0] * _TALLIES[1])

_ALLOWANCE = 0.5  # in standard deviations: the best for finding a shift of one
_OUTLIER = 4.75  # what lies beyond counts for less, so that one large order is no trend
_OUTLIER_SHARE = 0.2
_LARGEST_SHIFT = 3
_PROOF_OF_END = 6

Memory = dict[str, list[float]]  # by group: its direction, its noise as the departure began, and its tallies


class Change(NamedTuple):
    """A departure's start or end. Its figures are averages over its buckets."""

    group: int
    place: int  # of the bucket that proved it
    direction: int
    ending: str | None  # normal, or replaced by another departure
    since: int
    until: int | None
    buckets: int
    value: float
    expected: float
    sigmas: float


class Detector:
    def __init__(self, groups: list[str], memory: Memory, scale: Scale, threshold: float) -> None:
        self._groups, self._scale, self._threshold = groups, scale, threshold
        self._state = np.array([memory.get(group, _UNTOUCHED) for group in groups], np.float64).T.copy()
        self._direction, self._noise = self._state[:2]
        self._tallies = self._state[2:].reshape(*_TALLIES, -1)

    def memory(self) -> Memory:
        kept = np.flatnonzero(self._tallies.any(axis=(0, 1)))
        return {self._groups[group]: self._state[:, group].tolist() for group in kept}

    def judge(self, band: Band, times: Integers, lengths: Floats, first: int) -> Iterator[Change]:
        """Go through the buckets from the place `first` on."""
        scale, threshold, tallies, direction = self._scale, self._threshold, self._tallies, self._direction
        everyone = np.arange(len(direction))
        for place in range(first, len(times)):
            if np.isnan(lengths[place]):
                continue
            observed, expected, empty = band.observed[place], band.expected[place], band.empty[place]
            departed = direction != NORMAL
            # A long departure must not come to pass for noise.
            self._noise[:] = np.where(departed, np.fmin(self._noise, band.noise[place]), band.noise[place])
            np.nan_to_num(self._noise, copy=False)
            sigmas = (observed - expected) / np.fmax(self._noise, band.spread[place])
            known = ~np.isnan(sigmas)
            sigmas[~known] = 0
            tamed = np.clip(sigmas, -_OUTLIER, _OUTLIER)
            tamed += (sigmas - tamed) * _OUTLIER_SHARE
            length = lengths[place] if scale.adds_up else 1
            values = np.nan_to_num(scale.value(np.stack([observed, expected])) * length)
            weight = np.nan_to_num(np.abs(expected)) if scale.adds_up else np.ones(len(everyone))

            quiet = np.nan_to_num(-np.log(band.chance_of_empty[place]))
            if scale.counts:  # by Poisson's law, as far as the group's noise bears it out
                quiet = np.maximum(quiet, np.minimum(values[1], sigmas**2 / 4))
            current = tallies[direction.astype(int), :, everyone].T
            shifted = direction < SILENT
            evidence = np.stack(
                [
                    (tamed - _ALLOWANCE) * known,
                    (-tamed - _ALLOWANCE) * known,
                    np.where(empty, quiet, -np.inf),
                    _evidence_of_end(current, np.where(direction == UP, tamed, -tamed), weight)
                    * known
                    * shifted,
                ]
            )
            evidence[:SILENT, direction == SILENT] = 0
            counted = np.stack([known, known, empty, known])
            self._add(evidence, counted, times[place], np.stack([*values, sigmas, weight]))

            scores = tallies[:, _SCORE]
            proved = (scores[:NORMAL] >= threshold) & (np.arange(NORMAL)[:, None] != direction)
            over = np.where(shifted, scores[NORMAL] >= _PROOF_OF_END, departed & ~empty)
            for group in np.flatnonzero(proved.any(axis=0) | over):
                yield from self._turn(int(group), place, int(times[place]), proved[:, group], over[group])

    def _add(self, evidence: Floats, counted: Flags, time: int, figures: Floats) -> None:
        tallies = self._tallies
        held = np.arange(len(tallies))[:, None] == np.where(self._direction == NORMAL, -1, self._direction)
        tallies[:, _SCORE] = np.maximum(tallies[:, _SCORE] + evidence, 0)
        running = (tallies[:, _SCORE] > 0) | held
        tallies[:, _SINCE] = np.where(tallies[:, _BUCKETS] > 0, tallies[:, _SINCE], time)
        counted[SILENT] &= evidence[SILENT] >= 0
        tallies[:, _BUCKETS] += counted
        tallies[:, _VALUE:] += counted[:, None] * figures
        tallies[:] = np.where(running[:, None], tallies, 0)

    def _turn(self, group: int, place: int, time: int, proved: Flags, over: bool) -> Iterator[Change]:
        """End a group's departure, begin another, or both."""
        tallies, old = self._tallies[:, :, group], int(self._direction[group])
        new = int(np.flatnonzero(proved)[-1]) if proved.any() else NORMAL
        if new == DOWN and tallies[SILENT, _BUCKETS] >= (tallies[DOWN, _BUCKETS] + 1) // 2:
            new = SILENT  # most of the fall is the present silence
        if old != NORMAL:
            whole = tallies[old].copy()
            after = tallies[NORMAL if over else new]
            if old == SILENT or not 0 < after[_BUCKETS] < whole[_BUCKETS]:
                until = time
            else:
                until = int(after[_SINCE])
                whole[_BUCKETS:] -= after[_BUCKETS:]
            yield _change(group, place, old, whole, "normal" if new == NORMAL else "replaced", until)
        if new != NORMAL:
            yield _change(group, place, new, tallies[new], None, None)
        tallies[(np.arange(len(tallies)) != new) | (new == NORMAL)] = 0
        self._direction[group] = new


def has_departed(remembered: list[float]) -> bool:
    return remembered[0] != NORMAL


def _evidence_of_end(tally: Floats, sigmas: Floats, weight: Floats) -> Floats:
    """How much likelier a bucket is without the departure than with it, as a logarithm.

    Quiet hours prove little: a shop that sells half as much as usual still sells nothing at night.
    """
    buckets = np.maximum(tally[_BUCKETS], 1)
    usual = tally[_WEIGHT] / buckets
    busy = np.minimum(np.divide(weight, usual, out=np.ones_like(weight), where=usual > 0), 1)
    shift = np.clip(np.abs(tally[_SIGMAS]) / buckets, 2 * _ALLOWANCE, _LARGEST_SHIFT) * busy
    evidence: Floats = shift * (shift / 2 - sigmas)
    return evidence


def _change(
    group: int, place: int, direction: int, tally: Floats, ending: str | None, until: int | None
) -> Change:
    value, expected, sigmas = (tally[_VALUE:_WEIGHT] / tally[_BUCKETS]).tolist()
    since, buckets = int(tally[_SINCE]), int(tally[_BUCKETS])
    return Change(group, place, direction, ending, since, until, buckets, value, expected, sigmas)

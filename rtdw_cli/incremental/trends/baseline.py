"""What each bucket was expected to hold, and within what noise.

The baseline is the median of a bucket's references, and the noise is how far it has lately been off.
Both depend on earlier buckets only, so a history judged in one run or in many gives the same departures.
"""

from typing import NamedTuple

import numpy as np

from rtdw_cli.incremental.aggregates.definition import Measure
from rtdw_cli.incremental.trends.series import Matrix
from rtdw_cli.incremental.trends.timeline import Flags, Floats, Integers, References, Stretch

_MEMORY = 336  # the buckets from which noise is estimated
_BLOCK = 8  # the estimate is renewed after so many
_RUN = 6  # errors are also averaged over so many, to see how far they wander together
_NEIGHBOURS = 4
_FEWEST_ERRORS = 12
LOOK_BACK = 48  # the buckets before the first one judged that get a baseline too, for momentum
LEAD = LOOK_BACK + _MEMORY + 2 * _BLOCK + _RUN  # and all that must precede it

# Of a standard normal variable:
_UPPER_QUARTILE_OF_SIZE = 1.15
_INTERQUARTILE_RANGE = 1.35
_SORTED_AT_ONCE = 2_000_000


class Scale(NamedTuple):
    """Counts and sums are compared by their square roots, whose noise is alike in busy and quiet hours."""

    adds_up: bool
    whole: bool
    counts: bool

    @classmethod
    def of(cls, measure: Measure) -> "Scale":
        return cls(
            measure.kind != "other", measure.type.endswith(("INT", "INTEGER")), measure.kind == "count"
        )

    def level(self, values: Floats) -> Floats:
        return np.copysign(np.sqrt(np.abs(values)), values) if self.adds_up else values

    def value(self, levels: Floats) -> Floats:
        return levels * np.abs(levels) if self.adds_up else levels

    def least_noise(self, levels: Floats) -> Floats:
        """For a measure that has never varied: half a unit if it is whole, and else a hair."""
        size = np.abs(levels)
        return self.level(self.value(size) + 0.5) - size if self.whole else size * 1e-6 + 1e-12


class Band(NamedTuple):
    """Matrices of a stretch's buckets by groups, NaN where there is no baseline yet."""

    observed: Floats  # this, `expected`, `noise` and `spread` are levels of the scale
    expected: Floats
    noise: Floats  # the group's standard deviation
    spread: Floats  # that at this time of day, which may be greater
    empty: Flags
    chance_of_empty: Floats
    baseline: Integers  # a place among the stretch's references


def fit(stretch: Stretch, matrix: Matrix, scale: Scale, width: int, first: int) -> Band:
    """Give each bucket from the place `first` on the most fitting baseline that its group is ready for."""
    lengths = np.append(stretch.lengths, 1)[:, None] if scale.adds_up else 1
    levels = scale.level(matrix.values / lengths)
    observed, empty = levels[stretch.places], matrix.empty[stretch.places]
    fitted, baseline = np.full((4, *observed.shape), np.nan), np.zeros(observed.shape, np.int64)
    wanting = ~np.isnan(empty)
    wanting[: max(first - LOOK_BACK, 0)] = False
    for number, references in enumerate(stretch.references):
        groups = np.flatnonzero(wanting.any(axis=0))
        share = max(_SORTED_AT_ONCE // references.places.size, 1)
        for some in (groups[start : start + share] for start in range(0, len(groups), share)):
            candidate = _fit_one(stretch, references, levels[:, some], matrix.empty[:, some], width, first)
            taken = wanting[:, some] & ~np.isnan(candidate[0] + candidate[1])
            fitted[:, :, some] = np.where(taken, candidate, fitted[:, :, some])
            baseline[:, some] += number * taken
            wanting[:, some] &= ~taken
    expected, noise, spread, chance = fitted
    return Band(
        observed, expected, noise, np.fmax(spread, scale.least_noise(expected)), empty == 1, chance, baseline
    )


def _fit_one(
    stretch: Stretch, references: References, levels: Floats, empty: Floats, width: int, first: int
) -> Floats:
    """The expected level, noise, spread and chance of an empty bucket, stacked."""
    (low, expected, high), known = _quantiles(levels[references.places], [0.25, 0.5, 0.75])
    expected[known < references.needed] = np.nan
    # Few samples lie closer together than many.
    spread = (high - low) / _INTERQUARTILE_RANGE * (known + 1) / np.maximum(known - 1, 1)

    were_empty = empty[references.places]
    seen = np.count_nonzero(~np.isnan(were_empty), axis=1)
    chance = np.nansum(were_empty, axis=1) / np.maximum(seen, 1)
    chance = np.maximum(chance, _trailing_mean(chance, _NEIGHBOURS))

    own_empty = empty[stretch.places]
    errors = levels[stretch.places] - expected
    errors[(own_empty == 1) & (expected == 0)] = np.nan  # closed hours say nothing of the noise
    wander = np.where(np.isnan(errors), np.nan, _trailing_mean(errors, _RUN) * np.sqrt(_RUN))
    noise, rarest = np.full((2, *expected.shape), np.nan)
    blocks = stretch.times // (_BLOCK * width) * (_BLOCK * width)
    for block in np.unique(blocks[max(first - LOOK_BACK, 0) :]):
        past = slice(*np.searchsorted(stretch.times, [block - _MEMORY * width, block]))
        if past.stop > past.start:
            noise[blocks == block] = _noise(errors[past], wander[past])
            gaps = own_empty[past]
            rarest[blocks == block] = (np.nansum(gaps, axis=0) + 0.5) / (np.sum(gaps >= 0, axis=0) + 1)
    # That a few references all had rows proves little, unless the group nearly always has.
    chance = np.maximum(chance, np.fmin(rarest, 1 / (_NEIGHBOURS * seen + 2)))
    return np.stack([expected, noise, np.fmax(_trailing_mean(spread, _NEIGHBOURS), spread / 2), chance])


def _noise(errors: Floats, wander: Floats) -> Floats:
    """Errors that keep to one side, as under steady growth, count for more, lest they add up to alarms."""
    (single,), known = _quantiles(np.abs(errors)[None], [0.75])
    (together,), _ = _quantiles(np.abs(wander)[None], [0.75])
    noise, count = np.fmax(single, together)[0] / _UPPER_QUARTILE_OF_SIZE, np.maximum(known[0], 1)
    noise = np.where(single[0] > 0, noise, np.sqrt(np.nansum(errors**2, axis=0) / count))  # mostly constant
    cautious: Floats = np.where(count >= _FEWEST_ERRORS, noise * (1 + _FEWEST_ERRORS / count), np.nan)
    return cautious


def _quantiles(samples: Floats, shares: list[float]) -> tuple[list[Floats], Integers]:
    """Along the middle axis, with how many are not NaN. numpy's nanquantile loops in Python."""
    ordered = np.ascontiguousarray(samples.swapaxes(1, 2))
    ordered.sort()
    known = np.count_nonzero(~np.isnan(ordered), axis=2)
    quantiles = []
    for share in shares:
        place = np.maximum(known - 1, 0)[..., None] * share
        below, above = (
            np.take_along_axis(ordered, each(place).astype(int), 2) for each in (np.floor, np.ceil)
        )
        quantiles.append((below + (above - below) * (place % 1))[..., 0])
    return quantiles, known


def _trailing_mean(rows: Floats, count: int) -> Floats:
    """Of each row and those just before it, leaving out NaN."""
    known = ~np.isnan(rows)
    filled = np.where(known, rows, 0)
    total, number = filled.copy(), known.astype(np.float64)
    for lag in range(1, count):
        total[lag:] += filled[:-lag]
        number[lag:] += known[:-lag]
    return total / np.where(number > 0, number, np.nan)

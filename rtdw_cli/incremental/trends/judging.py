"""Judging the buckets that have closed since the last look."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rtdw_cli.errors import UsageError
from rtdw_cli.incremental.aggregates.definition import Aggregate, Level, Measure
from rtdw_cli.incremental.aggregates.grains import DAY, MICROSECONDS, Grain
from rtdw_cli.incremental.trends.baseline import LEAD, LOOK_BACK, Band, Scale, fit
from rtdw_cli.incremental.trends.detector import Detector, Memory
from rtdw_cli.incremental.trends.reports import Report, Reporter
from rtdw_cli.incremental.trends.series import Series
from rtdw_cli.incremental.trends.timeline import Floats, Stretch, Timeline

_STRIDE = 1000  # buckets at a time
_LONGEST_SEASON = 8 * DAY * MICROSECONDS
_MOST_IDLE_BUCKETS = 12_000
_BAND_SIGMAS = 3


@dataclass(frozen=True)
class Subject:
    """What is followed, and how."""

    aggregate: Aggregate
    level: Level
    grain: Grain
    measure: Measure
    where: str | None
    baseline: str
    threshold: float

    @classmethod
    def of(
        cls,
        aggregate: Aggregate,
        level: Level,
        name: str | None,
        where: str | None,
        baseline: str,
        threshold: float,
    ) -> "Subject":
        if level.grain is None:
            raise UsageError(
                f"{aggregate.name} has no time, and so no trend.", "Define it with --time and --grain."
            )
        if baseline in ("day", "week") and level.grain.seconds > DAY:
            raise UsageError(
                f"--baseline {baseline} needs a grain of at most a day.", "Use --baseline recent."
            )
        if (measure := aggregate.numeric_measure(name)) is None:
            raise UsageError(
                f"{aggregate.name} has no numeric measure.", "Define it with one, such as count(*)."
            )
        return cls(aggregate, level, level.grain, measure, where, baseline, threshold)


class Progress(NamedTuple):
    stop: int  # the buckets that begin before this have been judged
    memory: Memory


class Picture(NamedTuple):
    """One group's latest buckets."""

    group: str
    times: list[int]
    labels: list[str]
    values: list[float]
    low: list[float]
    high: list[float]


class Judge:
    def __init__(self, subject: Subject, timeline: Timeline, series: Series) -> None:
        self._subject, self._timeline, self._series = subject, timeline, series
        self._scale = Scale.of(subject.measure)
        self._reporter = Reporter(subject.level.name, subject.measure.name, self._scale, timeline)
        self._baselines: set[bool] = set()  # whether each share of the groups had any

    @property
    def too_young(self) -> bool:
        return self._baselines == {False}

    def advance(self, progress: Progress, stop: int) -> Iterator[tuple[list[Report], Progress]]:
        """In strides, each with its reports in the order of time."""
        while progress.stop < stop:
            start = self._next_of_note(progress.stop, stop)
            end = min(start + _STRIDE * self._timeline.width, stop)
            found: list[tuple[int, Report]] = []
            memory: Memory = {}
            for stretch, first, groups, band in self._bands(start, end, progress.memory):
                detector = Detector(groups, progress.memory, self._scale, self._subject.threshold)
                found += [
                    (change.place, self._reporter.report(change, groups[change.group], stretch, band))
                    for change in detector.judge(band, stretch.times, stretch.lengths[stretch.places], first)
                ]
                memory |= detector.memory()
            progress = Progress(end, memory)
            yield [report for _, report in sorted(found, key=lambda each: each[0])], progress

    def pictures(self, stop: int, buckets: int, preferred: list[str], most: int) -> list[Picture]:
        """Of the preferred groups, or if there are none, of the largest."""
        width = self._timeline.width
        latest = self._series.latest(stop)
        if latest is None:
            return []
        stop = min(stop, latest + buckets // 4 * width + 1)  # not a chart of nothing but silence
        ranks = {group: rank for rank, group in enumerate(preferred[:most])}
        ranked: list[tuple[float, Picture]] = []
        for stretch, first, groups, band in self._bands(stop - buckets * width, stop, {}):
            sizes = np.nansum(np.abs(band.observed[first:]), axis=0)
            chosen = np.flatnonzero(np.isin(groups, list(ranks))) if ranks else np.argsort(-sizes)[:most]
            ranked += [
                (
                    ranks.get(groups[each], -sizes[each]),
                    self._picture(groups[each], each, stretch, first, band),
                )
                for each in chosen.tolist()
            ]
        return [picture for _, picture in sorted(ranked)[:most]]

    def _picture(self, group: str, column: int, stretch: Stretch, first: int, band: Band) -> Picture:
        cells, scale = (slice(first, None), column), self._scale
        lengths = stretch.lengths[stretch.places[first:]] if scale.adds_up else 1

        def values(levels: Floats) -> list[float]:
            return list(scale.value(levels) * lengths)

        expected, reach = band.expected[cells], _BAND_SIGMAS * np.fmax(band.noise[cells], band.spread[cells])
        least = 0 if scale.adds_up and not (band.observed[:, column] < 0).any() else -np.inf
        low, times = np.maximum(expected - reach, least), stretch.times[first:].tolist()
        labels = list(map(self._timeline.spell, times))
        return Picture(
            group, times, labels, values(band.observed[cells]), values(low), values(expected + reach)
        )

    def _bands(self, start: int, stop: int, also: Memory) -> Iterator[tuple[Stretch, int, list[str], Band]]:
        width = self._timeline.width
        born = start if self._series.first is None else min(self._series.first, start)
        lead = max(start - LEAD * width, born - LOOK_BACK * width)  # earlier buckets tell nothing
        stretch = self._timeline.stretch(lead, stop, self._subject.baseline)
        first = int(np.searchsorted(stretch.times, start))
        for matrix in self._series.matrices(stretch, also):
            band = fit(stretch, matrix, self._scale, width, first)
            self._baselines.add(not np.isnan(band.expected).all())
            yield stretch, first, matrix.groups, band

    def _next_of_note(self, start: int, stop: int) -> int:
        """Pass over a long time with no rows, once its silences are reported. Never the latest buckets."""
        width, latest = self._timeline.width, self._series.latest(start)
        patience = min(max(_STRIDE * width, _LONGEST_SEASON), _MOST_IDLE_BUCKETS * width)
        if latest is not None and start - latest < patience:
            return start
        following, recent = self._series.earliest(start), stop - _STRIDE * width
        return max(start, recent if following is None else min(following, recent))

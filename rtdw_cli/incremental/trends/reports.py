"""A departure's start or end, as a row of the stream."""

import hashlib
from typing import NamedTuple

import msgspec
import numpy as np

from rtdw_cli.incremental.trends.baseline import LOOK_BACK, Band, Scale
from rtdw_cli.incremental.trends.detector import DIRECTIONS, SILENT, Change
from rtdw_cli.incremental.trends.timeline import Stretch, Timeline
from rtdw_cli.stream.shape import distinct_names, escape

_RUN_UP = 6  # buckets


class Report(NamedTuple):
    group: str  # a JSON object, whose members are columns of the row
    departure: str  # the same at its start and its end
    event: str
    aggregate: str
    measure: str
    direction: str
    bucket: str
    since: str
    until: str | None
    buckets: int
    value: float | None
    expected: float
    size: float | None
    percent: float | None
    sigmas: float | None
    momentum: float | None
    baseline: str
    ending: str | None

    def line(self, table: str) -> bytes:
        own = self._asdict()
        columns = msgspec.json.decode(own.pop("group"), type=dict[str, msgspec.Raw])
        named = dict(zip(distinct_names(map(escape, columns), own), columns.values(), strict=True))
        return msgspec.json.encode({"_table": table, "event": self.event, **named, **own}) + b"\n"


class Reporter(NamedTuple):
    aggregate: str
    measure: str
    scale: Scale
    timeline: Timeline

    def report(self, change: Change, group: str, stretch: Stretch, band: Band) -> Report:
        direction, spell = DIRECTIONS[change.direction], self.timeline.spell
        identity = repr((self.aggregate, self.measure, group, direction, change.since))
        has_value = self.scale.adds_up or change.direction != SILENT  # no rows have no average
        size = change.value - change.expected
        return Report(
            group=group,
            departure=hashlib.sha256(identity.encode()).hexdigest()[:16],
            event="end" if change.ending else "start",
            aggregate=self.aggregate,
            measure=self.measure,
            direction=direction,
            bucket=spell(int(stretch.times[change.place])),
            since=spell(change.since),
            until=None if change.until is None else spell(change.until),
            buckets=change.buckets,
            value=_rounded(change.value) if has_value else None,
            expected=_rounded(change.expected),
            size=_rounded(size) if has_value else None,
            percent=round(100 * size / abs(change.expected), 1) if has_value and change.expected else None,
            sigmas=round(change.sigmas, 1) if has_value else None,
            momentum=self._momentum(change, band) if has_value else None,
            baseline=stretch.references[band.baseline[change.place, change.group]].baseline,
            ending=change.ending,
        )

    def _momentum(self, change: Change, band: Band) -> float | None:
        """The slope of the distance from the baseline: since just before a start, or just before an end."""
        count = min(_RUN_UP + (0 if change.ending else change.buckets), LOOK_BACK)
        latest = slice(max(change.place + 1 - count, 0), change.place + 1), change.group
        gaps = self.scale.value(band.observed[latest]) - self.scale.value(band.expected[latest])
        places = np.flatnonzero(~np.isnan(gaps))
        if len(places) < 2:
            return None
        offsets = places - places.mean()
        return _rounded(offsets @ gaps[places] / (offsets @ offsets))


def _rounded(number: float) -> float:
    return float(f"{number:.6g}")

"""Grains of time, and the SQL that puts a moment in its bucket."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from rtdw_cli.durations import parse_duration
from rtdw_cli.errors import UsageError
from rtdw_cli.sql.quoting import literal

MICROSECONDS = 1_000_000
HOUR = 3600
DAY = 24 * HOUR
INSTANT = "TIMESTAMP WITH TIME ZONE"

_LONGEST_MONTH = 31 * DAY
_MONTHS = {"mo": 1, "q": 3, "y": 12}
_CLOCK_CHANGE = 25 * HOUR  # more than any zone's clock has moved at once
_MOST_RANGES = 48
_REMEDY = "A grain divides an hour (15m), a day (6h) or a year (1mo, 3mo, 1y), or is 1d or 1w."


class Grain(NamedTuple):
    seconds: int  # the most, by the wall clock
    months: int
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([1-9][0-9]{0,5})(s|m|h|d|w|mo|q|y)", text)
        if match and match[2] in _MONTHS:
            if 12 % (months := int(match[1]) * _MONTHS[match[2]]) == 0:
                return cls(months * _LONGEST_MONTH, months, text)
        elif match:
            seconds = int(parse_duration(text, "--grain").total_seconds())
            if HOUR % seconds == 0 or (seconds % HOUR == 0 and DAY % seconds == 0) or seconds == 7 * DAY:
                return cls(seconds, 0, text)
        raise UsageError(f"{text!r} is not a grain.", _REMEDY)

    @property
    def interval(self) -> str:
        return f"INTERVAL {self.months} MONTH" if self.months else f"INTERVAL {self.seconds} SECOND"

    def divides(self, coarser: "Grain") -> bool:
        """Whether each of its buckets lies within one of the other's. A week may lie in two months."""
        if coarser.months:
            return coarser.months % self.months == 0 if self.months else self.seconds <= DAY
        return not self.months and coarser.seconds % self.seconds == 0


def parse_grains(names: Sequence[str]) -> list[Grain]:
    """From the finest."""
    return sorted(map(Grain.parse, names))


class Calendar(NamedTuple):
    """SQL for times in a zone. A time of a type with no zone is taken as what the wall clock showed.

    Up to an hour, a bucket is a span of real time, so an hour that the clock repeats is two. Longer ones go
    by the wall clock, so a day may have 25 hours. Weeks begin on Monday.
    """

    tz: str
    time_type: str

    @property
    def bucket_type(self) -> str:
        return INSTANT if self.time_type == INSTANT else "TIMESTAMP"

    def bucket(self, grain: Grain, time: str) -> str:
        start = self._wall_start(grain, time)
        if self.time_type != INSTANT:
            return start
        if self._goes_by_wall(grain):
            return f"timezone({literal(self.tz)}, {start})"
        width = grain.seconds * MICROSECONDS
        since = f"(epoch_us({self.wall(time)}) % {width} + {width}) % {width}"
        micros = f"epoch_us({time}) - {since}" if grain.seconds <= DAY else f"epoch_us({start})"
        return f"CASE WHEN isfinite({time}) THEN make_timestamptz({micros}) ELSE {time} END"

    def holding(self, grain: Grain, finer: Grain, bucket: str) -> str:
        """The bucket that holds a finer one."""
        if self._goes_by_wall(grain) and finer.seconds <= HOUR:
            # Where the clock jumps by half an hour, an hour's start is before the jump and its rows after.
            bucket = f"({bucket} + to_microseconds({finer.seconds * MICROSECONDS - 1}))"
        return self.bucket(grain, bucket)

    def end(self, grain: Grain, bucket: str) -> str:
        """The first moment after a bucket."""
        if self._goes_by_wall(grain):
            return f"timezone({literal(self.tz)}, {self._wall_start(grain, bucket)} + {grain.interval})"
        return self.moment(f"epoch_us(make_timestamp(epoch_us({bucket})) + {grain.interval})")

    def wall(self, time: str) -> str:
        if self.time_type != INSTANT:
            return f"CAST({time} AS TIMESTAMP)"
        if self.tz == "UTC":  # many times faster
            return f"make_timestamp(epoch_us({time}))"
        return f"timezone({literal(self.tz)}, {time})"

    def from_instant(self, instant: str) -> str:
        return instant if self.time_type == INSTANT else f"timezone({literal(self.tz)}, {instant})"

    def moment(self, microseconds: int | str) -> str:
        return f"make_timestamp{'tz' * (self.time_type == INSTANT)}(CAST({microseconds} AS BIGINT))"

    def elapsed(self, grain: Grain, time: str) -> str:
        """Microseconds since its bucket began, by the wall clock, as if every month had 31 days."""
        wall, start = self.wall(time), self._wall_start(grain, time)
        if not grain.months:
            return f"(epoch_us({wall}) - epoch_us({start}))"
        months = f"(month({wall}) - 1) % {grain.months} * {_LONGEST_MONTH * MICROSECONDS}"
        return f"({months} + epoch_us({wall}) - epoch_us(date_trunc('month', {wall})))"

    def near(self, grain: Grain, starts: Sequence[int | None], time: str) -> str:
        """A condition that holds throughout the buckets with these starts. Scans then skip row groups."""
        known = sorted(start for start in starts if start is not None)
        if len(known) < len(starts) or not known:
            return "true" if starts else "false"
        slack = (_CLOCK_CHANGE if self._goes_by_wall(grain) else 0) * MICROSECONDS
        width = grain.seconds * MICROSECONDS + slack
        gaps = [place for place in range(1, len(known)) if known[place] - slack > known[place - 1] + width]
        widest = sorted(sorted(gaps, key=lambda place: known[place - 1] - known[place])[: _MOST_RANGES - 1])
        ranges = (
            f"{time} >= {self.moment(known[first] - slack)}"
            f" AND {time} < {self.moment(known[last - 1] + width)}"
            for first, last in zip([0, *widest], [*widest, len(known)], strict=True)
        )
        return "(" + " OR ".join(ranges) + ")"

    def _goes_by_wall(self, grain: Grain) -> bool:
        return self.time_type == INSTANT and self.tz != "UTC" and grain.seconds > HOUR

    def _wall_start(self, grain: Grain, time: str) -> str:
        return f"time_bucket({grain.interval}, {self.wall(time)})"

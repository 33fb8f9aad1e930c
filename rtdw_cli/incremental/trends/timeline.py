"""A level's buckets, whether they have rows or not, and the earlier ones that each is compared with.

A time is a bucket's start in microseconds: by the wall clock, if the aggregate's time has no zone.
"""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from rtdw_cli.incremental.aggregates.grains import DAY, HOUR, INSTANT, MICROSECONDS, Calendar, Grain
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import literal

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

NOWHERE = -1  # among places: the last row of a matrix, which is always blank
_WEEKS, _DAYS = 6, 14
_SEASON_NEEDS, _RECENT_NEEDS = 2, 6
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class References(NamedTuple):
    baseline: str  # week, day or recent
    places: Integers  # for each bucket, those that it is compared with
    needed: int  # how many of them a group must have


class Stretch(NamedTuple):
    """Consecutive buckets. Places count in `loaded`, which also has the earlier ones that they refer to."""

    times: Integers
    places: Integers
    references: list[References]  # from the most fitting
    loaded: Integers
    lengths: Floats  # of the loaded ones, where 1 is usual: a day may have 25 hours. NaN if unknown.


class Timeline:
    def __init__(self, connection: Connection, calendar: Calendar, grain: Grain) -> None:
        self._connection = connection
        self._calendar = calendar
        self._grain = grain
        self.width = grain.seconds * MICROSECONDS  # about
        [(zone,)] = connection.execute("SELECT current_setting('TimeZone')").fetchall()  # properly spelled
        self._zone = ZoneInfo(zone)

    def bucket_at(self, instant: int) -> int:
        moment = self._calendar.from_instant(f"make_timestamptz({instant})")
        return self._value(f"epoch_us({self._calendar.bucket(self._grain, moment)})")

    def closing(self, time: int) -> int:
        """The instant at which a bucket ends."""
        end = self._calendar.end(self._grain, self._calendar.moment(time))
        return self._value(f"epoch_us({self._instant(end)})")

    def spell(self, time: int) -> str:
        moment = _EPOCH + timedelta(microseconds=time)
        if self._calendar.bucket_type != INSTANT:
            return moment.replace(tzinfo=None).isoformat()
        return moment.astimezone(self._zone).isoformat().replace("+00:00", "Z")

    def stretch(self, first: int, stop: int, baseline: str) -> Stretch:
        """The buckets that begin from `first` and before `stop`."""
        recent = 96 if self._grain.seconds < DAY else 28 if self._grain.seconds == DAY else 12
        grid = self._grid(first - (recent + 1) * self.width, stop)
        own = np.arange(np.searchsorted(grid, first), len(grid))
        times = grid[own]
        earlier: list[tuple[str, Integers, Flags | bool, int]] = []
        if self._grain.seconds <= DAY and baseline != "recent":
            days = sorted({*range(1, _DAYS + 1), *range(7, 7 * _WEEKS + 1, 7)})
            same_time, alike = self._days_before(times, days)
            if baseline != "day":
                earlier.append(("week", same_time[:, np.array(days) % 7 == 0], True, _SEASON_NEEDS))
            if baseline != "week":
                earlier.append(("day", same_time[:, :_DAYS], alike[:, :_DAYS], _SEASON_NEEDS))
                earlier.append(("day", same_time[:, :_DAYS], True, _SEASON_NEEDS))
        if baseline in ("auto", "recent"):
            earlier.append(("recent", grid[own[:, None] - np.arange(1, recent + 1)], True, _RECENT_NEEDS))
        loaded = np.unique(np.concatenate([times, *(each.ravel() for _, each, _, _ in earlier)]))
        references = [
            References(name, np.where(counted, np.searchsorted(loaded, each), NOWHERE), needed)
            for name, each, counted, needed in earlier
        ]
        return Stretch(times, np.searchsorted(loaded, times), references, loaded, self._lengths(loaded))

    def _grid(self, first: int, stop: int) -> Integers:
        bucket = self._calendar.bucket(self._grain, self._calendar.moment("range"))
        step = self.width // 4  # a change of the clock shortens a bucket
        found = self._connection.execute(f"""
            SELECT DISTINCT epoch_us({bucket}) AS start FROM range({first}, {stop + self.width}, {step})
            WHERE start < {stop} ORDER BY 1
        """)
        return np.asarray(found.fetchnumpy()["start"], np.int64)

    def _days_before(self, times: Integers, days: list[int]) -> tuple[Integers, Flags]:
        """The buckets at the same time by the wall clock, and whether both or neither are at a weekend."""
        calendar = self._calendar
        then = "wall - to_days(days)"
        if calendar.bucket_type == INSTANT and calendar.tz != "UTC":
            moment = f"timezone({literal(calendar.tz)}, {then})"
        else:
            moment = calendar.moment(f"epoch_us({then})")
        found = self._connection.execute(f"""
            SELECT epoch_us({calendar.bucket(self._grain, moment)}) AS earlier,
                (isodow(wall) > 5) = (isodow({then}) > 5) AS alike
            FROM (SELECT start, {calendar.wall(calendar.moment("start"))} AS wall FROM {listed(times)}),
                unnest({days}) AS lags(days)
            ORDER BY start, days
        """).fetchnumpy()
        shape = len(times), len(days)
        return np.reshape(found["earlier"], shape), np.reshape(found["alike"], shape)

    def _lengths(self, times: Integers) -> Floats:
        calendar, grain = self._calendar, self._grain
        bucket = calendar.moment("start")

        def between(first: str, last: str) -> str:
            return f"(epoch_us({self._instant(last)}) - epoch_us({self._instant(first)}))"

        if grain.seconds > HOUR:
            length = f"{between(bucket, calendar.end(grain, bucket))} / {self.width}"
        elif calendar.bucket_type == INSTANT or calendar.tz == "UTC":
            return np.ones(len(times))
        else:  # times with no zone skip an hour, or put two in one
            around = between(f"{bucket} - INTERVAL 1 HOUR", f"{bucket} + INTERVAL 1 HOUR")
            length = f"CAST({around} = {2 * HOUR * MICROSECONDS} AS DOUBLE)"
        found = self._connection.execute(f"SELECT {length} AS length FROM {listed(times)} ORDER BY start")
        lengths = np.asarray(found.fetchnumpy()["length"], np.float64)
        return np.where(lengths > 0, lengths, np.nan)

    def _instant(self, moment: str) -> str:
        if self._calendar.bucket_type == INSTANT:
            return moment
        return f"timezone({literal(self._calendar.tz)}, {moment})"

    def _value(self, sql: str) -> int:
        return int(self._connection.execute(f"SELECT {sql}").fetchall()[0][0])


def listed(times: Integers) -> str:
    """A table of `start` and `place`. One string parses far faster than a list of literals."""
    return f"""(
        SELECT unnest(starts) AS start, unnest(range(len(starts))) AS place
        FROM (SELECT CAST('{times.tolist()}' AS BIGINT[]) AS starts)
    )"""

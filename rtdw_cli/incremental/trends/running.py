"""Looking for departures once, or as each bucket closes, perhaps from a cursor."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import duckdb

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.incremental.aggregates.definition import find_level
from rtdw_cli.incremental.aggregates.grains import MICROSECONDS
from rtdw_cli.incremental.aggregates.reading import open_views
from rtdw_cli.incremental.trends.judging import Judge, Progress, Subject
from rtdw_cli.incremental.trends.reports import Report
from rtdw_cli.incremental.trends.series import Series
from rtdw_cli.incremental.trends.timeline import Timeline
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.past import instant
from rtdw_cli.warehouse.query import explain

_COMMAND = "trend"
_FIRST_BUCKETS = 500
_MINUTE = 60.0


@dataclass(frozen=True)
class Request:
    since: str | None = None
    at: str | None = None
    delay: float | None = None  # in seconds
    cursor: str | None = None
    follow: bool = False


class Output(Protocol):
    def write(self, reports: list[Report]) -> None:
        """When this returns, the cursor moves past them."""

    def caught_up(self, judge: Judge, progress: Progress) -> None:
        """Called once, when the first look has reached the present."""

    def wait(self, seconds: float) -> None: ...


def run_trend(warehouse: Warehouse, subject: Subject, request: Request, output: Output) -> None:
    try:
        with connect(warehouse.temporary / "spill", tz=subject.aggregate.tz) as connection:
            _Run(warehouse, connection, subject, request, output).run()
    except duckdb.Error as error:
        raise explain(warehouse, error) from error


def drop_cursor(catalog: Catalog, name: str) -> None:
    with catalog.transaction():
        Cursor.find(catalog, _COMMAND, name).drop(catalog)


class _Run:
    def __init__(
        self, warehouse: Warehouse, connection: Connection, subject: Subject, request: Request, output: Output
    ) -> None:
        self._warehouse, self._connection, self._subject = warehouse, connection, subject
        self._request, self._output = request, output
        self._timeline = Timeline(connection, subject.aggregate.calendar, subject.grain)
        self._since = None if request.since is None else instant(connection, request.since, "--since")
        self._at = None if request.at is None else instant(connection, request.at, "--at")
        if self._at is not None and self._at > _now():
            raise UsageError(f"--at {request.at} is still to come, and its buckets would seem silent.")
        usual = 0 if request.at else min(_MINUTE, subject.grain.seconds)
        self._delay = round((usual if request.delay is None else request.delay) * MICROSECONDS)
        if self._delay > _now():
            raise UsageError("--delay reaches back past 1970.")
        self._progress: Progress | None = None
        self._cursor: Cursor | None = None

    def run(self) -> None:
        first = True
        while True:
            now = _now() if self._at is None else self._at
            stop = self._timeline.bucket_at(now - self._delay)
            with self._turn():
                if first or self._progress is None or self._progress.stop < stop:
                    judge, progress = self._look(now, stop)
                    if first:
                        self._output.caught_up(judge, progress)
                else:
                    self._remember(self._progress, self._warehouse.catalog.seq)  # status sees that it lives
            if not self._request.follow:
                return
            first = False
            # By the clock, not by commits: silence brings none.
            left = (self._timeline.closing(stop) + self._delay - _now()) / MICROSECONDS
            self._output.wait(min(max(left, 0.05), _MINUTE))

    def _look(self, now: int, stop: int) -> tuple[Judge, Progress]:
        subject, warehouse = self._subject, self._warehouse
        if (
            find_level(warehouse.catalog, subject.level.name, None)[0].definition
            != subject.aggregate.definition
        ):
            raise Failure(f"{subject.aggregate.name} has been defined anew.", "Run the command again.")
        with open_views(
            warehouse, self._connection, f"agg.{identifier(subject.level.name)}", now=now
        ) as read:
            series = Series(
                self._connection, subject.aggregate, subject.level, subject.measure, subject.where
            )
        judge = Judge(subject, self._timeline, series)
        progress = self._progress or Progress(self._start(series, stop), {})
        self._remember(progress, read.snapshot.seq)
        for reports, progress in judge.advance(progress, stop):  # noqa: B020 (it goes on from the last)
            self._output.write(reports)
            self._remember(progress, read.snapshot.seq)
        return judge, progress

    def _start(self, series: Series, stop: int) -> int:
        if self._since is not None:
            return min(self._timeline.bucket_at(self._since), stop)
        latest = series.latest(stop)
        if latest is None or series.first is None:
            return stop
        return max(latest - (_FIRST_BUCKETS - 1) * self._timeline.width, series.first)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Runs that share a cursor take turns, and each goes on from where the last one stopped."""
        if (name := self._request.cursor) is None:
            yield
            return
        with locks.by_name(self._warehouse.folder / "trend.lock", [name]):
            self._cursor = Cursor.read(self._warehouse.catalog, _COMMAND, name)
            self._cursor.refuse_if_restored(
                f"Forget it with rtdw-trend --drop-cursor {name}, then say where to go on from: --since TIME"
            )
            if state := self._cursor.state:
                if (follows := state["follows"]) != self._follows():
                    where = f" where {follows['where']}" if follows["where"] else ""
                    raise UsageError(
                        f"the cursor {name} follows {follows['measure']} in {follows['level']}{where}, "
                        f"by {', '.join(follows['groups']) or 'no group'}, in {follows['tz']}.",
                        f"Ask for the same, or use another. To forget it: rtdw-trend --drop-cursor {name}",
                    )
                self._progress = Progress(state["stop"], state["memory"])
            yield

    def _remember(self, progress: Progress, seq: int) -> None:
        self._progress, catalog = progress, self._warehouse.catalog
        if self._cursor:
            state = {"follows": self._follows(), **progress._asdict()}
            with catalog.transaction():
                self._cursor = self._cursor.move(catalog, seq, state)

    def _follows(self) -> dict[str, Any]:
        subject = self._subject
        return {
            "level": subject.level.name,
            "measure": subject.measure.name,
            "groups": subject.aggregate.group_columns,
            "tz": subject.aggregate.tz,
            "where": subject.where,
        }


def _now() -> int:
    return time.time_ns() // 1000

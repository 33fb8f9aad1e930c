"""Following the log: rows and commits out, and a snapshot of each table that needs one."""

import time

from rtdw_cli.sources.clock import clock_offset
from rtdw_cli.sources.mysql.dump import Gap
from rtdw_cli.sources.mysql.log import Log
from rtdw_cli.sources.mysql.position import Place, State, present_place
from rtdw_cli.sources.mysql.relay import Relay
from rtdw_cli.sources.mysql.server import Connection, Server
from rtdw_cli.sources.mysql.snapshot import Snapshot, open_snapshot
from rtdw_cli.sources.mysql.tables import Table
from rtdw_cli.sources.mysql.tracker import Tracker
from rtdw_cli.sources.output import Output
from rtdw_cli.sources.pacing import Copying, Pace
from rtdw_cli.sources.source import CaptureOptions

_WAIT_SECONDS = 1.0
_HEARTBEAT_SECONDS = 3.0
_REVIEW_SECONDS = 30.0  # for what the log does not tell: a new grant, or a migration with logging off


class Follower:
    def __init__(
        self,
        server: Server,
        db: Connection,
        log: Log,
        tracker: Tracker,
        output: Output[State],
        options: CaptureOptions,
    ) -> None:
        self._server, self._db, self._log = server, db, log
        self._tracker, self._output, self._options = tracker, output, options
        self._relay = Relay(tracker, db, output.writer)
        self._heartbeat_at = 0.0
        self._review_at = time.monotonic() + _REVIEW_SECONDS

    def follow(self) -> None:
        while True:
            self._send_due()
            self._step(None)
            if time.monotonic() >= self._review_at:
                self._tracker.review()
                self._review_at = time.monotonic() + _REVIEW_SECONDS
            if time.monotonic() >= self._heartbeat_at:
                self._heartbeat()

    def catch_up(self) -> None:
        """Send what has been committed by now."""
        self._reach(present_place(self._db))
        self._send_due()
        self._heartbeat()

    def send(self, snapshot: Snapshot) -> None:
        """Send the tables that are due, in one commit with the others' changes up to the snapshot.

        The tracker's survey must be older than the snapshot. If they have changed since, they stay due.
        """
        tracker, output = self._tracker, self._output
        before = tracker.survey.tables
        self._reach(snapshot.place)
        if self._log.has_passed(snapshot.place):
            return
        if not tracker.unfinished <= tracker.survey.tables.keys():
            raise Gap("a table whose snapshot was unfinished has gone")
        due = tracker.due
        is_held = snapshot.hold(due)
        tracker.review()
        is_intact = all(table.name in before and table.continues(before[table.name]) for table in due)
        if not (is_held and is_intact and tracker.due == due):
            return
        pace = Pace(self._options.max_rate, output.pause)
        copying = Copying(output.writer, output.pause, self._options.report, pace, self._hold)
        for table in sorted(due, key=lambda table: table.name not in tracker.unfinished):
            if pace.calls_for_hold():
                self._hold()
            tracker.adopt(snapshot.send(table, tracker.survey.estimates[table.name], copying))
            self._relay.note_declared(tracker.tables[table.name])
        tracker.unfinished.clear()
        self._options.report("", 0, 0)
        self._commit(snapshot.microseconds)

    def _hold(self, *begun: Table) -> None:
        state = self._state(self._tracker.tables | {table.name: table for table in begun})
        self._output.hold(self._log.position, state)

    def _state(self, tables: dict[str, Table]) -> State:
        return State(self._tracker.database, repr(self._options.selection), dict(tables))

    def _send_due(self) -> None:
        while self._has_due():
            with open_snapshot(self._server, self._output.pause) as snapshot:
                self.send(snapshot)

    def _has_due(self) -> bool:
        if self._tracker.is_stale:
            self._tracker.review()
        return self._tracker.has_due

    def _reach(self, place: Place) -> None:
        while not self._log.has_reached(place):
            self._step(place)

    def _step(self, upto: Place | None) -> None:
        """Pass on one run of the log, or wait a little for one."""
        if (run := self._log.read(_WAIT_SECONDS, upto)) is None:
            return
        events, whole = run
        if whole:
            self._relay.relay(events[:whole])
            if self._relay.has_written and not self._tracker.has_due and not self._has_due():
                self._commit(self._log.microseconds)
        if whole < len(events):
            self._relay.relay(events[whole:])

    def _heartbeat(self) -> None:
        if self._log.is_at_rest and not self._has_due():
            asked_at, now = time.time(), self._db.microseconds()
            gauges = {"clock_offset": clock_offset(asked_at, now)}
            is_behind = not self._log.has_reached(present_place(self._db))
            if self._log.microseconds or not is_behind or not self._options.follow:
                self._commit(self._log.microseconds or now if is_behind else now, gauges)

    def _commit(self, microseconds: int, gauges: dict[str, float] | None = None) -> None:
        tables, last = self._tracker.tables, self._output.state
        if last and tables != last.tables:
            for name, table in tables.items():  # a change of foreign keys needs no snapshot
                if name in last.tables and table.references != last.tables[name].references:
                    self._relay.declare(table)
        self._output.commit(self._log.position, self._state(tables), microseconds, gauges)
        self._relay.has_written = False
        self._heartbeat_at = time.monotonic() + _HEARTBEAT_SECONDS

"""Following the log: commits out, acknowledgements back, and a snapshot of each table that needs one."""

import time

from msgspec.structs import replace

from rtdw_cli.sources.clock import clock_offset
from rtdw_cli.sources.output import Output
from rtdw_cli.sources.postgres import pgoutput
from rtdw_cli.sources.postgres.events import Events
from rtdw_cli.sources.postgres.generated import Generator
from rtdw_cli.sources.postgres.log import Log
from rtdw_cli.sources.postgres.pgoutput import Messages
from rtdw_cli.sources.postgres.position import State, parse_lsn, stored_lsn
from rtdw_cli.sources.postgres.relay import Relay
from rtdw_cli.sources.postgres.server import Connection, Server
from rtdw_cli.sources.postgres.slots import find_slot, temporary_name
from rtdw_cli.sources.postgres.snapshot import NOW, open_snapshot
from rtdw_cli.sources.postgres.tables import Table
from rtdw_cli.sources.postgres.tracker import Tracker

_CHORE_SECONDS = 1.0
_HEARTBEAT_SECONDS = 3.0
_BACKLOG_CHORE_SECONDS = 15.0  # there, to release the log is to have the server read it again
_BACKLOG_COMMIT_SECONDS = 1.0  # the loader does better with a few large commits
_ASK_SECONDS = 0.05
_STORING_SECONDS = 2.0
_REVIEW_SHARE = 0.01  # of the time, at most, so that a catalog of thousands of tables is read less often


class Follower:
    def __init__(
        self,
        server: Server,
        db: Connection,
        log: Log,
        slot: str,
        tracker: Tracker,
        output: Output[State],
        state: State,
        events: Events,
    ) -> None:
        self._server, self._db, self._log, self._slot = server, db, log, slot
        self._tracker, self._output, self._state = tracker, output, state
        self._relay = Relay(tracker, Generator(db, output.pause), output.writer, events)
        self._events = events
        found = find_slot(db, slot)
        self._released = found.confirmed if found else 0
        self._chores_at = self._review_at = self._heartbeat_at = 0.0
        self._committed_at = time.monotonic()
        self._reviewed: list[int] = []  # the log's end at the last two reviews

    def follow(self) -> None:
        while True:
            self._send_due()
            self._step(None)

    def catch_up(self, end: int) -> None:
        """Send what was committed before a place in the log."""
        self._release()
        self._review()
        while not self._tracker.due and not self._log.has_reached(end):
            self._step(end)
        self._review()
        self._send_due()
        self._heartbeat()
        self._output.await_storing(_STORING_SECONDS)
        self._release()

    def _step(self, upto: int | None) -> None:
        """Pass on one block of the log, or wait a little for one."""
        log, was_in_backlog = self._log, self._log.backlog is not None
        if time.monotonic() >= self._chores_at:
            self._chores()
        seconds = self._chores_at - time.monotonic() if upto is None else _ASK_SECONDS
        messages = log.read(seconds, upto)
        if len(messages):
            self._pass_on(messages)
        elif upto is not None:
            log.ask()
        if was_in_backlog and not log.backlog:
            self._chores_at = self._heartbeat_at = 0.0  # so that the backlog's last rows get their commit

    def _pass_on(self, messages: Messages) -> None:
        if len(
            messages.find(pgoutput.RELATION)
        ):  # it comes before a table's first change after any migration
            self._review()
        batch = self._relay.decode(messages)
        edges = messages.find(pgoutput.COMMIT, pgoutput.RELATION, pgoutput.TRUNCATE)[-1:]
        last = self._log.position.witness
        if last and len(edges) and messages.kinds[edges[0]] == pgoutput.COMMIT and self._may_commit():
            self._committed_at = time.monotonic()
            self._output.commit(
                self._log.position, self._new_state(), last.microseconds, within=(batch, int(edges[0]))
            )
        else:
            self._output.writer.batch(batch)

    def _may_commit(self) -> bool:
        is_early = self._log.backlog and time.monotonic() < self._committed_at + _BACKLOG_COMMIT_SECONDS
        return not is_early and not self._tracker.due

    def _send_due(self) -> None:
        """Snapshot the tables that need it, in one commit with the others' changes up to there."""
        while self._tracker.due:
            with (
                self._server.connect(replication=True) as link,
                open_snapshot(self._server, link, temporary_name()) as snapshot,
            ):
                link.close()  # its slot was only a way to learn the snapshot's place in the log
                while not self._log.has_reached(snapshot.lsn):
                    self._step(snapshot.lsn)
                if self._tracker.send_due(snapshot, self._output.writer, self._output.pause, self._hold):
                    self._output.commit(self._log.position, self._new_state(), snapshot.microseconds)
            self._review()

    def _hold(self, tables: dict[int, Table]) -> None:
        if self._state.slot:
            so_far = replace(self._state, tables=tables, events=self._events.tables.known)
            self._output.hold(self._log.position, so_far)

    def _chores(self) -> None:
        now = time.monotonic()
        self._chores_at = now + (_BACKLOG_CHORE_SECONDS if self._log.backlog else _CHORE_SECONDS)
        self._release()
        # A commit is in the log a moment before it shows in the catalog, so each end is reviewed twice.
        if now >= self._review_at and self._reviewed != [self._log.position.lsn] * 2:
            self._review()
        if now >= self._heartbeat_at and not self._tracker.due and not self._log.in_transaction:
            self._heartbeat()

    def _review(self) -> None:
        started = time.monotonic()
        self._tracker.review()
        self._events.review()
        self._review_at = started + min((time.monotonic() - started) / _REVIEW_SHARE, 30)
        self._reviewed = [*self._reviewed[-1:], self._log.position.lsn]

    def _heartbeat(self) -> None:
        self._heartbeat_at = time.monotonic() + _HEARTBEAT_SECONDS
        slot = find_slot(self._db, self._slot)
        gauges = {"held_bytes": float(slot.held_bytes)} if slot else {}
        asked_at = time.time()
        [(now, end)] = self._db.execute(f"SELECT {NOW}, pg_current_wal_flush_lsn()::text")
        gauges["clock_offset"] = clock_offset(asked_at, now)
        position = self._log.position
        if self._log.is_behind and position.lsn < parse_lsn(
            end
        ):  # then the stream is only as new as its last commit
            now = position.witness and position.witness.microseconds
        self._output.commit(position, self._new_state(), now, gauges)

    def _release(self) -> None:
        """Let go of the log that the warehouse has, or, if the slot is temporary, all that has been read."""
        safe = stored_lsn(self._output.handshake) if self._state.slot else self._log.position.lsn
        self._released = max(self._released, safe)
        self._log.release(self._released)

    def _new_state(self) -> State:
        """The state for a commit. A change of foreign keys needs no snapshot, so it is declared here."""
        tables = self._tracker.tables
        if tables != self._state.tables:
            for oid, table in tables.items():
                if oid in self._state.tables and table.references != self._state.tables[oid].references:
                    self._relay.declare(oid)
            self._state = replace(self._state, tables=dict(tables))
        if self._events.tables.known != self._state.events:
            self._state = replace(self._state, events=self._events.tables.known)
        return self._state

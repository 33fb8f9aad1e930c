"""One run of capture: rounds that each bring the stream up to the log's end, and commit there."""

import math
import sqlite3
import time
from contextlib import nullcontext

import msgspec
import numpy as np

from rtdw_cli.errors import Failure, TryAgain
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.holding import DISCARDED, Holder
from rtdw_cli.sources.selection import matching_tables
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.sources.sqlite import changelog, readers, triggers
from rtdw_cli.sources.sqlite.changelog import Position
from rtdw_cli.sources.sqlite.database import Database, schema_version
from rtdw_cli.sources.sqlite.events import Events
from rtdw_cli.sources.sqlite.evictions import evictions
from rtdw_cli.sources.sqlite.keeper import Keeper
from rtdw_cli.sources.sqlite.mirror import Mirror
from rtdw_cli.sources.sqlite.sender import Sender, Stamp, Views
from rtdw_cli.sources.sqlite.survey import State, Survey, take_survey, verify_selection
from rtdw_cli.sources.sqlite.tables import table_names
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.events import Commit, Hold
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer

_POLL_SECONDS = 0.02
_IDLE_POLL_SECONDS = 0.1
_IDLE_AFTER_SECONDS = 2
_HEARTBEAT_SECONDS = 1
_PRUNING_SECONDS = 0.2  # at a time, while following
_LOADER_SECONDS = 2  # how long a loader may take to start
_REPAIR_SECONDS = 10  # the same, when the run can't go on without one


def lost_position(database: Database) -> Problem:
    return Problem(
        f"{database.path} no longer holds the changes that follow the warehouse's position."
        " One of the two was restored or replaced, or the triggers were dropped.",
        "To take a new snapshot: --resync --install-triggers\n"
        "If this is another database of the same name, give it its own: --name NAME",
    )


def missing_triggers(database: Database, survey: Survey) -> Problem:
    names = [table.name for table in survey.untriggered]
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return Problem(
        f"{database.path} lacks the triggers that record changes{f' to {listed}' if names else ''}.",
        "To add them, with the tables _rtdw_changes and _rtdw_readers: --install-triggers",
    )


class Run:
    def __init__(self, database: Database, handshake: Handshake, options: CaptureOptions, writer: Writer):
        self._database, self._handshake, self._options, self._writer = database, handshake, options, writer
        self._sender = Sender(writer, options.report, options.max_rate, self._hold)
        self._holder = Holder(writer, handshake, options, "sqlite")
        self._unfinished: set[str] = set()  # the tables whose snapshot an earlier run began
        self._keeper = Keeper(handshake)
        stored = handshake.stored()
        self._stored_state = msgspec.convert(stored.state or {}, State)
        self._sent = Position.parse(stored.position)  # how far the log has been sent
        self._stamp: Stamp | None = None  # of the rows since the last commit
        with database.reading() as view:
            verify_selection(view, options.selection)
            self._survey = take_survey(view, options.selection)
            if held := self._resume_hold(view):
                self._sent = Position.parse(held.position)
            elif changelog.holds(view, self._sent):
                self._survey.resume(self._stored_state)
            elif stored.position is None or options.resync == ():
                self._sent = None
            else:
                raise Failure(*lost_position(database))
            if not options.install_triggers and (
                not changelog.exists(view) or (self._survey.untriggered and stored.position is None)
            ):
                raise Failure(*missing_triggers(database, self._survey))
            if self._sent is None:
                self._warn_of_virtual_tables(view)
            state = msgspec.convert(held.state, State) if held else self._stored_state
            self._events = Events(database, state.events, handshake, writer)
            # Events are sent after the changes that they come of, so a hold may owe some.
            self._events_sent = state.events_after or (self._sent.id if self._sent else None)
            if options.templates is not None or not changelog.exists(view):  # then --drop has ended them
                self._events.configure(view, self._survey, options.templates or {})
                if self._events.missing_triggers(self._survey) and not options.install_triggers:
                    raise Failure(*missing_triggers(database, self._survey))
        if options.resync is not None and not held:
            mirrors = self._survey.mirrors
            for name in matching_tables("--resync", options.resync, mirrors) if options.resync else mirrors:
                mirrors[name].needs_snapshot = True
        self._holder.open(stored.position, held)
        self._events.declare()

    def catch_up(self) -> None:
        self._round(heartbeat=True)
        if self._sent:
            self._keeper.enrol(self._database, self._sent.id, _LOADER_SECONDS)
        self._keeper.prune(self._database, _LOADER_SECONDS)

    def follow(self) -> None:
        beaten = changed = -math.inf
        pulse = None
        while True:
            now = time.monotonic()
            is_due = now - beaten >= _HEARTBEAT_SECONDS
            if is_due and self._database.was_replaced():
                self._database.reopen()
                with self._database.reading() as view:
                    self._resurvey(view)
            if pulse != (pulse := self._database.pulse()):
                changed = now
            if changed == now or is_due:
                self._round(heartbeat=is_due)
            if is_due:
                beaten = time.monotonic()
                self._keeper.prune(self._database, patience=0, seconds=_PRUNING_SECONDS)
            self._writer.pause(_POLL_SECONDS if now - changed < _IDLE_AFTER_SECONDS else _IDLE_POLL_SECONDS)

    def _resume_hold(self, view: sqlite3.Connection) -> Hold | None:
        """Take up an unfinished snapshot, if its tables and the changes since are still there."""
        if not (held := self._holder.held()):
            return None
        state = msgspec.convert(held.state, State)
        begun = {name for name, table in state.tables.items() if table.copied is not None}
        if not (
            changelog.holds(view, Position.parse(held.position))
            and begun <= self._survey.mirrors.keys()
            and (state.events_after is None or changelog.first_id(view) <= state.events_after)
        ):
            self._options.warn(DISCARDED)
            return None
        self._survey.resume(state)
        self._unfinished = begun
        return held

    def _state(self) -> State:
        return msgspec.structs.replace(self._survey.state(), events=self._events.state())

    def _hold(self) -> None:
        state = msgspec.structs.replace(self._state(), events_after=self._events_sent)
        self._holder.hold(str(self._sent), msgspec.to_builtins(state))

    def _send_events(self) -> None:
        assert self._sent
        after, self._events_sent = self._events_sent, self._sent.id
        stamp = None if after in (None, self._sent.id) else self._stamp_at(self._sent)
        self._events.send(self._survey, after, self._sent.id, stamp)

    def _round(self, heartbeat: bool) -> None:
        while not self._try_round():
            self._repair()
        self._send_events()
        if self._stamp or heartbeat:
            self._commit()

    def _try_round(self) -> bool:
        """Send all up to the log's end as one view sees it. False if the triggers need mending first."""
        with self._database.reading() as view:
            if (end := self._end_if_ready(view)) is None:
                return False
            evicted = self._evictions(view, end)
            has_others = self._sent is None and bool(readers.listed(view))
        self._keeper.enrol(self._database, (self._sent or end).id, _LOADER_SECONDS if has_others else 0)
        self._send_changes(self._database.reading, end, evicted)
        if not self._unsent_tables():
            return True
        self._send_events()  # which puts new templates in force, so that a hold has them
        with self._database.frozen() as view:
            if (end := self._end_if_ready(view)) is None:
                return False
            self._send_changes(lambda: nullcontext(view), end, self._evictions(view, end))
            for turn, mirror in enumerate(self._unsent_tables()):
                if turn:
                    self._sender.hold_if_due()
                self._send_table(view, mirror, end)
            self._unfinished = set()
        return True

    def _end_if_ready(self, view: sqlite3.Connection) -> Position | None:
        if self._sent and not changelog.holds(view, self._sent):
            raise Failure(*lost_position(self._database))
        if schema_version(view) != self._survey.version:
            self._resurvey(view)
        is_ready = not self._survey.untriggered and not self._events.missing_triggers(self._survey)
        return changelog.end(view) if is_ready else None

    def _resurvey(self, view: sqlite3.Connection) -> None:
        state = self._survey.state()
        self._survey = take_survey(view, self._options.selection)
        self._survey.resume(state)
        if not self._unfinished <= self._survey.mirrors.keys():
            raise TryAgain("a table whose snapshot was unfinished has gone.", "Run the same line again.")

    def _repair(self) -> None:
        """Install triggers if that is asked for, or if a loader is following the database already."""
        if not self._options.install_triggers and not self._handshake.is_loaded(_REPAIR_SECONDS):
            raise Failure(*missing_triggers(self._database, self._survey))

        def install(connection: sqlite3.Connection) -> None:
            self._events.note_gaps(connection)
            triggers.install(connection, take_survey(connection, self._options.selection).untriggered)
            for statement in self._events.missing_triggers(take_survey(connection, self._options.selection)):
                connection.execute(statement)
            readers.create_table(connection)
            if changelog.end(connection) is None:
                changelog.mark(connection)

        self._database.write(install)

    def _evictions(self, view: sqlite3.Connection, end: Position) -> Indices:
        if not self._sent or self._sent == end:
            return np.empty(0, np.int64)
        mirrors = self._survey.mirrors.values()
        tables = {each.number: each.table for each in mirrors if each.in_step and each.table.unique}
        return evictions(view, tables, self._sent.id)

    def _send_changes(self, views: Views, end: Position, evicted: Indices) -> None:
        if self._sent and self._sent != end:
            mirrors = self._survey.mirrors.values()
            self._sender.changes(views, mirrors, self._sent.id, end.id, evicted, self._stamp_at(end))
        self._sent = end

    def _stamp_at(self, end: Position) -> Stamp:
        """Changes date from the last of them, and a snapshot from now."""
        if self._stamp is None:
            moment = time.time_ns() // 1000 if self._unsent_tables() else end.milliseconds * 1000
            self._stamp = Stamp(end.id, moment)
        return self._stamp

    def _unsent_tables(self) -> list[Mirror]:
        mirrors = self._survey.mirrors.values()
        unsent = (
            each for each in mirrors if each.needs_snapshot or not each.in_step or each.copied is not None
        )
        return sorted(unsent, key=lambda each: each.table.name not in self._unfinished)

    def _send_table(self, view: sqlite3.Connection, mirror: Mirror, end: Position) -> None:
        try:
            self._sender.snapshot(view, mirror, self._stamp_at(end))
        except sqlite3.OperationalError as error:
            if not str(error).startswith(("no such", "unknown function")):
                raise
            raise Failure(
                f"{mirror.table.name} can be read only by its application: {error}.",
                "Leave it out with --exclude, or the column that needs this with --columns.",
            ) from None

    def _commit(self) -> None:
        assert self._sent
        state = self._state()
        for name in sorted(self._stored_state.tables.keys() - state.tables.keys()):
            if self._options.selection.has_table(name):
                self._options.warn(f"{name} is gone from the source; the warehouse keeps its last rows.")
        with self._database.reading() as view:
            held = self._sent.id - changelog.first_id(view) if changelog.exists(view) else 0
        self._writer.control(
            Commit(
                self._handshake.source,
                str(self._sent),
                instant(self._stamp.microseconds if self._stamp else time.time_ns() // 1000),
                None if state == self._stored_state else msgspec.to_builtins(state),
                {"held_rows": held},
            )
        )
        self._stored_state, self._stamp = state, None
        self._holder.committed()

    def _warn_of_virtual_tables(self, view: sqlite3.Connection) -> None:
        if names := list(filter(self._options.selection.has_table, table_names(view, "virtual"))):
            self._options.warn(
                f"virtual tables take no triggers, so these are left out: {', '.join(names)}.",
                f"To say that this is meant: --exclude {','.join(names)}",
            )

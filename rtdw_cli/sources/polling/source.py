"""A run of polls, each of which is one transaction in the source and one in the stream."""

import importlib
import time
from datetime import timedelta
from functools import partial

import msgspec

from rtdw_cli.errors import Failure, TryAgain, UsageError
from rtdw_cli.sources.clock import clock_offset
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.holding import DISCARDED, Holder
from rtdw_cli.sources.pacing import Pace
from rtdw_cli.sources.polling.sender import Mark, Sender
from rtdw_cli.sources.polling.view import Database, View
from rtdw_cli.sources.problems import refuse
from rtdw_cli.sources.selection import matches, matching_tables
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.stream.events import Commit
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer

_MODULES = {"postgres": "postgres", "postgresql": "postgres", "mysql": "mysql", "mariadb": "mysql"}


class State(msgspec.Struct, frozen=True):
    poll: str  # the database
    marks: dict[str, Mark]


class PollingSource:
    def __init__(self, address: str, options: CaptureOptions) -> None:
        if not (module := _MODULES.get(address.partition("://")[0].lower())):
            raise UsageError("--poll is for PostgreSQL and MySQL.")
        assert options.polling
        self._options, self._polling = options, options.polling
        self._database: Database = importlib.import_module(f"{__package__}.{module}").Database(address)
        self._handshake = Handshake(
            options.warehouse, options.name or self._database.name, options.follow, options.after
        )
        self._position, self._state = self._stored()
        self._is_open = self._has_polled = False
        self._obstacles: list[Problem] = []

    def capture(self, writer: Writer) -> None:
        holder = Holder(writer, self._handshake, self._options, f"poll {self._database.name}")
        while True:
            next_at, asked_at = time.monotonic() + self._polling.every.total_seconds(), time.time()
            try:
                with self._database.view(self._options.selection, writer.pause) as view:
                    self._poll(
                        view, writer, holder, {"clock_offset": clock_offset(asked_at, view.microseconds)}
                    )
            except TryAgain as error:
                if not (self._options.follow and self._has_polled):
                    raise
                if self._is_open:
                    self._options.warn(f"{error} Connecting again.")
                self._is_open = False  # another open line abandons the unfinished poll
            if not self._options.follow:
                return refuse(self._obstacles)
            writer.pause(max(next_at - time.monotonic(), 0))

    def check(self) -> list[Problem]:
        with self._database.view(self._options.selection, lambda seconds, _: time.sleep(seconds)) as view:
            self._columns(view)
            return view.obstacles

    def drop(self) -> None:
        """Polling puts nothing in the source."""

    def _poll(self, view: View, writer: Writer, holder: Holder, gauges: dict[str, float]) -> None:
        columns = self._columns(view)
        marks = dict(self._state.marks) if self._is_open else self._open(view, holder)
        for problem in view.obstacles if self._options.follow else ():
            if problem not in self._obstacles:
                self._options.warn(f"{problem.message} It is left out for now.", problem.remedy)
        self._obstacles = view.obstacles
        overlap = self._polling.overlap + timedelta(seconds=view.open_seconds)
        # The position must differ from every earlier one, even if the server's clock is set back.
        now = max(view.microseconds, int(self._position or 0) + 1)
        pace = Pace(self._options.max_rate, writer.pause)

        def hold(name: str, mark: Mark) -> None:
            holder.hold(str(now), msgspec.to_builtins(State(self._database.name, marks | {name: mark})))

        for name in view.tables:
            sender = Sender(writer, view.tables[name], now, self._options.report, pace, partial(hold, name))
            marks[name] = sender.poll(marks.get(name), columns.get(name), overlap)
            if pace.calls_for_hold():
                hold(name, marks[name])
        kept = {name: msgspec.structs.replace(marks[name], checksum=None) for name in view.tables}
        state = State(self._database.name, kept)
        changed = None if self._has_polled and state == self._state else msgspec.to_builtins(state)
        writer.control(Commit(self._handshake.source, str(now), instant(now), changed, gauges))
        self._position, self._state, self._has_polled = str(now), state, True
        holder.committed()

    def _open(self, view: View, holder: Holder) -> dict[str, Mark]:
        """Begin the stream. Returns the marks to go on from: those of a hold, if it can be resumed."""
        held = holder.held()
        marks = msgspec.convert(held.state, State).marks if held else {}
        if any(mark.copied and name not in view.tables for name, mark in marks.items()):
            self._options.warn(DISCARDED)
            held = None
        if not held:
            holder.abandon()
            marks = dict(self._state.marks)
            if not self._has_polled and (resync := self._options.resync) is not None:
                for name in matching_tables("--resync", resync or "*", view.tables):
                    marks.pop(name, None)
        holder.open(self._position, held)
        self._is_open = True
        return marks

    def _columns(self, view: View) -> dict[str, str]:
        """The column that each table is polled by: the first one named that it has."""
        chosen: dict[str, str] = {}
        for entry in self._polling.columns:
            found = [
                (name, column, type_)
                for name, table in view.tables.items()
                for column, type_ in table.columns.items()
                if matches(column, entry) or ("." in entry and matches(f"{name}.{column}", entry))
            ]
            if not found and not self._has_polled:
                refuse(view.obstacles)
                raise UsageError(
                    f"--poll: no captured table has the column {entry!r}.",
                    "To extract whole tables, give --poll with no column.",
                )
            for name, column, type_ in found:
                if chosen.setdefault(name, column) == column and type_ not in ("timestamp", "timestamptz"):
                    raise UsageError(
                        f"--poll: {name}.{column} is {type_}, not a time stamp.",
                        "Name each table's column, as in orders.updated_at. The rest are extracted whole.",
                    )
        return chosen

    def _stored(self) -> tuple[str | None, State]:
        stored, name = self._handshake.stored(), self._database.name
        if stored.position is None:
            return None, State(name, {})
        if stored.state.get("poll") != name:
            raise Failure(
                f"the warehouse has a source named {stored.name} that is not a poll of the database {name}.",
                "Leave out --poll, or give this one a name of its own: --name NAME",
            )
        return stored.position, msgspec.convert(stored.state, State)

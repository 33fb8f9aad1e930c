"""A run of capture: the first snapshot or a resumption, and a new connection whenever one is lost."""

import select
from collections.abc import Sequence

import msgspec

from rtdw_cli.errors import Failure
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.holding import DISCARDED
from rtdw_cli.sources.mysql.dump import Gap, creation_time
from rtdw_cli.sources.mysql.follower import Follower
from rtdw_cli.sources.mysql.log import Log
from rtdw_cli.sources.mysql.position import Position, State, server_identity
from rtdw_cli.sources.mysql.requirements import resumed, server_problems
from rtdw_cli.sources.mysql.server import Connection, Disconnected, Server, explained
from rtdw_cli.sources.mysql.snapshot import open_snapshot
from rtdw_cli.sources.mysql.survey import Survey
from rtdw_cli.sources.mysql.tracker import Tracker
from rtdw_cli.sources.output import Output, stored_progress
from rtdw_cli.sources.problems import refuse
from rtdw_cli.sources.selection import matching_tables
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.stream.events import Hold
from rtdw_cli.stream.writer import Writer


class MysqlSource:
    def __init__(self, address: str, options: CaptureOptions) -> None:
        self._server, self._options = Server(address), options
        self._handshake = Handshake(
            options.warehouse, options.name or self._server.database, options.follow, options.after
        )

    def capture(self, writer: Writer) -> None:
        kind = f"mysql {self._server.database}"
        output = Output(writer, self._handshake, self._options, kind, self._progress())

        def connect_and_run() -> None:
            with explained(), self._server.connect() as db:
                self._run(db, output)

        output.keep_connected(connect_and_run, Disconnected)

    def check(self) -> list[Problem]:
        with explained(), self._server.connect() as db:
            position, _ = self._progress()
            problems = server_problems(self._server, db, _wait)
            try:
                if position and not problems and self._options.resync != ():
                    with self._server.connect() as link:
                        Log(
                            link, resumed(self._server, db, Position.parse(position), _wait), _wait
                        ).await_start()
            except Failure as failure:
                problems.append(Problem(str(failure), failure.remedy))
            survey = Survey(db, self._server.database, self._options.selection)
            survey.verify_selection()
            return problems + survey.obstacles

    def drop(self) -> None:
        """Capture puts nothing in the server, which keeps its log by its own rules."""

    def _progress(self) -> tuple[str | None, State | None]:
        name = self._server.database
        what = f"the MySQL database {name}"
        return stored_progress(self._handshake, State, what, lambda state: state.database == name)

    def _run(self, db: Connection, output: Output[State]) -> None:
        refuse(server_problems(self._server, db, output.pause))
        if (held := output.holder.held()) and self._finish_snapshot(db, output, held):
            return
        output.holder.abandon()
        resync = self._options.resync if output.commits == 0 else None
        state = output.state if resync != () else None
        tracker = self._tracker(db, output, state, resync or ())
        with self._server.connect() as link:
            if output.position and state:
                position = resumed(self._server, db, Position.parse(output.position), output.pause)
                follower = self._open(db, link, position, tracker, output)
            else:
                with open_snapshot(self._server, output.pause) as snapshot:
                    with self._server.connect() as probe:
                        created = creation_time(probe, snapshot.place.file, output.pause)
                    position = Position(snapshot.place, snapshot.gtids, server_identity(db), created)
                    follower = self._open(db, link, position, tracker, output)
                    follower.send(snapshot)
            self._go_on(follower, tracker)

    def _finish_snapshot(self, db: Connection, output: Output[State], held: Hold) -> bool:
        """Go on from a hold. If that can't be done, nothing of it has been seen, so it may be abandoned."""
        commits = output.commits
        tracker = Tracker(db, self._server.database, self._options, msgspec.convert(held.state, State).tables)
        try:
            with self._server.connect() as link:
                position = resumed(self._server, db, Position.parse(held.position), output.pause)
                follower = self._open(db, link, position, tracker, output, held)
                tracker.warn_of(tracker.survey.obstacles)
                self._go_on(follower, tracker)
        except Gap:
            if output.commits > commits:
                raise
            self._options.warn(DISCARDED)
        return output.commits > commits

    def _go_on(self, follower: Follower, tracker: Tracker) -> None:
        if self._options.follow:
            follower.follow()
        follower.catch_up()
        refuse(tracker.survey.obstacles)

    def _tracker(
        self, db: Connection, output: Output[State], state: State | None, resync: tuple[str, ...]
    ) -> Tracker:
        """The stored tables, less those that must start afresh."""
        stored = output.state.tables if output.state else {}
        tracker = Tracker(db, self._server.database, self._options, stored)
        survey = tracker.survey
        if state is None or state.selection != repr(self._options.selection):
            survey.verify_selection()
            refuse(survey.obstacles)
            # What a new selection leaves out must not be sent, even from the past of a table that is gone.
            tracker.mute(
                table for name, table in stored.items() if state is None or name not in survey.tables
            )
        tracker.mute(
            stored[name] for name in matching_tables("--resync", resync, survey.tables) if name in stored
        )
        tracker.warn_of(survey.obstacles)
        return tracker

    def _open(
        self,
        db: Connection,
        link: Connection,
        position: Position,
        tracker: Tracker,
        output: Output[State],
        held: Hold | None = None,
    ) -> Follower:
        log = Log(link, position, output.pause)
        log.await_start()
        output.open(held)
        return Follower(self._server, db, log, tracker, output, self._options)


def _wait(seconds: float, wake_on: Sequence[int]) -> None:
    select.select(wake_on, [], [], seconds)

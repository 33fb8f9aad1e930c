"""A run of capture: the first snapshot or a resumption, and a new connection whenever one is lost."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

from msgspec.structs import replace

from rtdw_cli.errors import Failure
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.holding import DISCARDED
from rtdw_cli.sources.output import Output, stored_progress
from rtdw_cli.sources.postgres import slots
from rtdw_cli.sources.postgres.backlog import open_backlog
from rtdw_cli.sources.postgres.continuity import Gap, check_history, check_slot, overtaken
from rtdw_cli.sources.postgres.events import Events, wanted_templates
from rtdw_cli.sources.postgres.follower import Follower
from rtdw_cli.sources.postgres.log import Log, open_log
from rtdw_cli.sources.postgres.position import Position, State, present_lsn, stored_lsn
from rtdw_cli.sources.postgres.requirements import is_standby, require_primary, server_problems
from rtdw_cli.sources.postgres.server import Connection, Disconnected, Server, explained
from rtdw_cli.sources.postgres.snapshot import Snapshot, open_snapshot
from rtdw_cli.sources.postgres.survey import Survey
from rtdw_cli.sources.postgres.tables import Table
from rtdw_cli.sources.postgres.tracker import Tracker
from rtdw_cli.sources.problems import refuse
from rtdw_cli.sources.selection import matching_tables
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.stream.events import Hold
from rtdw_cli.stream.writer import Writer


class PostgresSource:
    def __init__(self, address: str, options: CaptureOptions) -> None:
        self._server = Server(address)
        self._options = options
        self._selection = repr(options.selection)

    def capture(self, writer: Writer) -> None:
        with explained(), self._server.connect() as db:
            handshake = self._handshake(db)
            _, state = _progress(handshake)
            # Before the position is read, since the slot's last user may yet move it.
            if state and state.slot:
                require_primary(db)
                slots.released_slot(db, state.slot)
        output = Output(writer, handshake, self._options, "postgres", _progress(handshake))

        def connect_and_run() -> None:
            with explained(), self._server.connect() as db:
                self._run(db, output)

        # The slot is in use until the server notices that our last connection is dead.
        output.keep_connected(connect_and_run, Disconnected, busy=(slots.InUse,))

    def check(self) -> list[Problem]:
        with explained(), self._server.connect() as db:
            handshake = self._handshake(db)
            position, state = _progress(handshake)
            if (held := handshake.held()) and "publication" in held.state:
                position, state = held.position, State.decode(held.state)
            has_slot = bool(state and state.slot) and self._options.resync != ()
            problems = self._problems(db, state if has_slot else None)
            try:
                if not problems:
                    with self._server.connect(replication=True):
                        pass
                wanted_templates(db, self._options, self._handshake(db), state, is_fresh=not has_slot)
                if position and state and has_slot and not is_standby(db):
                    check_slot(db, state, Position.parse(position))
            except Failure as failure:
                problems.append(Problem(str(failure), failure.remedy))
            return problems

    def drop(self) -> None:
        with explained(), self._server.connect() as db:
            handshake = self._handshake(db)
            owner = handshake.warehouse_id
            if not (owner and slots.drop_slots(db, slots.slot_prefix(owner, handshake.source))):
                slots.drop_litter(db)
                self._options.warn(
                    f"the server has no slot for {handshake.source} in {self._options.warehouse}.",
                    "If it has another name or is in another warehouse, give --name or -w.",
                )

    def _handshake(self, db: Connection) -> Handshake:
        options = self._options
        name = options.name or db.info.dbname
        return Handshake(options.warehouse, name, options.follow, options.after, options.is_look)

    def _problems(self, db: Connection, state: State | None) -> list[Problem]:
        problems = server_problems(db, has_slot=state is not None)
        if problems and problems[0].remedy is None:  # too old a server to ask anything more
            return problems
        survey = Survey(db, self._options.selection, state.publication if state else "")
        survey.verify_selection()
        return [*problems, *survey.obstacles.values()]

    def _run(self, db: Connection, output: Output[State]) -> None:
        if output.state or output.holder.held():
            require_primary(db)
        if (held := output.holder.held()) and self._finish_snapshot(db, output, held):
            return
        output.holder.abandon()
        resync = self._options.resync if output.commits == 0 else None
        if output.position and output.state and output.state.slot and resync != ():
            self._resume(db, output, Position.parse(output.position), output.state, resync or ())
        else:
            self._start(db, output)

    def _finish_snapshot(self, db: Connection, output: Output[State], held: Hold) -> bool:
        """Go on from a hold. If that can't be done, nothing of it has been seen, so it may be abandoned."""
        commits = output.commits
        try:
            self._resume(db, output, Position.parse(held.position), State.decode(held.state), (), held=held)
        except Gap:
            if output.commits > commits:
                raise
            self._options.warn(DISCARDED)
            return False
        return True

    def _start(self, db: Connection, output: Output[State]) -> None:
        """Snapshot every table. The server keeps nothing of it unless a loader is reading."""
        refuse(self._problems(db, None))
        templates = wanted_templates(db, self._options, output.handshake, output.state, is_fresh=True)
        stored = output.handshake.stored().position
        output.open()
        with ExitStack() as provisional:
            publication = provisional.enter_context(slots.provisional_publication(self._server))
            link = provisional.enter_context(self._server.connect(replication=True))
            tracker = Tracker(db, self._options, publication, {}, output.is_loaded)
            events = Events(db, tracker, output, self._options, output.state)
            events.install(templates or [])
            temporary = slots.temporary_name()

            @cache
            def lasting_slot() -> str:
                if output.handshake.stored().position not in (stored, output.position):
                    raise overtaken()
                prefix = slots.slot_prefix(output.handshake.warehouse_id or "", output.handshake.source)
                return slots.keep_slot(db, link, temporary, prefix, publication)

            def hold(lsn: int, tables: dict[int, Table]) -> None:
                if output.is_loaded():
                    so_far = State(publication, lasting_slot(), self._selection, tables, events.tables.known)
                    output.hold(Position(lsn), so_far)

            snapshot = self._snapshot_all(link, temporary, tracker, output, hold)
            state = State(publication, None, self._selection, dict(tracker.tables), events.tables.known)
            position = Position(snapshot.lsn)
            if not output.await_loader():
                output.commit(position, state, snapshot.microseconds)
                if self._options.follow:
                    log = Log(link, temporary, publication, position, output.pause)
                    Follower(self._server, db, log, temporary, tracker, output, state, events).follow()
                link.execute(f"DROP_REPLICATION_SLOT {temporary}")
                return
            state = replace(state, slot=lasting_slot())
            link.execute(f"DROP_REPLICATION_SLOT {temporary}")
            output.commit(position, state, snapshot.microseconds)
        if self._options.follow:
            self._resume(db, output, position, state, (), is_open=True)

    def _snapshot_all(
        self,
        link: Connection,
        slot: str,
        tracker: Tracker,
        output: Output[State],
        hold: Callable[[int, dict[int, Table]], None],
    ) -> Snapshot:
        while True:
            tracker.review()
            self._options.report("(waiting for older transactions to end)", 0, None)
            with open_snapshot(self._server, link, slot) as snapshot:
                if tracker.send_due(snapshot, output.writer, output.pause, partial(hold, snapshot.lsn)):
                    self._options.report("", 0, 0)
                    return snapshot
            link.execute(f"DROP_REPLICATION_SLOT {slot}")

    def _resume(
        self,
        db: Connection,
        output: Output[State],
        position: Position,
        state: State,
        resync: tuple[str, ...],
        is_open: bool = False,
        held: Hold | None = None,
    ) -> None:
        slot = state.slot or ""
        slots.publish_generated_columns(db, state.publication)
        tracker = self._tracker(db, output, state, resync)
        templates = wanted_templates(db, self._options, output.handshake, state, is_fresh=False)
        with ExitStack() as stack:
            try:
                check_history(self._server, db, state, position, output.pause)
                place = self._server, db, slot, state.publication
                backlog = stack.enter_context(open_backlog(*place, position.lsn, output.pause))
                log = stack.enter_context(open_log(*place, position, output.pause, backlog))
                check_slot(db, state, position)  # again, now that no one else can move it
            except Gap:
                if stored_lsn(output.handshake) > position.lsn:
                    raise overtaken() from None
                raise
            if not is_open:
                output.open(held)
            if state.selection != self._selection:
                output.await_loader()  # only then may tables leave the publication
            state = replace(state, selection=self._selection)
            events = Events(db, tracker, output, self._options, state)
            if templates is not None:
                events.install(templates)
            follower = Follower(self._server, db, log, slot, tracker, output, state, events)
            if self._options.follow:
                follower.follow()
            follower.catch_up(backlog.end if backlog else present_lsn(db))
        refuse(tracker.obstacles)

    def _tracker(
        self, db: Connection, output: Output[State], state: State, resync: tuple[str, ...]
    ) -> Tracker:
        """The stored tables, less those that must start afresh."""
        tracker = Tracker(db, self._options, state.publication, state.tables, output.is_loaded)
        if resync or state.selection != self._selection:
            survey = tracker.survey()
            survey.verify_selection()
            named = matching_tables("--resync", resync, [table.name for table in survey.tables.values()])
            # What the new selection leaves out must not be sent, even from the log's past.
            tracker.tables = {
                oid: table
                for oid, table in state.tables.items()
                if oid in survey.tables
                and survey.tables[oid].columns == table.columns
                and table.name not in named
            }
        return tracker


def _progress(handshake: Handshake) -> tuple[str | None, State | None]:
    return stored_progress(handshake, State, "a PostgreSQL database")

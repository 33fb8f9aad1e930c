"""Keeps the publication and the known tables in step with the catalog, and knows which need a snapshot."""

from collections.abc import Callable

from msgspec.structs import replace

from rtdw_cli.sources.pacing import Copying, Pace
from rtdw_cli.sources.postgres.continuity import Gap, check_publication
from rtdw_cli.sources.postgres.copying import Pause
from rtdw_cli.sources.postgres.server import Connection
from rtdw_cli.sources.postgres.slots import alter_publication
from rtdw_cli.sources.postgres.snapshot import Snapshot, is_intact
from rtdw_cli.sources.postgres.survey import Survey
from rtdw_cli.sources.postgres.tables import Table
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.stream.writer import Writer


class Tracker:
    def __init__(
        self,
        db: Connection,
        options: CaptureOptions,
        publication: str,
        tables: dict[int, Table],
        is_loaded: Callable[[], bool],
    ) -> None:
        self._db, self._options, self._is_loaded = db, options, is_loaded
        self.publication = publication
        self.tables = dict(tables)  # as they were at the stream's position
        self._unfinished = {oid: table.name for oid, table in tables.items() if table.copied}
        self.due = set(self._unfinished)  # for a snapshot; until they have had it, nothing may be committed
        self.muted: set[int] = set()  # those of them whose changes can't be read
        self.obstacles: list[Problem] = []

    def survey(self, db: Connection | None = None) -> Survey:
        return Survey(db or self._db, self._options.selection, self.publication)

    def review(self) -> None:
        """Take note of new tables and migrations."""
        survey = self.survey()
        check_publication(self._db, self.publication)
        published = {oid for oid, relation in survey.relations.items() if relation.membership}
        # A published table with no identity fails the application's updates, so it goes whoever is asking.
        unwanted = (
            published - survey.tables.keys() if self._is_loaded() else published & survey.obstacles.keys()
        )
        for verb, oids in (("DROP", unwanted), ("ADD", survey.tables.keys() - published)):
            names = [survey.relations[oid].root.sql_name for oid in oids]
            alter_publication(self._db, self.publication, verb, names)
        if self._options.follow:
            for problem in survey.obstacles.values():
                if problem not in self.obstacles:
                    self._options.warn(f"{problem.message} It is left out for now.", problem.remedy)
        self.obstacles = list(survey.obstacles.values())
        # A table that was dropped is kept for now, since the log may still hold changes of it.
        for oid in survey.relations.keys() - survey.tables.keys():
            self.tables.pop(oid, None)
        self._compare(survey)

    def mute(self, oid: int) -> None:
        self.due.add(oid)
        self.muted.add(oid)

    def send_due(
        self, snapshot: Snapshot, writer: Writer, pause: Pause, hold: Callable[[dict[int, Table]], None]
    ) -> bool:
        """Bring the tables to a snapshot's place. False, with nothing sent, if a migration spoiled it.

        Now and then, `hold` is given the tables that a later run could go on from.
        """
        survey = self.survey(snapshot.db)
        # One that was not yet published then must wait for the next review.
        survey.tables = {oid: table for oid, table in survey.tables.items() if table.storage.membership}
        self._compare(survey)
        due = [table for oid, table in survey.tables.items() if oid in self.due]
        if not self._unfinished.items() <= {table.oid: table.name for table in due}.items():
            raise Gap("a table whose snapshot was unfinished has gone")
        if not snapshot.lock(due) or not is_intact(due, self.survey()):
            return False
        whole = {oid: self.tables[oid] for oid in survey.tables.keys() - self.due}
        pace = Pace(self._options.max_rate, pause)
        copying: Copying[Table] = Copying(
            writer, pause, self._options.report, pace, lambda part: hold(whole | {part.oid: part})
        )
        for table in sorted(due, key=lambda table: table.oid not in self._unfinished):
            if pace.calls_for_hold():
                hold(dict(whole))
            whole[table.oid] = snapshot.send(self._to_send(table, survey), survey.key_casts(table), copying)
        self.tables = {oid: whole[oid] for oid in survey.tables}
        self.due, self.muted, self._unfinished = set(), set(), {}
        return True

    def _to_send(self, table: Table, survey: Survey) -> Table:
        """With the types that it has needed, and the rows that it has copied, if they still stand."""
        old = self.tables.get(table.oid, table)
        goes_on = (
            old.copied
            and old.copied.casts == survey.key_casts(table)
            and table.oid not in self.muted
            and survey.continues(old)
        )
        return replace(table.widened_like(old), copied=old.copied if goes_on else None)

    def _compare(self, survey: Survey) -> None:
        for oid, table in survey.tables.items():
            old = self.tables.get(oid)
            if old is None or not table.reads_like(old):
                self.mute(oid)
            elif not survey.continues(old):
                self.due.add(oid)
            elif oid not in self.due and (renewed := table.widened_like(old)) != old:
                self.tables[oid] = renewed

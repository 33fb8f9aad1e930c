"""Which tables are read from the log, and which must first have a snapshot."""

from collections.abc import Iterable

from msgspec.structs import replace

from rtdw_cli.sources.mysql.server import Connection
from rtdw_cli.sources.mysql.survey import Survey
from rtdw_cli.sources.mysql.tables import Cascade, Name, Table
from rtdw_cli.sources.source import CaptureOptions, Problem


class Tracker:
    def __init__(
        self, db: Connection, database: str, options: CaptureOptions, tables: dict[str, Table]
    ) -> None:
        self._db, self._options, self.database = db, options, database
        self._ignores_case = bool(db.value("SELECT @@lower_case_table_names"))
        self.tables = dict(tables)  # those that the log speaks for, as they were at its position
        self._last = dict(tables)  # and every table as it was last known
        self.survey = Survey(db, database, options.selection)
        self.is_stale = False  # the log has told of a change to the catalog since the survey
        self._strangers: set[Name] = set()
        self.unfinished = {name for name, table in tables.items() if table.copied}  # in an earlier run
        self._compare()

    @property
    def has_due(self) -> bool:
        return bool(self.unfinished) or not self.survey.tables.keys() <= self.tables.keys()

    @property
    def due(self) -> list[Table]:
        """The tables that need a snapshot. Until they have had it, nothing may be committed."""
        begun = [table for table in self.tables.values() if table.copied]
        return begun + [
            table.widened_like(self._last.get(name, table))
            for name, table in self.survey.tables.items()
            if name not in self.tables
        ]

    def review(self) -> None:
        """Take note of new tables, and of migrations that the log has not reached or does not have."""
        known = self.survey.obstacles
        self.survey, self.is_stale = Survey(self._db, self.database, self._options.selection), False
        self.warn_of(problem for problem in self.survey.obstacles if problem not in known)
        self._compare()

    def warn_of(self, obstacles: Iterable[Problem]) -> None:
        """A run that ends fails with them instead."""
        for problem in obstacles if self._options.follow else ():
            self._options.warn(f"{problem.message} It is left out for now.", problem.remedy)

    def notice(self, name: Name) -> None:
        """The log has rows of a table. A new one is in the log a moment before it is in the catalog."""
        if name[0] == self.database and name[1] not in self.survey.estimates and name not in self._strangers:
            self._strangers.add(name)
            self.is_stale = True

    def adopt(self, table: Table) -> None:
        self.tables[table.name] = self._last[table.name] = table

    def mute(self, tables: Iterable[Table]) -> None:
        """Skip the tables' changes until they have had a snapshot."""
        for table in list(tables):
            self._last[table.name] = table
            self.tables.pop(table.name, None)

    def same(self, one: Name, other: Name) -> bool:
        return one == other or (self._ignores_case and str(one).lower() == str(other).lower())

    def named(self, name: Name) -> list[Table]:
        """The table of that name, if the log speaks for it."""
        if self._ignores_case:
            return [table for table in self.tables.values() if self.same(name, (self.database, table.name))]
        return [self.tables[name[1]]] if name[0] == self.database and name[1] in self.tables else []

    def children(self, parent: Name) -> list[tuple[Table, Cascade]]:
        """The tables that a change of this one may reach through foreign keys."""
        return [
            (table, cascade)
            for table in self.tables.values()
            for cascade in table.cascades
            if self.same(cascade.parent, parent)
        ]

    def _compare(self) -> None:
        for name, old in list(self.tables.items()):
            if now := self.survey.tables.get(name):
                if now.continues(old):
                    self.adopt(replace(now.widened_like(old), copied=old.copied))
                else:
                    self.mute([old])
            # One that was dropped is kept, since the log may still hold changes of it.
            elif name in self.survey.estimates or not self._options.selection.has_table(name):
                self.mute([old])

"""What a database's schema is now, and how that compares with what the warehouse has."""

import hashlib
import sqlite3
from dataclasses import dataclass

import msgspec

from rtdw_cli.sources.selection import Selection
from rtdw_cli.sources.sqlite import triggers
from rtdw_cli.sources.sqlite.database import schema_version
from rtdw_cli.sources.sqlite.mirror import Mirror, Remembered
from rtdw_cli.sources.sqlite.tables import Table, column_types, describe, table_names
from rtdw_cli.sources.templates import Templates


class Logged(msgspec.Struct):
    """How a table's changes stand in the log."""

    number: int  # of its triggers
    page: int  # a table that was rebuilt is on another
    slots: list[str]

    def continues(self, old: "Logged") -> bool:
        """Whether the old triggers' entries and these triggers' tell all of the table's past."""
        return self.number == old.number or (self.page == old.page and set(old.slots) <= set(self.slots))


class EventState(msgspec.Struct):
    templates: Templates = {}
    reads: dict[str, list[str]] = {}  # the tables that each needs
    logged: dict[str, Logged] = {}  # those tables
    known: dict[str, dict[str, str]] = {}  # the events' tables: their columns and types


class State(msgspec.Struct):
    """What is stored with the position."""

    version: int = 0  # SQLite counts its schema changes
    digest: str = ""
    tables: dict[str, Remembered] = {}
    events: EventState = msgspec.field(default_factory=EventState)
    events_after: int | None = None  # only in a hold: the entry up to which events have been sent


@dataclass(frozen=True)
class Survey:
    version: int
    digest: str
    mirrors: dict[str, Mirror]
    untriggered: list[Table]  # these have no triggers, or ones that a migration has left behind
    pages: dict[str, int]  # where each table is stored
    trigger_sql: frozenset[str]

    def resume(self, state: State) -> None:
        # Changes that leave no trace, such as a column dropped and added again, could be to any table.
        is_unexplained = self.version != state.version and self.digest == state.digest
        for name, mirror in self.mirrors.items():
            if name in state.tables:
                mirror.resume(state.tables[name])
            mirror.needs_snapshot |= is_unexplained
            # VACUUM counts as a schema change, and may renumber the rowids that are no key.
            if mirror.copied is not None and mirror.table.identity != mirror.table.key:
                mirror.needs_snapshot |= self.version != state.version

    def state(self) -> State:
        """A table that still waits for its snapshot is left out, which says just that."""
        tables = {
            name: mirror.remembered()
            for name, mirror in self.mirrors.items()
            if mirror.in_step and not mirror.needs_snapshot
        }
        return State(self.version, self.digest, tables)


def verify_selection(view: sqlite3.Connection, selection: Selection) -> None:
    found = {name: list(column_types(view, name)) for name in table_names(view)}
    selection.verify(found | {name: [] for name in table_names(view, "virtual")})


def take_survey(view: sqlite3.Connection, selection: Selection) -> Survey:
    definitions = view.execute("SELECT type, name, rootpage, sql FROM sqlite_master").fetchall()
    # A table that was rebuilt under the same definition is on another page.
    of_table = {name: (page, sql) for kind, name, page, sql in definitions if kind == "table"}
    mirrors, untriggered = {}, []
    tables = [describe(view, name) for name in filter(selection.has_table, table_names(view))]
    for table, number in zip(tables, triggers.installed_numbers(view, tables), strict=True):
        triggers.check_width(table)
        mirrors[table.name] = Mirror(table, number or 0, _digest(of_table[table.name]), selection)
        if number is None:
            untriggered.append(table)
    pages = {name: page for name, (page, _) in of_table.items()}
    trigger_sql = frozenset(sql for kind, _, _, sql in definitions if kind == "trigger")
    return Survey(schema_version(view), _digest(definitions), mirrors, untriggered, pages, trigger_sql)


def _digest(definition: object) -> str:
    return hashlib.blake2b(repr(definition).encode(), digest_size=8).hexdigest()

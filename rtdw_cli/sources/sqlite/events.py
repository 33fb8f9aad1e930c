"""Templates for SQLite.

A trigger can't catch an error, and one that names a table fails every write once that table is dropped.
So no template runs in the application: capture runs it, on a copy that is wound to the moment of the change.
"""

import sqlite3

import msgspec
import pyarrow as pa

from rtdw_cli.errors import UsageError
from rtdw_cli.sources.event_tables import EventTables, Known, Moment, check_free, failed_event
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.sqlite import cells, triggers
from rtdw_cli.sources.sqlite.cells import Cells, Value
from rtdw_cli.sources.sqlite.changelog import KINDS, LOG
from rtdw_cli.sources.sqlite.contexts import Context
from rtdw_cli.sources.sqlite.database import Database
from rtdw_cli.sources.sqlite.replica import Change, Layouts, Replica
from rtdw_cli.sources.sqlite.sender import Stamp
from rtdw_cli.sources.sqlite.survey import EventState, Logged, Survey
from rtdw_cli.sources.sqlite.tables import OWN_PREFIX, table_names
from rtdw_cli.sources.templates import NO_ROW, Template, Templates, check_columns, invalid
from rtdw_cli.stream import types
from rtdw_cli.stream.events import OPS
from rtdw_cli.stream.shape import escape
from rtdw_cli.stream.writer import Writer

_BATCH_ROWS = 5_000


def validate(
    view: sqlite3.Connection, survey: Survey, templates: Templates, known: Known, handshake: Handshake
) -> dict[str, Context]:
    """The view must be rolled back afterwards, which removes the contexts' temporary tables."""
    check_free(templates, table_names(view), known, handshake)
    contexts = {}
    for name, template in templates.items():
        if template.table not in survey.mirrors:
            raise invalid(name, f"there is no captured table {template.table}")
        try:
            contexts[name] = context = Context(view, name, template)
            check_columns(name, [column for column, _ in context.columns])
        except sqlite3.Error as error:
            raise invalid(name, str(error)) from None
        for table in (*table_names(view), *table_names(view, "virtual")):
            if table.lower() in context.reads and table not in survey.mirrors:
                remedy = "Capture that table too: only then is its past known."
                raise invalid(name, f"it reads {table}, which is not captured", remedy)
    return contexts


class Events:
    def __init__(self, database: Database, state: EventState, handshake: Handshake, writer: Writer) -> None:
        self._database, self._handshake, self._writer = database, handshake, writer
        self._tables = EventTables(state.known, handshake, writer)
        self._templates, self._reads, self._logged = state.templates, state.reads, state.logged
        self._columns: dict[str, list[tuple[str, str]]] = {}
        self._next: EventState | None = None  # takes over once the log has been sent up to its present end
        self._replica: Replica | None = None
        self._version = 0  # of the replica's schema
        self._contexts: dict[str, Context] = {}

    def configure(self, view: sqlite3.Connection, survey: Survey, templates: Templates) -> None:
        contexts = validate(view, survey, templates, self._tables.known, self._handshake)
        self._columns = {name: context.columns for name, context in contexts.items()}
        reads = {
            name: [
                each for each in survey.mirrors if each.lower() in contexts[name].reads or each == it.table
            ]
            for name, it in templates.items()
        }
        self._next = EventState(templates, reads)

    def missing_triggers(self, survey: Survey) -> list[str]:
        """The statements that would let the templates' tables be wound back past a REPLACE."""
        needed = set().union(*(self._next.reads if self._next else self._reads).values())
        return [
            statement
            for name, mirror in survey.mirrors.items()
            if name in needed
            for statement in triggers.key_statements(mirror.table, mirror.number)
            if statement not in survey.trigger_sql
        ]

    def note_gaps(self, view: sqlite3.Connection) -> None:
        """Call before triggers are replaced. A table that has lost its own may have changed unseen."""
        present = {name for (name,) in view.execute("SELECT name FROM sqlite_master")}
        self._logged = {
            name: it if f"{OWN_PREFIX}{it.number}_after_update" in present else Logged(-1, -1, [])
            for name, it in self._logged.items()
        }

    def declare(self) -> None:
        """So that an event's table can be queried before its first row."""
        for name, columns in self._columns.items():
            known = self._tables.known.get(name, {})
            new = {escape(column): it for column, it in columns if it and escape(column) not in known}
            self._tables.declare(name, {column: cells.declared_type(it) for column, it in new.items()})

    def state(self) -> EventState:
        return EventState(self._templates, self._reads, self._logged, self._tables.known)

    def send(self, survey: Survey, after: int | None, last: int, stamp: Stamp | None) -> None:
        """Send the events among the log's entries. With no stamp, there are none."""
        now = self._logged_now(survey)
        if self._replica and self._version != survey.version:
            self._discard_replica()
        if stamp and after is not None and after < last and self._templates:
            self._send_between(survey, now, after, last, stamp)
        if self._next:
            if (self._next.templates, self._next.reads) != (self._templates, self._reads):
                self._discard_replica()
            self._templates, self._reads, self._next = self._next.templates, self._next.reads, None
        self._logged = self._logged_now(survey)

    def _logged_now(self, survey: Survey) -> dict[str, Logged]:
        return {
            name: Logged(survey.mirrors[name].number, survey.pages[name], survey.mirrors[name].table.slots)
            for name in survey.mirrors.keys() & set().union(*self._reads.values())
        }

    def _send_between(
        self, survey: Survey, now: dict[str, Logged], after: int, last: int, stamp: Stamp
    ) -> None:
        layouts: Layouts = {}
        lost = set()  # the tables whose past the log doesn't tell
        for name in set().union(*self._reads.values()):
            mirror, then = survey.mirrors.get(name), self._logged.get(name)
            if mirror and then and now[name].continues(then):
                layouts |= {each.number: (mirror.table, each.slots) for each in (then, now[name])}
            else:
                lost.add(name)
        for name, template in self._templates.items():
            if template.table in lost and template.table in self._logged:
                reason = f"{template.table} was migrated, so its events since the last capture are unknown"
                self._writer.control(failed_event(name, stamp.tx, reason, b""))
        if self._replica and not layouts.keys() <= self._replica.layouts.keys():
            self._discard_replica()
        if not self._replica and not self._may_fire(layouts, after, last):
            return
        try:
            self._fire(self._replica or self._copy(survey, layouts, after), lost, last, stamp)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (
                sqlite3.SQLITE_ERROR,
                sqlite3.SQLITE_CONSTRAINT,
            ):
                raise
            reason = f"the tables that templates read can't be wound back, so events may be missing: {error}"
            self._writer.control(failed_event(None, stamp.tx, reason, b""))
            self._discard_replica()

    def _may_fire(self, layouts: Layouts, after: int, last: int) -> bool:
        kinds = [
            str(number * KINDS + OPS.index(operation))
            for number, (table, _) in layouts.items()
            for template in self._templates.values()
            for operation in template.operations
            if template.table == table.name
        ]
        query = f"SELECT 1 FROM {LOG} WHERE id > ? AND id <= ? AND kind IN ({','.join(kinds)}) LIMIT 1"
        with self._database.reading() as view:
            return bool(view.execute(query, [after, last]).fetchall())

    def _copy(self, survey: Survey, layouts: Layouts, at: int) -> Replica:
        self._replica, self._version = Replica(self._database, layouts, at), survey.version
        return self._replica

    def _discard_replica(self) -> None:
        if self._replica:
            self._replica.connection.close()
        self._replica, self._contexts = None, {}

    def _fire(self, replica: Replica, lost: set[str], last: int, stamp: Stamp) -> None:
        found: dict[str, list[tuple[Value, ...]]] = {name: [] for name in self._templates}
        for change in replica.wind(self._database, last):
            for name, template in self._templates.items():
                if template.table == change.table.name and OPS[change.what] in template.operations:
                    rows = self._evaluate(replica, name, template, change, lost)
                    if isinstance(rows, str):
                        self._writer.control(failed_event(name, stamp.tx, rows, _cause(change)))
                    else:
                        found[name] += rows
                    if len(found[name]) >= _BATCH_ROWS:
                        self._write(name, found[name], stamp)
                        found[name] = []
        for name, rest in found.items():
            if rest:
                self._write(name, rest, stamp)

    def _evaluate(
        self, replica: Replica, name: str, template: Template, change: Change, lost: set[str]
    ) -> list[tuple[Value, ...]] | str:
        """An event's rows, or why it has none."""
        try:
            if name not in self._contexts:
                self._contexts[name] = Context(replica.connection, name, template)
            if rows := self._contexts[name].rows(change):  # a migration may have changed what * stands for
                check_columns(name, [column for column, _ in self._contexts[name].columns])
        except (sqlite3.DatabaseError, UsageError) as error:
            return str(error)
        if rows is None:
            return []
        if unknown := lost.intersection(self._reads[name]):
            return f"{min(unknown)} was migrated before capture had read the context"
        return rows or NO_ROW

    def _write(self, name: str, rows: list[tuple[Value, ...]], stamp: Stamp) -> None:
        typed, values = {}, {}
        for (spelled, declared), held in zip(
            self._contexts[name].columns, zip(*rows, strict=True), strict=True
        ):
            column, found = escape(spelled), Cells.of(list(held))
            current = self._tables.type_for(name, column)
            typed[column], values[column] = cells.fit(found, current, declared, in_key=False)
            if not types.widens(current, typed[column]):
                typed[column], values[column] = cells.fit(found, types.TEXT, declared, in_key=False)
        if not self._tables.known.get(name) and set(typed.values()) == {types.UNKNOWN}:
            typed = dict.fromkeys(typed, types.TEXT)  # a table can't have rows and no columns
        moments = [Moment(line, *stamp) for line in range(len(rows))]
        self._writer.rows(self._tables.rows(name, typed, pa.table(values), moments))


def _cause(change: Change) -> bytes:
    row = change.new or change.old or {}
    key = {name: row.get(name) for name in change.table.key or change.table.identity}
    return msgspec.json.encode({"table": change.table.name, "on": OPS[change.what], "key": key})

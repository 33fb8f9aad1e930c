"""The log's messages as rows: those of an application's traps, and those of templates' triggers."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import psycopg
import pyarrow as pa

from rtdw_cli.sources.event_tables import EventTables, Moment, check_free, failed_event
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.output import Output
from rtdw_cli.sources.postgres import columns, triggers
from rtdw_cli.sources.postgres.catalog import read_catalog
from rtdw_cli.sources.postgres.pgoutput import Message
from rtdw_cli.sources.postgres.position import State
from rtdw_cli.sources.postgres.server import Connection, value
from rtdw_cli.sources.postgres.tracker import Tracker
from rtdw_cli.sources.problems import refuse
from rtdw_cli.sources.source import CaptureOptions
from rtdw_cli.sources.templates import NAME_RULE, is_event_name
from rtdw_cli.stream import types
from rtdw_cli.stream.cells import scan_exactly
from rtdw_cli.stream.events import Batch, Rows
from rtdw_cli.stream.shape import Column, Shape, escape
from rtdw_cli.stream.table_reader import TableReader

TRAP_PREFIX = b"rtdw"
_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")


class _Trapped(msgspec.Struct):
    """What a trap says beside its fields. It can only add a row."""

    event: str = msgspec.field(name="_table")
    op: str = msgspec.field(name="_op", default="insert")


class _Fired(msgspec.Struct):
    """What a template's trigger says: rows as PostgreSQL prints them, or why there are none."""

    event: str
    columns: tuple[str, ...] = ()
    types: tuple[int, ...] = ()
    rows: list[list[str | None]] = []
    failure: str | None = None
    cause: Any = None


_Heading = tuple[str, tuple[str, ...], tuple[int, ...]]  # an event, its columns and their types


class Events:
    def __init__(
        self,
        db: Connection,
        tracker: Tracker,
        output: Output[State],
        options: CaptureOptions,
        state: State | None,
    ) -> None:
        self._db, self._tracker, self._options = db, tracker, options
        self.tables = EventTables(state.events if state else {}, output.handshake, output.writer)
        self._money_scale: int = value(db, "SELECT scale(0::money::numeric)")
        self._untriggered: set[str] = set()

    def install(self, templates: list[triggers.Checked]) -> None:
        """Each event's table is declared at once, so that it can be queried before its first row."""
        triggers.install(self._db, self._tracker.publication, templates)
        for each in templates:
            found = {
                escape(column): self.tables.type_for(each.name, escape(column), self._type(oid)[0])
                for column, oid in each.columns.items()
            }
            self.tables.declare(each.name, found)

    def review(self) -> None:
        found = triggers.installed(self._db, self._tracker.publication)
        untriggered = {name for name, each in found.items() if not each.has_trigger}
        for name in sorted(untriggered - self._untriggered):
            self._options.warn(
                f"template {name} yields no events: its trigger was dropped or disabled.",
                "To put it back, run capture with --template FILE --install-triggers.",
            )
        self._untriggered = untriggered

    def decode(self, messages: Iterable[tuple[Moment, Message]]) -> Batch:
        batch = Batch()
        trapped: dict[str, list[tuple[Moment, bytes]]] = defaultdict(list)
        fired: dict[_Heading, list[tuple[Moment, list[str | None]]]] = defaultdict(list)
        prefixes, free = (TRAP_PREFIX, self._tracker.publication.encode()), set()
        for moment, message in messages:
            if message.prefix not in prefixes:
                continue
            try:
                said = _read(message)
                if said.event not in free:
                    self._check_name(said.event)
                    free.add(said.event)
            except (ValueError, RecursionError) as error:
                tx = moment.tx if message.is_transactional else None
                batch.rejects[moment.line] = failed_event(None, tx, str(error), message.content)
                continue
            if isinstance(said, _Trapped):
                trapped[said.event].append((moment, message.content))
            elif said.failure is not None:
                cause = msgspec.json.encode(said.cause)
                batch.rejects[moment.line] = failed_event(said.event, moment.tx, said.failure, cause)
            else:
                fired[said.event, said.columns, said.types] += [(moment, row) for row in said.rows]
        batch.rows.extend(self._fired_rows(*each) for each in fired.items() if each[1])
        for name, found in trapped.items():
            self._add_trapped(name, found, batch)
        return batch

    def _check_name(self, name: str) -> None:
        if not is_event_name(name):
            raise ValueError(f"an event's name must be {NAME_RULE}, and not rejects")
        if self.tables.is_taken(name, (table.name for table in self._tracker.tables.values())):
            raise ValueError(f"{name} is a table that does not hold this source's events")

    def _add_trapped(self, name: str, found: list[tuple[Moment, bytes]], batch: Batch) -> None:
        """Types are inferred as for a file. The loader can't turn a declared bigint into a double."""
        known = self.tables.known.get(name, {})
        shape = Shape({column: Column(type_, False, past_double=True) for column, type_ in known.items()})
        lines = pa.array([content.translate(_ONE_LINE) + b"\n" for _, content in found]).view(pa.string())
        rows, misfits = TableReader(name, shape, {}).read(scan_exactly(lines), np.arange(len(found)))
        for index, misfit in misfits.items():
            moment, content = found[index]
            batch.rejects[moment.line] = failed_event(name, moment.tx, misfit.reason, content)
        self._add(name, rows, [found[index] for index in rows.lines], batch)

    def _add(self, name: str, rows: Rows, found: list[tuple[Moment, bytes]], batch: Batch) -> None:
        if set(rows.shape.types.values()) <= {types.UNKNOWN}:
            for moment, content in found:
                batch.rejects[moment.line] = failed_event(name, moment.tx, "it has only nulls", content)
        elif found:
            moments = [moment for moment, _ in found]
            batch.rows.append(self.tables.rows(name, rows.shape.types, rows.values, moments))

    def _fired_rows(self, heading: _Heading, found: list[tuple[Moment, list[str | None]]]) -> Rows:
        name, names, oids = heading
        moments, rows = zip(*found, strict=True)
        typed, values = {}, {}
        for column, oid, texts in zip(map(escape, names), oids, zip(*rows, strict=True), strict=True):
            type_, spelling = self._type(oid)
            type_ = self.tables.type_for(name, column, type_)
            typed[column], values[column] = _spell(pa.array(texts, pa.string()), type_, spelling)
        return self.tables.rows(name, typed, pa.table(values), list(moments))

    def _type(self, oid: int) -> tuple[str, str]:
        if not (builtin := psycopg.postgres.types.get(oid)):
            return columns.AS_TEXT
        scalar = columns.scalar_type(builtin.name, -1, self._money_scale)
        if oid == builtin.oid:
            return scalar
        return columns.array_type(*scalar) if builtin.delimiter == "," else columns.AS_TEXT


def wanted_templates(
    db: Connection, options: CaptureOptions, handshake: Handshake, state: State | None, is_fresh: bool
) -> list[triggers.Checked] | None:
    """The templates to install, if they are valid and allowed. None leaves things as they are."""
    publication = state.publication if state else ""
    templates = options.templates
    if templates is None:
        if not is_fresh:
            return None
        # A new snapshot has a new publication, to which the old one's templates move.
        templates = {name: each.template for name, each in triggers.installed(db, publication).items()}
    if templates:
        tables = [each.stream_name for each in read_catalog(db, "").tables]
        check_free(templates, tables, state.events if state else {}, handshake)
    wanted = triggers.validate(db, templates)
    if options.templates is not None and not options.install_triggers:
        refuse(triggers.mismatch(db, publication, wanted))
    return wanted


def _read(message: Message) -> _Trapped | _Fired:
    if not message.is_transactional:
        raise ValueError("it is not transactional: give pg_logical_emit_message true as its first argument")
    try:
        text = message.content.decode()
        said = msgspec.json.decode(text, type=_Trapped if message.prefix == TRAP_PREFIX else _Fired)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not a JSON object in UTF-8 with a _table ({error})") from None
    if isinstance(said, _Fired):
        if any(len(each) != len(said.columns) for each in (said.types, *said.rows)):
            raise ValueError("its rows don't match its columns")
        return said
    assert isinstance(said, _Trapped)
    if said.op != "insert":
        raise ValueError("an event can only be an insert")
    return said


def _spell(text: pa.Array, type_: str, spelling: str) -> tuple[str, pa.Array]:
    while type_ != types.TEXT and text.null_count < len(text):
        try:
            return type_, columns.SPELLINGS[spelling](text, type_)
        except columns.Outgrown as outgrown:
            type_ = outgrown.type
    return type_, text

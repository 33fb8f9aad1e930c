"""Another warehouse as a source: its change log, from the `_seq` that this one has stored."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.pacing import Pace
from rtdw_cli.sources.selection import Selection, matching_tables
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.sql.connection import connect
from rtdw_cli.stream.events import Batch, Commit, Declared, Truncate
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer, schema_line
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.batches import text_of
from rtdw_cli.warehouse.following.budget import MEMORY
from rtdw_cli.warehouse.following.contents import present_rows
from rtdw_cli.warehouse.following.feed import Change, Feed
from rtdw_cli.warehouse.following.lanes import shape_of
from rtdw_cli.warehouse.records import REJECTS, SourceRecord
from rtdw_cli.warehouse.snapshot import Snapshot

_HEARTBEAT_SECONDS = 1
_RESYNC = "To copy its tables as they are now: rtdw-capture --resync"


class State(msgspec.Struct, forbid_unknown_fields=True):
    """What the loading warehouse stores with the position."""

    origin: str  # the id of the warehouse that is read
    tables: tuple[str, ...] | None
    exclude: tuple[str, ...]
    stamp: str | None = None  # of the position, in the origin


class _SelectedFeed(Feed):
    def __init__(self, warehouse: Warehouse, source: str, selection: Selection) -> None:
        super().__init__(warehouse, source, selection.tables or ())
        self._selection = selection

    def wants(self, name: str, label: str) -> bool:
        return name != REJECTS and self._selection.has_table(name)


class WarehouseSource:
    def __init__(self, address: str, options: CaptureOptions) -> None:
        path = address.partition("://")[2]
        if not path.startswith("/"):
            raise UsageError(
                "a warehouse is named by its whole path: rtdw:///ABSOLUTE/PATH.",
                "For one on another host, run capture there through ssh, with --after.",
            )
        if options.selection.columns or options.install_triggers:
            raise UsageError(
                "--columns and --install-triggers are for databases.",
                "To drop a warehouse's columns: rtdw-transform",
            )
        self._folder, self._options = Path(path), options
        # Most warehouses are in a folder named `warehouse`, so the whole path is the name.
        name = options.name or f"rtdw://{self._folder.resolve()}"
        self._handshake = Handshake(options.warehouse, name, options.follow, options.after)

    def capture(self, writer: Writer) -> None:
        options, name = self._options, self._handshake.source
        with Warehouse.open(self._folder) as origin, _SelectedFeed(origin, name, options.selection) as feed:
            stored = self._handshake.stored()
            after, former = self._resumption(origin, stored)
            with origin.snapshot(feed.wants) as snapshot:
                due = self._due(snapshot, former)
                feed.spells = not due  # their changes are left out, by name
                writer.control(self._handshake.open_line(stored.position))
                changes: Iterable[Change] = (
                    () if after is None else feed.between(snapshot, after, snapshot.seq)
                )
                pace = Pace(options.max_rate, writer.pause)
                if stored.position is None:  # the log from its start stands in for a snapshot
                    changes = _paced(changes, pace)
                if due or after is None:
                    _send(writer, changes, but_for=due)
                    _send(writer, _paced(_copy(origin, snapshot, due), pace))
                    self._commit(writer, origin, snapshot.seq, is_current=True)
                else:
                    self._commit(writer, origin, after, is_current=after == snapshot.seq)
                    _send(writer, self._stamped(origin, changes))
            seq = snapshot.seq
            if seq != after:
                self._commit(writer, origin, seq, is_current=True)
            while options.follow:
                if origin.catalog.wait_past(seq, _HEARTBEAT_SECONDS):
                    with feed.snapshot(seq) as snapshot:
                        _send(writer, self._stamped(origin, feed.between(snapshot, seq, snapshot.seq)))
                    seq = snapshot.seq
                else:
                    writer.pause(0)
                    self._commit(writer, origin, seq, is_current=True)

    def check(self) -> list[Problem]:
        try:
            with Warehouse.open(self._folder) as origin:
                self._resumption(origin, self._handshake.stored())
        except Failure as failure:
            return [Problem(str(failure), failure.remedy)]
        return []

    def drop(self) -> None:
        """Capture keeps nothing in the warehouse that it reads."""

    def _resumption(self, origin: Warehouse, stored: SourceRecord) -> tuple[int | None, Selection | None]:
        """The `_seq` to go on after (None: from a copy), and the tables that are whole up to there."""
        selection, catalog = self._options.selection, origin.catalog
        if self._handshake.warehouse_id == catalog.id and self._handshake.folder == origin.folder.resolve():
            raise UsageError(f"{self._folder} would be loaded into itself.", "Name the other one: -w DIR")
        selection.verify({name: [] for name in catalog.labels()})
        if self._options.resync == ():
            return None, None
        if stored.position is None:
            return 0, selection
        try:
            after = int(stored.position)
            state = msgspec.convert(stored.state, State) if stored.state else None
        except ValueError:
            raise Failure(
                f"the position of {stored.name} is not one in a warehouse.",
                "Give this source a name of its own: --name NAME",
            ) from None
        if state and state.origin != catalog.id:
            raise Failure(f"{self._folder} is not the warehouse that {stored.name} was read from.", _RESYNC)
        if not 0 <= after <= catalog.seq:
            raise Failure(
                f"{self._folder} is at _seq {catalog.seq}, but was read up to {after}: was it restored?",
                _RESYNC,
            )
        if state and state.stamp not in (None, catalog.stamp(after)):
            raise Failure(
                f"{self._folder} has other changes up to _seq {after} than were read: was it restored?",
                _RESYNC,
            )
        return after, Selection(state.tables, state.exclude) if state else selection

    def _due(self, snapshot: Snapshot, former: Selection | None) -> set[str]:
        """The tables to copy: those that --resync names, and those whose earlier changes were not sent."""

        def sent_by(selection: Selection) -> set[str]:
            return {
                name
                for name, table in snapshot.tables.items()
                if selection.has_table(name) and (selection.tables or not table.is_derived)
            }

        tables = sent_by(self._options.selection)
        named = matching_tables("--resync", self._options.resync or (), tables)
        return named | (tables - sent_by(former) if former else tables)

    def _commit(self, writer: Writer, origin: Warehouse, seq: int, is_current: bool) -> None:
        now = instant(time.time_ns() // 1000) if is_current else None
        writer.control(Commit(self._handshake.source, str(seq), now, self._state(origin, seq)))

    def _state(self, origin: Warehouse, seq: int) -> dict[str, Any]:
        selection, catalog = self._options.selection, origin.catalog
        return msgspec.structs.asdict(
            State(catalog.id, selection.tables, selection.exclude, catalog.stamp(seq))
        )

    def _stamped(self, origin: Warehouse, changes: Iterable[Change]) -> Iterator[Change]:
        """The loader may stop after any commit, so each one at which the stamp changes brings the state."""
        sent = None
        for change in changes:
            commits = change.commits if isinstance(change, Batch) else []
            if commits and self._state(origin, int(commits[-1].position)) != sent:
                for commit in commits:
                    if (state := self._state(origin, int(commit.position))) != sent:
                        commit.state = sent = state
            yield change


def _send(writer: Writer, changes: Iterable[Change], but_for: set[str] | None = None) -> None:
    """If some tables are left out, so are the commits: no `_seq` is whole until those are copied."""
    for change in changes:
        if isinstance(change, Batch):
            if but_for:
                change = Batch([rows for rows in change.rows if rows.table not in but_for])
            writer.write(text_of(change))
        elif change.table not in (but_for or ()):
            writer.control(schema_line(change) if isinstance(change, Declared) else change)


def _copy(origin: Warehouse, snapshot: Snapshot, tables: set[str]) -> Iterator[Change]:
    with connect(origin.temporary / "copy", MEMORY) as connection:
        for name in sorted(tables):
            era = Era.all(connection, snapshot.tables[name], snapshot.files(name))[-1]
            yield from (Declared(name, shape_of(era)), Truncate(name))
            yield from (Batch([rows]) for rows in present_rows(connection, era))


def _paced(changes: Iterable[Change], pace: Pace) -> Iterator[Change]:
    for change in changes:
        if isinstance(change, Batch):
            pace.wait(sum(map(len, change.rows)))
        yield change

"""Runs of the log into lines of the stream."""

import struct
import zlib
from itertools import pairwise

import numpy as np

from rtdw_cli.sources.mysql import binlog
from rtdw_cli.sources.mysql.binlog import Events
from rtdw_cli.sources.mysql.changes import changed_rows, sets_off
from rtdw_cli.sources.mysql.charsets import Charsets
from rtdw_cli.sources.mysql.checksums import Damaged
from rtdw_cli.sources.mysql.columns import Outgrown
from rtdw_cli.sources.mysql.copied import only_copied
from rtdw_cli.sources.mysql.images import Images, Unreadable, mapped_name
from rtdw_cli.sources.mysql.position import file_rank
from rtdw_cli.sources.mysql.prepared import Prepared
from rtdw_cli.sources.mysql.rows import images_of_each
from rtdw_cli.sources.mysql.server import Connection
from rtdw_cli.sources.mysql.statements import Effect, read_statement
from rtdw_cli.sources.mysql.tables import Name, Table
from rtdw_cli.sources.mysql.tracker import Tracker
from rtdw_cli.stream.arrays import Indices, groups
from rtdw_cli.stream.events import Batch, Rows, Schema, Truncate
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer

_XA_FLAG = 64  # of MariaDB's GTID event: the transaction is only prepared


class Relay:
    def __init__(self, tracker: Tracker, db: Connection, writer: Writer) -> None:
        self._tracker, self._db, self._charsets, self._writer = tracker, db, Charsets(db), writer
        self._maps: dict[int, bytes] = {}  # by the number that a table has for a while
        self._declared: dict[str, Schema] = {}
        self._prepared = Prepared()
        self._tx = self._time = 0  # of the transaction in which the last run ended
        self.has_written = False  # anything, since the caller last cleared this

    def relay(self, events: Events) -> None:
        try:
            self._relay(events)
        except (
            LookupError,
            ValueError,
            OverflowError,
            struct.error,
            zlib.error,
        ) as error:  # with binlog_checksum=NONE
            raise Damaged(events.file, f"an event can't be read ({error})") from error

    def _relay(self, events: Events) -> None:
        if len(events) and events.kinds[0] == binlog.FORMAT:
            self._maps.clear()
        breaks = events.are(binlog.QUERY, binlog.LOAD_QUERY, binlog.XA_PREPARE) | events.hide_changes()
        breaks &= ~events.say(b"BEGIN") & ~events.say(b"COMMIT")
        begins = events.find(binlog.MARIADB_GTID)
        breaks[begins] = events.block.bytes[events.starts[begins] + binlog.HEADER + 12] & _XA_FLAG > 0
        for start, stop in pairwise([-1, *np.flatnonzero(breaks).tolist(), len(events)]):
            if start >= 0:
                self._take_break(events, start)
            if start + 1 < stop:
                self._take_run(events[start + 1 : stop])

    def declare(self, table: Table) -> None:
        """Write a table's schema, unless it is the one last written."""
        if self._declared.get(table.name) != table.schema:
            self._writer.control(table.schema)
            self.note_declared(table)

    def note_declared(self, table: Table) -> None:
        self._declared[table.name] = table.schema

    def _take_break(self, events: Events, index: int) -> None:
        kind = events.kinds[index]
        if kind == binlog.MARIADB_GTID:
            self._prepared.begin()
        elif kind == binlog.XA_PREPARE:
            self._prepared.end()
            if events.body(index)[0]:  # it commits in one phase
                self._commit_prepared(self._prepared.name)
        elif kind in (binlog.QUERY, binlog.LOAD_QUERY):
            self._take_statement(*events.query(index))
        else:
            self._prepared.spoil()
            self._mute_all()

    def _take_statement(self, database: str, text: bytes) -> None:
        verb, _, name = text.removeprefix(b"XA ").partition(b" ")
        if text.startswith(b"XA "):
            if verb == b"START":
                self._prepared.begin()
            elif verb == b"END":
                self._prepared.name = name
            elif verb == b"COMMIT":
                self._commit_prepared(name)
            elif verb == b"ROLLBACK":
                self._prepared.take(name)
        elif verb == b"ROLLBACK":  # of rows that are logged all the same, beside ones that can't be undone
            self._prepared.spoil()
            self._mute_all()
        else:
            self._apply(database, text)

    def _apply(self, database: str, text: bytes) -> None:
        tracker = self._tracker
        effect, names = read_statement(database, text)
        is_ours = any(tracker.same((each, ""), (tracker.database, "")) for each, _ in names)
        tracker.is_stale |= is_ours and effect in (Effect.CATALOG, Effect.MIGRATE, Effect.DROP_DATABASE)
        if effect == Effect.TRUNCATE:
            for table in tracker.named(names[0]):
                self.declare(table)
                self._writer.control(Truncate(table.name, self._tx, instant(self._time)))
                self.has_written = True
        elif is_ours and effect in (Effect.WRITE, Effect.DROP_DATABASE):
            self._prepared.spoil()
            self._mute_all()
        elif effect in (Effect.MIGRATE, Effect.WRITE):
            for name in set(names):
                tracker.mute([*tracker.named(name), *(child for child, _ in tracker.children(name))])

    def _commit_prepared(self, name: bytes) -> None:
        runs = self._prepared.take(name)
        if runs is None:
            self._mute_all()
        for run in runs or ():
            self._take_run(run)

    def _mute_all(self) -> None:
        self._tracker.mute(self._tracker.tables.values())

    def _take_run(self, events: Events) -> None:
        if self._prepared.hold(events):
            return
        maps = events[events.find(binlog.TABLE_MAP)]
        for number, index in zip(*np.unique(maps.table_ids(), return_index=True), strict=True):
            self._maps[int(number)] = maps.body(int(index))
        begins, found = events.find(*binlog.BEGINS), events.find(*binlog.OPS)
        txs = np.concatenate([[self._tx], file_rank(events.file) + events[begins].offsets()])
        times = np.concatenate([[self._time], events[begins].times()])
        self._tx, self._time = int(txs[-1]), int(times[-1])
        changes, turns = events[found], np.searchsorted(begins, found)
        wanted = [
            (self._maps[number], places)
            for number, places in groups(changes.table_ids()).items()
            if self._concerns_us(mapped_name(self._maps[number])[0])
        ]
        images = images_of_each([(table_map, changes[places]) for table_map, places in wanted])
        rows: list[Rows] = []
        for (table_map, places), own in zip(wanted, images, strict=True):
            rows += self._rows(mapped_name(table_map)[0], own, txs[turns[places]], times[turns[places]])
        if rows:
            self._writer.batch(Batch(rows))
            self.has_written = True

    def _concerns_us(self, name: Name) -> bool:
        self._tracker.notice(name)
        return bool(self._tracker.named(name) or self._tracker.children(name))

    def _rows(self, name: Name, images: Images | None, txs: Indices, times: Indices) -> list[Rows]:
        tracker = self._tracker
        tables, children = tracker.named(name), tracker.children(name)
        try:
            if images is None:
                raise Unreadable
            tracker.mute(child for child, cascade in children if sets_off(cascade, images))
            for table in tracker.named(name):
                rows = changed_rows(table, images, txs, times, self._charsets)
                self.declare(table)
                if table.copied:
                    return [part for each in rows for part in only_copied(self._db, table, each)]
                return rows
        except Unreadable:
            tracker.mute([*tables, *(child for child, _ in children)])
        except Outgrown as outgrown:  # the old rows must be spelled as the new ones will be
            tracker.mute(table.widen(outgrown.columns) for table in tables)
        return []

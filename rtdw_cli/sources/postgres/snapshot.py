"""Tables as they were at one place in the log."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import psycopg
import pyarrow as pa
from msgspec.structs import replace

from rtdw_cli.sources.pacing import Copying
from rtdw_cli.sources.postgres.columns import widen_and_spell
from rtdw_cli.sources.postgres.copying import copy_out
from rtdw_cli.sources.postgres.position import parse_lsn
from rtdw_cli.sources.postgres.server import Connection, Server, value
from rtdw_cli.sources.postgres.survey import Survey, compare_key, quoted
from rtdw_cli.sources.postgres.tables import Copied, Table
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import INSTANT
from rtdw_cli.stream.events import INSERT, Rows, Truncate
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer

NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::int8"
_ESTIMATE = """
    SELECT coalesce(sum(greatest(reltuples, 0)), 0)::int8, coalesce(sum(pg_table_size(oid)), 0)::int8
    FROM pg_class WHERE oid = ANY(%s::oid[])
"""


class Snapshot:
    """A transaction that sees just what was committed before `lsn`."""

    def __init__(self, db: Connection, lsn: int) -> None:
        self.db = db
        self.lsn = lsn
        self.microseconds: int = value(db, f"SELECT {NOW}")

    def lock(self, tables: Iterable[Table]) -> bool:
        """Keep migrations off the tables until the snapshot ends. False if one got there first."""
        # To wait long for one lock while holding others could make a migration fail as a deadlock.
        self.db.execute("SET LOCAL lock_timeout = '100ms'")
        try:
            for table in tables:
                self.db.execute(f"LOCK TABLE {table.sql_target} IN ACCESS SHARE MODE")
        except (
            psycopg.errors.UndefinedTable,
            psycopg.errors.InvalidSchemaName,
            psycopg.errors.LockNotAvailable,
        ):
            return False
        self.db.execute("SET LOCAL lock_timeout = 0")
        return True

    def send(self, table: Table, key_casts: dict[str, str], copying: Copying[Table]) -> Table:
        """Write a table's schema, a truncate and its rows, or just the rows after those it has `copied`.

        Returns it with the types that they needed.
        """
        writer, pause, report, pace, hold = copying
        [(estimate, size)] = self.db.execute(_ESTIMATE, [list(table.storage.partitions) or [table.oid]])
        names = [column.name for column in table.selected]
        query = f"SELECT {', '.join(map(quoted, names))} FROM {table.sql_target}"
        is_ordered = bool(table.copied or (table.key and pace.is_large(size)))
        sent: Table | None = None
        if table.copied:
            query += f" WHERE {compare_key('>', table.copied)}"
            sent = table = replace(table, copied=None)
            self._declare(table, writer, is_first=False)
            estimate = 0
        if is_ordered:
            self.db.execute("SET LOCAL enable_sort = off")  # a sort would copy the table to the server's disk
            query += f" ORDER BY {', '.join(map(quoted, table.key))}"
        count = 0
        blocks = copy_out(self.db, query, names, pause)
        for texts in blocks:
            table, values = widen_and_spell(table, texts)
            if sent and _text_columns(table) != _text_columns(sent):
                # The rows so far went as another type, whose text may not be PostgreSQL's.
                for _ in blocks:
                    pass
                return self.send(table, key_casts, copying)
            if table is not sent:
                self._declare(table, writer, is_first=sent is None)
                sent = table
            for piece in pace.pieces(len(values), values.get_total_buffer_size()):
                writer.rows(self._rows(table, values[piece]))
                count += piece.stop - piece.start
                report(table.name, count, estimate if count < estimate else None)
                if is_ordered and pace.calls_for_hold():
                    last = tuple(texts[name][piece.stop - 1].as_py() for name in table.key)
                    hold(replace(table, copied=Copied(key_casts, last)))
        if sent is None:
            self._declare(table, writer, is_first=True)
        report(table.name, count, count)
        return table

    def _declare(self, table: Table, writer: Writer, is_first: bool) -> None:
        writer.control(table.schema)
        if is_first:
            writer.control(Truncate(table.name, self.lsn, instant(self.microseconds)))

    def _rows(self, table: Table, values: pa.Table) -> Rows:
        count = len(values)
        tx, ts = pa.repeat(self.lsn, count), pa.repeat(pa.scalar(self.microseconds, INSTANT), count)
        return Rows(table.name, table.shape, values, np.full(count, INSERT), np.arange(count), tx, ts)


@contextmanager
def open_snapshot(server: Server, link: Connection, slot: str) -> Iterator[Snapshot]:
    """Create a temporary slot on a replication connection, and see the database as of the slot's start."""
    [(_, start, exported, _)] = link.execute(
        f"CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"
    )
    with server.connect() as db:
        db.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT '{exported}'")
        link.execute("IDENTIFY_SYSTEM")  # any command ends the transaction that exported it
        yield Snapshot(db, parse_lsn(start))


def is_intact(tables: Iterable[Table], now: Survey) -> bool:
    """Whether the tables are still as a snapshot has them. One that was rewritten would read as empty."""
    return all(
        (current := now.tables.get(table.oid))
        and (current.sql_name, current.columns, current.storage)
        == (table.sql_name, table.columns, table.storage)
        for table in tables
    )


def _text_columns(table: Table) -> set[str]:
    return {name for name, type_ in table.widened.items() if type_ == types.TEXT}

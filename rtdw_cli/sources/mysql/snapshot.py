"""Tables as they were at one place in the log."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pymysql
from msgspec.structs import replace

from rtdw_cli.errors import TryAgain
from rtdw_cli.sources.mysql.columns import Outgrown
from rtdw_cli.sources.mysql.copied import can_resume, copied_up_to, in_key_order, not_copied
from rtdw_cli.sources.mysql.gtids import parse_gtids
from rtdw_cli.sources.mysql.packets import Pause
from rtdw_cli.sources.mysql.position import Place, status_query
from rtdw_cli.sources.mysql.selecting import inserts, select, select_query
from rtdw_cli.sources.mysql.server import Connection, Row, Server, code_of
from rtdw_cli.sources.mysql.tables import Table
from rtdw_cli.sources.pacing import Copying
from rtdw_cli.stream.events import Truncate
from rtdw_cli.stream.spelling import instant

_BEGIN = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY"
# Each counts the transactions that are in the log, but that a new snapshot might not yet see.
_COMMITTING = "SELECT length(@@global.gtid_owned)"
_COMMITTING_ANONYMOUSLY = "SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'"
_XA_COMMITS, _XA_PREPARED = "SHOW GLOBAL STATUS LIKE 'Com_xa_commit'", "XA RECOVER FORMAT = 'SQL'"
_LONG_STATEMENTS = """
    SELECT count(*) FROM information_schema.processlist
    WHERE command IN ('Query', 'Execute') AND time > 0 AND user <> 'system user'
"""
_LULL_SECONDS, _PATIENCE_SECONDS = 2, 60
_LOCK_REFUSED = (1045, 1205, 1227)
_MIGRATED = (1049, 1054, 1146, 1205, 1213, 1412)


class Snapshot:
    """A transaction that sees just what was committed before `place`."""

    def __init__(self, db: Connection, place: Place, gtids: str | None) -> None:
        self.db, self.place = db, place
        ids = parse_gtids(gtids, db.is_mariadb)
        self.gtids = None if ids is None else str(ids)
        self.microseconds = db.microseconds()

    def hold(self, tables: Iterable[Table]) -> bool:
        """Keep migrations off the tables until the snapshot ends. False if one got there first."""
        try:
            for table in tables:
                self.db.rows(f"SELECT 1 FROM {table.sql_name} LIMIT 1")
        except pymysql.Error as error:
            if code_of(error) in _MIGRATED:
                return False
            raise
        return True

    def send(self, table: Table, estimate: int, copying: Copying[Table]) -> Table:
        """Write a table's schema, a truncate and its rows, or just the rows after those it has `copied`.

        Returns it with the types that they needed.
        """
        writer, pause, report, pace, hold = copying
        writer.control(table.schema)
        query, is_ordered = select_query(table), can_resume(table)  # InnoDB stores rows in that order anyway
        if table.copied:
            query += f" WHERE {not_copied(table, table.copied)}"
            table, estimate = replace(table, copied=()), 0
        else:
            writer.control(Truncate(table.name, self.place.rank, instant(self.microseconds)))
        if is_ordered:
            query += f" {in_key_order(table)}"
        count, fitted = 0, table
        for texts in select(self.db, query, pause):
            for piece in pace.pieces(len(texts[0]), sum(text.nbytes for text in texts)):
                try:
                    rows = inserts(
                        fitted, [text[piece] for text in texts], self.place.rank, self.microseconds
                    )
                except Outgrown as outgrown:
                    fitted = fitted.widen(outgrown.columns)
                if fitted is table:
                    writer.rows(rows)
                    if is_ordered and pace.calls_for_hold():
                        hold(replace(table, copied=copied_up_to(table, rows.values)))
                count += piece.stop - piece.start
                report(table.name, count, estimate if count < estimate else None)
        if fitted is not table:  # the rows so far went as another type
            return self.send(fitted, count, copying)
        report(table.name, count, count)
        return table


@contextmanager
def open_snapshot(server: Server, pause: Pause) -> Iterator[Snapshot]:
    with server.connect() as db:
        file, offset, *rest = _begin(server, db, pause)
        if db.is_mariadb:
            gtids = db.value(f"SELECT binlog_gtid_pos({db.literal(file)}, {offset})")
        else:
            gtids = rest[-1] if db.value("SELECT @@gtid_mode") == "ON" else None
        yield Snapshot(db, Place(file, offset), gtids)


def _begin(server: Server, db: Connection, pause: Pause) -> Row:
    """Begin at a moment when no commit is in the log and yet unseen. Returns the log's status."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        lock_at = time.monotonic() + _LULL_SECONDS
        while time.monotonic() < lock_at:
            if status := _try_mariadb(db) if db.is_mariadb else _try_mysql(db):
                return status
            db.rows("ROLLBACK")
            pause(0.002, ())
        if locked := _begin_under_lock(server, db):
            return locked
    privilege = "RELOAD" if db.is_mariadb else "FLUSH_TABLES"
    reason = "had a prepared XA transaction (see XA RECOVER)" if db.is_mariadb else "was committing"
    raise TryAgain(
        f"a snapshot could not begin, since the server {reason} at every moment for a minute.",
        f"Let capture pause it for a moment:\n  GRANT {privilege}, PROCESS ON *.* TO ...;",
    )


def _try_mysql(db: Connection) -> Row | None:
    """MySQL does not tell a snapshot's place, so nothing may commit meanwhile."""
    status = status_query(db)
    [before], [(named,)], [(_, anonymous)], _, [after] = db.results(
        "; ".join([status, _COMMITTING, _COMMITTING_ANONYMOUSLY, _BEGIN, status])
    )
    return after if before == after and not named and not int(anonymous) else None


def _try_mariadb(db: Connection) -> Row | None:
    """MariaDB tells the place, but may put it past an XA COMMIT that the snapshot does not yet see."""
    before, prepared, _, found, after = db.results(
        "; ".join([_XA_COMMITS, _XA_PREPARED, _BEGIN, "SHOW STATUS LIKE 'binlog_snapshot_%'", _XA_COMMITS])
    )
    # One that began to commit earlier is listed as prepared until it has ended, however long that takes.
    if prepared or before != after:
        return None
    status = {row[0].lower(): row[1] for row in found}
    return status["binlog_snapshot_file"], int(status["binlog_snapshot_position"])


def _begin_under_lock(server: Server, db: Connection) -> Row | None:
    """The lock waits for running statements, and writers for it, so it is not tried behind a long one."""
    with server.connect() as holder:
        try:
            holder.rows(
                "SELECT 1 FROM information_schema.innodb_trx LIMIT 1"
            )  # refused if others can't be seen
            if holder.value(_LONG_STATEMENTS):
                return None
            holder.rows("SET SESSION lock_wait_timeout = 1; FLUSH TABLES WITH READ LOCK")
        except pymysql.Error as error:
            if code_of(error) in _LOCK_REFUSED:
                return None
            raise
        return db.rows(f"{_BEGIN}; {status_query(db)}")[0]

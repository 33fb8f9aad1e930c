"""What the server must offer, and whether its log goes on from a stored position."""

import pymysql

from rtdw_cli.sources.mysql.dump import Gap, creation_time
from rtdw_cli.sources.mysql.gtids import parse_gtids
from rtdw_cli.sources.mysql.packets import Pause
from rtdw_cli.sources.mysql.position import Place, Position, present_place, server_identity, status_query
from rtdw_cli.sources.mysql.server import Connection, Server, code_of, quoted
from rtdw_cli.sources.source import Problem

_DENIED = (1045, 1227)
_WANTED = {
    "log_bin": "ON",
    "binlog_format": "ROW",
    "binlog_row_image": "FULL",
    "binlog_row_value_options": "",
}


def server_problems(server: Server, db: Connection, pause: Pause) -> list[Problem]:
    if db.version < ((10, 6) if db.is_mariadb else (8, 0)):
        return [Problem("the server is too old: capture needs MySQL 8.0 or MariaDB 10.6.")]
    settings = db.variables(*_WANTED, "log_slave_updates", "read_only", "binlog_storage_engine")
    problems = [
        _setting(f"{name} is {settings[name]}.", name, wanted)
        for name, wanted in _WANTED.items()
        if settings.get(name, wanted) != wanted
    ]
    if settings["read_only"] == "ON" and settings.get("log_slave_updates") == "OFF":
        problems.append(_setting("this replica does not log what it replicates.", "log_slave_updates", "ON"))
    if (settings.get("binlog_storage_engine") or "").lower() == "innodb":  # that log has no offsets
        remedy = "Remove binlog_storage_engine from the server's option file, and restart it."
        return [*problems, Problem("capture can't read a binary log that InnoDB keeps.", remedy)]
    if settings["log_bin"] != "ON":
        return problems
    try:
        [(file, _, only, ignored, *_)] = db.rows(status_query(db))
        if (only and server.database not in only.split(",")) or server.database in ignored.split(","):
            remedy = "Change binlog_do_db or binlog_ignore_db in the server's option file, and restart it."
            problems.append(Problem(f"the binary log leaves out the database {server.database}.", remedy))
        with server.connect() as link:
            creation_time(link, file, pause)
    except pymysql.Error as error:
        if code_of(error) not in _DENIED:
            raise
        user = "@".join(map(quoted, db.value("SELECT current_user()").rsplit("@", 1)))
        grant = f"GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user};"
        problems.append(Problem("this user may not read the binary log.", f"Run this:\n  {grant}"))
    return problems


def resumed(server: Server, db: Connection, stored: Position, pause: Pause) -> Position:
    """A stored position in this server's terms. It raises `Gap` if the log is not the one that it was in."""
    identity, place = server_identity(db), stored.place
    has_gtids = db.is_mariadb or db.value("SELECT @@gtid_mode") == "ON"
    gtids = parse_gtids(stored.gtids if has_gtids else None, db.is_mariadb)
    if gtids is not None:
        logged = db.value("SELECT @@gtid_binlog_pos" if db.is_mariadb else "SELECT @@global.gtid_executed")
        present = parse_gtids(logged, db.is_mariadb)
        if present is None:  # it has tags by now
            gtids = None
        elif not gtids <= present:
            raise Gap("the server lacks transactions that the warehouse has")
    can_find = gtids is not None and bool(stored.gtids)
    if identity != stored.server:
        if not can_find:
            raise Gap("this is another server, and there are no GTIDs to find the place by")
        return Position(Place("", 0), stored.gtids, identity)
    sizes = {file: size for file, size, *_ in db.rows("SHOW BINARY LOGS")}
    if place.file in sizes:
        with server.connect() as link:
            if sizes[place.file] < place.offset or creation_time(link, place.file, pause) != stored.created:
                raise Gap(f"{place.file} was reset, or restored from a backup")
    elif not can_find or place.rank > present_place(db).rank:
        raise Gap(f"the server no longer has {place.file}")
    return stored if gtids is not None else stored._replace(gtids=None)


def _setting(message: str, name: str, wanted: str) -> Problem:
    line = name if name == "log_bin" else f"{name} = {wanted or repr('')}"
    return Problem(message, f"Put this under [mysqld] in the server's option file, and restart it:\n  {line}")

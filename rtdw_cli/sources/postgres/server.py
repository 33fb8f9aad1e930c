"""Connections to the server, and its errors in our terms."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from rtdw_cli.errors import Failure, TryAgain, UsageError

Connection = psycopg.Connection[tuple[Any, ...]]

_DEFAULTS = {
    "fallback_application_name": "rtdw-capture",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
_CONNECT_SECONDS = "20"
SPELLING_SETTINGS = {
    # Values are spelled one way, whatever the server's or the role's own settings.
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "bytea_output": "hex",
    "extra_float_digits": "3",
    "row_security": "off",  # an error, rather than some of the rows
}
_SETTINGS = {
    **SPELLING_SETTINGS,
    # A snapshot or a slow reader may take any time, so it falls to TCP to notice a dead client.
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "lock_timeout": "0",
    "statement_timeout": "0",
    "transaction_timeout": "0",
    "wal_sender_timeout": "0",
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
    "client_connection_check_interval": "0",  # the janitor must outlive its client
    "default_transaction_isolation": "read committed",
    "default_transaction_read_only": "off",
    "jit": "off",  # compiling the catalog query would take longer than running it
}
_APPLY_SETTINGS = "SELECT set_config(name, value, false) FROM (VALUES {}) AS wanted (name, value) ".format(
    ", ".join(f"('{name}', '{value}')" for name, value in _SETTINGS.items())
) + ("WHERE current_setting(name, true) IS NOT NULL")
_PASSING_STATES = ("08", "57P01", "57P02", "57P03", "53300")
_REFUSALS = re.compile(
    r"authentication|password|pg_hba|does not exist|permission denied|must be|not permitted"
)


class Disconnected(TryAgain):
    """The server is out of reach, which may pass."""


class Server:
    """An address. What it leaves out, the password above all, libpq finds in its usual places."""

    def __init__(self, address: str) -> None:
        scheme, _, rest = address.partition("://")
        # libpq's own message would quote the address, and a misread one has its password in other parts.
        unreadable = UsageError(
            "SOURCE is not a valid PostgreSQL address.",
            "Give postgres://USER@HOST:PORT/DATABASE. In a password, write @ as %40, / as %2F and % as %25.",
        )
        try:
            given = conninfo_to_dict(f"{scheme.lower()}://{rest}")
        except (psycopg.Error, ValueError):
            raise unreadable from None
        host, port, database = (str(given.get(part, "")) for part in ("host", "port", "dbname"))
        if "@" in host[1:] or ("@" in database and "%40" not in rest) or not re.fullmatch(r"[\d,]*", port):
            raise unreadable
        timeout = {} if "PGCONNECT_TIMEOUT" in os.environ else {"connect_timeout": _CONNECT_SECONDS}
        self._conninfo = make_conninfo("", **{**_DEFAULTS, **timeout, **given, "client_encoding": "UTF8"})

    @contextmanager
    def connect(self, replication: bool = False) -> Iterator[Connection]:
        mode = "database" if replication else "false"
        try:
            connection = psycopg.connect(
                self._conninfo, autocommit=True, prepare_threshold=None, replication=mode
            )
        except psycopg.OperationalError as error:
            raise _not_connected(error) from None
        with closing(connection):
            connection.execute(_APPLY_SETTINGS)
            yield connection


def value(db: Connection, query: str, *parameters: object) -> Any:
    """The first value of a query's result; None if it has no rows."""
    row = db.execute(query, parameters or None).fetchone()
    return row[0] if row else None


@contextmanager
def explained() -> Iterator[None]:
    """Turns the driver's errors into ours."""
    try:
        yield
    except psycopg.Error as error:
        state = error.sqlstate
        if state.startswith(_PASSING_STATES) if state else isinstance(error, psycopg.OperationalError):
            raise Disconnected(f"lost the connection to PostgreSQL: {_reason(error)}.") from None
        raise Failure(f"PostgreSQL says: {_reason(error)}.", error.diag.message_hint) from None


def _not_connected(error: psycopg.Error) -> Failure:
    reason = _reason(error).removeprefix("connection failed: ")
    message = f"can't connect to PostgreSQL: {reason}."
    if "password" in reason:
        return Failure(message, "Give the right password in PGPASSWORD, in ~/.pgpass or in the address.")
    if _REFUSALS.search(reason):
        return Failure(message)
    return Disconnected(message, "Check the host and the port, and that the server is running.")


def _reason(error: psycopg.Error) -> str:
    return " ".join((error.diag.message_primary or str(error)).partition("\n")[0].split()).rstrip(".")

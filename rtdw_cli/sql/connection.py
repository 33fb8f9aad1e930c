"""DuckDB connections, set up one way everywhere."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb

from rtdw_cli.errors import UsageError
from rtdw_cli.interrupts import RUNNING
from rtdw_cli.sql.quoting import literal

Connection = duckdb.DuckDBPyConnection

_GROWTH = 1.5
_MOST_BYTES = 20 << 30


def connect(spill: Path, memory: str | None = None, tz: str = "UTC") -> Connection:
    """An in-memory database that spills into a private folder, and never downloads an extension."""
    config: dict[str, str | bool | int | float | list[str]] = {
        "temp_directory": str(spill),
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "allow_persistent_secrets": False,
        "enable_external_file_cache": False,  # the system's cache already has them
    }
    if memory:
        # Each thread needs its own buffers, so a small budget can't feed many.
        config |= {"memory_limit": memory, "threads": 2}
    connection = duckdb.connect(config=config)
    RUNNING.add(connection)
    try:
        connection.execute(f"SET GLOBAL TimeZone = {literal(tz)}")
    except duckdb.Error:
        raise UsageError(f"{tz!r} is not a time zone.", "Name one such as UTC or Europe/Oslo.") from None
    return connection.execute("SET enable_progress_bar = false; SET python_enable_replacements = false")


def make_room(connection: Connection) -> bool:
    """Raise the memory limit a step, unless it is vast: DuckDB can't spill a batch of huge values."""
    [(size,)] = connection.execute("SELECT parse_formatted_bytes(current_setting('memory_limit'))").fetchall()
    if size < _MOST_BYTES:
        connection.execute(f"SET threads = 1; SET memory_limit = '{int(size * _GROWTH)}B'")
    return bool(size < _MOST_BYTES)


def run_with_room(connection: Connection, sql: str) -> list[Any]:
    """Run a statement, with more than the budget if it must."""
    with suppress(duckdb.OutOfMemoryException):
        return connection.execute(sql).fetchall()
    [(budget, threads)] = connection.execute(
        "SELECT current_setting('memory_limit'), current_setting('threads')"
    ).fetchall()
    try:
        while make_room(connection):
            with suppress(duckdb.OutOfMemoryException):
                return connection.execute(sql).fetchall()
        return connection.execute(sql).fetchall()
    finally:
        connection.execute(f"SET memory_limit = '{budget}'; SET threads = {threads}")

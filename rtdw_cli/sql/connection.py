"""DuckDB connections, set up one way everywhere."""

from pathlib import Path

import duckdb

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.quoting import literal

Connection = duckdb.DuckDBPyConnection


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
    try:
        connection.execute(f"SET GLOBAL TimeZone = {literal(tz)}")
    except duckdb.Error:
        raise UsageError(f"{tz!r} is not a time zone.", "Name one such as UTC or Europe/Oslo.") from None
    return connection.execute("SET enable_progress_bar = false; SET python_enable_replacements = false")

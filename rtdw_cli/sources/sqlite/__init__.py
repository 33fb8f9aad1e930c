"""SQLite as a source: triggers copy each change into a log table, which capture reads and prunes."""

from rtdw_cli.sources.sqlite.source import SqliteSource

__all__ = ["SqliteSource"]

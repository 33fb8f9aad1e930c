"""Copies of marts outside the warehouse. In each, the rows and their `Mark` change together."""

import re
from pathlib import Path

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.marts.targets.target import Delivery, Target

__all__ = ["Delivery", "Target", "parse_target"]

_KINDS = {".duckdb": "duckdb", ".ddb": "duckdb", ".sqlite": "sqlite", ".sqlite3": "sqlite", ".db": "sqlite"}
_FORMS = "Give a folder, FILE.duckdb, FILE.sqlite, or postgres://USER@HOST/DATABASE?schema=NAME"


def parse_target(address: str) -> Target:
    """No message quotes an address that it can't read, since that may hold a password."""
    found = re.fullmatch(r"(?s)([A-Za-z][\w+]*):(//)?(.*)", address)
    kind, place = (found[1].lower(), found[3]) if found else ("", address)
    if kind in ("postgres", "postgresql") and found and found[2]:
        from rtdw_cli.serving.marts.targets.postgres import PostgresSchema

        return PostgresSchema(address)
    if (
        kind not in ("", "parquet", *_KINDS.values())
        or not place
        or re.search(r"(?i)password\s*=|:.*@", place)
    ):
        raise UsageError("that is not a target.", _FORMS)
    path = Path(place).expanduser().resolve()
    match kind or _kind_of(path):
        case "duckdb":
            from rtdw_cli.serving.marts.targets.duckdb_file import DuckDBFile

            return DuckDBFile(path)
        case "sqlite":
            from rtdw_cli.serving.marts.targets.sqlite_file import SQLiteFile

            return SQLiteFile(path)
    from rtdw_cli.serving.marts.targets.parquet_folder import ParquetFolder

    return ParquetFolder(path)


def _kind_of(path: Path) -> str:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(12)[8:] == b"DUCK":
                return "duckdb"
    if path.is_dir():
        return "parquet"
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".ndjson", ".xlsx"):
        raise UsageError(f"a mart can't go to a {path.suffix} file.", f"{_FORMS}\nFor flat files: rtdw-stage")
    return _KINDS.get(path.suffix.lower(), "parquet")

"""Users' text in SQL, where it must stay text."""

import glob
from collections.abc import Iterable
from pathlib import Path


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    quoted = "'" + text.replace("'", "''") + "'"
    return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else quoted


def read_parquet(paths: Iterable[Path]) -> str:
    """A scan of just these files, whatever a * or = in their names might suggest."""
    listed = ", ".join(literal(glob.escape(str(path))) for path in paths)
    # Arrow leaves NaN out of a column's bounds, from which DuckDB would conclude that there is none.
    return f"read_parquet([{listed}], hive_partitioning = false, can_have_nan = true)"


def union(selects: Iterable[str]) -> str:
    return "(" + " UNION ALL ".join(selects) + ")"

"""The quick way to read the log: SQLite packs integers and texts as JSON, and Arrow unpacks them.

No Python object is made for those values. Floats and BLOBs can't go this way, since JSON would bend them.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.json

from rtdw_cli.sources.sqlite.cells import Cells
from rtdw_cli.sources.sqlite.fetching import Chunk
from rtdw_cli.stream.arrays import whole

_FEWEST_ROWS = 200  # for fewer, setting this up costs more than it saves
_MOST_BYTES = 16 << 20
_MOST_PACKED = 63  # a function takes at most 127 arguments
_TAKES_BLOBS_FOR_JSON = sqlite3.sqlite_version_info >= (3, 45)  # earlier ones raise an error
_ARROW = {int: pa.int64(), str: pa.string()}


class Columns(NamedTuple):
    cells: list[Cells]
    size: int  # in bytes, roughly


def read_columns(
    view: sqlite3.Connection, expected: dict[str, type | None], rows: str, count: int, budget: int
) -> Columns | None:
    """Columns of the `count` rows that a FROM clause gives, or None if they are far over the budget.

    `expected` has the class that each column's values are likely to have. A wrong guess costs only time.
    """
    packable = [(name, class_) for name, class_ in expected.items() if class_ in _ARROW and class_]
    found, size = _packed(view, dict(packable[:_MOST_PACKED]), rows) if count >= _FEWEST_ROWS else ({}, 0)
    if others := [name for name in expected if name not in found]:
        with closing(view.execute(f"SELECT {', '.join(others)} {rows} ORDER BY id")) as cursor:
            chunk = Chunk(cursor, budget)
        if len(chunk) < count:
            return None
        found |= zip(others, chunk.columns(), strict=True)
        size += chunk.size
    return Columns([found[name] for name in expected], size)


def _packed(view: sqlite3.Connection, classes: dict[str, type], rows: str) -> tuple[dict[str, Cells], int]:
    """The columns and their size; none of them if a value is not of the expected class, or they are huge."""
    if not classes:
        return {}, 0
    members = ", ".join(f"'{name}', {name}" for name in classes)
    has_blob = " OR ".join(f"{name} >= x''" for name in classes) if _TAKES_BLOBS_FOR_JSON else "0"
    query = f"SELECT max({has_blob}), group_concat(json_object({members}), char(10)) {rows} ORDER BY id"
    schema = pa.schema([(name, _ARROW[class_]) for name, class_ in classes.items()])
    try:
        with _values_limited_to(view, _MOST_BYTES):
            [(blob_seen, lines)] = view.execute(query)
        if blob_seen or isinstance(lines, bytes):  # text that is not UTF-8 may come as bytes
            return {}, 0
        table = pyarrow.json.read_json(
            pa.BufferReader(lines.encode()),
            pyarrow.json.ReadOptions(use_threads=False),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )
    except (sqlite3.DataError, sqlite3.OperationalError, pa.ArrowInvalid):
        return {}, 0
    return {name: Cells.held(whole(table[name]), class_) for name, class_ in classes.items()}, len(lines)


@contextmanager
def _values_limited_to(view: sqlite3.Connection, size: int) -> Iterator[None]:
    before = view.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, size)
    try:
        yield
    finally:
        view.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, before)

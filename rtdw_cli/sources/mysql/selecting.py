"""A table's rows by SELECT, decoded a whole block and a whole column at a time."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pymysql.constants import COMMAND

from rtdw_cli.sources.mysql.block import Block
from rtdw_cli.sources.mysql.columns import spell
from rtdw_cli.sources.mysql.packets import Answer, Pause, end_marks
from rtdw_cli.sources.mysql.server import Connection, quoted
from rtdw_cli.sources.mysql.tables import Column, Table
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import INSTANT, Indices, stretches
from rtdw_cli.stream.events import INSERT, Rows

_NULL = 0xFB
_LENGTH_BYTES = np.array([0] * 0xFC + [2, 3, 8, 0])  # that follow a value's first byte
_PATIENCE_SECONDS = 60


def select_query(table: Table, *extra: str) -> str:
    """The SELECT of all its rows, to which a WHERE or an ORDER BY may be added."""
    return f"SELECT {', '.join([*map(expression, table.columns), *extra])} FROM {table.sql_name}"


def select(db: Connection, query: str, pause: Pause) -> Iterator[list[pa.StringArray]]:
    """A query's columns as the server's text, block by block. Read them all, or close the connection."""
    answer = Answer(db, COMMAND.COM_QUERY, query.encode(), pause)
    # The answer is the count of columns, a packet about each, a mark, the rows and another mark.
    width, has_begun, has_ended = -1, False, False
    while not has_ended:
        block, starts, _ = packets = answer.read(_PATIENCE_SECONDS)
        marks, first = end_marks(packets).tolist(), 0
        if not has_begun:
            has_begun = bool(marks)
            first = marks.pop(0) + 1 if marks else len(starts)
            width += first - has_begun
        has_ended = bool(marks)
        if len(rows := starts[first : marks[0] if marks else None]):
            yield _columns(block, rows, width)


def inserts(table: Table, texts: list[pa.StringArray], tx: int, microseconds: int) -> Rows:
    """A block of `select_query` as rows of the stream. It raises `Outgrown` if a value does not fit."""
    count = len(texts[0])
    txs, times = pa.repeat(tx, count), pa.repeat(pa.scalar(microseconds, INSTANT), count)
    values = pa.table(spell(table, texts))
    return Rows(table.name, table.shape, values, np.full(count, INSERT), np.arange(count), txs, times)


def expression(column: Column) -> str:
    name = quoted(column.name)
    if column.type in types.FLOATS:  # or the server would print too few digits
        return f"{name} * 1e0"
    is_padded = column.kind not in ("enum", "set") and "zerofill" in column.declared
    return f"{name} + 0" if is_padded or column.kind in ("bit", "year") else name


def _columns(block: Block, places: Indices, width: int) -> list[pa.StringArray]:
    columns = []
    for _ in range(width):
        first = block.bytes[places]
        starts, lengths, valid = places + 1, first.astype(np.int64), None
        if first.max() >= _NULL:
            valid, extra = first != _NULL, _LENGTH_BYTES[first]
            long = block.little(starts, 4) & ((1 << 8 * np.minimum(extra, 4)) - 1)
            starts, lengths = starts + extra, np.where(first < _NULL, lengths, long)
        places = starts + lengths
        columns.append(stretches(block.bytes, starts, places, valid))
    return columns

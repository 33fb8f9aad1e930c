"""Results as the stream, one `_table` a query."""

from dataclasses import replace

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream.arrays import joined_bytes
from rtdw_cli.stream.events import Commit, Control, Open, Rows, Schema, Truncate
from rtdw_cli.stream.shape import Column, Shape
from rtdw_cli.stream.spelling import concatenate, quoted
from rtdw_cli.stream.writer import Writer, row_lines

_BUFFER_BYTES = 1 << 20
_HEAD = '{"_table":'
_BIGINT_DIGITS = 18


class StreamSink:
    """A small step is one write, so that a reader sees all of it or none."""

    def __init__(self, rows_only: bool, holds_steps: bool = False) -> None:
        """If it `holds_steps`, so is a large one."""
        self._rows_only, self._holds_steps = rows_only, holds_steps
        self._writer = Writer()
        self._encoder = msgspec.json.Encoder()
        self._buffer = bytearray()
        self._source = ""

    def begin(self, source: str, after: str | None) -> None:
        self._source = source
        self._control([Open(source, after, files=True, afresh=after is None)])

    def declare(self, names: list[str], shape: Shape, afresh: bool) -> None:
        columns = shape.types
        for name in names:
            self._control([Schema(name, shape.key, columns), *([Truncate(name)] if afresh else [])])

    def rows(self, names: pa.Array, rows: Rows) -> None:
        nameless = row_lines(replace(rows, table="", shape=_as_spelled(rows))).view(pa.binary())
        rest = pc.binary_replace_slice(nameless, 0, len(_HEAD + '""'), b"").view(pa.string())
        self._write(memoryview(joined_bytes(concatenate([_HEAD, quoted(names), rest]))))

    def remove(self, name: str) -> None:
        self._control([Truncate(name)])

    def commit(self, position: str) -> None:
        self._control([Commit(self._source, position)])
        self._flush()

    def _control(self, lines: list[Control]) -> None:
        if not self._rows_only:
            self._write(self._encoder.encode_lines(lines))

    def _write(self, data: bytes | memoryview) -> None:
        self._buffer += data
        if len(self._buffer) > _BUFFER_BYTES and not self._holds_steps:
            self._flush()

    def _flush(self) -> None:
        full, self._buffer = self._buffer, bytearray()
        self._writer.write(pa.py_buffer(full))


def _as_spelled(rows: Rows) -> Shape:
    """A sum of integers is a hugeint, but jq should get a number for as long as it is a small one."""
    columns = dict(rows.shape.columns)
    for name in (name for name, column in columns.items() if column.type == "hugeint"):
        texts = [rows.values[name], *([] if rows.before is None else [rows.before.field(name)])]
        if all((pc.max(pc.binary_length(each)).as_py() or 0) <= _BIGINT_DIGITS for each in texts):
            columns[name] = Column("bigint")
    return rows.shape._replace(columns=columns)

"""Writing the stream."""

import errno
import select
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.durable import end_torn_line, write_all
from rtdw_cli.stream.arrays import Indices, joined_bytes, whole
from rtdw_cli.stream.blocks import widen_pipe
from rtdw_cli.stream.events import OPS, Batch, Control, Declared, ForeignKey, Rows, Schema
from rtdw_cli.stream.memory import reuse_buffers
from rtdw_cli.stream.spelling import Piece, concatenate, json_pieces, json_pieces_of_each
from rtdw_cli.stream.types import UNKNOWN

_ENCODER = msgspec.json.Encoder()
_OPS = pa.array(OPS, pa.string())
_NOTHING = pa.scalar("", pa.string())


class Writer:
    """Writes whole lines to a file descriptor, with no buffer of its own."""

    def __init__(self, descriptor: int = 1) -> None:
        self.descriptor = descriptor
        end_torn_line(descriptor)
        widen_pipe(descriptor)
        reuse_buffers()

    def control(self, line: Control) -> None:
        self.write(_ENCODER.encode(line) + b"\n")

    def rows(self, rows: Rows) -> None:
        self.batch(Batch([rows]))

    def batch(self, batch: Batch) -> None:
        self.write(render(batch))

    def write(self, data: bytes | bytearray | memoryview | pa.Buffer) -> None:
        write_all(self.descriptor, data)

    def pause(self, seconds: float, wake_on: Iterable[int] = ()) -> None:
        """Sleep, or less if a descriptor gets data. Raises BrokenPipeError once the reader has gone."""
        watched = select.poll()
        watched.register(self.descriptor, 0)  # errors and hang-ups are reported unasked
        for descriptor in wake_on:
            watched.register(descriptor, select.POLLIN)
        if self.descriptor in dict(watched.poll(seconds * 1000)):
            raise BrokenPipeError(errno.EPIPE, "the stream's reader has gone")


def schema_line(declared: Declared) -> Schema:
    """A column that has held only nulls is left out, since it has no type yet."""
    shape = declared.shape
    columns = {name: type_ for name, type_ in shape.types.items() if type_ != UNKNOWN}
    references = tuple(ForeignKey(*reference) for reference in shape.references)
    return Schema(declared.table, shape.key, columns, references or None)


def render(batch: Batch) -> pa.Buffer:
    """A batch's lines in order. It may hold several `Rows` of a table, each with its own columns."""
    present = [rows for rows in batch.rows if len(rows)]
    parts = list(zip([rows.lines for rows in present], lines_of_each(present), strict=True))
    if controls := [*batch.commits, *batch.rejects.values()]:
        numbers = np.concatenate([batch.commit_lines, np.fromiter(batch.rejects, np.int64)])
        parts.append(
            (numbers, pa.array(_ENCODER.encode_lines(controls).splitlines(keepends=True), pa.string()))
        )
    return in_order(parts)


def in_order(parts: list[tuple[Indices, pa.StringArray]]) -> pa.Buffer:
    """Lines by their numbers, and those of one number by their parts."""
    if not parts:
        return pa.py_buffer(b"")
    numbers = np.concatenate([numbers for numbers, _ in parts])
    lines = parts[0][1] if len(parts) == 1 else pa.concat_arrays([lines for _, lines in parts])
    if (np.diff(numbers) < 0).any():
        lines = lines.take(np.argsort(numbers, kind="stable"))
    return joined_bytes(lines)


def row_lines(rows: Rows) -> pa.StringArray:
    """Each row's line, with its line end."""
    return lines_of_each([rows])[0]


def lines_of_each(many: list[Rows]) -> list[pa.StringArray]:
    """The same for many tables, at a fraction of the cost if each has few rows."""
    spelled = iter(json_pieces_of_each([column for rows in many for column in _columns(rows)]))
    return [_lines(rows, spelled) for rows in many]


def _columns(rows: Rows) -> Iterator[tuple[pa.Array, str]]:
    """Each with its type, in the order of a line."""
    if rows.tx is not None:
        yield whole(rows.tx), "varchar" if rows.tx.type == pa.string() else "bigint"
    if rows.ts is not None:
        yield whole(rows.ts), "timestamptz"
    for name, array in zip(rows.values.column_names, rows.values.columns, strict=True):
        yield whole(array), rows.shape.columns[name].type
    if rows.before is not None:
        for name, array in zip(rows.before.type.names, rows.before.flatten(), strict=True):
            yield array, rows.shape.columns[name].type


def _lines(rows: Rows, spelled: Iterator[list[Piece]]) -> pa.StringArray:
    """It takes one from `spelled` for each of its columns."""
    op = OPS[rows.ops[0]] if (rows.ops == rows.ops[0]).all() else _OPS.take(rows.ops)
    pieces: list[Piece] = [f'{{"_table":{_json(rows.table)},"_op":"', op, '"']
    if rows.tx is not None:
        pieces += _optional("_tx", rows.tx, next(spelled))
    if rows.ts is not None:
        pieces += _optional("_ts", rows.ts, next(spelled))
    for name in rows.values.column_names:
        pieces += [f",{_json(name)}:", *next(spelled)]
    if rows.before is not None:
        members: list[Piece] = []
        for name in rows.before.type.names:
            members += ["," if members else "", f"{_json(name)}:", *next(spelled)]
        pieces += _optional("_before", rows.before, ["{", *members, "}"])
    if rows.unchanged is not None:
        names = concatenate(
            [pa.repeat("", len(rows.unchanged.values)), *json_pieces(rows.unchanged.values, "varchar")]
        )
        listed = pc.binary_join(pa.ListArray.from_arrays(rows.unchanged.offsets, names), ",")
        pieces += _optional("_unchanged", rows.unchanged, ["[", listed, "]"])
    lines = concatenate([*pieces, "}\n"])
    return pa.repeat(lines, len(rows)) if isinstance(lines, pa.Scalar) else lines


def _optional(name: str, array: pa.Array, value: list[Piece]) -> list[Piece]:
    """A member that is left out where the array is null."""
    if array.null_count == len(array):
        return []
    member = [f',"{name}":', *value]
    return [pc.if_else(array.is_valid(), concatenate(member), _NOTHING)] if array.null_count else member


def _json(text: str) -> str:
    return _ENCODER.encode(text).decode()

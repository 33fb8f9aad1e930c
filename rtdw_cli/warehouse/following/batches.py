"""A turn's pieces of the lanes, as one of the stream's batches."""

from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.stream.arrays import Indices, whole
from rtdw_cli.stream.events import Batch, Commit, Rows
from rtdw_cli.stream.shape import Shape
from rtdw_cli.stream.spelling import as_text
from rtdw_cli.stream.writer import in_order, lines_of_each, render

LINE = "_line"
STAMPS = ["_seq", "_ord", "_ts"]
_OWN_NAMES = (*STAMPS, "_op", "_before")


class Spelled(Rows):
    """Changes to several tables, of which only the lines are left: `values` has just those."""


class Piece(NamedTuple):
    table: str
    shape: Shape
    changes: pa.RecordBatch  # as a lane gives them

    def rows(self, lines: Indices) -> Rows:
        arrays = dict(zip(self.changes.schema.names, self.changes.columns, strict=True))
        if LINE in arrays:
            return Spelled(self.table, self.shape, pa.table({LINE: arrays[LINE]}), lines, lines)
        names, before = list(self.shape.columns), None
        values = pa.table([array for name, array in arrays.items() if name not in _OWN_NAMES], names)
        if names and (old := arrays.get("_before")) is not None:
            before = old.view(pa.struct(values.schema))
        ops = arrays["_op"].to_numpy()
        return Rows(self.table, self.shape, values, ops, lines, arrays["_seq"], arrays["_ts"], before)


def sequence_of(changes: pa.RecordBatch) -> Indices:
    """The order in which they happened."""
    order: Indices = np.lexsort((changes["_ord"].to_numpy(), changes["_seq"].to_numpy()))
    return order


def interleaved(pieces: list[Piece], source: str, line: int, unclosed: Commit | None) -> tuple[Batch, Commit]:
    """The batch, and its last row's commit, which is not due until its `_seq` ends.

    From `line` on, each row takes two numbers, since a commit may come before it.
    """
    stamps = pa.concat_batches([piece.changes.select(STAMPS) for piece in pieces])
    order = sequence_of(stamps) if len(pieces) > 1 else np.arange(len(stamps))
    lines = np.empty_like(order)
    lines[order] = line + 1 + 2 * np.arange(len(order))
    shares = np.split(lines, np.cumsum([len(piece.changes) for piece in pieces])[:-1])
    rows = [piece.rows(share) for piece, share in zip(pieces, shares, strict=True)]

    ends = order[np.append(np.flatnonzero(np.diff(stamps["_seq"].to_numpy()[order])), -1)]  # of each _seq
    seqs, times = stamps["_seq"].take(ends), as_text(stamps["_ts"].take(ends), "timestamptz")
    commits = [
        Commit(source, str(seq), ts) for seq, ts in zip(seqs.to_pylist(), times.to_pylist(), strict=True)
    ]
    commit_lines = lines[ends] + 1
    if unclosed and unclosed.position != commits[0].position:
        commits, commit_lines = [unclosed, *commits], np.append(line, commit_lines)
    return Batch(rows, commits[:-1], commit_lines[:-1]), commits[-1]


def text_of(batch: Batch) -> pa.Buffer:
    """`render`, for a batch of which some may be `Spelled`."""
    parts = [(rows.lines, whole(rows.values[LINE])) for rows in batch.rows if isinstance(rows, Spelled)]
    if not parts:
        return render(batch)
    others = [rows for rows in batch.rows if not isinstance(rows, Spelled)]
    parts += zip([rows.lines for rows in others], lines_of_each(others), strict=True)
    commits = msgspec.json.Encoder().encode_lines(batch.commits).splitlines(keepends=True)
    return in_order([*parts, (batch.commit_lines, pa.array(commits, pa.string()))])

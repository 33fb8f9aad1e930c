"""Merging streams of Arrow chunks that are each in the order of (_seq, _ord)."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

Chunks = Iterator[pa.RecordBatch]  # none is empty

_NO_MORE = (2**62, 0)


def turns(streams: Sequence[Chunks], keep_ties_together: bool = False) -> Iterator[dict[int, pa.RecordBatch]]:
    """Pieces of the streams, by their places in the list. All of one turn comes before all of the next.

    Of rows that tie, those of an earlier stream come first, however the streams are cut into chunks.
    """
    heads = {
        index: _Head(stream, rows) for index, stream in enumerate(streams) if (rows := next(stream, None))
    }
    while heads:
        (seq, ord_), first = min((head.reach, index) for index, head in heads.items())
        turn = {}
        for index in [index for index, head in heads.items() if head.start <= (seq, ord_)]:
            head, takes_ties = heads[index], keep_ties_together or index <= first
            if rows := head.take(seq, ord_ + takes_ties, refills_early=len(heads) > 2):
                turn[index] = rows
            if not head.rows:
                del heads[index]
        yield turn


class _Head:
    """What has been read of a stream. No row that is still to be read comes before its `reach`."""

    def __init__(self, stream: Chunks, rows: pa.RecordBatch) -> None:
        self._stream, self._size = stream, len(rows)
        self.rows, self.start, self.reach = rows, _place(rows, 0), _place(rows, -1)

    def take(self, seq: int, ord_: int, refills_early: bool) -> pa.RecordBatch:
        """The rows before a place. A short rest is refilled, or it would make all others' next turn short."""
        low, high = np.searchsorted(self.rows["_seq"].to_numpy(), [seq, seq + 1])
        count = int(low + np.searchsorted(self.rows["_ord"].to_numpy()[low:high], ord_))
        taken, self.rows = self.rows[:count], self.rows[count:]
        if len(self.rows) <= (self._size // 2 if refills_early else 0):
            if more := next(self._stream, None):
                self.rows, self._size, self.reach = _joined(self.rows, more), len(more), _place(more, -1)
            else:
                self.reach = _NO_MORE
        if self.rows:
            self.start = _place(self.rows, 0)
        return taken


def _place(rows: pa.RecordBatch, index: int) -> tuple[int, int]:
    return rows["_seq"][index].as_py(), rows["_ord"][index].as_py()


def spooled(chunks: Chunks, scratch: Path) -> Chunks:
    """The same chunks, all taken at once. Unless there is only one, they wait in a file."""
    first, second = next(chunks, None), next(chunks, None)
    if first is None or second is None:
        return iter([first] if first else [])
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        with pa.ipc.new_stream(file.name, first.schema) as writer:
            for chunk in chain([first, second], chunks):
                writer.write_batch(chunk)
        return (chunk for chunk in pa.ipc.open_stream(pa.OSFile(file.name)))


def sorted_on_disk(chunks: Chunks, scratch: Path, size: int) -> Chunks:
    """The rows by their last column, which is left out, `size` at a time. Only that one is held."""
    if (first := next(chunks, None)) is None:
        return iter([])
    last, keys = first.num_columns - 1, []
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        with pa.ipc.new_file(file.name, first.schema.remove(last)) as writer:
            for chunk in chain([first], chunks):
                keys += chunk[last].to_pylist()
                for place in range(len(chunk)):
                    writer.write_batch(chunk.remove_column(last).slice(place, 1))
        rows = pa.ipc.open_file(pa.OSFile(file.name))
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return (
        pa.concat_batches([rows.get_batch(place) for place in order[start : start + size]])
        for start in range(0, len(order), size)
    )


def _joined(first: pa.RecordBatch, second: pa.RecordBatch) -> pa.RecordBatch:
    """A column that only one has is null in the other's rows."""
    if not first:
        return second
    both = pa.concat_tables([pa.table(first), pa.table(second)], promote_options="default")
    return both.combine_chunks().to_batches()[0]

"""Merging streams of Arrow chunks that are each in the order of (_seq, _ord)."""

import heapq
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import Self

import pyarrow as pa

from rtdw_cli.faults import fault_point

Chunks = Iterator[pa.RecordBatch]  # none is empty

_NO_MORE = (2**62, 0)


def turns(
    streams: Sequence[Chunks], room: int = 0, keep_ties_together: bool = False
) -> Iterator[dict[int, pa.RecordBatch]]:
    """Pieces of the streams, by their places in the list. All of one turn comes before all of the next.

    Of rows that tie, those of an earlier stream come first, however the streams are cut into chunks.
    Before each turn about `room` more bytes are read, from the streams that would have cut it short.
    """
    heads = {index: head for index, head in enumerate(map(_Head, streams)) if head.read()}
    fresh = sum(head.chunks[0].get_total_buffer_size() for head in heads.values())
    while heads:
        reaches = sorted((head.reach, index) for index, head in heads.items())
        while fresh < room and reaches[0][0] != _NO_MORE:
            index = reaches[0][1]
            fresh += heads[index].read()
            heapq.heapreplace(reaches, (heads[index].reach, index))
        (seq, ord_), first = reaches[0]
        turn, fresh = {}, 0
        for index in [index for index, head in heads.items() if head.start <= (seq, ord_)]:
            head, takes_ties = heads[index], keep_ties_together or index <= first
            if rows := head.take(seq, ord_ + takes_ties):
                turn[index] = rows
            if not head.chunks:
                fresh += head.read()
            if not head.chunks:
                del heads[index]
        yield turn


class _Head:
    """What has been read of a stream. No row that is still to be read comes before its `reach`."""

    def __init__(self, stream: Chunks) -> None:
        self._stream = stream
        self.chunks: list[pa.RecordBatch] = []
        self.start = self.reach = _NO_MORE

    def read(self) -> int:
        """Read a chunk, and tell its size in bytes: 0 if there is none."""
        more = next(self._stream, None)
        self.reach = _place(more, -1) if more and length_hint(self._stream, 1) else _NO_MORE
        if not more:
            return 0
        if not self.chunks:
            self.start = _place(more, 0)
        self.chunks.append(more)
        return int(more.get_total_buffer_size())

    def take(self, seq: int, ord_: int) -> pa.RecordBatch:
        """The rows before a place."""
        rows = self.chunks[0] if len(self.chunks) == 1 else _joined(self.chunks)
        low, high = rows["_seq"].to_numpy().searchsorted([seq, seq + 1])
        count = int(low + rows["_ord"].to_numpy()[low:high].searchsorted(ord_))
        if count == len(rows):
            self.chunks = []
            return rows
        self.chunks, self.start = [rows[count:]], _place(rows, count)
        return rows[:count]


def _place(rows: pa.RecordBatch, index: int) -> tuple[int, int]:
    return rows["_seq"][index].as_py(), rows["_ord"][index].as_py()


def spooled(chunks: Chunks, scratch: Path) -> Chunks:
    """The same chunks, all taken at once. Unless there is only one, they wait in a file."""
    first, second = next(chunks, None), next(chunks, None)
    if first is None or second is None:
        return iter([first] if first else [])
    return Spool(chain([first, second], chunks), scratch)


class Spool:
    """Chunks of one schema in a file. It is open only while one is read, since thousands may be waiting."""

    def __init__(self, chunks: Chunks, scratch: Path) -> None:
        self._sizes: deque[int] = deque()
        self._offset = 0
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
            self._path = Path(file.name)
            for chunk in chunks:
                self._schema = chunk.schema
                fault_point("write", self._path)
                self._sizes.append(file.write(chunk.serialize()))

    def __iter__(self) -> Self:
        return self

    def __length_hint__(self) -> int:
        return len(self._sizes)

    def __next__(self) -> pa.RecordBatch:
        if not self._sizes:
            raise StopIteration
        with pa.OSFile(str(self._path)) as file:
            file.seek(self._offset)
            data = file.read_buffer(self._sizes.popleft())
        self._offset += len(data)
        if not self._sizes:
            self._path.unlink()
        return pa.ipc.read_record_batch(data, self._schema)


def sorted_on_disk(chunks: Chunks, scratch: Path, size: int) -> Chunks:
    """The rows by their last column, which is left out, `size` at a time. Only that one is held."""
    if (first := next(chunks, None)) is None:
        return iter([])
    last, keys = first.num_columns - 1, []
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        fault_point("write", scratch)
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


def _joined(chunks: list[pa.RecordBatch]) -> pa.RecordBatch:
    """A column that only some have is null in the others' rows."""
    if len({chunk.num_columns for chunk in chunks}) == 1:
        return pa.concat_batches(chunks)
    every = pa.concat_tables(map(pa.table, chunks), promote_options="default")
    return every.combine_chunks().to_batches()[0]

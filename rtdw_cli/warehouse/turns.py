"""Merging streams of Arrow chunks that are each in the order of (_seq, _ord)."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

Chunks = Iterator[pa.RecordBatch]  # none is empty


def turns(streams: Sequence[Chunks], keep_ties_together: bool = False) -> Iterator[dict[int, pa.RecordBatch]]:
    """Pieces of the streams, by their places in the list. All of one turn comes before all of the next.

    Of rows that tie, those of an earlier stream come first, however the streams are cut into chunks.
    """
    heads = {index: head for index, stream in enumerate(streams) if (head := next(stream, None))}
    sizes = {index: len(head) for index, head in heads.items()}
    while heads:
        seq, ord_, first = min(
            (head["_seq"][-1].as_py(), head["_ord"][-1].as_py(), index) for index, head in heads.items()
        )
        turn = {}
        for index, head in list(heads.items()):
            seqs, ords = head["_seq"].to_numpy(), head["_ord"].to_numpy()
            low, high = np.searchsorted(seqs, [seq, seq + 1])
            takes_ties = keep_ties_together or index <= first
            count = int(low + np.searchsorted(ords[low:high], ord_ + takes_ties))
            if count:
                turn[index] = head[:count]
            rest = head[count:]
            # A short rest would make the next turn short for all the others.
            if len(rest) <= (sizes[index] // 2 if len(heads) > 2 else 0) and (
                more := next(streams[index], None)
            ):
                rest, sizes[index] = _joined(rest, more), len(more)
            if rest:
                heads[index] = rest
            else:
                del heads[index]
        yield turn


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

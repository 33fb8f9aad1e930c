"""Lanes: the changes of one table under one key, in order; and merging several lanes into one order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream.arrays import INSTANT, Indices, arrow_type
from rtdw_cli.stream.events import DELETE, INSERT, OPS, UPDATE, Rows
from rtdw_cli.stream.shape import Shape
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.records import StoredColumn
from rtdw_cli.warehouse.writing import rows_in

Chunks = Iterator[pa.RecordBatch]  # none is empty

_CHUNK_ROWS = 32_768
_CHUNK_BYTES = 4 << 20
_WAITING_BYTES = 32 << 20  # for the current chunks of all lanes together


def columns_of(era: Era) -> list[StoredColumn]:
    """Today's columns, and with them the era's key, which may since have been dropped."""
    columns = [*era.table.live_columns, *map(era.table.column, era.table.keys[era.number])]
    return list({column.name: column for column in columns}.values())


def shape_of(era: Era) -> Shape:
    key = tuple(era.table.column(id_).name for id_ in era.table.keys[era.number])
    return Shape({column.name: column.in_stream for column in columns_of(era)}, key, era.table.references)


@dataclass(frozen=True)
class Lane:
    era: Era
    changes: str  # a relation like `ChangeLog.paired`

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.era)

    @property
    def size(self) -> int:
        return sum(segment.size for segment, _ in self.era.files)

    def count(self, limit: int) -> int:
        query = f"SELECT count(*) FROM (SELECT 1 FROM {self.changes} LIMIT {limit})"
        return int(self.era.connection.execute(query).fetchall()[0][0])

    def last(self, count: int) -> "Lane":
        backwards = ", ".join(f"{name} DESC NULLS FIRST" for name in self._order)
        return Lane(self.era, f"(FROM {self.changes} ORDER BY {backwards} LIMIT {count})")

    def chunks(self, size: int) -> Chunks:
        """In order, about `size` bytes at a time. The connection is busy until the last has been taken."""
        op = " ".join(f"WHEN '{name}' THEN {code}" for code, name in enumerate(OPS))
        fields = ["_seq", "_ord", "_ts", f"(CASE _op {op} END)::TINYINT AS _code"]
        for prefix in ("", "old_"):
            for column in columns_of(self.era):
                cast = "::VARCHAR" * (column.type == "uuid")
                fields.append(f"{prefix}{column.alias}{cast} AS _{prefix}{column.alias}")
        query = f"SELECT {', '.join(fields)} FROM {self.changes} ORDER BY {', '.join(self._order)}"
        reader = self.era.connection.sql(query).to_arrow_reader(min(_CHUNK_ROWS, rows_in(self.era, size)))
        return (chunk for chunk in reader if len(chunk))

    def rows(self, chunk: pa.RecordBatch, lines: Indices) -> Rows:
        columns = columns_of(self.era)
        names = [column.name for column in columns]
        new, old = (
            [chunk[f"_{prefix}{column.alias}"].cast(arrow_type(column.type)) for column in columns]
            for prefix in ("", "old_")
        )
        ops = chunk["_code"].to_numpy().astype(np.int64)
        if (ops == DELETE).any():
            is_update = pa.array(ops == UPDATE)
            old = [pc.if_else(is_update, *pair) for pair in zip(old, new, strict=True)]
        before = None
        if names and (ops != INSERT).any():
            before = pa.StructArray.from_arrays(old, names, mask=pa.array(ops == INSERT))
        values, ts = pa.table(new, names), chunk["_ts"].view(INSTANT)
        return Rows(self.era.table.name, self.shape, values, ops, lines, chunk["_seq"], ts, before)

    @property
    def _order(self) -> list[str]:
        """Within a table `_ord` rises with `_seq`. Only the deletes of a truncate share one."""
        ties = [each.alias for each in columns_of(self.era)] if self.era.is_bag else self.era.key
        return ["_ord", *(f"CASE WHEN _op = 'delete' THEN {alias} END" for alias in ties)]


def merge(lanes: Sequence[Lane], spool: Path) -> Iterator[list[tuple[Lane, pa.RecordBatch]]]:
    """Pieces of the lanes, in turns. All of one turn comes before all of the next, by (_seq, _ord, lane)."""
    sources = _start(lanes, spool)
    heads = {index: head for index, source in enumerate(sources) if (head := next(source, None))}
    while heads:
        seq, ord_, first = min(
            (head["_seq"][-1].as_py(), head["_ord"][-1].as_py(), index) for index, head in heads.items()
        )
        turn = []
        for index, head in list(heads.items()):
            seqs, ords = head["_seq"].to_numpy(), head["_ord"].to_numpy()
            low, high = np.searchsorted(seqs, [seq, seq + 1])
            count = int(low + np.searchsorted(ords[low:high], ord_ + (index <= first)))
            if count:
                turn.append((lanes[index], head[:count]))
            if rest := head[count:] or next(sources[index], None):
                heads[index] = rest
            else:
                del heads[index]
        yield turn


def _start(lanes: Sequence[Lane], spool: Path) -> list[Chunks]:
    """Only one sort is in memory at a time: the largest lane's runs last, and the others wait on disk."""
    size = min(_CHUNK_BYTES, _WAITING_BYTES // max(len(lanes), 1))
    largest = max(lanes, key=lambda lane: lane.size, default=None)
    waiting = [
        None if lane is largest else _spooled(lane.chunks(size), spool / f"lane-{index}")
        for index, lane in enumerate(lanes)
    ]
    return [chunks or lane.chunks(size) for lane, chunks in zip(lanes, waiting, strict=True)]


def _spooled(chunks: Chunks, path: Path) -> Chunks:
    first, second = next(chunks, None), next(chunks, None)
    if first is None or second is None:
        return iter([first] if first else [])
    with pa.ipc.new_stream(str(path), first.schema) as writer:
        for chunk in (first, second):
            writer.write_batch(chunk)
        for chunk in chunks:
            writer.write_batch(chunk)
    reader = pa.ipc.open_stream(pa.OSFile(str(path)))
    path.unlink()
    return iter(reader)

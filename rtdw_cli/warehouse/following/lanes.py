"""A lane: the changes of one table under one key, as two ordered streams: the new rows and the old ones.

SQL could join the two, but that join and a sort of its wide rows don't fit a small budget of memory
together. Ordered streams pair off as they pass, and new rows are mostly stored in order already.

Here `_ord` is twice the stored one, less one for a delete, so that two rows share one only if they are the
halves of an update, or deletes of one truncate. A condition filters each stream alone: an update that is left
with only its new half is an insert, and with only its old half a delete.
"""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from rtdw_cli.faults import fault_point
from rtdw_cli.sql.quoting import literal, read_parquet
from rtdw_cli.stream.arrays import INSTANT, arrow_type
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE
from rtdw_cli.stream.shape import Shape
from rtdw_cli.stream.types import FLOATS
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.following.budget import Budget, has_large_rows, row_bytes
from rtdw_cli.warehouse.following.conditions import Condition
from rtdw_cli.warehouse.following.turns import Chunks, spooled, turns
from rtdw_cli.warehouse.records import DELTA, REALTIME, Frozen, StoredColumn
from rtdw_cli.warehouse.views import seen_at

_MANY_ROWS = 1 << 18
_LEAST_WIDTH = 192  # a row takes about so many bytes once it is spelled, however narrow it is
_CHUNK_BYTES = 2 << 20
_SLICE_BYTES = 128 << 20  # of unmerged changes, whose old rows are found in one go
_CHEAP_TO_SORT = 6 << 20  # bytes


def columns_of(era: Era) -> list[StoredColumn]:
    """Today's columns, and with them the era's key, which may since have been dropped."""
    columns = [*era.table.live_columns, *map(era.table.column, era.table.keys[era.number])]
    return list({column.name: column for column in columns}.values())


def shape_of(era: Era) -> Shape:
    key = tuple(era.table.column(id_).name for id_ in era.table.keys[era.number])
    return Shape({column.name: column.in_stream for column in columns_of(era)}, key, era.table.references)


def chunk_rows(share: int, width: int) -> int:
    return math.ceil(share / max(width, _LEAST_WIDTH))


@dataclass(frozen=True)
class Lane:
    era: Era
    new: str  # relations of `_seq`, `_ord`, `_ts` and the columns
    old: str
    may_be_ordered: bool  # `new` is a plain scan, which always gives its rows in the same order
    budget: Budget
    width: int  # of a row, in bytes
    has_before: bool  # if not, an update's old row only shows that it is one
    has_old: bool  # if not, `old` is known to be empty

    @classmethod
    def of(
        cls,
        era: Era,
        after: int,
        upto: int,
        condition: Condition | None,
        budget: Budget,
        has_before: bool = True,
    ) -> Self:
        values = "".join(f", {column.alias}" for column in era.table.columns)
        reads_op = condition is not None and condition.may_read_op

        def filtered(select: str) -> str:
            return condition.filter(era.table, f"({select})") if condition else f"({select})"

        def old_rows(part: Era) -> str:
            # A bag's old row ends one step before its new one begins.
            ord_ = f"2 * _end_ord + if(_end_op = 'delete', -1, {2 * part.is_bag})"
            stamps = f"_end_op AS _op, _end_seq AS _seq, {ord_} AS _ord, _end_ts AS _ts"
            return (
                f"SELECT {stamps}{values} FROM {part.ended(after, upto, only_deleted_values=not has_before)}"
            )

        def new_rows(part: Era) -> str:
            rows = f"(SELECT _seq, 2 * _ord AS _ord, _ts{values} FROM {part.began(after, upto)})"
            if reads_op:
                updates = f"(SELECT _ord, _op FROM ({old_rows(part)}))"
                joined = f"{rows} LEFT JOIN {updates} USING (_ord)"
                return f"SELECT * REPLACE (coalesce(_op, 'insert') AS _op) FROM {joined}"
            return f"SELECT *, NULL::VARCHAR AS _op FROM {rows}"

        def in_slices(select: Callable[[Era], str]) -> str:
            return _in_slices(era, after, lambda part: filtered(select(part)), budget, width)

        width = row_bytes(era)
        is_plain = not (reads_op or era.table.disordered)
        new = filtered(new_rows(era)) if is_plain else in_slices(new_rows)
        has_old = era.may_have_ended(after)
        old = in_slices(old_rows) if has_old else f"({old_rows(era.only([]))})"
        return cls(era, new, old, is_plain and condition is None, budget, width, has_before, has_old)

    @classmethod
    def image(cls, era: Era, seq: int, condition: Condition | None, budget: Budget) -> Self:
        """The rows that were there at a `_seq`, as inserts of that `_seq`."""
        values = "".join(f", {column.alias}" for column in era.table.columns)
        stamps = f"{seq}::BIGINT AS _seq, 2 * _ord AS _ord, _ts, 'insert' AS _op"
        rows = f"(SELECT {stamps}{values} FROM (FROM {era.versions()} WHERE {seen_at(Frozen(seq))}))"
        empty = cls.of(era.only([]), seq, seq, None, budget)
        new = condition.filter(era.table, rows) if condition else rows
        return replace(empty, era=era, new=new, may_be_ordered=False, width=row_bytes(era))

    @property
    def size(self) -> int:
        return sum(segment.size for segment, _ in self.era.files)

    def count(self) -> int:
        both = f"(SELECT _ord FROM {self.new}) FULL JOIN (SELECT _ord FROM {self.old}) USING (_ord)"
        return sum(chunk[0][0].as_py() for chunk in self.budget.read(f"SELECT count(*) FROM {both}", 1))

    def last(self, count: int) -> Self:
        """A lane that ends with the same `count` changes. Any before those may lack a half."""
        backwards = ", ".join(f"{name} DESC NULLS FIRST" for name in self._old_order)
        new = f"(FROM {self.new} ORDER BY _ord DESC LIMIT {count})"
        old = f"(FROM {self.old} ORDER BY {backwards} LIMIT {count})"
        return replace(self, new=new, old=old, may_be_ordered=False)

    def start(self, share: int, keeps_connection: bool) -> Chunks:
        """The changes in order, about `share` bytes at a time.

        Unless it may keep the connection busy, they wait on disk.
        """
        size = chunk_rows(share, self.width)
        old = self._read(self.old, self._old_order, size, waits=True) if self.has_old else iter(())
        new = self._read(self.new, [] if self._is_ordered() else ["_ord"], size, waits=not keeps_connection)
        halves = turns([new, old], keep_ties_together=True)
        return (_paired(turn.get(0), turn.get(1), self.has_before) for turn in halves)

    def at_once(self) -> pa.RecordBatch | None:
        """All that `start` would give, for a lane that fits in memory. It needs no `_seq` to be in order."""
        old = list(self._read(self.old, self._old_order, _MANY_ROWS, waits=False)) if self.has_old else []
        new = list(self._read(self.new, [], _MANY_ROWS, waits=False))
        if not (new or old):
            return None
        return _paired(
            pa.concat_batches(new).sort_by("_ord") if new else None,
            pa.concat_batches(old) if old else None,
            self.has_before,
        )

    @property
    def _old_order(self) -> list[str]:
        """Within a table `_ord` rises with `_seq`. The deletes of a truncate go by key, or by value."""
        if not self.era.is_bag:
            return ["_ord", *self.era.key]
        columns = columns_of(self.era)
        signs = [f"{column.alias}.signbit()" for column in columns if column.type in FLOATS]  # of zeros
        return ["_ord", *(column.alias for column in columns), *signs, "_ts"]

    def _is_ordered(self) -> bool:
        rows = sum(segment.rows for segment, _ in self.era.files)
        if not self.may_be_ordered or rows * self.width < _CHEAP_TO_SORT:
            return False
        previous = -1
        for chunk in self.budget.read(f"SELECT _ord FROM {self.new}", _MANY_ROWS):
            ords = np.append(previous, chunk["_ord"].to_numpy())
            if (ords[1:] < ords[:-1]).any():
                return False
            previous = ords[-1]
        return True

    def _read(self, relation: str, order: list[str], size: int, waits: bool) -> Chunks:
        columns = columns_of(self.era)
        values = "".join(f", {each.alias}{'::VARCHAR' * (each.type == 'uuid')}" for each in columns)
        stamps = [("_seq", pa.int64()), ("_ord", pa.int64()), ("_ts", INSTANT)]
        schema = pa.schema([*stamps, *((column.alias, arrow_type(column.type)) for column in columns)])
        fields, stored = f"_seq, _ord, _ts{values}", f"{relation} AS stored"
        order = [f"stored.{name}" for name in order]
        if is_large := has_large_rows(self.era, self.width):
            self.budget.expect_large_rows()
        if order and is_large:
            reader, waits = self.budget.read_large(fields, stored, order, size), False  # it is on disk
        else:
            sort = f" ORDER BY {', '.join(order)}" if order else ""
            reader = self.budget.read(f"SELECT {fields} FROM {stored}{sort}", size)
        chunks = (chunk.rename_columns(schema.names).cast(schema) for chunk in reader if len(chunk))
        return spooled(chunks, self.budget.scratch) if waits else chunks


def _in_slices(era: Era, after: int, relation: Callable[[Era], str], budget: Budget, width: int) -> str:
    """A relation that joins unmerged changes by key; if they are many, for a share of the keys at a time."""
    unmerged = width * sum(segment.rows for segment, _ in era.of_kind(DELTA, REALTIME, after=after))
    if unmerged < _CHUNK_BYTES or has_large_rows(era, width):  # those are few, and so are their keys
        return relation(era)
    return saved_in_slices(era, relation, unmerged, budget, width)


def saved_in_slices(era: Era, relation: Callable[[Era], str], size: int, budget: Budget, width: int) -> str:
    """A relation of about `size` bytes, worked out into scratch files for a share of the keys at a time."""
    count = math.ceil(size / _SLICE_BYTES)
    folder = Path(tempfile.mkdtemp(dir=budget.scratch))
    group = math.ceil(_CHUNK_BYTES / width)
    options = f"FORMAT parquet, COMPRESSION lz4, PRESERVE_ORDER false, ROW_GROUP_SIZE {group}"
    for index in range(count):
        part = replace(era, where=f"hash({era.keys}) % {count} = {index}") if count > 1 else era
        fault_point("write", folder)
        budget.execute(f"COPY (FROM {relation(part)}) TO {literal(str(folder / str(index)))} ({options})")
    return f"(FROM {read_parquet(folder / str(index) for index in range(count))})"


def _paired(new: pa.RecordBatch | None, old: pa.RecordBatch | None, has_before: bool) -> pa.RecordBatch:
    """One row a change, with its `_op` as a code and, if any has an old row, a struct `_before`."""
    if old is None:
        assert new is not None
        return new.append_column("_op", pa.array(np.full(len(new), INSERT)))
    new = old[:0] if new is None else new
    new_ords, old_ords = new["_ord"].to_numpy(), old["_ord"].to_numpy()
    partners = np.searchsorted(new_ords, old_ords)
    is_update = np.append(new_ords, -2)[partners] == old_ords
    deletes = np.flatnonzero(~is_update)
    ops, olds = np.full(len(new), INSERT), np.full(len(new), -1)
    ops[partners[is_update]], olds[partners[is_update]] = UPDATE, np.flatnonzero(is_update)
    if len(deletes):
        order = np.argsort(np.append(new_ords, old_ords[deletes]), kind="stable")
        new = pa.concat_batches([new, old.take(deletes)]).take(order)
        ops, olds = np.append(ops, np.full(len(deletes), DELETE))[order], np.append(olds, deletes)[order]
    new = new.append_column("_op", pa.array(ops))
    if not has_before:
        return new
    before = old.drop_columns(["_seq", "_ord", "_ts"]).to_struct_array().take(pa.array(olds, mask=olds < 0))
    return new.append_column("_before", before)

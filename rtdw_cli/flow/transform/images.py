"""A table's changes as they were sent: untyped cells of the new rows and of the old."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream.arrays import Indices, Mask, groups, mask
from rtdw_cli.stream.cells import Cells, Scan
from rtdw_cli.stream.events import DELETE, INSERT, OPS
from rtdw_cli.stream.shape import RESERVED
from rtdw_cli.stream.table_reader import lists_name


def cells_at(cells: Cells, rows: Indices) -> Cells:
    return Cells(take(cells.values, rows), None if cells.mixed_kinds is None else cells.mixed_kinds[rows])


def take(array: pa.Array, rows: Indices) -> pa.Array:
    is_all = len(rows) == len(array) and (np.diff(rows) == 1).all()
    return array if is_all else array.take(rows)


def is_plain_inserts(scan: Scan) -> bool:
    ops = scan.columns.get("_op")
    has_other_ops = ops is not None and mask(pc.not_equal(ops.text, OPS[INSERT])).any()
    return not has_other_ops and scan.has_before is None and scan.unchanged is None


@dataclass
class Image:
    """One side of the changes. Only the columns that SQL reads are given a type."""

    cells: dict[str, Cells]
    length: int
    typed: dict[str, pa.Array] = field(default_factory=dict)

    def has(self, name: str) -> Mask:
        return (
            mask(self.cells[name].values.is_valid())
            if name in self.cells
            else np.zeros(self.length, np.bool_)
        )

    def has_more_than(self, key: tuple[str, ...]) -> Mask:
        """An absent member looks like a null, so a row with nothing but a key may be just the key."""
        found = np.zeros(self.length, np.bool_)
        for name in self.cells.keys() - set(key):
            found |= self.has(name)
        return found

    def take_from(self, other: "Image", name: str, where: Mask) -> None:
        if not where.any():
            return
        nothing = Cells(pa.nulls(self.length, pa.string()))
        ours, theirs = self.cells.get(name, nothing), other.cells.get(name, nothing)
        if ours.kind and ours.kind == theirs.kind and ours.values.type == theirs.values.type:
            self.cells[name] = Cells(pc.if_else(where, theirs.values, ours.values))
        else:
            self.cells[name] = Cells(
                pc.if_else(where, theirs.text, ours.text), np.where(where, theirs.kinds, ours.kinds)
            )


class Changes:
    """Rows are numbered from 0. A delete's row is in `new`, wherever it was sent."""

    def __init__(self, lines: pa.StringArray, scan: Scan, key: tuple[str, ...]) -> None:
        count = len(lines)
        self.lines = lines
        self.key = key
        self.bad = dict(scan.bad)  # with reasons, which never quote a value
        self.stamps = {name: cells for name, cells in scan.columns.items() if name in RESERVED}
        self.new, self.old = (
            Image({name: cells for name, cells in side.items() if name not in RESERVED}, count)
            for side in (scan.columns, scan.before)
        )
        self.has_old = np.zeros(count, np.bool_) if scan.has_before is None else mask(scan.has_before)
        self.is_elaborate = self.has_old  # whether the line has more than its row
        self.ops = self._ops()
        self.unchanged: dict[str, Mask] = {}
        if scan.unchanged is not None:
            self.is_elaborate = self.has_old | mask(scan.unchanged.is_valid())
            for name in pc.unique(scan.unchanged.flatten()).drop_null().to_pylist():
                self._fill_unchanged(name, lists_name(scan.unchanged, name) & (self.ops != DELETE))
        self._fill_from_other_side()

    def reject(self, rows: Indices, reason: str) -> None:
        self.bad = dict.fromkeys(rows.tolist(), reason) | self.bad

    def good(self, where: Mask) -> Indices:
        where = where.copy()
        where[list(self.bad)] = False
        return np.flatnonzero(where)

    def by_unchanged(self, rows: Indices) -> list[tuple[frozenset[str], Indices]]:
        """The rows, grouped by which of their columns were not sent."""
        if not self.unchanged:
            return [(frozenset(), rows)]
        names = np.array(list(self.unchanged), object)
        grid = np.column_stack(list(self.unchanged.values()))[rows]
        patterns, codes = np.unique(grid, axis=0, return_inverse=True)
        return [
            (frozenset(names[patterns[code]]), rows[found]) for code, found in groups(codes.ravel()).items()
        ]

    def _ops(self) -> Indices:
        if "_op" not in self.stamps:
            return np.full(len(self.lines), INSERT)
        text = self.stamps["_op"].text
        codes = pc.index_in(text, pa.array(OPS))
        unknown = mask(codes.is_null()) & mask(text.is_valid())
        self.reject(np.flatnonzero(unknown), '"_op" is not insert, update, delete or truncate')
        return np.asarray(codes.fill_null(INSERT).to_numpy(), np.int64)

    def _fill_unchanged(self, name: str, listed: Mask) -> None:
        known = listed & (self.old.has(name) if self.key else self.has_old)
        self.new.take_from(self.old, name, known)
        if (listed := listed & ~known).any():
            self.unchanged[name] = listed

    def _fill_from_other_side(self) -> None:
        if (deletes := self.has_old & (self.ops == DELETE)).any():
            for name in (self.new.cells | self.old.cells).keys() - set(self.key):
                self.new.take_from(self.old, name, deletes & self.old.has(name) if self.key else deletes)
        for name in self.key:
            self.new.take_from(self.old, name, deletes & ~self.new.has(name))
            self.old.take_from(self.new, name, self.has_old & ~self.old.has(name))
            self.reject(
                np.flatnonzero(~self.new.has(name)), f'"{name}" is the key, but this row has no value for it'
            )

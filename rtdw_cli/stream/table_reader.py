"""One table's cells into typed rows, with a reason for each line that doesn't fit."""

import json
import shlex
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import types, values
from rtdw_cli.stream.arrays import INSTANT, Indices, Mask, arrow_type, mask, matching, only
from rtdw_cli.stream.cells import STRING, Cells, Scan
from rtdw_cli.stream.events import DELETE, OPS, UPDATE, Rows, Schema
from rtdw_cli.stream.inference import UNSEEN, fit
from rtdw_cli.stream.shape import LONG_NAME, MAX_COLUMNS, MAX_NAME, RESERVED, Column, Shape

_OPS = pa.array(OPS)
_SHOWN_CHARACTERS = 60


class Misfit(NamedTuple):
    reason: str
    flag: str | None = None  # the option of rtdw-load that would let the line in


class TableReader:
    def __init__(
        self, table: str, shape: Shape, forced_types: dict[str, str], knows_key: bool = True
    ) -> None:
        self.table = table
        self._knows_key = knows_key
        self._forced = forced_types
        self.shape = self._with_forced_types(shape)

    def declare(self, schema: Schema, complete: bool) -> None:
        """Take a schema line. A source's is complete: a column that it no longer names is gone."""
        declared = {name: Column(types.canonical(type_)) for name, type_ in schema.columns.items()}
        complete = complete and bool(declared)
        others = {
            name: column
            for name, column in self.shape.columns.items()
            if name not in declared and not (complete and column.declared)
        }
        self.shape = self._with_forced_types(
            Shape(
                declared | others if complete else self.shape.columns | declared,
                self.shape.key if schema.key is None else schema.key,
                schema.foreign_keys if complete or schema.references is not None else self.shape.references,
                frozenset(declared) | (self.shape.stated & others.keys()),
                complete,
            )
        )

    def column(self, name: str) -> Column:
        """A column as it stands, or as it would begin."""
        return Column(self._forced[name]) if name in self._forced else self.shape.columns.get(name, UNSEEN)

    def needs_spelling(self, scan: Scan) -> set[str]:
        """The columns that were read as doubles, but whose type depends on how the numbers were written."""
        return {
            name
            for name, cells in (*scan.columns.items(), *scan.before.items())
            if cells.values.type == pa.float64() and not self.takes_doubles(name)
        }

    def read(self, scan: Scan, lines: Indices) -> tuple[Rows, dict[int, Misfit]]:
        """The good rows, and the misfits by their index among the lines."""
        misfits = {index: Misfit(reason) for index, reason in scan.bad.items()}
        ops = _ops(scan.columns.get("_op"), len(lines), misfits)
        new = self._fit(scan.columns, misfits)
        old = self._fit(scan.before, misfits)
        names = list(self.shape.columns)
        if scan.has_before is not None and not old and not self.shape.key:  # a bag's old row of only nulls
            old = {name: pa.nulls(len(lines)) for name in names}
        rows = Rows(
            self.table,
            self.shape,
            pa.table([self._filled(name, new, len(lines)) for name in names], names),
            ops,
            lines,
            tx=scan.columns["_tx"].values if "_tx" in scan.columns else None,
            ts=_times(scan.columns.get("_ts"), misfits),
            before=_struct({name: self._filled(name, old, len(lines)) for name in old}, scan.has_before),
            unchanged=scan.unchanged,
        )
        if self._knows_key:
            _check_identity(rows, misfits)
        if not misfits:
            return rows, misfits
        good = np.ones(len(lines), np.bool_)
        good[list(misfits)] = False
        return rows.where(good), misfits

    def takes_doubles(self, name: str) -> bool:
        column = self.shape.columns.get(name, UNSEEN)
        return types.is_number(column.type) and (column.declared or column.type != "bigint")

    def _with_forced_types(self, shape: Shape) -> Shape:
        forced = {name: Column(type_) for name, type_ in self._forced.items() if name in shape.columns}
        return shape._replace(columns=shape.columns | forced, stated=shape.stated | forced.keys())

    def _fit(self, columns: dict[str, Cells], misfits: dict[int, Misfit]) -> dict[str, pa.Array]:
        arrays = {}
        for name, cells in columns.items():
            if name in RESERVED:
                continue
            if name not in self.shape.columns:
                if len(name) > MAX_NAME:
                    _mark(misfits, mask(cells.values.is_valid()), LONG_NAME)
                    continue
                if len(self.shape.columns) >= MAX_COLUMNS:
                    _mark(
                        misfits,
                        mask(cells.values.is_valid()),
                        f"a table can have at most {MAX_COLUMNS:,} columns",
                    )
                    continue
                self.shape = self._with_forced_types(
                    self.shape._replace(columns=self.shape.columns | {name: UNSEEN})
                )
            column, arrays[name] = fit(self.shape.columns[name], cells)
            if column != self.shape.columns[name]:
                self.shape = self.shape._replace(columns=self.shape.columns | {name: column})
            if arrays[name].null_count > cells.values.null_count:
                _explain(misfits, name, _describe(column), cells, arrays[name], text_flag(name))
        return arrays

    def _filled(self, name: str, arrays: dict[str, pa.Array], length: int) -> pa.Array:
        """The column in its latest type, which an old row may have widened since."""
        held = arrow_type(self.shape.columns[name].type)
        if name not in arrays or arrays[name].null_count == length:
            return pa.nulls(length, held)
        return arrays[name] if arrays[name].type == held else arrays[name].cast(held)


def text_flag(name: str) -> str:
    """The option that lets any value into a column."""
    return "--type " + shlex.quote(f"{name}=text")


def _struct(fields: dict[str, pa.Array], present: pa.BooleanArray | None) -> pa.StructArray | None:
    if not fields or present is None:
        return None
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=pc.invert(present))


def _ops(cells: Cells | None, length: int, misfits: dict[int, Misfit]) -> Indices:
    if cells is None:
        return np.zeros(length, np.int64)
    codes = pc.index_in(cells.text, _OPS)
    if codes.null_count:
        _explain(misfits, "_op", "insert, update, delete or truncate", cells, codes)
        codes = codes.fill_null(0)
    return np.asarray(codes.to_numpy(), np.int64)


def _times(cells: Cells | None, misfits: dict[int, Misfit]) -> pa.Array | None:
    if cells is None:
        return None
    try:
        return cells.text.cast(INSTANT)
    except pa.ArrowInvalid:
        # One infinite time would raise all later ones to it.
        times = values.parse(only(cells.text, matching(cells.text, r"\d.*")), "timestamptz")
        _explain(misfits, "_ts", "an ISO 8601 time, to the microsecond", cells, times)
        return times


def _check_identity(rows: Rows, misfits: dict[int, Misfit]) -> None:
    """Every change must say which row it is about."""
    if not rows.shape.key:
        has_before = (
            mask(rows.before.is_valid()) if rows.before is not None else np.zeros(len(rows), np.bool_)
        )
        reason = "the table has no key, so an update needs the whole old row in _before"
        _mark(misfits, (rows.ops == UPDATE) & ~has_before, reason)
        if not rows.shape.columns:
            _mark(
                misfits, np.ones(len(rows), np.bool_), "this row is empty, and its table has no columns yet"
            )
    for name in rows.shape.key:
        if name not in rows.shape.columns:
            missing = np.ones(len(rows), np.bool_)
        elif rows.values[name].null_count:
            missing = mask(rows.values[name].is_null())
        else:
            continue
        if rows.before is not None and name in rows.before.type.names:
            takes_old = rows.ops == DELETE
            if rows.unchanged is not None:
                takes_old |= lists_name(rows.unchanged, name)
            missing &= ~(takes_old & mask(pc.struct_field(rows.before, [name]).is_valid()))
        _mark(
            misfits,
            missing,
            f"{json.dumps(name, ensure_ascii=False)} is the key, but this row has no value for it",
        )


def lists_name(unchanged: pa.ListArray, name: str) -> Mask:
    """The rows whose `_unchanged` has the name."""
    found = np.zeros(len(unchanged), np.bool_)
    found[pc.list_parent_indices(unchanged).filter(pc.equal(unchanged.flatten(), name)).to_numpy()] = True
    return found


def _mark(misfits: dict[int, Misfit], where: Mask, reason: str) -> None:
    for index in np.flatnonzero(where).tolist():
        misfits.setdefault(index, Misfit(reason))


def _explain(
    misfits: dict[int, Misfit],
    name: str,
    expected: str,
    cells: Cells,
    converted: pa.Array,
    flag: str | None = None,
) -> None:
    """Note each cell that had a value and lost it."""
    lost = np.flatnonzero(mask(converted.is_null()) & mask(cells.values.is_valid()))
    subject = f"{json.dumps(name, ensure_ascii=False)} is {expected}, but this row has"
    for index, kind, text in zip(
        lost.tolist(), cells.kinds[lost], cells.text.take(lost).to_pylist(), strict=True
    ):
        shown = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
        value = json.dumps(shown, ensure_ascii=False) if kind == STRING else shown
        misfits.setdefault(index, Misfit(f"{subject} {value}", flag))


def _describe(column: Column) -> str:
    if column.declared or column.type not in ("bigint", "double", types.TEXT, *types.MOMENTS):
        return column.type
    if column.type in types.MOMENTS:
        return "a time, to the microsecond"
    return {"bigint": "a number", "double": "a number of up to 17 digits", types.TEXT: "text"}[column.type]

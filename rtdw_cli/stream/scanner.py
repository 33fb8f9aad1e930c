"""The fast way from lines to cells: Arrow's parser, told to expect what earlier lines held.

It raises at most surprises, and the checks here catch the rest. Any surprise sends the lines the exact way.
"""

import json
import math
import re
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rtdw_cli.stream import types, values
from rtdw_cli.stream.arrays import Bytes, Mask, find, joined_bytes, mask, matching, offsets_of, strings, whole
from rtdw_cli.stream.cells import BOOLEAN, NULL, NUMBER, STRING, Cells, Picker, Scan, TooSparse, scan_exactly
from rtdw_cli.stream.lines import is_utf8, look_like_objects
from rtdw_cli.stream.shape import MAX_COLUMNS, RESERVED

Expected = dict[str, pa.DataType | None]  # None: nested

_SAMPLE_LINES = 64
_WORTH_TRIMMING = 1_000  # lines
_START_BYTES = 256
_OUR_START = re.compile(rb'\{"_table":"[\w.]+","_op":"\w+",(?:"_tx":[1-9]\d{0,17},)?(?:"_ts":"[\w:.+-]+",)?"')
_UNPICKABLE = re.compile(r'[\\"\x00-\x1f]')  # msgspec refuses these in a field's name
_FRACTION = re.compile(rb"[.eE]")
_PIECE_BYTES = 512 << 10  # what stays in the processor's cache is parsed a fifth faster
_BYTES_A_COLUMN = 6 << 10  # since the parser sets each up anew for every piece


class _Plan(NamedTuple):
    schema: pa.Schema
    skips_others: bool
    picker: Picker | None


class Scanner:
    """Scans one table's lines. Threads may share it: what it learns only ever affects speed."""

    def __init__(self, only: frozenset[str] | None = None) -> None:
        """Columns that are not in `only` may be left out of its scans."""
        self.only = only
        self._columns: Expected = {}
        self._before: Expected = {}
        self._spelled: frozenset[str] = frozenset()
        self._plan: _Plan | None = None
        self._has_unchanged = False

    def scan(self, lines: pa.StringArray, most_cells: float = math.inf) -> Scan:
        first = not self._columns and len(lines) > _SAMPLE_LINES
        if first:
            self._learn(scan_exactly(lines.slice(0, _SAMPLE_LINES)))
        if len(self._columns) * len(lines) > most_cells:
            raise TooSparse
        scan = self._scan_as_planned(lines, keep_empty=first and self.only is None)
        if scan is None:
            scan = scan_exactly(lines, most_cells)
            self._learn(scan)
        return scan

    def keep_spelling(self, names: set[str]) -> None:
        """Never read these columns as doubles, which would make 19.90 into 19.9."""
        self._spelled |= names
        self._learn(Scan({}))

    def _scan_as_planned(self, lines: pa.StringArray, keep_empty: bool) -> Scan | None:
        plan, order = self._plan, self._columns
        scan = _scan_natively(lines, plan, keep_empty) if plan else None
        if scan is None or plan is None or plan.picker is None:
            return scan
        picked = plan.picker.pick(lines)
        if picked is None:
            return None
        found = scan.columns | picked
        scan.columns = {name: found[name] for name in order if name in found} | found
        return scan

    def _learn(self, scan: Scan) -> None:
        columns = self._columns = _expect(self._columns, scan.columns)
        before = self._before = _expect(self._before, scan.before)
        if self.only is not None:  # each must be expected, if only as null, or it would be skipped
            names = self.only | RESERVED - {"_before", "_unchanged"}
            columns = {name: columns.get(name, pa.null()) for name in names}
            before = {name: before.get(name, pa.null()) for name in names} if before else {}
        # Arrow can't leave nested values as they are spelled, so a second pass picks those out.
        picked = [name for name, type_ in columns.items() if self._needs_spelling(name, type_)]
        is_awkward = before or any(_UNPICKABLE.search(name) for name in columns)
        if (picked and is_awkward) or any(self._needs_spelling(*entry) for entry in before.items()):
            self._plan = None
            return
        fields = {name: type_ for name, type_ in columns.items() if name not in picked}
        # An absent member costs as much as a present one, so these are expected only if need be.
        self._has_unchanged |= scan.unchanged is not None
        if self._has_unchanged or self.only is not None:
            fields["_unchanged"] = pa.list_(pa.string())
        if before or self.only is not None:
            fields["_before"] = pa.struct(before) if before else pa.null()
        picker = Picker([*fields, *picked], picked, self.only is not None) if picked else None
        self._plan = _Plan(pa.schema(fields), self.only is not None or bool(picked), picker)

    def _needs_spelling(self, name: str, type_: pa.DataType | None) -> bool:
        return type_ is None or (type_ == pa.float64() and name in self._spelled)


def _expect(known: Expected, columns: dict[str, Cells]) -> Expected:
    expected = dict(known) if len(known) <= MAX_COLUMNS else {}
    for name, cells in columns.items():
        counts = np.bincount(cells.kinds, minlength=2)
        counts[NULL] = 0
        kind = int(counts.argmax())
        if kind == NULL:
            expected.setdefault(name, pa.null())
        elif kind == NUMBER:
            numbers = cells.text if counts[kind] == counts.sum() else cells.text.filter(cells.kinds == NUMBER)
            is_whole = known.get(name) != pa.float64() and not _FRACTION.search(joined_bytes(numbers))
            expected[name] = pa.int64() if is_whole else pa.float64()
        else:
            expected[name] = {BOOLEAN: pa.bool_(), STRING: pa.string()}.get(kind)
    return expected


def _scan_natively(lines: pa.StringArray, plan: _Plan, keep_empty: bool) -> Scan | None:
    if not look_like_objects(lines):
        return None
    shared, lines = _without_shared_start(lines)
    if plan.skips_others and not is_utf8(lines):
        return None
    data = joined_bytes(lines)
    piece = max(_PIECE_BYTES, _BYTES_A_COLUMN * len(plan.schema), 2 * int(np.diff(offsets_of(lines)).max()))
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=piece)
    schema = plan.schema
    for name in shared.keys() & schema.names if shared else ():
        schema = schema.remove(schema.get_field_index(name))
    options = pyarrow.json.ParseOptions(
        schema, unexpected_field_behavior="ignore" if plan.skips_others else "error"
    )
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data), reading, options)
        table.validate(full=True)  # the parser lets bad UTF-8 through
    except pa.ArrowException:
        return None
    if table.num_rows != len(lines):  # two objects on a line
        return None
    columns = {name: whole(array) for name, array in zip(table.column_names, table.columns, strict=True)}
    columns |= {name: pa.repeat(value, len(lines)) for name, value in shared.items()}
    before, unchanged = columns.pop("_before", None), columns.pop("_unchanged", None)
    scan = Scan(_cells(columns, keep_empty))
    if unchanged is not None and unchanged.null_count < len(lines):
        scan.unchanged = unchanged
    if before is not None and before.null_count < len(lines):
        scan.before = _cells(dict(zip(before.type.names, before.flatten(), strict=True)), keep_empty=False)
        scan.has_before = before.is_valid()
    doubles = [
        cells.values
        for cells in (*scan.columns.values(), *scan.before.values())
        if cells.values.type == pa.float64()
    ]
    return scan if not doubles or _doubles_are_exact(lines, doubles) else None


def _without_shared_start(lines: pa.StringArray) -> tuple[dict[str, str | int], pa.StringArray]:
    """The members that all lines begin with, as those of one transaction do, and the lines without them."""
    raw = lines.view(pa.binary())
    if len(lines) > _WORTH_TRIMMING:
        ends = [raw[index].as_py()[:_START_BYTES] for index in (0, len(lines) // 2, -1)]
        shared = takewhile(lambda each: len(set(each)) == 1, zip(*ends, strict=False))
        start = _OUR_START.match(bytes(each[0] for each in shared))
        if start and pc.all(pc.starts_with(raw, start[0])).as_py():
            rest = pc.binary_replace_slice(raw, 1, start.end() - 1, b"").view(pa.string())
            return json.loads(start[0][:-2] + b"}"), rest
    return {}, lines


def _cells(columns: dict[str, pa.Array], keep_empty: bool) -> dict[str, Cells]:
    """An empty column may be one that was expected but is no longer sent."""
    return {
        name: Cells(array.cast(pa.string()) if array.type == pa.null() else array)
        for name, array in columns.items()
        if keep_empty or array.null_count < len(array)
    }


def _doubles_are_exact(lines: pa.StringArray, doubles: list[pa.DoubleArray]) -> bool:
    tiny = np.zeros(len(lines), np.bool_)
    for column in doubles:
        sizes = np.abs((column.fill_null(1.0) if column.null_count else column).to_numpy())
        if not (sizes < types.LARGEST_SAFE_INTEGER).all():  # NaN fails this too
            return False
        tiny |= sizes < 1e-300
    if tiny.any() and mask(pc.match_substring_regex(lines.filter(tiny), r"\d[eE]-\d{3,}\s*[,}]")).any():
        return False
    long_numbers = _long_fractions(lines)
    return long_numbers is None or values.floats(long_numbers, "double", padded=False).null_count == 0


def _begins_many_digits(data: Bytes) -> Mask:
    """Sixteen digits in a row cover three aligned words, which is far cheaper to rule out."""
    is_digit = data[: len(data) // 4 * 4] - np.uint8(ord(".")) <= ord("9") - ord(".")
    words: Mask = is_digit.view(np.uint32) == 0x01010101
    return words[:-2] & words[1:-1] & words[2:]


def _long_fractions(lines: pa.StringArray) -> pa.StringArray | None:
    """The numbers, other than integers, with more digits than a double is sure to keep."""
    runs = find(np.frombuffer(joined_bytes(lines), np.uint8), _begins_many_digits, overlap=8, width=4)
    if not len(runs):
        return None
    offsets = offsets_of(lines)
    suspects = np.unique(np.searchsorted(offsets, runs + offsets[0], side="right") - 1)
    data = np.frombuffer(joined_bytes(lines.take(suspects)), np.uint8)
    # Lines begin and end with braces, so the edges of runs come in pairs.
    in_number = (
        (data - np.uint8(ord("-")) <= ord("9") - ord("-")) | (data | 32 == ord("e")) | (data == ord("+"))
    )
    pairs = (np.flatnonzero(in_number[1:] != in_number[:-1]) + 1).reshape(-1, 2)
    is_value = np.isin(data[pairs[:, 0] - 1], list(b": \t\r")) & np.isin(data[pairs[:, 1]], list(b",} \t\r"))
    edges = pairs[is_value & (pairs[:, 1] - pairs[:, 0] > values.SURE_DIGITS)].ravel()
    if not len(edges):
        return None
    found = strings(data, edges).take(np.arange(0, len(edges), 2))
    return found.filter(matching(found, r"-?\d+(?:\.\d+(?:[eE][+-]?\d+)?|[eE][+-]?\d+)"))

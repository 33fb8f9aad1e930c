"""The HTML report: a chart, a pivot and a table, in one file with no script and nothing to fetch."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal, localcontext
from importlib.resources import files
from typing import Any, NamedTuple

import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType
from jinja2 import Environment, StrictUndefined

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.cache.definition import Definition
from rtdw_cli.serving.cache.formats import Head, Json
from rtdw_cli.serving.cache.templates import parsed
from rtdw_cli.sql.spelling import is_number

Number = int | Decimal

_SERIES = 8  # columns of the pivot, and colours of the chart
_PIVOT_ROWS = 200
_BARS = 15
_COLUMNS = 60  # of a chart over time
_LABELLED = re.compile(
    r"(?i)(^|_)(id|year|quarter|month|week|day|hour|zip|code)$"
)  # numbers, but not amounts
_ALL = "All"
_SIGNIFICANT = Context(prec=13)
_MOST_PLACES = 6


class Axes(NamedTuple):
    down: str | None
    across: str | None
    measure: str | None  # None counts the rows


class Line(NamedTuple):
    label: str
    cells: list[Number | None]
    total: Number


class Pivot(NamedTuple):
    series: list[str]
    lines: list[Line]
    total: Line


class Report(Json):
    def __init__(self, definition: Definition, columns: Sequence[str], types: Sequence[DuckDBPyType]) -> None:
        super().__init__(definition, columns, types)
        typed = dict(zip(columns, types, strict=True))
        self._amounts = [name for name in columns if is_number(typed[name]) and not _LABELLED.search(name)]
        self._numbers = [name for name in columns if is_number(typed[name])]
        self._floats = [name for name in columns if typed[name].id in ("float", "double")]
        self._times = [name for name in columns if typed[name].id.startswith(("date", "timestamp"))]
        self._stated = self._stated_axes(definition.pivot) if definition.pivot else None
        environment = Environment(
            autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters |= {"amount": _amount, "label": _label}
        self._page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))

    def render(self, rows: pa.Table, head: Head, seq: int | None) -> bytes:
        records = parsed(rows)
        axes = self._stated or self._likely_axes(records)
        over_time = axes.down in self._times
        with localcontext(prec=80):  # sums of the widest decimals stay exact
            pivot = _pivot(records, axes, in_order=over_time)
        bars = pivot.lines[-_COLUMNS:] if over_time else sorted(pivot.lines, key=_size, reverse=True)[:_BARS]
        page = self._page.render(
            title=self.definition.title or head.name.replace("_", " ").capitalize(),
            parameters=head.parameters,
            seq=seq,
            columns=self.columns,
            amounts=self._amounts,
            numbers=self._numbers,
            places={name: _places(record[name] for record in records) for name in self._floats},
            rows=records,
            axes=axes,
            what=f"Sum of {axes.measure}" if axes.measure else "Rows",
            pivot=pivot,
            over_time=over_time,
            bars=bars,
            above=max((_reach(line, 1) for line in bars), default=0),
            below=max((_reach(line, -1) for line in bars), default=0),
        )
        return page.encode() + b"\n"

    def _stated_axes(self, text: str) -> Axes:
        by_name = {name.lower(): name for name in self.columns}
        names = [by_name.get(each.strip().lower()) for each in text.split(",")]
        if None in names or len(names) not in (2, 3) or names[-1] not in self._numbers:
            raise UsageError(
                "--pivot takes ROWS,COLUMNS,NUMBER or ROWS,NUMBER.",
                f"The columns: {', '.join(self.columns)}.",
            )
        return Axes(names[0], names[1] if len(names) == 3 else None, names[-1])

    def _likely_axes(self, records: list[dict[str, Any]]) -> Axes:
        """The first two labels that vary, the second with few values, and the last amount."""
        labels = [name for name in self.columns if name not in self._amounts]
        counts = {name: len({_label(record[name]) for record in records}) for name in labels}
        varied = [name for name in labels if counts[name] > 1]
        repeated = [name for name in varied if counts[name] < len(records)]
        down = next(iter(repeated or varied or labels), None)
        across = next((name for name in repeated if name != down and counts[name] <= 3 * _SERIES), None)
        if across in self._times and down not in self._times:
            down, across = across, down
        return Axes(down, across, self._amounts[-1] if self._amounts else None)


def _pivot(records: list[dict[str, Any]], axes: Axes, in_order: bool) -> Pivot:
    cells = []
    for record in records:
        value = record[axes.measure] if axes.measure else 1
        if isinstance(value, Number):  # not NULL, NaN or infinite
            down, across = (_label(record[name]) if name else _ALL for name in axes[:2])
            cells.append((down, across, value))
    labels, row_of = _largest([(down, value) for down, _, value in cells], _PIVOT_ROWS, in_order)
    series, column_of = _largest([(across, value) for _, across, value in cells], _SERIES, False)
    grid: list[list[Number | None]] = [[None] * len(series) for _ in range(len(labels) + 1)]
    for down, across, value in cells:
        for row in (grid[row_of[down]], grid[-1]):
            row[column_of[across]] = (row[column_of[across]] or 0) + value
    *lines, total = (
        Line(label, row, sum(filter(None, row))) for label, row in zip([*labels, "Total"], grid, strict=True)
    )
    return Pivot(series, lines, total)


def _largest(pairs: list[tuple[str, Number]], most: int, in_order: bool) -> tuple[list[str], dict[str, int]]:
    """Labels as they came, with the smallest (in time, the earliest) as one; and each label's place."""
    sizes: dict[str, Number] = {}
    for label, value in pairs:
        sizes[label] = sizes.get(label, 0) + max(value, -value)
    labels = sorted(sizes) if in_order else list(sizes)
    if len(labels) <= most:
        return labels, {label: place for place, label in enumerate(labels)}
    kept = set(labels[1 - most :] if in_order else sorted(labels, key=sizes.__getitem__)[1 - most :])
    shown, rest = [label for label in labels if label in kept], f"{len(labels) - len(kept):,} others"
    places = {label: place + in_order for place, label in enumerate(shown)}
    lumped = {label: 0 if in_order else len(shown) for label in labels}
    return [rest, *shown] if in_order else [*shown, rest], lumped | places


def _size(line: Line) -> Number:
    return max(line.total, -line.total)


def _reach(line: Line, sign: int) -> float:
    return math.fsum(max(float(cell) * sign, 0) for cell in line.cells if cell)


def _places(values: Iterable[Any]) -> int:
    """The decimal places that a column of floats needs, less the noise that summing them leaves."""
    exponents = (
        _SIGNIFICANT.normalize(each).as_tuple().exponent for each in values if isinstance(each, Decimal)
    )
    return min(max([0, *(-int(each) for each in exponents)]), _MOST_PLACES)


def _amount(value: Any, places: int | None = None) -> str:
    if not isinstance(value, Number):
        return "" if value is None else str(value)
    if places is None:
        return f"{Decimal(value):,f}"
    return f"{value:.3g}" if 0 < abs(float(value)) < 10**-places else f"{Decimal(value):,.{places}f}"


def _label(value: Any) -> str:
    if value is None:
        return "NULL"
    return (
        value
        if isinstance(value, str)
        else str(value)
        if isinstance(value, Decimal)
        else json.dumps(value, ensure_ascii=False, default=float)
    )

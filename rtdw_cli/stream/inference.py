"""Fitting cells to a column: an undeclared one takes its kind from its first value, and then only widens.

Each step depends only on the values before it, so it never matters where batches are cut.
"""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import types, values
from rtdw_cli.stream.arrays import Indices, Mask, arrow_type, mask, matching, only
from rtdw_cli.stream.cells import BOOLEAN, NESTED, NULL, NUMBER, STRING, Cells
from rtdw_cli.stream.shape import Column
from rtdw_cli.stream.spelling import quoted

UNSEEN = Column(types.UNKNOWN, declared=False)

_WHOLE = "decimal(38,0)"
_MIXED = "decimal(38,18)"  # any bigint, beside fractions
_DAY = r"\d{4}-\d\d-\d\d"
_ISO_8601 = {
    "date": _DAY,
    "timestamp": rf"{_DAY}[T ]{values.CLOCK}",
    "timestamptz": rf"{_DAY}[T ]{values.CLOCK}{values.ZONE}",
}


def fit(column: Column, cells: Cells) -> tuple[Column, pa.Array]:
    """The column once it has seen the cells, and their values in it. A misfit comes out as null."""
    if cells.values.null_count == len(cells.values):
        return column, pa.nulls(len(cells.values), arrow_type(column.type))
    if column.declared:
        return column, _declared_values(column.type, cells)
    if column.type == types.UNKNOWN:
        column = column._replace(type=_first_type(cells))
    if column.type == "json":
        return column, _as_json(cells)
    if column.type in types.MOMENTS:
        return _fit_moments(column, _of_kind(cells, STRING))
    if types.is_number(column.type):
        return _fit_numbers(column, _of_kind(cells, NUMBER))
    return column, _convert(_of_kind(cells, BOOLEAN if column.type == "boolean" else STRING), column.type)


def _of_kind(cells: Cells, kind: int) -> pa.Array:
    return cells.values if cells.kind == kind else only(cells.text, cells.kinds == kind)


def _convert(array: pa.Array, type_: str) -> pa.Array:
    if array.type == pa.string():
        return values.parse(array, type_)
    if array.type == arrow_type(type_):
        return array
    if array.type == pa.int64() and (type_ in types.INTEGERS or type_ == "double"):
        try:
            return array.cast(arrow_type(type_))
        except pa.ArrowInvalid:
            pass
    return values.parse(array.cast(pa.string()), type_)


def _declared_values(type_: str, cells: Cells) -> pa.Array:
    converted = _convert(cells.values, type_)
    if type_ == "json" and converted.null_count > cells.values.null_count:
        return pc.coalesce(converted, _as_json(cells))  # a string that holds no JSON is itself the value
    return converted


def _as_json(cells: Cells) -> pa.StringArray:
    is_string = cells.kinds == STRING
    return pc.if_else(is_string, quoted(cells.text), cells.text) if is_string.any() else cells.text


def _first_type(cells: Cells) -> str:
    kinds = cells.kinds
    first = int((kinds != NULL).argmax())
    if kinds[first] != STRING:
        return {BOOLEAN: "boolean", NUMBER: "bigint", NESTED: "json"}[int(kinds[first])]
    text = cells.values.slice(first, 1)
    for type_, spelling in _ISO_8601.items():
        if re.fullmatch(spelling, text[0].as_py(), re.ASCII) and not values.parse(text, type_).null_count:
            return type_
    return types.TEXT


def _fit_moments(column: Column, text: pa.StringArray) -> tuple[Column, pa.Array]:
    try:
        return column, text.cast(arrow_type(column.type))
    except pa.ArrowInvalid:
        pass
    for wider in types.MOMENTS[types.MOMENTS.index(column.type) + 1 :]:
        candidates = text.filter(matching(text, _ISO_8601[wider]))
        if values.parse(candidates, wider).null_count < len(candidates):
            column = column._replace(type=wider)
    return column, values.parse(text, column.type)


def _fit_numbers(column: Column, numbers: pa.Array) -> tuple[Column, pa.Array]:
    if column.type != "bigint":  # the wider types are final
        return column, _convert(numbers, column.type)
    if numbers.type == pa.string():
        with suppress(pa.ArrowInvalid):
            numbers = numbers.cast(pa.int64())
    if numbers.type == pa.int64():
        is_news = not column.past_double and _is_large(numbers).any()
        return column._replace(past_double=True) if is_news else column, numbers
    numbers = numbers.cast(pa.string())
    is_whole = matching(numbers, r"-?\d+")
    integers = values.parse(only(numbers, is_whole), "bigint")
    large = _is_large(integers)
    unusual = np.flatnonzero(mask(numbers.is_valid()) & mask(integers.is_null()))
    if not len(unusual):
        return column._replace(past_double=column.past_double or bool(large.any())), integers
    # The first value that some wider type can hold decides which.
    text = numbers.take(unusual)
    past_double = (np.cumsum(large) > 0)[unusual] | column.past_double
    choices = {
        _WHOLE: mask(values.parse(only(text, is_whole[unusual]), _WHOLE).is_valid()),
        "double": ~past_double & mask(values.parse(text, "double").is_valid()),
    }
    if not choices[_WHOLE][0] and not choices["double"][0]:
        choices[_MIXED] = mask(values.parse(text, _MIXED).is_valid())
    firsts = {type_: int(holds.argmax()) for type_, holds in choices.items() if holds.any()}
    if not firsts:
        return column._replace(past_double=column.past_double or bool(large.any())), integers
    wider = min(firsts, key=firsts.__getitem__)
    return Column(wider, declared=False), values.parse(numbers, wider)


def _is_large(integers: pa.Int64Array) -> Mask:
    numbers: Indices = (integers.fill_null(0) if integers.null_count else integers).to_numpy()
    return (numbers > types.LARGEST_SAFE_INTEGER) | (numbers < -types.LARGEST_SAFE_INTEGER)

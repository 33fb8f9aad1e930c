"""The rows in wal2json's messages, which come as lists of names, PostgreSQL's types and values."""

import base64
import re
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import types, values
from rtdw_cli.stream.arrays import Indices, Mask, mask, matching
from rtdw_cli.stream.formats.envelopes.translation import ANY_DECIMAL, decimal_type
from rtdw_cli.stream.spelling import concatenate

ISO_MOMENT = r"(?:\d{4,}-|-?infinity).*"
_TYPES = {
    **{name: name for name in ("smallint", "integer", "bigint", "boolean", "uuid", "json", "time")},
    **{name: name for name in types.MOMENTS},
    **{"int2": "smallint", "int4": "integer", "int8": "bigint", "oid": "uinteger", "bool": "boolean"},
    **{"real": "float", "float4": "float", "double precision": "double", "float8": "double"},
    **{"jsonb": "json", "bytea": "blob", "numeric": ANY_DECIMAL},
    "time without time zone": "time",
    "timestamp without time zone": "timestamp",
    "timestamp with time zone": "timestamptz",
}
_HEX_MARK = "\\x"


class Images(NamedTuple):
    """A new or an old row for each change. An absent one is empty."""

    rows: pa.StringArray
    layouts: pa.StringArray  # the same objects, with PostgreSQL's types for values
    is_bad: Mask


def images(counts: Indices, names: pa.StringArray, spelled: pa.StringArray, cells: pa.StringArray) -> Images:
    """From the JSON of all the changes' columns end to end, and the number that each change has."""
    offsets = pa.array(np.concatenate([[0], np.cumsum(counts)]), pa.int32())
    is_bad = np.zeros(len(counts), np.bool_)
    if not len(names):
        return Images(pa.repeat("{}", len(counts)), pa.repeat("{}", len(counts)), is_bad)
    is_moment = mask(pc.starts_with(spelled, '"timestamp')) | mask(pc.equal(spelled, '"date"'))
    # In another DateStyle, nothing tells the day from the month.
    is_styled = np.zeros(len(names), np.bool_)
    is_styled[is_moment] = ~matching(cells.filter(is_moment), f'null|"{ISO_MOMENT}')
    if is_styled.any():
        spelled = pc.if_else(is_styled, '"text"', spelled)
    if (is_bytes := mask(pc.equal(spelled, '"bytea"'))).any():
        cells = pc.replace_with_mask(
            cells, is_bytes, values.each(cells.filter(is_bytes), _base64, pa.string())
        )
        is_bad[np.repeat(np.arange(len(counts)), counts)[mask(cells.is_null())]] = True
        cells = cells.fill_null("null")

    def objects(members: pa.StringArray) -> pa.StringArray:
        lists = pa.ListArray.from_arrays(offsets, concatenate([names, ":", members]))
        return concatenate(["{", pc.binary_join(lists, ","), "}"])

    return Images(objects(cells), objects(spelled), is_bad)


@lru_cache(maxsize=1024)
def columns_of(layout: str) -> dict[str, str | None]:
    """Each column's type, if the feed tells it."""
    spelled = msgspec.json.decode(layout, type=dict[str, str | None])
    return {name: _type(type_) if type_ else None for name, type_ in spelled.items()}


def _type(spelled: str) -> str:
    if size := re.fullmatch(r"numeric\((\d+),(-?\d+)\)", spelled):
        return decimal_type(int(size[1]), int(size[2]))
    return _TYPES.get(re.sub(r"\(\d+\)", "", spelled), types.TEXT)


def _base64(cell: str) -> str:
    digits = msgspec.json.decode(cell, type=str | None)
    if digits is None:
        return cell
    return f'"{base64.b64encode(bytes.fromhex(digits.removeprefix(_HEX_MARK))).decode()}"'

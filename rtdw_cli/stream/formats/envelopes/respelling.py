"""Values that a feed spells in its own way, respelled as the stream does, a column at a time."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import values
from rtdw_cli.stream.arrays import mask, only
from rtdw_cli.stream.cells import STRING, Cells, scan_exactly
from rtdw_cli.stream.shape import escape
from rtdw_cli.stream.spelling import Piece, concatenate, quoted

# The stream's text for each cell. Where it gives null the cell stays as it came, to be taken or rejected.
Respell = Callable[[Cells], pa.StringArray]


class Logical(NamedTuple):
    type: str
    respell: Respell | None = None


def distinct(kind: int, convert: Callable[[str], str], cells: Cells) -> pa.StringArray:
    """No kernel reads or writes base64, so each distinct value is converted once."""
    encoded = only(cells.text, cells.kinds == kind).dictionary_encode()
    return values.each(encoded.dictionary, convert, pa.string()).take(encoded.indices)


def respelled(objects: pa.StringArray, columns: Mapping[str, Logical]) -> pa.StringArray:
    """Rows, whose names are escaped already, with their values as the stream spells them."""
    respellings = {escape(name): logical.respell for name, logical in columns.items() if logical.respell}
    if not respellings:
        return objects
    scan = scan_exactly(objects)
    pieces: list[Piece] = []
    for name, cells in scan.columns.items():
        text, is_string = cells.text, cells.kinds == STRING
        if name in respellings and text.null_count < len(text):
            converted = respellings[name](cells)
            text, is_string = pc.coalesce(converted, text), is_string | mask(converted.is_valid())
        tokens = pc.if_else(is_string, quoted(text), text) if is_string.any() else text
        pieces += ["," if pieces else "{", msgspec.json.encode(name).decode(), ":", tokens.fill_null("null")]
    if not pieces:
        return objects
    is_bad = np.isin(np.arange(len(objects)), list(scan.bad))
    return pc.if_else(is_bad, objects, concatenate([*pieces, "}"]))

"""What formats of columns share: their cells become rows by the same steps as those of JSON."""

from collections.abc import Callable, Iterable

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.errors import UsageError
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.cells import Cells, Scan
from rtdw_cli.stream.events import Batch, Reject
from rtdw_cli.stream.formats.decoder import Origin, SpelledRows
from rtdw_cli.stream.spelling import Piece, concatenate
from rtdw_cli.stream.table_reader import TableReader

Members = Iterable[tuple[str, list[Piece]]]  # each column's name, and its values as JSON


def table_of(origin: Origin) -> TableReader:
    if not origin.table:
        raise UsageError(f"{origin.name} names no table.", "Name one: --table NAME")
    return origin.reader.table(origin.table)


def batch_of(
    origin: Origin,
    columns: dict[str, Cells],
    lines: Indices,
    spell: Callable[[], Members],
    op: str = "insert",
) -> Batch:
    """A row that doesn't fit is rejected as a JSON object, so that it can be replayed."""
    table = table_of(origin)
    rows, misfits = table.read(Scan(columns), lines)
    is_relayed = origin.reader.options.relayed
    if not (misfits or is_relayed):
        return Batch([rows])
    pieces: list[Piece] = [f'{{"_table":{_json(table.table)},"_op":"{op}"']
    for name, value in spell():
        pieces += [f",{_json(name)}:", *value]
    text = concatenate([*pieces, "}\n"])
    if isinstance(text, pa.Scalar):
        text = pa.repeat(text, len(lines))
    rejects = {}
    for index, (reason, flag) in misfits.items():
        line, kept = int(lines[index]), text[index].as_py().encode()[:-1]
        rejects[line] = Reject(f"{origin.name}:{line}", reason, kept, table.table, flag, replayable=True)
    if is_relayed:
        good = text.take(np.searchsorted(lines, rows.lines)) if misfits else text
        rows = SpelledRows(**vars(rows), text=good)
    return Batch([rows] if len(rows) else [], rejects=rejects)


def _json(text: str) -> str:
    return msgspec.json.encode(text).decode()

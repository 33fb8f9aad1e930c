"""A CSV or JSON lookup's rows, read just as rtdw-load would read them."""

from contextlib import closing
from pathlib import Path

import pyarrow as pa

from rtdw_cli.errors import BadData, Failure
from rtdw_cli.stream import types
from rtdw_cli.stream.blocks import Input
from rtdw_cli.stream.events import INSERT, Batch, Rows
from rtdw_cli.stream.formats import FormatOptions
from rtdw_cli.stream.formats.decoder import Origin, open_decoder
from rtdw_cli.stream.reader import Reader, ReadOptions

_TABLE = "lookup"
_LOAD_IT = "Mend the file, or join to a table that rtdw-load makes of it."


def read_lookup(path: Path) -> tuple[pa.Table, dict[str, str]]:
    """Its values in their stored types, and each column's own type."""
    reader = Reader(ReadOptions(plain=True))
    try:
        batches, header = _read(path, reader)
        if any(rows.shape != batches[-1].shape for rows in batches):
            batches, _ = _read(path, reader)  # now that it knows what the columns widen to
    except Failure as error:
        remedy = f"{_LOAD_IT} It has options for this:\n{error.remedy}" if error.remedy else _LOAD_IT
        raise Failure(str(error), remedy) from None
    if batches:
        return pa.concat_tables(rows.values for rows in batches), batches[-1].shape.types
    if not header:
        raise Failure(f"{path}: this lookup is empty, so it has no columns.")
    return pa.table(dict.fromkeys(header, pa.nulls(0))), dict.fromkeys(header, types.UNKNOWN)


def _read(path: Path, reader: Reader) -> tuple[list[Rows], list[str]]:
    """The rows, and the names in the header, if there is one."""
    batches = []
    with closing(Input(str(path))) as source:
        origin = Origin(source, _TABLE, reader, FormatOptions())
        decoder, blocks = open_decoder(origin)
        for event in decoder.events(blocks):
            if isinstance(event, Batch):
                for reject in event.rejects.values():  # without it, its rows would find no match
                    raise BadData(f"{reject.place}: {reject.reason}.", reject.flag)
                batches += event.rows
    if any(rows.table != batches[0].table or (rows.ops != INSERT).any() for rows in batches):
        raise BadData(f"{path}: a lookup is the rows of one table, with no updates or deletes.")
    return batches, list(origin.memo.get("header", {}).get("names", ()))

"""Parquet, whose columns come with their types."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rtdw_cli.errors import BadData
from rtdw_cli.stream import casts, types
from rtdw_cli.stream.arrays import arrow_type
from rtdw_cli.stream.cells import Cells
from rtdw_cli.stream.events import Batch, Declared, Event, Schema
from rtdw_cli.stream.formats.decoder import Block, Decoder
from rtdw_cli.stream.formats.tabular import batch_of, table_of
from rtdw_cli.stream.shape import distinct_names, escape
from rtdw_cli.stream.spelling import as_text, json_pieces

_ROWS_AT_ONCE = 32_768
_SAME = {arrow_type(name): name for name in (*types.INTEGERS, *types.FLOATS, "boolean", "blob", types.TEXT)}


class Parquet(Decoder):
    is_sequential = False
    is_document = True

    def events(self, blocks: Iterable[Block]) -> Iterator[Event]:
        source, table = self.origin.file, table_of(self.origin)
        try:
            file = pq.ParquetFile(
                source.seekable() or pa.BufferReader(b"".join(block.data for block in blocks)),
                buffer_size=1 << 20,
                pre_buffer=False,
            )
            names = distinct_names(map(escape, file.schema_arrow.names))
            declared = dict(zip(names, map(_type_of, file.schema_arrow.types), strict=True))
            table.declare(Schema(columns=declared), complete=False)
            yield Declared(table.table, table.shape)
            line = 1
            for part in file.iter_batches(_ROWS_AT_ONCE):
                yield self._batch(declared, part, np.arange(line, line + len(part)))
                line += len(part)
        except (pa.ArrowException, OSError) as error:
            raise BadData(f"{source.name} is not a whole Parquet file ({str(error).strip()})") from None

    def _batch(self, declared: dict[str, str], part: pa.RecordBatch, lines: np.ndarray) -> Batch:
        shape = table_of(self.origin).shape
        arrays = {
            name: _held(array, type_)
            for (name, type_), array in zip(declared.items(), part.columns, strict=True)
        }
        columns = {
            name: Cells(
                array if shape.columns[name].type == declared[name] else as_text(array, declared[name])
            )
            for name, array in arrays.items()
        }
        return batch_of(
            self.origin,
            columns,
            lines,
            lambda: ((name, json_pieces(array, declared[name])) for name, array in arrays.items()),
        )


def _type_of(held: pa.DataType) -> str:
    if pa.types.is_dictionary(held):
        return _type_of(held.value_type)
    if pa.types.is_timestamp(held):
        return "timestamptz" if held.tz else "timestamp"
    if pa.types.is_decimal(held):
        fits = held.precision <= types.MAX_DIGITS
        return f"decimal({held.precision},{held.scale})" if fits else types.TEXT
    kinds = {
        "date": pa.types.is_date(held),
        "time": pa.types.is_time(held),
        "float": pa.types.is_float16(held),
        "interval": pa.types.is_duration(held),
        "uuid": held == pa.uuid(),
        "json": pa.types.is_nested(held) or isinstance(held, pa.JsonType),
        "blob": held in (pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(held),
    }
    return _SAME.get(held) or next((name for name, is_it in kinds.items() if is_it), types.TEXT)


def _held(array: pa.Array, type_: str) -> pa.Array:
    """The array as rows hold it or, where that would lose something, as its text."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_nested(array.type):
        return casts.evaluate("to_json(x)::VARCHAR", array)
    if type_ in ("uuid", "interval"):
        return casts.evaluate("x::VARCHAR", array)
    try:
        return array.cast(arrow_type(type_))
    except pa.ArrowInvalid:
        return array.cast(pa.string())  # nanoseconds, which make those rows misfits

"""Kafka Connect's schemas, as Debezium writes them: each column's type, and how to respell its values."""

import binascii
from functools import lru_cache, partial

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream import types, values
from rtdw_cli.stream.arrays import mask, only
from rtdw_cli.stream.cells import NESTED, NUMBER, STRING, Cells
from rtdw_cli.stream.formats.envelopes.respelling import Logical, distinct
from rtdw_cli.stream.formats.envelopes.translation import ANY_DECIMAL, decimal_type
from rtdw_cli.stream.spelling import as_text

_DAY = 86_400_000_000
_ENDLESS = 9 * 10**18  # past this many ticks is how PostgreSQL's infinities come


class _Field(msgspec.Struct):
    type: str = ""
    field: str = ""
    name: str = ""
    parameters: dict[str, str] = {}
    fields: "list[_Field]" = []


class _Scaled(msgspec.Struct):
    scale: int
    value: str


def _ticks(cells: Cells) -> pa.Int64Array:
    return values.parse(only(cells.text, cells.kinds == NUMBER), "bigint")


def _within(ticks: pa.Int64Array, low: int, high: int) -> pa.Int64Array:
    return only(ticks, mask(pc.and_(pc.greater_equal(ticks, low), pc.less_equal(ticks, high))))


def _dates(cells: Cells) -> pa.StringArray:
    return as_text(_within(_ticks(cells), -(2**31) + 2, 2**31 - 2).cast(pa.int32()).view(pa.date32()), "date")


def _timestamps(microseconds: int, cells: Cells) -> pa.StringArray:
    ticks, limit = _ticks(cells), _ENDLESS // microseconds
    moments = pc.multiply(_within(ticks, -limit, limit), microseconds).view(pa.timestamp("us"))
    if not moments.null_count < len(moments):
        text = pa.nulls(len(ticks), pa.string())
    else:
        text = as_text(moments, "timestamp")
    text = pc.if_else(pc.greater(ticks, _ENDLESS), "infinity", text)
    return pc.if_else(pc.less(ticks, -_ENDLESS), "-infinity", text)


def _times(microseconds: int, cells: Cells) -> pa.StringArray:
    ticks = pc.multiply(_within(_ticks(cells), 0, _DAY // microseconds), microseconds)
    return as_text(ticks.view(pa.time64("us")), "time")


def _nano_timestamps(cells: Cells) -> pa.StringArray:
    return _ticks(cells).view(pa.timestamp("ns")).cast(pa.string())


def _nano_times(cells: Cells) -> pa.StringArray:
    return _within(_ticks(cells), 0, _DAY * 1000 - 1).view(pa.time64("ns")).cast(pa.string())


def _unscaled(scale: int, encoded: str) -> str:
    number = int.from_bytes(binascii.a2b_base64(encoded, strict_mode=True), signed=True)
    if scale <= 0:
        return str(number) + "0" * -scale
    digits = str(abs(number)).zfill(scale + 1)
    return f"{'-' * (number < 0)}{digits[:-scale]}.{digits[-scale:]}"


def _self_scaled(text: str) -> str:
    scaled = msgspec.json.decode(text, type=_Scaled)
    if abs(scaled.scale) > 2**14:  # PostgreSQL's own limit
        raise ValueError(text)
    return _unscaled(scaled.scale, scaled.value)


_PLAIN = {
    "boolean": "boolean",
    "int8": "tinyint",
    "int16": "smallint",
    "int32": "integer",
    "int64": "bigint",
    "float": "float",
    "double": "double",
    "string": types.TEXT,
    "bytes": "blob",
}
# By the last part of the name, which Debezium's own types and Connect's share.
_LOGICAL = {
    "Date": Logical("date", _dates),
    "Time": Logical("time", partial(_times, 1000)),
    "MicroTime": Logical("time", partial(_times, 1)),
    "NanoTime": Logical(types.TEXT, _nano_times),
    "Timestamp": Logical("timestamp", partial(_timestamps, 1000)),
    "MicroTimestamp": Logical("timestamp", partial(_timestamps, 1)),
    "NanoTimestamp": Logical("timestamp_ns", _nano_timestamps),
    "ZonedTimestamp": Logical("timestamptz"),
    "IsoTimestamp": Logical("timestamp"),
    "Json": Logical("json"),
    "Uuid": Logical("uuid"),
    "VariableScaleDecimal": Logical(ANY_DECIMAL, partial(distinct, NESTED, _self_scaled)),
}


def _logical(field: _Field) -> Logical:
    name = field.name.rpartition(".")[2]
    if name != "Decimal":
        return _LOGICAL.get(name) or Logical(_PLAIN.get(field.type, "json"))
    scale = int(field.parameters.get("scale", 0))
    precision = int(field.parameters.get("connect.decimal.precision", types.MAX_DIGITS))
    return Logical(decimal_type(precision, scale), partial(distinct, STRING, partial(_unscaled, scale)))


@lru_cache(maxsize=1024)
def columns_of(schema: bytes) -> dict[str, Logical]:
    """The row's columns, from the schema of the whole envelope."""
    envelope = msgspec.json.decode(schema, type=_Field | None) or _Field()
    images = [field for field in envelope.fields if field.field in ("before", "after")]
    return {field.field: _logical(field) for image in images for field in image.fields}

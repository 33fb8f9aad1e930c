"""Which type a column has in the stream, and how the server's values are spelled there.

A column starts with the most useful type for its declaration. Some values fit no such type (a zero date, a
time of 25 hours): they raise `Outgrown`, and the column becomes text.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.sources.mysql.tables import Column, Table
from rtdw_cli.stream import shape, types, values
from rtdw_cli.stream.arrays import arrow_type, mask
from rtdw_cli.stream.spelling import concatenate

_INTEGERS = {
    "tinyint": "tinyint",
    "smallint": "smallint",
    "mediumint": "integer",
    "int": "integer",
    "bigint": "bigint",
}
_SHAPES = ("point", "linestring", "polygon")
_KINDS = {
    "blob": (
        *("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "vector"),
        *("geometry", "geometrycollection", "geomcollection", *_SHAPES, *(f"multi{s}" for s in _SHAPES)),
    ),
    types.TEXT: (
        "char",
        "varchar",
        "tinytext",
        "text",
        "mediumtext",
        "longtext",
        "enum",
        "set",
        "inet4",
        "inet6",
    ),
    "smallint": ("year",),
    "timestamp": ("datetime",),
    "timestamptz": ("timestamp",),
    **{kind: (kind,) for kind in ("float", "double", "date", "time", "json", "uuid")},
}
_TYPES = {kind: type_ for type_, kinds in _KINDS.items() for kind in kinds}


class Outgrown(Exception):
    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns = columns


def stream_type(kind: str, declared: str, precision: int | None, scale: int | None) -> str | None:
    """None for a type that capture can't read."""
    if "mariadb-5.3" in declared:  # the log does not give the size of these old times
        return None
    if kind in _INTEGERS:
        return ("u" if "unsigned" in declared else "") + _INTEGERS[kind]
    if kind == "decimal":
        return f"decimal({precision},{scale})" if (precision or 0) <= types.MAX_DIGITS else types.TEXT
    if kind == "bit":
        return "boolean" if declared == "bit(1)" else "ubigint"
    return _TYPES.get(kind)


def spell(table: Table, arrays: Sequence[pa.Array]) -> dict[str, pa.Array]:
    """A table's columns by their names in the stream. Each is given as the server's text, or as numbers."""
    spelled, outgrown = {}, []
    for column, array in zip(table.columns, arrays, strict=True):
        try:
            spelled[shape.escape(column.name)] = _spell(column, table.type_of(column), array)
        except ValueError:
            outgrown.append(column.name)
    if outgrown:
        raise Outgrown(tuple(outgrown))
    return spelled


def _spell(column: Column, type_: str, array: pa.Array) -> pa.Array:
    if array.null_count == len(array):
        return pa.nulls(len(array), pa.string())
    if type_ == "blob":
        return array.view(pa.binary())
    if type_ == "boolean":
        return array.cast(pa.bool_())
    if type_ in types.FLOATS:  # adding zero turns -0 into 0, as the server's own arithmetic does
        return pc.add(array.cast(pa.float64()), 0.0).cast(arrow_type(type_))
    if type_ in types.MOMENTS:
        return _moments(array, type_)
    if type_ == "time":
        _refuse(pc.match_substring_regex(array, r"^(-|\d\d\d|2[4-9]|[3-9])"))
    if type_ == "json" and values.parse(array, type_).null_count > array.null_count:
        raise ValueError(column.name)
    return array


def _moments(text: pa.Array, type_: str) -> pa.Array:
    _refuse(pc.starts_with(text, "0000"))
    text.cast(pa.date32() if type_ == "date" else pa.timestamp("us"))  # it refuses the 0th and 30 February
    if type_ == "date":
        return text
    text = pc.binary_replace_slice(text.view(pa.binary()), 10, 11, "T").view(pa.string())
    return concatenate([text, "Z"]) if type_ == "timestamptz" else text


def _refuse(misfits: pa.Array) -> None:
    if mask(misfits).any():
        raise ValueError

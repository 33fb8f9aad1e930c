"""A column of the log's values, as a SELECT would give it."""

import ipaddress
import re
import uuid
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from rtdw_cli.sources.mysql import images, printing
from rtdw_cli.sources.mysql.binary_json import json_text
from rtdw_cli.sources.mysql.binlog import inflate_value
from rtdw_cli.sources.mysql.block import Block
from rtdw_cli.sources.mysql.charsets import Charsets
from rtdw_cli.sources.mysql.images import Cells, Field, Unreadable
from rtdw_cli.sources.mysql.tables import Column
from rtdw_cli.stream.arrays import Indices, joined_bytes, spread, strings

_PRINTERS = {
    images.DECIMAL: printing.decimals,
    images.DATE: printing.dates,
    images.DATETIME: printing.datetimes,
    images.TIMESTAMP: printing.timestamps,
    images.TIME: printing.times,
}
# The kind of field that each type is logged as. Any other type is logged as counted bytes.
_FIELD_KINDS = {
    "tinyint": images.TINY,
    "smallint": images.SHORT,
    "mediumint": images.INT24,
    "int": images.LONG,
    "bigint": images.LONGLONG,
    "float": images.FLOAT,
    "double": images.DOUBLE,
    "decimal": images.DECIMAL,
    "bit": images.BIT,
    "year": images.YEAR,
    "date": images.DATE,
    "datetime": images.DATETIME,
    "timestamp": images.TIMESTAMP,
    "time": images.TIME,
    "enum": images.ENUM,
    "set": images.SET,
    "json": images.JSON,
}
_ESCAPES = {"''": "'", "\\0": "\0", "\\n": "\n", "\\r": "\r", "\\\\": "\\"}


def decode(block: Block, cells: Cells, field: Field, column: Column, charsets: Charsets) -> pa.Array:
    if field.kind != _FIELD_KINDS.get(column.kind, field.prefix and field.kind):
        raise Unreadable
    count = len(cells.starts)
    if cells.valid is not None:
        present = np.flatnonzero(cells.valid)
        if not len(present):
            return pa.nulls(count, pa.string())
        values = decode(block, cells.pick(present)._replace(valid=None), field, column, charsets)
        return spread(values, present, count)
    if field.kind in _PRINTERS:
        return _PRINTERS[field.kind](block, cells.starts, field)
    if field.prefix:
        return charsets.to_utf8(_counted(block, cells, field, column), column.charset)
    if field.kind in (images.ENUM, images.SET):
        return _labelled(block.little(cells.starts, field.size), field, column, charsets)
    return pa.array(_numbers(block, cells.starts, field, column))


def _numbers(block: Block, places: Indices, field: Field, column: Column) -> np.ndarray:
    if field.kind == images.BIT:
        return block.big(places, field.size).view(np.uint64)
    numbers = block.little(places, field.size)
    if field.kind == images.YEAR:
        return np.where(numbers > 0, numbers + 1900, 0)
    if field.kind == images.FLOAT:
        return numbers.astype(np.uint32).view(np.float32)
    if field.kind == images.DOUBLE:
        return numbers.view(np.float64)
    spare = 64 - 8 * field.size
    return numbers.view(np.uint64) if column.type.startswith("u") else numbers << spare >> spare


def _counted(block: Block, cells: Cells, field: Field, column: Column) -> pa.StringArray:
    if field.kind == images.STRING and column.charset is None:
        # The log leaves out the zeros at the end of a BINARY, and of the types that MariaDB stores as one.
        grid = np.zeros((len(cells.starts), field.size), np.uint8)
        stored = block.texts(cells.starts, cells.ends)
        grid[np.arange(field.size) < (cells.ends - cells.starts)[:, None]] = joined_bytes(stored)
        padded = strings(grid.ravel(), np.arange(len(grid) + 1) * field.size)
        return _each(padded, _ADDRESSES[column.kind]) if column.kind in _ADDRESSES else padded
    stored = block.texts(cells.starts, cells.ends)
    if field.kind == images.JSON:
        return _each(stored, json_text)
    if field.kind in (images.PACKED_BLOB, images.PACKED_VARCHAR):
        return _each(stored, lambda value: inflate_value(value) if value and value[0] else value[1:])
    return stored


def _each(stored: pa.StringArray, convert: Callable[[bytes], str | bytes]) -> pa.StringArray:
    """The slow way, for what no kernel does."""
    return pa.array(map(convert, stored.view(pa.binary()).to_pylist()), pa.binary()).view(pa.string())


def _labelled(numbers: Indices, field: Field, column: Column, charsets: Charsets) -> pa.StringArray:
    if field.labels is not None:
        stored = pa.array(field.labels, pa.binary()).view(pa.string())
        labels = charsets.to_utf8(stored, column.charset).to_pylist()
    else:
        labels = [
            re.sub(r"''|\\.", lambda found: _ESCAPES.get(found[0], found[0]), label)
            for label in re.findall(r"'((?:[^']|'')*)'", column.declared)
        ]
    distinct, codes = np.unique(numbers.view(np.uint64), return_inverse=True)
    texts = []
    for number in distinct.tolist():
        if (number if field.kind == images.ENUM else number.bit_length()) > len(labels):
            raise Unreadable
        if field.kind == images.ENUM:
            texts.append(labels[number - 1] if number else "")
        else:
            # The server puts no comma after an empty first label.
            texts.append(",".join(label for bit, label in enumerate(labels) if number >> bit & 1).lstrip(","))
    # The catalog has a question mark, or hex digits, for a label that is not three-byte UTF-8.
    if field.labels is None and (any("?" in text for text in texts) or re.search(r"[(,]x'", column.declared)):
        raise Unreadable
    return pa.array(texts, pa.string()).take(codes)


def _inet6(value: bytes) -> str:
    if value[:10] == bytes(10) and (
        value[10:12] == b"\xff\xff" or (value[10:12] == bytes(2) and any(value[12:14]))
    ):
        return f"::{'ffff:' if value[10] else ''}{ipaddress.IPv4Address(value[12:])}"
    # Unlike the standard form, MariaDB's shortens even a single group of zeros.
    text = str(ipaddress.IPv6Address(value))
    return text if "::" in text else re.sub(r"(^|:)0(:|$)", "::", text, count=1)


_ADDRESSES: dict[str, Callable[[bytes], str]] = {
    "uuid": lambda value: str(uuid.UUID(bytes=value)),
    "inet4": lambda value: str(ipaddress.IPv4Address(value)),
    "inet6": _inet6,
}

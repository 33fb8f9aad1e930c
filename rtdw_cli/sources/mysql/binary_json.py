"""MySQL's stored form of JSON, as the text that a SELECT gives for it."""

import base64
import struct
from decimal import Decimal
from json.encoder import encode_basestring

import numpy as np

from rtdw_cli.sources.mysql import images, printing
from rtdw_cli.sources.mysql.block import Block

_LITERAL, _DOUBLE, _STRING, _OPAQUE = 4, 11, 12, 15
_LITERALS = ("null", "true", "false")
_INTEGERS = {kind: struct.Struct(f"<{code}") for kind, code in enumerate("hHiIqQ", 5)}
_SMALL, _LARGE = ("H", 2, (4, 5, 6)), ("I", 4, (4, 5, 6, 7, 8))  # an offset, and the kinds that fit in one
_TIMESTAMP, _DATE, _TIME, _DATETIME = 7, 10, 11, 12
_PLAIN_DIGITS = 15  # a double with more zeros than this is given an exponent


def json_text(data: bytes) -> str:
    return _value(data, data[0], 1) if data else "null"


def _value(data: bytes, kind: int, place: int) -> str:
    if kind == _STRING:
        return encode_basestring(_counted(data, place).decode(errors="replace"))
    if kind < _LITERAL:
        return _container(data, kind, place)
    if kind == _LITERAL:
        return _LITERALS[data[place]]
    if kind == _DOUBLE:
        return _double(*struct.unpack_from("<d", data, place))
    if kind == _OPAQUE:
        return _opaque(data[place], _counted(data, place + 1))
    return str(_INTEGERS[kind].unpack_from(data, place)[0])


def _container(data: bytes, kind: int, start: int) -> str:
    code, size, inlined = _LARGE if kind & 1 else _SMALL
    (count,) = struct.unpack_from(f"<{code}", data, start)
    is_object, place = kind < 2, start + 2 * size
    keys = []
    if is_object:
        for offset, length in struct.iter_unpack(
            f"<{code}H", data[place : (place := place + count * (size + 2))]
        ):
            keys.append(
                encode_basestring(data[start + offset : start + offset + length].decode(errors="replace"))
            )
    values = [
        _value(data, each, place + index * (size + 1) + 1 if each in inlined else start + offset)
        for index, (each, offset) in enumerate(
            struct.iter_unpack(f"<B{code}", data[place : place + count * (size + 1)])
        )
    ]
    if is_object:
        return "{" + ", ".join(map("{}: {}".format, keys, values)) + "}"
    return "[" + ", ".join(values) + "]"


def _counted(data: bytes, place: int) -> bytes:
    """Bytes after their count, which has seven bits to a byte."""
    length = shift = 0
    while data[place] & 0x80:
        length, shift, place = length | (data[place] & 0x7F) << shift, shift + 7, place + 1
    return data[place + 1 : place + 1 + (length | data[place] << shift)]


def _double(number: float) -> str:
    text = repr(number)
    if "e" not in text and abs(number) < 10**_PLAIN_DIGITS:
        return text
    exact = Decimal(text).normalize()
    point = exact.adjusted() + 1
    is_plain = -_PLAIN_DIGITS < point <= _PLAIN_DIGITS or 0 < point < len(exact.as_tuple().digits)
    return f"{exact:f}" if is_plain else f"{exact:e}".replace("+", "")


def _opaque(kind: int, data: bytes) -> str:
    """A value of one of the server's own types."""
    if kind == images.DECIMAL:
        field = images.Field(kind, digits=data[0] - data[1], scale=data[1])
        return str(printing.decimals(Block(bytearray(data)), np.array([2]), field)[0])
    if kind not in (_TIMESTAMP, _DATE, _TIME, _DATETIME):
        return encode_basestring(f"base64:type{kind}:" + base64.encodebytes(data).decode().rstrip())
    (signed,) = struct.unpack("<q", data)
    packed, microseconds = divmod(abs(signed), 1 << 24)
    rest = f"{packed >> 6 & 63:02}:{packed & 63:02}.{microseconds:06}"
    if kind == _TIME:
        return f'"{"-" * (signed < 0)}{packed >> 12:02}:{rest}"'
    day = f"{(packed >> 22) // 13:04}-{(packed >> 22) % 13:02}-{packed >> 17 & 31:02}"
    return f'"{day}"' if kind == _DATE else f'"{day} {packed >> 12 & 31:02}:{rest}"'

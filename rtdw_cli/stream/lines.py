"""Decoding many lines of JSON at once, and telling which of them are bad."""

import codecs
import re
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.stream.arrays import joined_bytes, offsets_of

T = TypeVar("T")


def look_like_objects(lines: pa.StringArray) -> bool:
    """Whether each line begins and ends as an object does. A parser of whole blocks doesn't check that."""
    data = np.frombuffer(lines.buffers()[2], np.uint8)
    offsets = offsets_of(lines)
    last = offsets[1:] - 1
    last -= data[last] == ord("\n")
    last -= data[last] == ord("\r")
    return bool((data[offsets[:-1]] == ord("{")).all() and (data[last] == ord("}")).all())


def is_utf8(lines: pa.StringArray) -> bool:
    try:
        lines.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def decode_lines(lines: pa.StringArray, decoder: "msgspec.json.Decoder[T]") -> tuple[list[T], dict[int, str]]:
    """What the good lines hold, and for each bad one its index and why."""
    if look_like_objects(lines) and is_utf8(lines):
        try:
            decoded = decoder.decode_lines(joined_bytes(lines))
            if len(decoded) == len(lines):
                return decoded, {}
        except (ValueError, RecursionError):
            pass
    decoded, bad = [], {}
    for index, line in enumerate(lines.view(pa.binary()).to_pylist()):
        try:
            decoded.append(decoder.decode(line.decode()))
        except UnicodeError:
            bad[index] = "this line is not UTF-8"
        except RecursionError:
            bad[index] = "this line is nested too deeply"
        except msgspec.ValidationError as error:
            is_object = line.lstrip().startswith(b"{")
            bad[index] = (
                f"this line is malformed ({error})" if is_object else "this line is not a JSON object"
            )
        except msgspec.DecodeError as error:
            bad[index] = f"this line is not one whole JSON object ({_cause(line, error)})"
    return decoded, bad


def _cause(line: bytes, error: msgspec.DecodeError) -> str:
    cause = str(error).removeprefix("JSON is malformed: ")
    if line.startswith(codecs.BOM_UTF8):
        return "it begins with a byte-order mark, as when files are joined"
    if cause.startswith("trailing characters") and b"}\r{" in line:
        return "its lines end with CR alone; mend that with tr '\\r' '\\n'"
    place = re.search(r"invalid \w+ \(byte (\d+)\)", cause)
    if place and line.startswith((b"NaN", b"Infinity"), int(place[1])):
        return "JSON has no bare NaN or Infinity"
    return cause

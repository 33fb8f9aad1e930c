"""Messages as lines."""

from collections.abc import Callable
from typing import cast

from confluent_kafka import Message

from rtdw_cli.stream.arrays import count_line_ends

_ON_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")


def as_lines(messages: list[Message], tombstone: Callable[[Message], bytes] = lambda message: b"") -> bytes:
    """One line for each, whatever its own layout."""
    values = cast(list[bytes], list(map(Message.value, messages)))
    try:
        lines = b"\n".join([*values, b""])
    except TypeError:
        values = [
            tombstone(each) if value is None else value for each, value in zip(messages, values, strict=True)
        ]
        lines = b"\n".join([*values, b""])
    if count_line_ends(lines) != len(messages):
        lines = b"\n".join([*(value.translate(_ON_ONE_LINE) for value in values), b""])
    return lines

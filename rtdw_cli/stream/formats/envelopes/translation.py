"""The stream's lines that one block of messages comes to."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.events import Control, Reject, Schema
from rtdw_cli.stream.shape import escape
from rtdw_cli.stream.writer import in_order

Values = dict[str, msgspec.Raw]  # a row, with each value spelled as it came

NULL = msgspec.Raw(b"null")
ANY_DECIMAL = "decimal(38,18)"  # for a column whose values each have a scale of their own
_ENCODER = msgspec.json.Encoder()


class Unusable(Exception):
    """A message that is kept in rejects."""


class Translation:
    """A `place` is a message's index in its block."""

    def __init__(self, messages: pa.StringArray, schemas: dict[str, Schema]) -> None:
        """`schemas` holds each table's latest schema line, from one block to the next."""
        self._messages = messages.view(pa.binary())
        self._schemas = schemas
        self._places: list[int] = []
        self._lines: list[bytes] = []
        self._parts: list[tuple[Indices, pa.StringArray]] = []

    def control(self, place: int, line: Control) -> None:
        self._add(place, line)

    def declare(self, place: int, table: str, columns: Mapping[str, str], key: Sequence[str] | None) -> None:
        """Without a key, the table keeps the one that it has, or that --key gives."""
        named = {escape(name): type_ for name, type_ in columns.items()}
        line = Schema(table, tuple(map(escape, key)) if key else None, named)
        if (key or named) and self._schemas.get(table) != line:
            self._schemas[table] = line
            self._add(place, line)

    def row(
        self,
        place: int,
        table: str,
        op: str,
        ts: str | None,
        values: Values,
        before: Values | None = None,
        unchanged: Sequence[str] = (),
    ) -> None:
        line: dict[str, Any] = {"_table": table, "_op": op}
        if ts:
            line["_ts"] = ts
        line |= _escaped(values)
        if before:
            line["_before"] = _escaped(before)
        if unchanged:
            line["_unchanged"] = unchanged
        self._add(place, line)

    def rows(self, places: Indices, lines: pa.StringArray) -> None:
        self._parts.append((places, lines))

    def reject(self, place: int, reason: str, table: str | None = None) -> None:
        self._add(place, Reject("", reason, self.message(place), table))

    def message(self, place: int) -> bytes:
        return bytes(self._messages[place].as_py().rstrip(b"\r\n"))

    def finish(self) -> tuple[bytes, Indices]:
        """The lines in order, and the place that each came from."""
        parts = self._parts
        if self._lines:
            parts = [(np.array(self._places), pa.array(self._lines, pa.binary()).view(pa.string())), *parts]
        if not parts:
            return b"", np.empty(0, np.int64)
        return in_order(parts).to_pybytes(), np.sort(np.concatenate([places for places, _ in parts]))

    def _add(self, place: int, line: object) -> None:
        self._places.append(place)
        self._lines.append(_ENCODER.encode(line) + b"\n")


def decimal_type(precision: int, scale: int) -> str:
    """Past the most digits that a decimal has, a value that needs more is rejected."""
    if scale > types.MAX_DIGITS:
        return types.TEXT
    digits = max(precision - scale, 0) + max(scale, 0)
    return f"decimal({min(max(digits, 1), types.MAX_DIGITS)},{max(scale, 0)})"


def raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(_ENCODER.encode(value))


def _escaped(values: Values) -> Values:
    return {escape(name): value for name, value in values.items()}

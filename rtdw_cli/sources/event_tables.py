"""The tables that events fill. Their columns only ever grow, so that the loader takes every row sent."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.templates import invalid
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import INSTANT
from rtdw_cli.stream.events import INSERT, Reject, Rows, Schema
from rtdw_cli.stream.shape import Column, Shape
from rtdw_cli.stream.writer import Writer

Known = dict[str, dict[str, str]]  # each table's columns and their types; it is stored with the position


class Moment(NamedTuple):
    """An event's line in its batch, and its transaction."""

    line: int
    tx: int
    microseconds: int


class EventTables:
    def __init__(self, known: Known, handshake: Handshake, writer: Writer) -> None:
        self.known = known  # replaced and never changed, since the last commit's state may share it
        self._handshake, self._writer = handshake, writer
        self._declared: Known = {}

    def is_taken(self, name: str, captured: Iterable[str]) -> bool:
        return _is_taken(name, captured, self.known, self._handshake)

    def type_for(self, name: str, column: str, type_: str = types.UNKNOWN) -> str:
        """A type that holds both another and what a column has held."""
        return types.common(self.known.get(name, {}).get(column, types.UNKNOWN), type_)

    def declare(self, name: str, columns: dict[str, str]) -> None:
        typed = {column: type_ for column, type_ in columns.items() if type_ != types.UNKNOWN}
        merged = self.known.get(name, {}) | typed
        if merged and merged != self._declared.get(name):
            self._writer.control(Schema(name, (), merged))
            self._declared[name], self.known = merged, self.known | {name: merged}

    def rows(self, name: str, columns: dict[str, str], values: pa.Table, moments: list[Moment]) -> Rows:
        self.declare(name, columns)
        lines, txs, times = np.array(moments, np.int64).T
        shape = Shape({column: Column(type_) for column, type_ in self.known.get(name, {}).items()})
        typed = values.select([column for column in values.column_names if column in shape.columns])
        ops = np.full(len(lines), INSERT)
        return Rows(name, shape, typed, ops, lines, pa.array(txs), pa.array(times).view(INSTANT))


def check_free(names: Iterable[str], tables: list[str], known: Known, handshake: Handshake) -> None:
    for name in names:
        if _is_taken(name, tables, known, handshake):
            raise invalid(name, "there is a table of this name already", "Give the event another name.")


def _is_taken(name: str, tables: Iterable[str], known: Known, handshake: Handshake) -> bool:
    """Whether a name is that of some other table, in the source or in the warehouse."""
    return name in map(str.lower, tables) or (name not in known and bool(handshake.stored_columns(name)))


def failed_event(name: str | None, tx: int | None, reason: str, content: bytes) -> Reject:
    place = f"event {name}" if name else "event"
    return Reject(f"{place} of transaction {tx}" if tx else place, reason, content, name, set_aside=True)

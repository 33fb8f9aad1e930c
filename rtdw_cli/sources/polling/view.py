"""What polling asks of a database."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple, Protocol

import pyarrow as pa

from rtdw_cli.sources.selection import Selection
from rtdw_cli.sources.source import Problem
from rtdw_cli.stream.events import Schema

Pause = Callable[[float, Sequence[int]], None]
Key = tuple[str, ...]  # in the database's own terms; an empty one sets no bound


class Block(NamedTuple):
    """Rows of an extract."""

    values: pa.Table
    checksums: pa.Array  # the server's, of each row, as 64-bit integers
    key_at: Callable[[int], Key]  # a row's, or an empty one if the extract can't go on from there


class Reading(Protocol):
    """One table in a view."""

    @property
    def schema(self) -> Schema:
        """With the types that its values have needed so far."""

    @property
    def definition(self) -> str:
        """Changes with any migration that could change its rows."""

    @property
    def columns(self) -> Mapping[str, str]:
        """The columns' types, by their names in the source."""

    def widen(self, types: Mapping[str, str]) -> None:
        """Take on the types of an earlier `schema` of the same definition."""

    def blocks(self, column: str | None, since: datetime | None, upto: Key = ()) -> Iterator[pa.Table]:
        """The rows whose column is null or no earlier than `since`, or all rows. It may widen `schema`."""

    def extract(self, after: Key) -> Iterator[Block]:
        """All rows past a key, in the key's order. It may widen `schema`."""

    def checksum(self, upto: Key) -> int:
        """The sum of the checksums that `extract` would give, for which no row leaves the server."""

    def newest(self, column: str) -> datetime | None:
        """The column's highest value that is not in the future."""


class View(NamedTuple):
    """A transaction that sees every table at one moment."""

    microseconds: int
    tables: Mapping[str, Reading]
    obstacles: list[Problem]
    open_seconds: float = 0  # the age of the oldest other transaction that can be seen


class Database(Protocol):
    @property
    def name(self) -> str: ...

    def view(self, selection: Selection, pause: Pause) -> AbstractContextManager[View]: ...

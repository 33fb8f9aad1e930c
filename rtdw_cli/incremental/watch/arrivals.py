"""The changes to a table of stdin that no step has taken yet, cut down to the columns that are read."""

import zlib
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rtdw_cli.incremental.watch.reading import Wanted
from rtdw_cli.incremental.watch.tables import arrive
from rtdw_cli.sql.connection import Connection
from rtdw_cli.stream import types
from rtdw_cli.stream.events import Rows
from rtdw_cli.stream.shape import Shape, distinct_names
from rtdw_cli.warehouse.loading.log_rows import log_rows
from rtdw_cli.warehouse.records import StoredColumn

HASH = "_hash"  # of all the values of a bag's row, which stands in for a key

_WIDE_BYTES = 64 << 20  # of a bag's rows may wait with all their columns, to be hashed at once


class Layout(NamedTuple):
    """The columns that are kept, each under its alias, and the aliases of the key."""

    columns: tuple[StoredColumn, ...] = ()
    key: tuple[str, ...] = ()

    @property
    def fields(self) -> list[str]:
        return [column.alias for column in self.columns] + ([] if self.key else [HASH])


class Part(NamedTuple):
    layout: Layout
    log: pa.Table | None = None  # puts and deletes, as `log_rows` gives them
    hash_sql: str = HASH  # over the log
    truncates: bool = False  # before its log

    def select(self, relation: str, *extras: str) -> str:
        """The SELECT of the layout's fields, from a relation that holds the log."""
        fields = [
            f"{each.alias}::{types.stored_as(each.type)} AS {each.alias}" for each in self.layout.columns
        ]
        hashes = [] if self.layout.key else [f"{self.hash_sql} AS {HASH}"]
        return f"SELECT {', '.join([*fields, *hashes, *extras])} FROM {relation}"


class Arrivals:
    def __init__(self, connection: Connection, wanted: Wanted) -> None:
        self.lost: set[str] = set()  # the labels of columns whose values have gone by
        self.trusts_hashes = True  # false once a column has changed so much that equal rows hash differently
        self._connection, self._wanted = connection, wanted
        self._shape, self._layout = Shape({}), Layout()
        self._committed: Layout | None = None
        self._passing: set[str] = set()  # the labels of the columns that are not kept
        self._ids: dict[str, int] = {}
        self._hashed: dict[str, str] = {}  # each column's value as it is hashed
        self._waiting: list[Part] = []
        self._whole = 0  # how many of those are of whole transactions
        self._bytes = 0

    def declare(self, shape: Shape) -> None:
        self._shape = shape
        labels = distinct_names(shape.columns, ["_weight"])
        columns = [
            StoredColumn(self._ids.setdefault(name, len(self._ids)), name, label, column.type, True, False, 0)
            for (name, column), label in zip(shape.columns.items(), labels, strict=True)
        ]
        kept = tuple(
            each
            for each in columns
            if each.name in shape.key or (each.label in self._wanted and each.label not in self.lost)
        )
        self._passing = set(labels).difference(each.label for each in kept)
        key = tuple(f"c{self._ids[name]}" for name in shape.key if name in shape.columns)
        self._layout = Layout(kept, key if len(key) == len(shape.key) else ())
        earlier = self._hashed
        self._hashed = {each.name: _comparable(each) for each in columns if each.type != types.UNKNOWN}
        self.trusts_hashes &= earlier.items() <= self._hashed.items()

    def want(self, wanted: Wanted) -> None:
        """Keep these columns too. None is given up, as an edited query may soon want it again."""
        if (self._wanted | wanted) != self._wanted:
            self._wanted |= wanted
            self.declare(self._shape)

    def add(self, rows: Rows) -> None:
        if rows.shape is not self._shape:
            self.declare(rows.shape)
        self.lost |= self._passing
        layout, blank = self._layout, np.zeros(len(rows), np.int64)
        names = [column.name for column in layout.columns] if layout.key else rows.values.column_names
        aliases = {name: f"c{self._ids[name]}" for name in names}
        log = log_rows(rows, aliases, blank, 2 * rows.lines + 1, blank)
        log = log.drop_columns(["_seq", "_ts", *([] if layout.key else ["_row"])])
        part = Part(layout, log, HASH if layout.key else _hash_sql(self._hashed))
        self._bytes += log.get_total_buffer_size()
        self._waiting.append(part)
        if self._bytes > _WIDE_BYTES:
            self._waiting, self._bytes = [self._narrowed(each) for each in self._waiting], 0

    def truncate(self) -> None:
        self._waiting.append(Part(self._layout, truncates=True))

    def commit(self) -> None:
        """All that has been added is of whole transactions."""
        if self._layout != self._committed:
            self._committed = self._layout
            self._waiting.append(Part(self._layout))
        self._whole = len(self._waiting)

    def roll_back(self) -> None:
        del self._waiting[self._whole :]

    def take(self) -> Iterator[Part]:
        """The whole transactions, as one part for each layout that they have had."""
        parts, self._waiting = self._waiting[: self._whole], self._waiting[self._whole :]
        self._whole = self._bytes = 0
        start = max((place for place, part in enumerate(parts) if part.truncates), default=0)
        for layout, run in groupby(parts[start:], lambda part: part.layout):
            alike = list(run)
            logged = [part for part in alike if part.log is not None]
            if len({part.hash_sql for part in logged}) > 1:
                logged = [self._narrowed(part) for part in logged]
            log = (
                pa.concat_tables([each.log for each in logged], promote_options="default") if logged else None
            )
            yield Part(layout, log, logged[0].hash_sql if logged else HASH, alike[0].truncates)

    def _narrowed(self, part: Part) -> Part:
        if part.hash_sql == HASH:
            return part
        select = part.select(arrive(self._connection, part.log), "_ord", "_deleted")
        return Part(part.layout, self._connection.sql(select).to_arrow_table())


def _comparable(column: StoredColumn) -> str:
    """Its value in a form that stays the same when its type widens."""
    if types.is_number(column.type):
        return f"{column.alias}::DOUBLE"
    return f"epoch_us({column.alias})" if column.type in types.MOMENTS else column.alias


def _hash_sql(values: dict[str, str]) -> str:
    """A NULL adds nothing, so a new column leaves the hashes of older rows as they were."""
    terms = ["0::UBIGINT"]
    for name, value in values.items():
        salt = zlib.crc32(name.encode())
        terms.append(f"xor(hash(xor(hash({value}), {salt})), hash(xor(hash(NULL), {salt})))")
    while len(terms) > 1:  # in pairs, since DuckDB limits how deep an expression may be
        terms = [*terms[2:], f"xor({terms[0]}, {terms[1]})"]
    return terms[0]

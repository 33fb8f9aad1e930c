"""One table as the stream has it: its types and key, which follow what the table really holds."""

import msgspec
import pyarrow as pa

from rtdw_cli.sources.selection import Selection
from rtdw_cli.sources.sqlite import cells
from rtdw_cli.sources.sqlite.cells import Cells
from rtdw_cli.sources.sqlite.copied import Copied
from rtdw_cli.sources.sqlite.tables import Table
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import arrow_type
from rtdw_cli.stream.events import ForeignKey, Schema
from rtdw_cli.stream.shape import Column, Shape, escape
from rtdw_cli.stream.types import TEXT, UNKNOWN


class Remembered(msgspec.Struct):
    """What the warehouse keeps of a table for the next run."""

    number: int  # of its triggers
    digest: str  # of its definition and where it is stored
    types: dict[str, str]  # UNKNOWN until a column has held a value
    keyed: bool
    copied: Copied | None = None


class Mirror:
    def __init__(self, table: Table, number: int, digest: str, selection: Selection) -> None:
        self.table, self.number, self.digest = table, number, digest
        self.columns = selection.columns_of(table.name, list(table.columns), table.key)
        self._references = tuple(
            ForeignKey(tuple(map(escape, link.columns)), link.table, tuple(map(escape, link.to)))
            for link in table.references
            if selection.has_table(link.table) and set(link.columns) <= set(self.columns)
        )
        self.reset()
        self.in_step = False  # the warehouse has what the log's next entries build on
        self.needs_snapshot = True
        self.copied: Copied | None = None  # the last row that an unfinished snapshot has sent

    def reset(self) -> None:
        """Let the next values decide types and key afresh."""
        self._types = dict.fromkeys(self.columns, UNKNOWN)
        self._keyed = bool(self.table.key)

    def resume(self, known: Remembered) -> None:
        if known.number == self.number and list(known.types) == self.columns:
            self._types, self._keyed = dict(known.types), known.keyed
            self.in_step, self.needs_snapshot = True, known.digest != self.digest
            self.copied = known.copied

    def remembered(self) -> Remembered:
        return Remembered(self.number, self.digest, dict(self._types), self._keyed, self.copied)

    def schema(self) -> Schema:
        key = tuple(map(escape, self.table.key)) if self._keyed else ()
        columns = {escape(name): self._type(name) for name in self.columns}
        return Schema(self.table.name, key, columns, self._references)

    def shape(self) -> Shape:
        return Shape({name: Column(type_) for name, type_ in self.schema().columns.items()})

    def usual_classes(self) -> dict[int, type | None]:
        """For each column, its slot in the log and the class that its values are likely to have."""
        slots = self.table.slots
        return {slots.index(name): cells.usual_class(self._type(name)) for name in self.columns}

    def convert(self, columns: list[Cells]) -> pa.Table:
        """Rows in the table's types, which widen to take them. That may put the mirror out of step."""
        arrays = [self._convert(name, column) for name, column in zip(self.columns, columns, strict=True)]
        return pa.table(arrays, list(map(escape, self.columns)))

    def _convert(self, name: str, column: Cells) -> pa.Array:
        declared, in_key = self.table.columns[name], self._keyed and name in self.table.key
        sent = self._type(name)
        self._types[name], array = cells.fit(column, self._types[name], declared, in_key)
        if in_key and (array.null_count or cells.may_collide(column, self._type(name), declared)):
            self._keyed = self.in_step = False
        if not _keeps_values(sent, self._type(name)):
            self.in_step = False
        return array.cast(arrow_type(self._type(name))) if not column.classes else array

    def _type(self, name: str) -> str:
        type_ = self._types[name]
        return cells.declared_type(self.table.columns[name]) if type_ == UNKNOWN else type_


def _keeps_values(narrow: str, wide: str) -> bool:
    """Whether the warehouse can widen what it has. As text it would have 1.50, where the source has 1.5."""
    return narrow == wide or (types.widens(narrow, wide) and (wide != TEXT or narrow in ("bigint", "json")))

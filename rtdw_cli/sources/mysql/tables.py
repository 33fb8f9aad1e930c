"""What capture knows of a table. It is stored with the position, so the log is read as it was written."""

from msgspec import Struct
from msgspec.structs import replace

from rtdw_cli.sources.mysql.server import quoted
from rtdw_cli.stream import shape, types
from rtdw_cli.stream.events import ForeignKey, Schema

Name = tuple[str, str]  # a database, and a table in it


class Column(Struct, frozen=True, omit_defaults=True):
    name: str
    index: int  # among all of the table's columns, selected or not
    kind: str  # the server's type, less its parameters
    declared: str  # and with them
    type: str  # in the stream, for as long as its values fit
    charset: str | None = None
    collation: str | None = None


class Cascade(Struct, frozen=True, order=True):
    """Changes to another table that change this one too, with no word of that in the log."""

    parent: Name
    on_delete: bool
    on_update: tuple[int, ...]  # of these columns of the parent


class Table(Struct, frozen=True, omit_defaults=True):
    database: str
    name: str
    columns: tuple[Column, ...]  # the selected ones
    width: int  # how many it has in all
    key: tuple[str, ...]
    references: tuple[ForeignKey, ...] = ()
    cascades: tuple[Cascade, ...] = ()
    outgrown: tuple[str, ...] = ()  # the columns that are text, since a value did not fit their type
    copied: tuple[str, ...] = ()  # in SQL, the last key that an unfinished snapshot has sent

    @property
    def sql_name(self) -> str:
        return quoted(self.database, self.name)

    @property
    def schema(self) -> Schema:
        columns = {shape.escape(column.name): self.type_of(column) for column in self.columns}
        return Schema(self.name, tuple(map(shape.escape, self.key)), columns, self.references)

    @property
    def shape(self) -> shape.Shape:
        return shape.Shape({name: shape.Column(type_) for name, type_ in self.schema.columns.items()})

    def type_of(self, column: Column) -> str:
        return types.TEXT if column.name in self.outgrown else column.type

    def widen(self, columns: tuple[str, ...]) -> "Table":
        return replace(self, outgrown=self.outgrown + columns)

    def widened_like(self, old: "Table") -> "Table":
        kept = {(each.name, each.declared) for each in old.columns if each.name in old.outgrown}
        return replace(self, outgrown=tuple(c.name for c in self.columns if (c.name, c.declared) in kept))

    def continues(self, old: "Table") -> bool:
        """Whether the log reads the same for both."""
        return replace(self, references=old.references, outgrown=old.outgrown, copied=old.copied) == old

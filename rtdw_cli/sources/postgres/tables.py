"""What capture knows of a table. It is stored with the position, so that a later run sees what changed."""

from msgspec import Struct
from msgspec.structs import replace

from rtdw_cli.stream import shape
from rtdw_cli.stream.events import ForeignKey, Schema


class Formula(Struct, frozen=True):
    """How to compute a generated column that the log leaves out."""

    expression: str
    inputs: dict[str, str]  # the columns that it reads, and each one's cast from text
    key: dict[str, str]  # the same for the table's key


class Column(Struct, frozen=True, omit_defaults=True):
    name: str
    type_oid: int
    modifier: int
    type: str  # in the stream, for as long as its values fit
    spelling: str  # how PostgreSQL's text becomes that type's: a key of `columns.SPELLINGS`
    labels: str = ""  # a digest of enum labels and field names, which change how stored values print
    formula: Formula | None = None
    is_selected: bool = True


class Storage(Struct, frozen=True, omit_defaults=True):
    """The traces of what changes rows with no word in the log."""

    file: int
    column_versions: str
    partitions: dict[int, str] = {}  # each one's file, and when it was attached
    membership: int | None = None  # in the publication; None if it is not published


class Copied(Struct, frozen=True):
    """How far an unfinished snapshot came: the rows up to a key, in the server's order."""

    casts: dict[str, str]  # each key column's, from text, with its collation
    last: tuple[str, ...]


class Table(Struct, frozen=True, omit_defaults=True):
    oid: int
    name: str
    sql_name: str
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    storage: Storage
    references: tuple[ForeignKey, ...] = ()
    is_partitioned: bool = False
    logs_old_rows: bool = False  # whole, as opposed to their keys
    widened: dict[str, str] = {}  # the columns whose values have outgrown their type, and their type now
    copied: Copied | None = None

    @property
    def selected(self) -> list[Column]:
        return [column for column in self.columns if column.is_selected]

    @property
    def logged(self) -> list[Column]:
        return [column for column in self.columns if not column.formula]

    @property
    def sql_target(self) -> str:
        """The table without those that inherit from it, which are tables of their own."""
        return self.sql_name if self.is_partitioned else f"ONLY {self.sql_name}"

    @property
    def schema(self) -> Schema:
        types = {shape.escape(column.name): self.type_of(column) for column in self.selected}
        return Schema(self.name, tuple(map(shape.escape, self.key)), types, self.references)

    @property
    def shape(self) -> shape.Shape:
        return shape.Shape({name: shape.Column(type_) for name, type_ in self.schema.columns.items()})

    def type_of(self, column: Column) -> str:
        return self.widened.get(column.name, column.type)

    def widen(self, column: str, type_: str) -> "Table":
        return replace(self, widened=self.widened | {column: type_})

    def widened_like(self, old: "Table") -> "Table":
        kept = {
            column.name for column in self.columns if column.name in old.widened and column in old.columns
        }
        return replace(self, widened={name: type_ for name, type_ in old.widened.items() if name in kept})

    def reads_like(self, old: "Table") -> bool:
        """Whether a change in the log names its row in the same way for both."""
        return (self.key, self.logs_old_rows) == (old.key, old.logs_old_rows)

    def continues(self, old: "Table", empty_partitions: frozenset[int]) -> bool:
        """Whether the log alone tells how the old table's rows became this one's."""
        now, then = self.storage, old.storage
        # TRUNCATE and VACUUM FULL change only the file, and SET DEFAULT only the columns' versions.
        is_rewritten = now.file != then.file and now.column_versions != then.column_versions
        partitions = {
            oid: trace
            for oid, trace in now.partitions.items()
            if oid in then.partitions or oid not in empty_partitions
        }
        return (
            (self.name, self.columns, now.membership) == (old.name, old.columns, then.membership)
            and self.reads_like(old)
            and partitions == then.partitions
            and not is_rewritten
        )

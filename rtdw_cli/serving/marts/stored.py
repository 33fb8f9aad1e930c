"""A built mart, as its targets and its own next run read it."""

from collections.abc import Sequence
from functools import cached_property

from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.serving.marts.definition import Definition
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.records import BASE, DELTA, StoredColumn
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import typed
from rtdw_cli.warehouse.writing import rows_in


class Stored:
    """Every relation is a parenthesised SELECT."""

    def __init__(self, connection: Connection, snapshot: Snapshot, definition: Definition) -> None:
        self.connection = connection
        self.definition = definition
        self.table = snapshot.tables[definition.table]
        [self._era] = Era.all(connection, self.table, snapshot.files(self.table.name))

    @cached_property
    def columns(self) -> dict[str, DuckDBPyType]:
        return {column.label: self.connection.sqltype(column.type) for column in self.table.columns}

    @property
    def key(self) -> list[str]:
        return [column.label for column in self.table.key_columns]

    @property
    def rows(self) -> str:
        return _select(self.table.columns, self._era.present())

    @property
    def rows_in_order(self) -> str:
        return f"(FROM {self.rows} {self.definition.order})" if self._era.of_kind(DELTA) else self.rows

    def count(self) -> int:
        return int(self.connection.execute(f"SELECT count(*) FROM {self.rows}").fetchall()[0][0])

    def rows_in(self, size: int) -> int:
        """About how many of its rows take so many bytes in memory."""
        return rows_in(self._era, size)

    def has_changes_since(self, version: int) -> bool:
        """Whether all of them still lie apart from the base."""
        return all(segment.last_seq <= version for segment, _ in self._era.of_kind(BASE))

    def upserts(self, version: int) -> str:
        later = self._era.only(self._era.of_kind(DELTA, after=version))
        return _select(self.table.columns, later.present())

    def touched_keys(self, version: int) -> str:
        """Those of upserts and deletes alike."""
        return _select(
            self.table.key_columns, f"(SELECT DISTINCT {self._era.keys} FROM {self._era.log(version)})"
        )


def _select(columns: Sequence[StoredColumn], relation: str) -> str:
    fields = ", ".join(f"{typed(column)} AS {identifier(column.label)}" for column in columns)
    return f"(SELECT {fields} FROM {relation})"

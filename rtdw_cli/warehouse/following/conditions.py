"""A user's condition on rows, as a filter of versions."""

import duckdb

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.complaints import reason_of
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.views import typed

_STAMPS = {"_op": "VARCHAR", "_seq": "BIGINT", "_ts": "TIMESTAMPTZ"}


class MissingColumn(UsageError):
    """The condition names a column that a table lacks."""


class Condition:
    """SQL over a table's columns, and `_table`, `_op`, `_seq` (or `_tx`) and `_ts`."""

    def __init__(self, sql: str) -> None:
        try:
            duckdb.SQLExpression(sql)
        except duckdb.Error as error:
            raise UsageError(
                f"--where is not one SQL condition: {reason_of(error)}",
                "For example: --where \"city = 'Oslo'\"",
            ) from None
        self._sql = f"(\n{sql}\n)"  # it may end in a comment
        self.may_read_op = "_op" in sql.lower()

    def check(self, connection: Connection, table: Table) -> None:
        fields = _STAMPS | {column.alias: types.stored_as(column.type) for column in table.live_columns}
        nulls = ", ".join(f"NULL::{type_} AS {name}" for name, type_ in fields.items())
        try:
            connection.execute(f"FROM {self.filter(table, f'(SELECT {nulls} LIMIT 0)')}").fetchall()
        except duckdb.Error as error:
            kind = MissingColumn if "Referenced column" in str(error) else UsageError
            raise kind(
                f"--where does not fit {table.label}: {reason_of(error)}",
                f"Its columns: {', '.join(column.label for column in table.live_columns)}",
            ) from None

    def filter(self, table: Table, versions: str) -> str:
        """Those that meet it, of a relation with `_op`, `_seq`, `_ts`, and columns under their aliases."""
        columns = table.live_columns
        labels = distinct_names((column.label for column in columns), [*_STAMPS, "_tx", "_table", "_version"])
        fields = [*_STAMPS, "_seq AS _tx", f"{literal(table.name)} AS _table"]
        for column, label in zip(columns, labels, strict=True):
            value = "NULL" if column.type == types.UNKNOWN else typed(column, f"_version.{column.alias}")
            fields.append(f"{value} AS {identifier(label)}")
        # Our own names are packed away, since a user's column may be called c1.
        named = f"(SELECT _version, {', '.join(fields)} FROM {versions} AS _version)"
        return f"(SELECT _version.* FROM {named} AS {identifier(table.label)} WHERE {self._sql})"

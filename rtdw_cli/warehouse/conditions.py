"""A condition on rows, applied to changes: a row that comes to meet it is inserted, and one that ceases to is deleted."""

import duckdb

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.views import typed

_STAMPS = ("_op", "_seq", "_ts")
_OURS = (*_STAMPS, "_tx", "_table", "_change", "_is_met")


class MissingColumn(UsageError):
    """The condition names a column that a table lacks."""


class Condition:
    """SQL over a table's columns, and `_table`, `_op`, `_seq` (or `_tx`) and `_ts`."""

    def __init__(self, sql: str) -> None:
        try:
            duckdb.SQLExpression(sql)
        except duckdb.Error as error:
            raise UsageError(
                f"--where is not one SQL condition: {_first_line(error)}",
                "For example: --where \"city = 'Oslo'\"",
            ) from None
        self._sql = f"(\n{sql}\n)"  # it may end in a comment

    def check(self, connection: Connection, table: Table) -> None:
        fields = ["'' AS _op", "0::BIGINT AS _seq", "now() AS _ts"]
        fields += [f"NULL::{types.stored_as(column.type)} AS {column.alias}" for column in table.live_columns]
        empty = f"(SELECT change AS _change FROM (SELECT {', '.join(fields)} LIMIT 0) AS change)"
        try:
            connection.execute(f"SELECT 1 FROM {_as_rows(table, empty, '')} WHERE {self._sql}").fetchall()
        except duckdb.Error as error:
            kind = MissingColumn if "Referenced column" in str(error) else UsageError
            raise kind(
                f"--where does not fit {table.label}: {_first_line(error)}",
                f"Its columns: {', '.join(column.label for column in table.live_columns)}",
            ) from None

    def apply(self, table: Table, paired: str) -> str:
        """What `ChangeLog.paired` would give if the table held only the rows that meet the condition."""
        met = f"{self._sql} IS TRUE"
        packed = f"(SELECT change AS _change FROM {paired} AS change)"
        new = f"(SELECT _change, {met} AS _is_met FROM {_as_rows(table, packed, '')})"
        both = f"""(
            SELECT _change.*, _is_met, CASE WHEN _op = 'update' THEN {met} ELSE false END AS _was_met
            FROM {_as_rows(table, new, "old_")}
        )"""
        fields = ["if(_op != 'update' OR _is_met = _was_met, _op, if(_is_met, 'insert', 'delete')) AS _op"]
        for alias in (column.alias for column in table.live_columns):
            fields.append(f"if(_is_met, {alias}, old_{alias}) AS {alias}")
            fields.append(f"if(_is_met AND _was_met, old_{alias}, NULL) AS old_{alias}")
        return f"(SELECT * EXCLUDE (_is_met, _was_met) REPLACE ({', '.join(fields)}) FROM {both} WHERE _is_met OR _was_met)"


def _as_rows(table: Table, changes: str, prefix: str) -> str:
    """Beside each `_change`, its new or its old row under the names that users know."""
    columns = table.live_columns
    labels = distinct_names((column.label for column in columns), _OURS)
    fields = [f"_change.{name} AS {name}" for name in _STAMPS]
    fields += ["_change._seq AS _tx", f"{literal(table.name)} AS _table"]
    for column, label in zip(columns, labels, strict=True):
        value = "NULL" if column.type == types.UNKNOWN else typed(column, f"_change.{prefix}{column.alias}")
        fields.append(f"{value} AS {identifier(label)}")
    return f"(SELECT *, {', '.join(fields)} FROM {changes}) AS {identifier(table.label)}"


def _first_line(error: duckdb.Error) -> str:
    return str(error).partition("\n")[0].partition("Error: ")[2]

"""Where an unfinished snapshot stands among a table's keys. Only the server knows how they sort."""

import re
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from rtdw_cli.sources.holding import within_copied
from rtdw_cli.sources.mysql.server import Connection, quoted
from rtdw_cli.sources.mysql.tables import Column, Table
from rtdw_cli.stream.arrays import Mask
from rtdw_cli.stream.events import Rows
from rtdw_cli.stream.shape import escape

_INTEGERS = ("tinyint", "smallint", "mediumint", "int", "bigint", "year", "bit")
_TEXTS, _BYTES, _MOMENTS = ("char", "varchar"), ("binary", "varbinary"), ("date", "datetime", "timestamp")
_FLOATS = ("float", "double")
_CASTS = {"time": "TIME(6)", "uuid": "UUID", "inet4": "INET4", "inet6": "INET6"}
_ORDERED = (*_INTEGERS, *_FLOATS, "decimal", *_TEXTS, *_BYTES, *_MOMENTS, *_CASTS)
_KEYS_A_QUERY = 500


def can_resume(table: Table) -> bool:
    """Whether its key is one that a literal compares with in the order of its index."""
    return bool(table.key) and all(
        (column.kind in _ORDERED or _labels(column)) and column.name not in table.outgrown
        for column in _key_columns(table)
    )


def copied_up_to(table: Table, values: pa.Table) -> tuple[str, ...]:
    """The key of the last of some rows."""
    return _literals(table, values[-1:])[0]


def in_key_order(table: Table) -> str:
    """The names are qualified, since an expression in the SELECT may go by a column's name."""
    return f"ORDER BY {', '.join(f'{table.sql_name}.{quoted(name)}' for name in table.key)}"


def not_copied(table: Table, copied: tuple[str, ...]) -> str:
    """A condition, spelled out since a comparison of whole rows would not use the index."""
    pairs = list(zip(map(quoted, table.key), copied, strict=True))
    return " OR ".join(
        " AND ".join([*(f"{name} = {value}" for name, value in pairs[:place]), "{} > {}".format(*pair)])
        for place, pair in enumerate(pairs)
    )


def only_copied(db: Connection, table: Table, rows: Rows) -> list[Rows]:
    def are_copied(values: pa.Table) -> Mask:
        last = ", ".join(table.copied)
        tests = [f"({', '.join(key)}) <= ({last})" for key in _literals(table, values)]
        starts = range(0, len(tests), _KEYS_A_QUERY)
        answers = [db.rows(f"SELECT {', '.join(tests[at : at + _KEYS_A_QUERY])}")[0] for at in starts]
        return np.concatenate(answers).astype(np.bool_)

    is_inside = are_copied(rows.values)
    was_inside = is_inside if rows.before is None else are_copied(pa.Table.from_struct_array(rows.before))
    return within_copied(rows, is_inside, was_inside)


def _key_columns(table: Table) -> list[Column]:
    by_name = {column.name: column for column in table.columns}
    return [by_name[name] for name in table.key]


def _labels(column: Column) -> list[str]:
    """An ENUM's, unless the catalog has escaped one, or put ? for a character that it can't show."""
    if column.kind != "enum" or re.search(r"[?\\\ufffd]", column.declared):
        return []
    labels = [label.replace("''", "'") for label in re.findall(r"'((?:[^']|'')*)'", column.declared)]
    return [] if "" in labels else labels  # an invalid value reads as the empty label too


def _literals(table: Table, values: pa.Table) -> list[tuple[str, ...]]:
    """Each row's key in SQL."""
    columns = (
        [_literal(column, value) for value in values[escape(column.name)].to_pylist()]
        for column in _key_columns(table)
    )
    return list(zip(*columns, strict=True))


def _literal(column: Column, value: Any) -> str:
    if column.kind in _INTEGERS:
        return str(int(value))
    if column.kind in _FLOATS:
        return f"{value:.17e}"
    if column.kind == "decimal":
        return f"{Decimal(value):f}"
    if column.kind == "enum":  # it sorts by the labels' numbers
        return str(["", *_labels(column)].index(value))
    if column.kind in _CASTS:
        return f"CAST('{value}' AS {_CASTS[column.kind]})"
    if column.kind in _BYTES:
        return f"_binary x'{value.hex()}'"
    if column.kind in _MOMENTS:  # they are spelled in ISO 8601, and the session is in UTC
        return f"CAST('{value.rstrip('Z')}' AS DATETIME(6))"
    return f"CONVERT(_utf8mb4 x'{value.encode().hex()}' USING {column.charset}) COLLATE {column.collation}"

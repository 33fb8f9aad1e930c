"""A table's columns as Delta has them: each in a type that holds it exactly, or else as text."""

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.conversions import converted
from rtdw_cli.warehouse.records import StoredColumn, Table
from rtdw_cli.warehouse.views import HISTORY_STAMPS

# Delta has no unsigned integers.
SIGNED = {"utinyint": "smallint", "usmallint": "integer", "uinteger": "bigint", "ubigint": "decimal(20,0)"}
DELTA_TYPES = {
    "boolean": "boolean",
    "tinyint": "byte",
    "smallint": "short",
    "integer": "integer",
    "bigint": "long",
    "float": "float",
    "double": "double",
    "date": "date",
    "timestamp": "timestamp_ntz",
    "timestamptz": "timestamp",
    "blob": "binary",
    types.TEXT: "string",
}
_STAMP_TYPES = {
    "_seq": "bigint",
    "_ts": "timestamptz",
    "_end_ts": "timestamptz",
    "_end_seq": "bigint",
    "_end_op": types.TEXT,
}


class Field(NamedTuple):
    """If any part of this changes, the files that have the field are out of date."""

    name: str
    type: str  # in the warehouse
    held: str  # in the files, by DuckDB's name
    source: str  # in an era's relations
    via: str | None = None

    @property
    def delta_type(self) -> str:
        return DELTA_TYPES.get(self.held, self.held)

    @property
    def sql(self) -> str:
        return f"{converted(self.source, types.stored_as(self.type), self.held)} AS {identifier(self.name)}"


def fields_of(table: Table, is_history: bool, as_text: Collection[str]) -> list[Field]:
    """Named as `T` or `history.T` names them. `as_text` has the sources that Delta's types can't hold."""
    columns: list[StoredColumn] = table.live_columns
    stamps = HISTORY_STAMPS if is_history else {}
    if is_history:
        columns += [column for column in table.columns if column.dropped is not None]
    names = distinct_names((column.label for column in columns), stamps)
    fields = [
        Field(name, column.type, held_as(column.type), column.alias, column.via)
        for name, column in zip(names, columns, strict=True)
    ]
    fields += [Field(name, _STAMP_TYPES[each], _STAMP_TYPES[each], each) for name, each in stamps.items()]
    return [field._replace(held=types.TEXT) if field.source in as_text else field for field in fields]


def schema_json(fields: Iterable[Field]) -> str:
    listed = [
        {"name": each.name, "type": each.delta_type, "nullable": True, "metadata": {}} for each in fields
    ]
    return json.dumps({"type": "struct", "fields": listed})


def held_as(type_: str) -> str:
    type_ = SIGNED.get(type_, type_)
    return type_ if type_ in DELTA_TYPES or types.decimal_size(type_) else types.TEXT

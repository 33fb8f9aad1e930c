"""The messages of a Singer tap."""

from decimal import Decimal
from typing import Any

import msgspec

from rtdw_cli.stream import types
from rtdw_cli.stream.formats.envelopes import VERSION_COLUMN, VERSIONS_TABLE
from rtdw_cli.stream.formats.envelopes.envelope import Envelope
from rtdw_cli.stream.formats.envelopes.translation import (
    ANY_DECIMAL,
    NULL,
    Translation,
    Unusable,
    Values,
    decimal_type,
    raw,
)

_TYPES = {"integer": "bigint", "boolean": "boolean", "object": "json", "array": "json"}
_FORMATS = {"date-time": "timestamptz", "date": "date", "singer.decimal": ANY_DECIMAL}


class _Property(msgspec.Struct, rename="camel"):
    type: str | list[str] = []
    format: str | None = None
    multiple_of: Decimal | None = None
    maximum: Any = None
    any_of: "list[_Property]" = []


class _Schema(msgspec.Struct):
    properties: dict[str, _Property | bool] = {}


class _Message(msgspec.Struct, gc=False):
    type: str
    stream: str | None = None
    record: Values | None = None
    version: int | None = None
    time_extracted: str | None = None
    schema: _Schema | None = None
    key_properties: list[str] | str | None = None


class Singer(Envelope[_Message]):
    parser = msgspec.json.Decoder(_Message)

    def translate(self, message: _Message, place: int, into: Translation) -> None:
        kind = message.type.upper()
        if kind == "STATE":
            return
        table = self.table_name(message.stream)
        if kind == "RECORD" and message.record is not None:
            self._record(table, message, message.record, place, into)
        elif kind == "SCHEMA" and message.schema is not None:
            key = message.key_properties
            properties = message.schema.properties.items()
            columns = {name: _type(each) for name, each in properties if isinstance(each, _Property)}
            declared = {name: type_ for name, type_ in columns.items() if type_}
            into.declare(place, table, declared, [key] if isinstance(key, str) else key)
            self.origin.memo.setdefault("has_key", {})[table] = bool(key)
        elif kind == "ACTIVATE_VERSION" and message.version is not None:
            # The loader answers this row by deleting the rows of earlier versions.
            into.declare(place, VERSIONS_TABLE, {"stream": types.TEXT, "version": "bigint"}, ["stream"])
            active = {"stream": raw(table), "version": raw(message.version)}
            into.row(place, VERSIONS_TABLE, "insert", None, active)
            self.origin.memo.setdefault("versions", {})[table] = message.version
        elif kind == "BATCH":
            raise Unusable("a BATCH message only points at files; turn the tap's batch_config off")
        else:
            raise Unusable(f"this Singer message, of type {message.type!r}, has nothing to apply")

    def _record(self, table: str, message: _Message, row: Values, place: int, into: Translation) -> None:
        memo = self.origin.memo
        version = memo.get("versions", {}).get(table) if message.version is None else message.version
        if version is not None:
            row[VERSION_COLUMN] = raw(version)
        is_deleted = row.get("_sdc_deleted_at", NULL) != NULL and memo.get("has_key", {}).get(table)
        into.row(place, table, "delete" if is_deleted else "insert", message.time_extracted, row)


def _type(described: _Property) -> str | None:
    """None leaves it to inference, which keeps every digit of a number of unknown size."""
    if described.any_of:
        found = {_type(each) for each in described.any_of if each.type not in ("null", ["null"])}
        return found.pop() if len(found) == 1 else "json" if "json" in found else types.TEXT
    kinds = ({described.type} if isinstance(described.type, str) else set(described.type)) - {"null"}
    if "string" in kinds and not kinds & {"object", "array"}:
        return _FORMATS.get(described.format or "", types.TEXT)
    if kinds <= {"number", "integer"} and "number" in kinds:
        step = described.multiple_of
        scale = -int(step.normalize().as_tuple().exponent) if step and step.is_finite() else None
        return decimal_type(types.MAX_DIGITS, scale) if scale is not None and 0 <= scale <= 18 else None
    if kinds == {"integer"} and isinstance(described.maximum, int) and described.maximum >= 2**63:
        return decimal_type(types.MAX_DIGITS, 0)
    return "json" if len(kinds) > 1 else _TYPES.get(kinds.pop()) if kinds else None

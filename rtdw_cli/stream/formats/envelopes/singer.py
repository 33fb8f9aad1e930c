"""The messages of a Singer tap."""

from decimal import Decimal
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices, Mask, joined_bytes, mask, matching
from rtdw_cli.stream.events import DELETE, INSERT
from rtdw_cli.stream.formats.envelopes import VERSION_COLUMN, VERSIONS_TABLE
from rtdw_cli.stream.formats.envelopes.changes import (
    NO_ROW,
    NULL,
    Changes,
    Int64,
    are_objects,
    coded_together,
    each,
    encoded,
    overlaid,
    texts,
)
from rtdw_cli.stream.formats.envelopes.envelope import Envelope
from rtdw_cli.stream.formats.envelopes.translation import ANY_DECIMAL, Translation, Unusable, decimal_type
from rtdw_cli.stream.spelling import concatenate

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
    record: msgspec.Raw = NULL
    version: Int64 | None = None
    time_extracted: str | None = None
    schema: _Schema | None = None
    key_properties: list[str] | str | None = None


class _Tombstone(msgspec.Struct, gc=False):
    deleted_at: msgspec.Raw = msgspec.field(name="_sdc_deleted_at", default=NULL)


_TOMBSTONE = msgspec.json.Decoder(_Tombstone)


class Singer(Envelope[_Message]):
    parser = msgspec.json.Decoder(_Message)

    def translate_all(self, messages: list[_Message], places: Indices, into: Translation) -> None:
        kinds, rows = pa.array(each(messages, "type"), pa.string()), texts(each(messages, "record"))
        is_record = matching(kinds, "(?i:RECORD)") & are_objects(rows)
        is_other = ~is_record & ~matching(kinds, "(?i:STATE)")
        times = pa.array(each(messages, "time_extracted"), pa.string())
        records = Changes(places, np.where(is_record, INSERT, NO_ROW), rows, times)
        # A schema or an activation bears on the records after it.
        edges = np.flatnonzero(is_other[1:] & ~is_other[:-1]) + 1
        for start, stop in pairwise([0, *edges.tolist(), len(messages)]):
            some = messages[start:stop]
            self.translate_each(some, places[start:stop], is_other[start:stop], into)
            self._records(some, records.take(np.arange(start, stop)), into)

    def translate(self, message: _Message, place: int, into: Translation) -> None:
        kind, table = message.type.upper(), self.table_name(message.stream)
        if kind == "SCHEMA" and message.schema is not None:
            key = message.key_properties
            properties = message.schema.properties.items()
            columns = {name: _type(each) for name, each in properties if isinstance(each, _Property)}
            declared = {name: type_ for name, type_ in columns.items() if type_}
            into.declare(place, table, declared, [key] if isinstance(key, str) else key)
            self.origin.memo.setdefault("has_key", {})[table] = bool(key)
        elif kind == "ACTIVATE_VERSION" and message.version is not None:
            # The loader answers this row by deleting the rows of earlier versions.
            into.declare(place, VERSIONS_TABLE, {"stream": types.TEXT, "version": "bigint"}, ["stream"])
            active = encoded([{"stream": table, "version": message.version}])
            untimed = pa.nulls(1, pa.string())
            into.changes(VERSIONS_TABLE, Changes(np.array([place]), np.array([INSERT]), active, untimed))
            self.origin.memo.setdefault("versions", {})[table] = message.version
        elif kind == "BATCH":
            raise Unusable("a BATCH message only points at files; turn the tap's batch_config off")
        else:
            raise Unusable(f"this Singer message, of type {message.type!r}, has nothing to apply")

    def _records(self, messages: list[_Message], records: Changes, into: Translation) -> None:
        memo, sent_versions = self.origin.memo, pa.array(each(messages, "version"), pa.int64())
        for table, run in self.runs(records, coded_together(each(messages, "stream")), None, into):
            changes, versions = records.take(run), sent_versions.take(run)
            if memo.get("has_key", {}).get(table):
                changes = changes._replace(ops=np.where(_are_deleted(changes.rows), DELETE, INSERT))
            if (active := memo.get("versions", {}).get(table)) is not None:
                versions = versions.fill_null(active)
            if versions.null_count < len(run):
                member = concatenate([f'{{"{VERSION_COLUMN}":', versions.fill_null(0).cast(pa.string()), "}"])
                changes = changes._replace(rows=overlaid(changes.rows, member, mask(versions.is_valid())))
            into.changes(table, changes)


def _are_deleted(rows: pa.StringArray) -> Mask:
    stamps = texts(each(_TOMBSTONE.decode_lines(joined_bytes(rows)), "deleted_at"))
    return ~matching(stamps, "null")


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

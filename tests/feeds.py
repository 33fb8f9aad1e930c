"""One transaction on the table `items`, as each of the other tools writes it.

`columns` has types in standard SQL, and a change is its operation, the new row and the old row.
"""

import msgspec

_ENCODER = msgspec.json.Encoder(decimal_format="number")
_JSON_SCHEMA = {
    "integer": {"type": "integer"},
    "bigint": {"type": "integer"},
    "double precision": {"type": "number"},
    "decimal(12,2)": {"type": "number", "multipleOf": 0.01},
    "date": {"type": "string", "format": "date"},
    "text": {"type": "string"},
}


def as_json(message):
    return _ENCODER.encode(message).decode()


def debezium(columns, changes):
    letters = {"insert": "c", "update": "u", "delete": "d"}
    events = [
        {"before": old, "after": new, "source": {"table": "items"}, "op": letters[op]}
        for op, new, old in changes
    ]
    return [{"status": "BEGIN"}, *events, {"status": "END"}]


def maxwell(columns, changes):
    events = [
        {"table": "items", "type": op, "xid": 1, "data": new or old} | ({"old": old} if new and old else {})
        for op, new, old in changes
    ]
    return [*events[:-1], events[-1] | {"commit": True}]


def canal(columns, changes):
    def texts(rows):
        return [{name: None if it is None else str(it) for name, it in row.items()} for row in rows]

    return [
        {
            "table": "items",
            "type": kind.upper(),
            "mysqlType": columns,
            "data": texts(new or old for op, new, old in changes if op == kind),
            "old": texts(old for op, _, old in changes if op == kind == "update") or None,
        }
        for kind in dict.fromkeys(op for op, _, _ in changes)
    ]


def wal2json(columns, changes):
    def listed(row):
        return [
            {"name": name, "type": columns[name].replace("decimal", "numeric"), "value": value}
            for name, value in (row or {}).items()
        ]

    events = [
        {"action": op[0].upper(), "table": "items", "columns": listed(new), "identity": listed(old)}
        for op, new, old in changes
    ]
    return [{"action": "B"}, *events, {"action": "C"}]


def wal2json_v1(columns, changes):
    def lists(stem, row):
        return {f"{stem}{part}s": [column[part] for column in row] for part in ("name", "type", "value")}

    entries = [
        {"kind": op, "table": "items", "oldkeys": lists("key", it["identity"])}
        | lists("column", it["columns"])
        for (op, _, _), it in zip(changes, wal2json(columns, changes)[1:-1], strict=True)
    ]
    return [{"change": entries}]


def singer(columns, changes):
    properties = {name: _JSON_SCHEMA[type_] for name, type_ in columns.items()}
    schema = {"type": "SCHEMA", "stream": "items", "key_properties": [], "schema": {"properties": properties}}
    return [schema, *({"type": "RECORD", "stream": "items", "record": new} for _, new, _ in changes)]

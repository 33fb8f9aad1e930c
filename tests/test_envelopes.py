"""Other tools' change feeds, loaded directly and through capture."""

import base64
import json
import random
import subprocess
from decimal import Decimal

import pytest

from tests.toolkit import eventually, ndjson, parse, public_file


@pytest.fixture(params=["load", "capture"])
def send(request, rtdw):
    """Loads messages, or a file, in one of the two ways."""
    sent = []

    def send(format_, feed, flags="", status=0):
        if isinstance(feed, list):
            sent.append(rtdw.folder / f"feed{len(sent)}.json")
            sent[-1].write_text(ndjson(feed))
            feed = sent[-1]
        rest = " | rtdw-load" if request.param == "capture" else ""
        return rtdw.shell(f"rtdw-{request.param} {feed} --format {format_} {flags}{rest}", status=status)

    return send


def load(rtdw, format_, messages, *flags, status=0):
    return rtdw.load(messages, "--format", format_, *flags, status=status)


def event(op, after=None, before=None, table="t", fields=None, **source):
    payload = {
        "before": before,
        "after": after,
        "source": {"table": table, "ts_ms": 1000, **source},
        "op": op,
    }
    if fields is None:
        return payload
    images = [{"type": "struct", "field": name, "fields": fields} for name in ("before", "after")]
    return {"schema": {"type": "struct", "fields": images}, "payload": payload}


def field(name, type_, logical="", **parameters):
    return {"field": name, "type": type_, "name": logical, "parameters": parameters}


def test_debezium_logical_types(rtdw, send):
    time = "io.debezium.time."
    price = field("price", "bytes", "org.apache.kafka.connect.data.Decimal", scale="4")
    cases = [
        (field("id", "int32"), 1, "1"),
        (price, "CSo=", "0.2346"),
        (price | {"field": "debt"}, base64.b64encode((-5).to_bytes(1, signed=True)).decode(), "-0.0005"),
        (field("ms", "int64", time + "Timestamp"), 1000000, "1970-01-01 00:16:40"),
        (field("us", "int64", time + "MicroTimestamp"), 1000000, "1970-01-01 00:00:01"),
        (field("ns", "int64", time + "NanoTimestamp"), 1000000001, "1970-01-01 00:00:01.000000001"),
        (field("never", "int64", time + "MicroTimestamp"), 9223372036825200000, "infinity"),
        (field("day", "int32", time + "Date"), -1, "1969-12-31"),
        (field("clock", "int32", time + "Time"), 3_600_001, "01:00:00.001"),
        (field("zoned", "string", time + "ZonedTimestamp"), "2027-01-01T01:00:00+01:00",
            "2027-01-01 00:00:00+00"),
        (field("any", "struct", "io.debezium.data.VariableScaleDecimal"), {"scale": 2, "value": "CSo="},
            "23.46" + "0" * 16),
        (field("doc", "string", "io.debezium.data.Json"), '{"a":"é\\n"}', '{"a":"é\\n"}'),
        (field("bin", "bytes"), "YWI=", "ab"),
        (field("big", "int64"), 2**63 - 1, str(2**63 - 1)),
        (field("_op", "string"), 'a"b', 'a"b'),
    ]  # fmt: skip
    fields, row = [each for each, _, _ in cases], {each["field"]: value for each, value, _ in cases}
    empty = dict.fromkeys(row) | {"id": 2}
    feed = [
        event("c", empty | {"id": 1}, fields=fields),
        "null",
        event("u", row, empty | {"id": 1}, fields=fields),
    ]
    send("debezium", [*feed, event("c", empty, fields=fields)], "--key id")
    assert rtdw.rows("SELECT columns(*)::VARCHAR FROM (FROM t ORDER BY id)") == [
        tuple(text for _, _, text in cases),
        ("2", *[None] * (len(cases) - 1)),
    ]


def test_debezium_changes(rtdw, send):
    feed = [
        *(event("r", {"id": id_, "body": "long", "n": 0, "tags": [id_]}) for id_ in (1, 2, 3)),
        event("u", {"id": 1, "body": "__debezium_unavailable_value", "n": 1, "tags": []}),
        event("d", before={"id": 2}),
        "null",
        {"schema": None, "payload": None},
        {"ts_ms": 5},
        *(event(op, {"id": 4}, {"id": 4}) for op in "cud"),  # all with one time stamp
        event("c", {"id": 1}, table="u"),
        event("t", table="u"),
        event("c", {"id": 2}, table="u"),
    ]
    send("debezium", feed, "--key id")
    assert rtdw.rows("FROM t ORDER BY id; FROM u; SELECT DISTINCT epoch_ms(_valid_from) FROM history.t") == [
        (1, "long", 1, []),
        (3, "long", 0, [3]),
        (2,),
        (1000,),
    ]


def test_what_does_not_fit_is_kept_with_its_line_number(rtdw, send):
    feed = [
        event("c", {"id": 1, "n": 1}, db="a"),
        event("c", {"id": 2, "n": "many"}, db="a"),
        "not json",
        {"id": 3},
        event("c", {"id": 1, "n": 5}, db="b"),
        event("c", {"id": 6}, db="a", ts_ms=10**400),
    ]
    send("debezium", feed, status=65)
    found = dict(rtdw.rows("SELECT split_part(place, ':', -1)::INT, reason FROM rejects"))
    causes = {2: '"many"', 3: "JSON", 4: "not a Debezium event", 5: "both a and b", 6: "malformed"}
    assert found.keys() == causes.keys() and all(causes[line] in found[line] for line in found)
    assert rtdw.rows("FROM t; SELECT line->>'_ts' FROM rejects WHERE place LIKE '%:2'") == [
        (1, 1),
        ("1970-01-01T00:00:01Z",),
    ]


@pytest.mark.parametrize("variant", ["data", "postgres-data"])
@pytest.mark.parametrize("schema", ["include", "exclude"])
def test_flink_debezium(rtdw, variant, schema):
    path = public_file(f"debezium/flink-debezium-{variant}-schema-{schema}.txt")
    rtdw.run("load", path, "--format", "debezium", "--key", "id")
    weights = "SELECT name, sum(weight)::DECIMAL(9,3)::VARCHAR FROM products GROUP BY 1"
    *found, (ids,) = rtdw.rows(f"{weights}; SELECT list(id ORDER BY id) FROM products")
    assert ids == list(range(101, 111))
    assert dict(found).items() >= {"hammer": "2.625", "jacket": "0.600", "scooter": "3.140"}.items()


@pytest.mark.parametrize("send", ["capture"], indirect=True)
def test_a_delete_that_names_no_row(rtdw, send):
    path = public_file("debezium/flink-debezium-postgres-data-replica-identity.txt")
    assert "replica identity" in send("debezium", path, "--key id", status=65).stderr
    assert rtdw.value("SELECT description FROM products WHERE id = 106") == "18oz carpenter hammer"


def test_other_public_debezium_files(rtdw):
    load_file = "rtdw-load --format debezium"
    rtdw.shell(f"""set -e
        {load_file} {public_file("debezium/memiiso-schema-change-event.json")}
        {load_file} {public_file("debezium/paimon-alltypes.txt")} --skip 18
        {load_file} {public_file("debezium/risingwave-customers.txt")} --key id""")
    assert rtdw.rows(
        """SHOW TABLES; SELECT _numeric, _fixed, _datetime6::VARCHAR FROM all_types_table;
        SELECT list(id ORDER BY id), any_value(first_name) FILTER (id = 1004) FROM customers"""
    ) == [
        ("all_types_table",),
        ("customers",),
        (Decimal("12345.110"), Decimal("123456789876543212345678987654321.11"), "2023-03-23 14:30:05.123456"),
        (list(range(1001, 1006)), "Anne1"),
    ]


@pytest.mark.parametrize(
    ("name", "table", "flags"),
    [
        ("maxwell/flink-kafka-maxwell-data.txt", "product", "--key id"),
        ("maxwell/flink-kafka-maxwell-data.txt", "product", ""),
        ("canal/flink-kafka-canal-data.txt", "products2", ""),
        ("canal/flink-canal-data-filter-table.txt", "product", "--tables product"),
    ],
)
def test_flink_maxwell_and_canal(rtdw, name, table, flags):
    rtdw.shell(f"rtdw-capture - --format {name.split('/')[0]} {flags} < {public_file(name)} | rtdw-load")
    weights = dict(rtdw.rows(f"SELECT id, weight FROM {table}"))
    assert sorted(weights) == [101, *range(104, 111)] and weights[101] == Decimal("5.17")


def test_canal_types_and_a_changed_key(rtdw):
    types = {"id": "bigint(20) unsigned", "price": "decimal(6,2)", "bin": "blob", "at": "datetime(3)"}
    row = {"id": str(2**64 - 1), "price": "1.50", "bin": "\xff\0", "at": "2027-01-02 03:04:05.678"}
    message = {"table": "t", "pkNames": ["id"], "mysqlType": types}
    insert = message | {"type": "INSERT", "data": [row | {"id": "1"}]}
    stale = message | {"type": "INSERT", "data": [row | {"id": "9"}]}
    truncate = {"table": "t", "type": "TRUNCATE", "isDdl": True}
    load(
        rtdw,
        "canal",
        [stale, truncate, insert, message | {"type": "UPDATE", "data": [row], "old": [{"id": "1"}]}],
    )
    assert rtdw.rows("SELECT columns(*)::VARCHAR FROM t") == [(row["id"], "1.50", r"\xFF\x00", row["at"])]


def test_public_wal2json_events(rtdw):
    """The changes of all the files, counted from their own JSON."""
    kinds = {"I": "insert", "U": "update", "D": "delete", "T": "truncate"}
    feed = [
        line
        for path in sorted(public_file("wal2json").glob("*.ndjson"))
        for line in path.read_text().splitlines()
    ]
    expected = [
        kind
        for message in map(json.loads, feed)
        for kind in [each["kind"] for each in message.get("change", [])] or [kinds.get(message.get("action"))]
        if kind in kinds.values()
    ]
    lines = parse(rtdw.run("capture", "-", "--format", "wal2json", stdin=ndjson(feed)).stdout)
    assert expected and [line["_op"] for line in lines if line["_op"] in kinds.values()] == expected


def change(action, new=None, old=None):
    types = {"id": "integer", "body": "text", "price": "numeric(5,3)", "bin": "bytea"}
    images = {"columns": new or {}, "identity": old or {}}
    return {"action": action, "schema": "public", "table": "t"} | {
        image: [{"name": name, "type": types[name], "value": value} for name, value in row.items()]
        for image, row in images.items()
    }


def test_wal2json_finds_the_key_and_keeps_what_was_not_sent(rtdw, send):
    row = {"id": 1, "body": "long", "price": 1.5, "bin": "6162"}
    feed = [change("I", row), change("I", row | {"id": 2}), change("D", old={"id": 2})]
    send("wal2json", feed)
    send("wal2json", [change("U", {"id": 3, "price": 2.5}, {"id": 1})])
    assert rtdw.rows("SELECT columns(*)::VARCHAR FROM t") == [("3", "long", "2.500", "ab")]


def test_wal2json_does_not_take_a_null_column_for_a_sign_of_a_key(rtdw):
    rows = [{"id": 1, "body": body} for body in ("a", "b", None)]
    load(rtdw, "wal2json", [*(change("I", row) for row in rows), change("D", old={"id": 1})])
    assert rtdw.rows("FROM t ORDER BY body") == [(1, "a"), (1, "b")]


def test_wal2json_finds_the_key_beside_a_row_of_nulls(rtdw):
    rows = [{"id": 1, "body": "a"}, {"id": 2, "body": None}]
    load(rtdw, "wal2json", [*(change("I", row) for row in rows), change("D", old={"id": 1})])
    assert rtdw.rows("FROM t") == [(2, None)]


def transaction(format_, first):
    """Two inserts, the first of which looks like a transaction's edge."""
    rows = [
        {"id": first, "body": "END" if format_ == "debezium" else "C"},
        {"id": first + 1, "body": "BEGIN"},
    ]
    if format_ == "maxwell":
        start = {"table": "t", "type": "insert", "xid": first}
        return [start | {"data": rows[0] | {"commit": True}}, start | {"commit": True, "data": rows[1]}]
    if format_ == "wal2json":
        return [{"action": "B"}, *(change("I", row) for row in rows), {"action": "C"}]
    return [{"status": "BEGIN"}, *(event("c", row) for row in rows), {"status": "END"}]


@pytest.mark.parametrize("format_", ["debezium", "maxwell", "wal2json"])
def test_a_pipe_that_ends_inside_a_transaction(rtdw, format_):
    feed = [*transaction(format_, 1), *transaction(format_, 3)[:-1]]
    assert "inside this transaction" in load(rtdw, format_, feed, status=65).stderr
    assert rtdw.rows("SELECT id FROM t ORDER BY 1") == [(1,), (2,)]


def test_a_followed_file_waits_for_a_transaction_to_end(rtdw):
    def ids():
        return parse(rtdw.run("query", "SELECT id FROM t ORDER BY 1", status=None).stdout)

    path, second = rtdw.folder / "feed.json", transaction("maxwell", 3)
    path.write_text(ndjson([*transaction("maxwell", 1), second[0]]))
    rtdw.start(f"rtdw-capture {path} --format maxwell -f | rtdw-load", stdout=subprocess.DEVNULL)
    assert len(eventually(ids)) == 2
    with path.open("a") as file:
        file.write(ndjson(second[1:]))
    eventually(lambda: ids() == [{"id": id_} for id_ in (1, 2, 3, 4)])


def singer(version, *ids, activate=True):
    properties = {"id": {"type": "integer"}, "price": {"type": ["null", "number"], "multipleOf": 0.01}}
    schema = {"type": "SCHEMA", "stream": "t", "key_properties": ["id"], "schema": {"properties": properties}}
    records = [
        {"type": "RECORD", "stream": "t", "version": version, "record": {"id": id_, "price": 1.5}}
        for id_ in ids
    ]
    return [schema, *records, *[{"type": "ACTIVATE_VERSION", "stream": "t", "version": version}] * activate]


def test_singer_versions(rtdw, send):
    send("singer", singer(1, 1, 2, 3))
    send("singer", singer(2, 1, activate=False))
    assert rtdw.value("SELECT count(*) FROM t") == 3
    send("singer", singer(2, 2))
    assert rtdw.rows("SELECT id, price::VARCHAR FROM t ORDER BY 1") == [(1, "1.50"), (2, "1.50")]
    # An incremental tap activates the same version on each run, and a log-based one marks its deletes.
    deleted = {
        "type": "RECORD",
        "stream": "t",
        "record": {"id": 1, "_sdc_deleted_at": "2027-01-01T00:00:00Z"},
    }
    send("singer", [*singer(2), *singer(2, 4, activate=False), deleted])
    assert rtdw.rows("SELECT id FROM t ORDER BY 1") == [(2,), (4,)]


def test_public_singer_files(rtdw):
    *files, emptying = sorted(public_file("singer").glob("*.singer"))
    rtdw.run("load", "--format", "singer", *files)
    count = "SELECT count(*) FROM test_activate_version_deletes_data_properly"
    assert rtdw.rows(
        f"""{count}; FROM test_duplicate_records ORDER BY id; SELECT max(id) FROM test_large_int;
        SELECT a1, a4, a5, a6 FROM test_schema_updates WHERE id = 5; SELECT count(*) FROM continents"""
    ) == [(7,), (1, 100), (2, 20), (99999999999999999,), (105, {"id": 3, "value": 33}, ["apple"], 985), (7,)]
    rtdw.run("load", "--format", "singer", emptying)
    assert rtdw.value(count) == 0


@pytest.mark.parametrize("send", ["load"], indirect=True)
def test_a_feed_of_many_blocks_equals_its_replay(rtdw, send):
    chance, feed, expected = random.Random(5), [], {"t": {}, "u": {}}
    for number in range(12_000):
        table, id_ = chance.choice("tu"), chance.randrange(500)
        rows, row = expected[table], {"id": id_, "n": number, "note": "x" * 600}
        if id_ in rows and chance.random() < 0.3:
            feed += [event("d", before=rows.pop(id_), table=table), "null"]
        else:
            feed.append(event("u" if id_ in rows else "c", row, rows.get(id_), table))
            rows[id_] = row
    send("debezium", [*feed, event("c", {"id": 1, "n": "bad"})], "--key id", status=65)
    assert rtdw.query("FROM t ORDER BY id; FROM u ORDER BY id") == [
        row for rows in expected.values() for _, row in sorted(rows.items())
    ]
    assert rtdw.value("SELECT place FROM rejects").endswith(f":{len(feed) + 1}")

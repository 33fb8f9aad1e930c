"""rtdw-transform on a stream: changes, masking, control lines and bad lines."""

import base64
import hashlib
import hmac
import json
import subprocess

import pytest

from tests.toolkit import ndjson, parse

OPEN = {"_op": "open", "_source": "shop", "_after": None}
COMMIT = {"_op": "commit", "_source": "shop", "_pos": "1"}
SCHEMA = {
    "_op": "schema",
    "_table": "people",
    "key": ["id"],
    "columns": {"id": "bigint", "city": "varchar", "email": "varchar", "age": "varchar"},
}
EMAIL = "someone@example.com"
OSLO = "select * from people where city = 'Oslo'"


def change(op, id_=1, **fields):
    return {"_table": "people", "_op": op, "id": id_, **fields}


def transform(rtdw, sql, lines, *flags, status=0):
    return parse(rtdw.run("transform", sql, *flags, stdin=ndjson(lines), status=status).stdout)


def test_a_row_that_leaves_the_filter_is_deleted_and_a_key_only_delete_passes(rtdw):
    lines = [
        change("insert", city="Oslo"),
        change("update", city="Rome", email=EMAIL),
        change("delete", 2),
        change("update", 4, city="Rome", _before={"id": 3}),
    ]
    deletes = [change("delete", id_) for id_ in (1, 2, 3, 4)]
    assert transform(rtdw, OSLO, [SCHEMA, *lines]) == [SCHEMA, lines[0], *deletes]
    assert transform(rtdw, OSLO, lines, "--key", "id") == [lines[0], *deletes]


def test_changes_are_right_when_only_the_loader_knows_the_key(rtdw):
    lines = [change("insert", id_, city="Oslo") for id_ in (1, 2, 3)]
    lines += [change("update", 1, city="Rome"), change("delete", 2)]
    rtdw.shell(f'rtdw-transform "{OSLO}" | rtdw-load --key id', ndjson(lines))
    assert rtdw.rows("from people") == [(3, "Oslo")]


def test_a_snapshot_sends_nothing_of_the_rows_that_it_leaves_out(rtdw):
    truncate = {"_op": "truncate", "_table": "people"}
    lines = [OPEN, SCHEMA, truncate, change("insert", city="Rome"), COMMIT]
    later = change("insert", 2, city="Rome")
    assert transform(rtdw, OSLO, [*lines, later]) == [OPEN, SCHEMA, truncate, COMMIT, change("delete", 2)]


@pytest.mark.parametrize(
    "columns", ["* replace (md5(email) as email, age::int as age)", "id, age::int as age"]
)
def test_a_hidden_value_is_nowhere_downstream(rtdw, columns):
    upstream = base64.b64encode(json.dumps({"id": 9, "email": EMAIL}).encode()).decode()
    lines = [
        OPEN | {"_files": True},
        SCHEMA,
        change("insert", email=EMAIL, age="30"),
        change("update", email=EMAIL, age="31", _before={"id": 1, "email": EMAIL, "age": "30"}),
        change("update", 2, email=EMAIL, age=EMAIL, _before={"id": 2, "email": EMAIL}),
        change("delete", 3, email=EMAIL),
        change("upsert", 4, email=EMAIL),
        change("insert", None, email=EMAIL),
        f'{{"_table":"people","_op":"insert","email":"{EMAIL}",',
        f'{{"email":"{EMAIL}"',
        {"_op": "reject", "_table": "people", "place": "a:1", "line": upstream, "replayable": True}
        | {"reason": f'"email" is a number, but this row has "{EMAIL}"'},
        COMMIT,
    ]
    line = f"rtdw-transform 'select {columns} from people' | tee out.ndjson | rtdw-load"
    result = rtdw.shell(line, ndjson(lines), status=65)
    output = (rtdw.folder / "out.ndjson").read_text()
    rejects = rtdw.query("select place, reason, line, replayable from rejects order by place")
    assert EMAIL not in output + result.stderr + str(rejects)
    assert [each["place"] for each in rejects] == [
        "a:1",
        "stdin:10",
        "stdin:5",
        "stdin:7",
        "stdin:8",
        "stdin:9",
    ]
    assert json.loads(rejects[2]["line"]) == change("update", 2, _before={"id": 2})
    assert not any(each["replayable"] for each in rejects)
    assert parse(output)[1]["columns"]["age"] == "integer"
    assert rtdw.rows("select id, age from people") == [(1, 31)]


@pytest.mark.parametrize("key", ["short", "long" * 30])
def test_mask_is_hmac_sha256(rtdw, key):
    sql, rows = "select mask(v) as v from stdin", [{"v": "é\\x41"}, {"v": None}]
    expected = [{"v": hmac.new(key.encode(), "é\\x41".encode(), hashlib.sha256).hexdigest()}, {"v": None}]
    (rtdw.folder / "key").write_text(key + "\n")
    assert transform(rtdw, sql, rows, "--mask-key-file", "key") == expected
    rtdw.env["RTDW_MASK_KEY"] = key
    assert transform(rtdw, sql, rows) == expected


def test_unchanged_columns(rtdw):
    update = change("update", city="Oslo", _unchanged=["email"])
    with_before = update | {"_before": {"id": 1, "city": "Rome", "email": "x"}}
    sql = "select id, city, upper(email) as loud, email as address from people"
    _, first, second = transform(rtdw, sql, [SCHEMA, update, with_before])
    assert first == change("update", city="Oslo", _unchanged=["loud", "address"])
    assert second["loud"] == "X" and "_unchanged" not in second


@pytest.mark.parametrize(
    "sql", ["select id, email || city as e from people", "from people where email > 'a'"]
)
def test_a_rule_that_needs_an_unchanged_column_stops_the_load_with_the_remedy(rtdw, sql):
    lines = [OPEN, SCHEMA, change("insert", city="Oslo", email="x"), COMMIT]
    lines += [change("update", city="Rome", _unchanged=["email"]), COMMIT | {"_pos": "2"}]
    result = rtdw.shell(f'rtdw-transform "{sql}" | rtdw-load', ndjson(lines), status=65)
    assert "REPLICA IDENTITY FULL" in result.stderr
    assert "Oslo" in str(rtdw.rows("from people"))


def test_control_lines_and_other_tables_pass_at_once_and_byte_for_byte(rtdw):
    process = rtdw.start(f'rtdw-transform "{OSLO}"', stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    for line in (
        '{"_op":"open", "_source":"shop","_after":null,"_token":"t","_warehouse":"/w","_new":1}',
        '{"_op":"schema","_table":"other","columns":{"n":"DOUBLE"}}',
        '{"n": 1.10, "_table": "other", "big": 123456789012345678901234567890123456789012}',
        '{"_table":"other","_op":"insert","n":"not a number"}',
        '{"_table":"people","_op":"insert","id":1,"city":"Oslo"}',
        '{"_op":"commit","_source":"shop","_pos":"1","_state":{"a":[1.0]}}',
    ):
        process.stdin.write(f"{line}\n".encode())
        assert process.stdout.readline().decode() == f"{line}\n"
    process.stdin.close()
    assert process.wait() == 0


def test_a_stream_that_is_cut_in_mid_line_is_to_be_tried_again(rtdw):
    cut = (
        ndjson([OPEN, SCHEMA, change("insert", city="Oslo"), COMMIT])
        + '{"_table":"people","_op":"insert","em'
    )
    rtdw.shell(f'rtdw-transform "{OSLO}" | rtdw-load', cut, status=75)
    assert rtdw.value("select count(*) from people") == 1


def test_renaming_and_splitting_rewrite_schemas_and_truncates(rtdw):
    sql = """create view "names; all" as select id as person, email from people;
        insert into places select id, city from people
        -- name: sales
        from orders"""
    orders = {"_op": "schema", "_table": "orders", "key": [], "columns": {"by": "bigint"}}
    lines = [
        SCHEMA,
        {"_op": "truncate", "_table": "people"},
        orders | {"references": [{"columns": ["by"], "table": "people"}]},
    ]
    names, places, *truncates, sales = transform(rtdw, sql, lines)
    assert (names["_table"], names["key"], list(names["columns"])) == (
        "names; all",
        ["person"],
        ["person", "email"],
    )
    assert (places["_table"], places["key"]) == ("places", ["id"])
    assert [each["_table"] for each in truncates] == ["names; all", "places"]
    assert (sales["_table"], sales["references"][0]["table"]) == ("sales", "names; all")


def test_declared_types_survive_being_computed(rtdw):
    values = {
        "hugeint": "170141183460469231731687303715884105727",
        "bigint": "9007199254740993",
        "decimal(38,10)": "0.0000000001",
        "double": "NaN",
        "blob": "AP8=",
        "uuid": "0b9c2f6e-5d1a-4c3b-8e7f-2a6d4c8b1e90",
        "date": "infinity",
        "timestamptz": "2027-01-02T09:00:00.000001Z",
        "time": "09:00:00",
        "interval": "1 day 02:00:00",
        "json": '{"a":1.10}',
        "decimal(4,2)[]": "[1.10,null]",
        "STRUCT(a VARCHAR)": '{"a":"x\\"y"}',
    }
    names = [f"c{place}" for place in range(len(values))]
    lines = [
        {"_op": "schema", "_table": "t", "columns": dict(zip(names, values, strict=True))},
        {"_table": "t", **dict(zip(names, values.values(), strict=True))},
        {"_table": "t"},
    ]
    computed = ", ".join(f"coalesce({name}, {name}) as {name}" for name in names)
    rtdw.shell(
        f"rtdw-transform 'from t; create view u as select {computed} from t' | rtdw-load", ndjson(lines)
    )
    sent, derived = (rtdw.query(f"from {table} order by c0; describe {table}") for table in "tu")
    assert derived == sent
    assert sent[0]["c1"] == 9007199254740993


def test_a_bag_cannot_find_a_row_that_was_computed_by_chance(rtdw):
    lines = [SCHEMA | {"key": []}, change("insert"), change("delete")]
    *_, reject = transform(rtdw, "select id, now() as seen from people", lines, status=65)
    assert "clock" in reject["reason"]


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("select city from people", "id is the key of people"),
        ("select id, geomean(id) from people", "needs other rows"),
        ("select id % 2 as id from people", "id is the key of people"),
        ("select id, n from people, range(2) r(n)", "became several"),
        ("select * exclude (mail) from people", "people has no column mail"),
        ("select *, md5(email) as email from people", "REPLACE"),
        ("select id, city + 1 as n from people", "No function matches"),
        ("create view other as from people", "a table other of its own"),
    ],
)
def test_refusals_that_depend_on_the_table(rtdw, sql, reason):
    lines = [OPEN, SCHEMA, change("insert", email=EMAIL), {"_table": "other"}, COMMIT]
    result = rtdw.run("transform", sql, stdin=ndjson(lines), status=2)
    assert reason in result.stderr
    assert EMAIL not in result.stdout and "commit" not in result.stdout

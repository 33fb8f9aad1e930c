"""rtdw-transform on plain NDJSON, its lookups, and the rules that it refuses."""

import json
import subprocess
from decimal import Decimal

import duckdb
import pytest

from rtdw_cli.errors import UsageError
from rtdw_cli.flow.transform.rules import parse_rules
from tests.toolkit import ndjson, parse

PADDING = [{"id": n, "note": "x" * 80} for n in range(50_000)]  # more than one block


def transform(rtdw, sql, lines, *flags, status=0):
    return parse(rtdw.run("transform", sql, *flags, stdin=ndjson(lines), status=status).stdout)


def test_rows_come_out_as_they_came_with_new_columns_as_ordinary_json(rtdw):
    sent = (
        '\ufeff{"n":19.90, "at":"2027-01-02T10:00:00+01:00","v":{"a":[]}}\r\n\n{ }\n{"n":1,"v":"x"}\n{"n":0}'
    )
    sql = "select *, 1.50 as d, [n] as l, {'a': true} as s from stdin where n is distinct from 0"
    assert rtdw.run("transform", sql, stdin=sent).stdout.splitlines() == [
        '{"n":19.90, "at":"2027-01-02T10:00:00+01:00","v":{"a":[]},"d":1.50,"l":[19.9],"s":{"a":true}}',
        '{"d":1.50,"l":[null],"s":{"a":true}}',
        '{"n":1,"v":"x","d":1.50,"l":[1.0],"s":{"a":true}}',
    ]
    assert not rtdw.shell('rtdw-transform "from stdin"').stdout
    assert not rtdw.warehouse.exists()


def test_columns_that_are_only_passed_on_may_hold_anything(rtdw):
    values = [1, "0042", {"a": [1, "b"]}, None, 10**45, Decimal("0.12345678901234567890123"), 'a"\n\u0001é']
    spelled = [str(each) if isinstance(each, Decimal) else json.dumps(each) for each in values]
    lines = [f'{{"Id":1,"id":2,"a\\"b":{each},"drop":0}}' for each in spelled]
    expected = [{"Id": 1, "id": 2, "v": each} for each in values]
    assert transform(rtdw, 'select * exclude (drop) rename ("a""b" as v) from stdin', lines) == expected


def test_the_rest_of_duckdbs_select(rtdw):
    sql = """select s.user.name, columns('^[ab]$') + 1, to_json(s) ->> 'a' as whole, a + b as total,
        list_transform([1], lambda total: total + 1) as l, strptime(day, '%d/%m/%Y')::date as day,
        hour(seen) as hour, count from stdin s, unnest(tags::int[]) t(count) where total = 3"""
    row = {
        "user": {"name": "x"},
        "a": 1,
        "b": 2,
        "day": "02/01/2027",
        "seen": "2027-01-02T09:00:00Z",
        "tags": [7],
    }
    assert transform(rtdw, sql, [row, row | {"a": 5}], "--tz", "Europe/Oslo") == [
        {
            "name": "x",
            "a": 2,
            "b": 3,
            "whole": "1",
            "total": 3,
            "l": [2],
            "day": "2027-01-02",
            "hour": 10,
            "count": 7,
        }
    ]


def test_a_column_first_seen_late_is_null_until_then(rtdw):
    sql = "select id, upper(code) as code, extra.a, price * 2 as price from stdin where id >= 49999"
    assert transform(
        rtdw, sql, [*PADDING, {"id": 50_000, "code": "x", "extra": {"a": 1}, "price": 1.25}]
    ) == [
        {"id": 49_999, "code": None, "a": None, "price": None},
        {"id": 50_000, "code": "X", "a": 1, "price": Decimal("2.5")},
    ]


def test_what_comes_after_many_plain_rows_is_not_overlooked(rtdw):
    late = [
        {"id": -1, "note": "a", "new": [1]},
        {"_op": "update", "id": -2, "note": "b", "_before": {"id": -1, "note": "a", "new": [1]}},
        {"id": -3, "_ts": "2027-01-02T09:00:00Z"},
    ]
    lines = [*PADDING * 5, *late]
    first, update, _ = transform(rtdw, "select *, -id as n from stdin where id < 0", lines)
    assert (first, update["_before"]) == (late[0] | {"n": 1}, late[0] | {"n": 1})
    assert transform(rtdw, "select -id as n from stdin where id < 0", lines) == [
        {"n": 1},
        {"_op": "update", "n": 2, "_before": {"n": 1}},
        {"_ts": "2027-01-02T09:00:00Z", "n": 3},
    ]


def test_a_column_of_nothing_but_nulls_suits_any_function(rtdw):
    sql = "select hour(a) h, round(b) + year(c) n, a + interval 1 day d from stdin where day(e) is null"
    assert transform(rtdw, sql, [dict.fromkeys("abce")]) == [dict.fromkeys("hnd")]


def test_a_column_that_never_comes_is_an_error_unless_declared(rtdw):
    rows = ndjson([{"id": 1, "email": "x"}])
    slip = rtdw.run("transform", "select * exclude (emial) from stdin", stdin=rows, status=2)
    assert "Did you mean email?" in slip.stderr and not slip.stdout
    assert "column code" in rtdw.run("transform", "select code from stdin", stdin=rows, status=2).stderr
    assert transform(rtdw, "select code from stdin", [{"id": 1}], "--type", "code=text") == [{"code": None}]


def test_rows_with_no_table_never_slip_past_the_rules(rtdw):
    result = rtdw.run("transform", "select id from people", stdin='{"id":1,"pin":2}', status=2)
    assert "--table people" in result.stderr and not result.stdout
    rows = transform(rtdw, "select id from people", [{"id": 1, "pin": 2}], "--table", "people")
    assert rows == [{"_table": "people", "id": 1}]
    slip = rtdw.run("transform", "select id from peeple", stdin='{"_table":"people","id":1}', status=2)
    assert "Did you mean people?" in slip.stderr


@pytest.mark.parametrize("value", ["n::int", "n::int + (select 0)", "if(n = 'x', error('no'), n::int)"])
def test_rows_that_fail_are_reported_and_the_rest_pass(rtdw, value):
    rows = [{"n": "x" if number % 40 == 7 else str(number)} for number in range(100)]
    result = rtdw.run(
        "transform", f"select *, {value} as i from stdin", stdin=ndjson([*rows, "[1]"]), status=65
    )
    assert parse(result.stdout) == [row | {"i": int(row["n"])} for row in rows if row["n"] != "x"]
    assert [line.split(":")[2] for line in result.stderr.splitlines() if "stdin:" in line] == [
        "8",
        "48",
        "88",
        "101",
    ]
    assert result.stderr.count('{"n": "x"}') == 3


def test_the_loader_can_keep_bad_lines_of_bare_input(rtdw):
    line = "rtdw-transform --keep-rejects 'select *, 6 // n as q from stdin' | rtdw-load --table t"
    rtdw.shell(line, ndjson([{"n": 2}, {"n": 0}, {"n": "two"}]), status=65)
    assert rtdw.rows("from t") == [(2, 3)]
    assert rtdw.rows("select line from rejects order by place") == [('{"n": 0}',), ('{"n": "two"}',)]


def test_head_ends_it_quietly(rtdw):
    result = rtdw.shell(
        "rtdw-transform 'select id, note from stdin' < /dev/stdin | head -n 1", ndjson(PADDING)
    )
    assert (parse(result.stdout), result.stderr) == (PADDING[:1], "")


def test_lookups_of_each_format(rtdw):
    (rtdw.folder / "a.csv").write_bytes(
        b'\xef\xbb\xbfid;zip;land;rate\r\n1;00501;NO;0.25\r\n2;10001;"NO";\r\n'
    )
    (rtdw.folder / "b[1].ndjson").write_text('{"id":1,"tags":["x"]}\n')
    duckdb.execute(f"copy (select 1 as id, 1.10 as price) to '{rtdw.folder}/c.parquet'")
    sql = "from stdin join a using (id) left join B using (id) left join 'c.parquet' using (id)"
    assert transform(
        rtdw, sql, [{"id": 1}, {"id": 3}], "--lookup", "a=a.csv", "--lookup", "b=b[1].ndjson"
    ) == [
        {
            "id": 1,
            "zip": "00501",
            "land": "NO",
            "rate": Decimal("0.25"),
            "tags": ["x"],
            "price": Decimal("1.10"),
        }
    ]


def test_a_lookup_without_the_column_shows_its_header(rtdw):
    (rtdw.folder / "a.csv").write_text("code,name\n")
    result = rtdw.run("transform", "from stdin join 'a.csv' using (id)", stdin='{"id":1}', status=2)
    assert "The columns of a.csv: code, name" in result.stderr


def test_lookups_are_read_again_when_they_change(rtdw):
    def ask():
        process.stdin.write(b'{"id":1}\n')
        return json.loads(process.stdout.readline())

    (rtdw.folder / "codes.csv").write_text("id,code\n1,old\n")
    rtdw.load([{"id": 1, "rate": 1}], "--table", "ref.rates", "--key", "id")
    line = (
        "rtdw-transform --lookup codes=codes.csv 'from stdin join codes using (id) join ref.rates using (id)'"
    )
    process = rtdw.start(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert ask() == {"id": 1, "code": "old", "rate": 1}
    (rtdw.folder / "codes.csv").write_text("id,code\n1,new\n")
    assert ask() == {"id": 1, "code": "new", "rate": 1}
    rtdw.load([{"id": 1, "rate": 2.5}], "--table", "ref.rates")
    assert ask() == {"id": 1, "code": "new", "rate": 2.5}


def test_a_lookup_that_the_same_stream_writes_is_refused_unless_allowed(rtdw):
    rtdw.load([{"id": 1, "rate": 1}], "--table", "rates")
    sql, lines = (
        "from orders join rates using (id)",
        [{"_table": "rates", "id": 2}, {"_table": "orders", "id": 1}],
    )
    assert "--allow-stale" in rtdw.run("transform", sql, stdin=ndjson(lines), status=2).stderr
    assert transform(rtdw, sql, lines, "--allow-stale") == [lines[0], lines[1] | {"rate": 1}]


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("from stdin join nowhere using (id)", "--lookup nowhere=FILE"),
        ("select mask(a) from t", "RTDW_MASK_KEY"),
    ],
)
def test_what_a_rule_needs_is_checked_before_any_input(rtdw, sql, reason):
    assert reason in rtdw.run("transform", sql, status=2).stderr


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("select count(*) from t", r"aggregate count\(\)"),
        ("select a from t group by all", "GROUP BY"),
        ("select a from t group by a", "GROUP BY"),
        ("select distinct a from t", "DISTINCT"),
        ("from t order by a", "ORDER BY"),
        ("from t limit 1", "LIMIT"),
        ("from t using sample 10%", "sample"),
        ("select row_number() over () from t", "window"),
        ("from t where a > (select avg(a) from t)", "t twice"),
        ("from t right join u using (a)", "RIGHT"),
        ("from t union all from u", "UNION"),
        ("from (from t)", "must begin with a table"),
        ("select 1", "must begin with a table"),
        ("select _op from t", "_op is part of the change"),
        ("from t; from T", "rules.sql:1 already writes"),
        ("select #1 from t", "no fixed order"),
        ("delete from t", "must be a SELECT"),
        ("from t;\n\nselect a b c from u", "rules.sql:3: syntax error"),
        ("-- nothing", "no rule"),
    ],
)
def test_what_cannot_be_done_row_by_row_is_refused(sql, reason):
    with duckdb.connect() as connection, pytest.raises(UsageError, match=reason):
        parse_rules(connection, [("rules.sql", sql)])


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("sep=;\r\nid;code\r\n\r\n1;x\r\n;\r\n", "x"),
        ("id,code\r1,x\r", "x"),
        ("id,code\n" + "".join(f"{n},{n}\n" for n in range(1, 2000)) + "0,00501\n", "1"),
        ("id,code\n", None),
    ],
    ids=["excel", "mac", "turns to text", "only a header"],
)
def test_a_lookup_is_read_as_the_loader_reads_it(rtdw, text, code):
    (rtdw.folder / "a.csv").write_bytes(text.encode())
    assert transform(rtdw, "from stdin left join 'a.csv' using (id)", [{"id": 1}]) == [
        {"id": 1, "code": code}
    ]


def test_a_lookup_with_a_bad_line_is_refused(rtdw):
    (rtdw.folder / "a.csv").write_text("id,code\n1,x\n2,y,z\n")
    result = rtdw.run("transform", "from stdin join 'a.csv' using (id)", stdin='{"id":1}', status=1)
    assert "a.csv:3" in result.stderr and not result.stdout

"""rtdw-agg, through the installed commands."""

import signal
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from rtdw_cli.commands.charts import Line, chart
from tests.toolkit import eventually, parse

BY_CITY = "select city, count(*) as n, sum(x) as total, max(x) as top from t group by city"


def put(rtdw, *rows):
    rtdw.load(rows, "--table", "t", "--key", "id")


def delete(id_):
    return {"_op": "delete", "id": id_}


def before_and_after_a_run(rtdw, sql):
    before = rtdw.rows(sql)
    assert rtdw.run("agg", "run").stdout == ""
    assert rtdw.rows(sql) == before
    return before


def test_an_hour_that_the_clock_repeats_is_two_buckets_in_a_day_of_25(rtdw):
    hours = [f"2022-11-{6 + hour // 24:02}T{hour % 24:02}:30:00Z" for hour in range(4, 31)]
    put(rtdw, *({"id": id_, "at": at} for id_, at in enumerate(hours)))
    rtdw.run(
        "agg", "add", "n", "select count(*) from t", "--time=at", "--grain=1d,1h", "--tz=America/Chicago"
    )
    assert rtdw.rows(
        "from agg.n_1h where hour(bucket) = 1 and day(bucket) = 6 order by 1", "--tz=America/Chicago"
    ) == [
        ("2022-11-06T01:00:00-05:00", False, 1),
        ("2022-11-06T01:00:00-06:00", False, 1),
    ]
    assert rtdw.rows("from agg.n_1d order by bucket") == [
        ("2022-11-05T05:00:00Z", False, 1),
        ("2022-11-06T05:00:00Z", False, 25),
        ("2022-11-07T06:00:00Z", False, 1),
    ]


def test_a_sum_of_nulls_is_null_and_an_empty_group_is_gone(rtdw):
    put(rtdw, {"id": 1, "city": "Oslo", "x": 8}, {"id": 2, "city": "Oslo", "x": None})
    rtdw.run("agg", "add", "a", BY_CITY)
    for change, expected in [
        (delete(1), [("Oslo", 1, None, None)]),
        (delete(2), []),
        ({"id": 3, "city": "Oslo", "x": 3}, [("Oslo", 1, 3, 3)]),
    ]:
        put(rtdw, change)
        assert before_and_after_a_run(rtdw, "from agg.a") == expected
    put(rtdw, {"id": 1, "city": "Rome", "x": 1}, {"_op": "truncate"}, {"id": 3, "city": "Bern", "x": 5})
    assert before_and_after_a_run(rtdw, "from agg.a") == [("Bern", 1, 5, 5)]


def test_extremes_nans_huge_floats_late_rows_and_moves(rtdw):
    def row(id_, day, x):
        return {"id": id_, "day": day, "x": x}

    schema = {"_op": "schema", "columns": {"x": "double", "day": "date"}}
    put(rtdw, schema, row(1, "2024-03-01", 0.1), row(2, "2024-03-01", 9), row(3, "2024-03-02", 2))
    rtdw.run("agg", "add", "a", "select sum(x), max(x) from t", "--time", "day", "--grain", "1d,1mo")
    put(rtdw, row(4, "2024-03-01", "NaN"), row(5, "2024-03-01", 1e17), row(6, "infinity", 1))
    rtdw.run("agg", "run")
    put(rtdw, delete(2), delete(4), delete(5), row(7, "2024-02-29", 4), row(3, "2024-04-30", 2))
    assert before_and_after_a_run(rtdw, "select * exclude (is_open) from agg.a_1mo order by 1") == [
        ("2024-02-01T00:00:00", 4, 4),
        ("2024-03-01T00:00:00", Decimal("0.1"), Decimal("0.1")),
        ("2024-04-01T00:00:00", 2, 2),
        ("infinity", 1, 1),
    ]


def test_a_run_writes_only_the_groups_that_changed_and_a_sweep_moves_them(rtdw):
    put(rtdw, *({"id": id_, "city": f"c{id_}", "x": 1, "note": "a"} for id_ in range(50)))
    rtdw.run("agg", "add", "a", BY_CITY)
    rtdw.run("sweep")
    put(rtdw, {"id": 7, "city": "c7", "x": 5, "note": "a"}, {"id": 8, "city": "c8", "x": 1, "note": "b"})
    assert parse(rtdw.run("agg", "list").stdout)[0]["behind"] == 2
    rtdw.shell("rtdw-agg run; rtdw-agg run")
    assert rtdw.rows('select city, total from realtime."agg.a"') == [("c7", 5)]
    [listed] = parse(rtdw.run("agg", "list").stdout)
    assert rtdw.rows('select count(*), rtdw_seq() from static."agg.a"') == [(50, listed["seq"])]
    assert (listed["tables"], listed["behind"], listed["sql"]) == (["agg.a"], 0, BY_CITY)


def test_following_keeps_up_and_then_rests(rtdw):
    put(rtdw, {"id": 1, "city": "Oslo", "x": 1})
    rtdw.run("agg", "add", "a", BY_CITY)
    follower = rtdw.start("exec rtdw-agg run -f --every 0")
    put(rtdw, {"id": 2, "city": "Oslo", "x": 2})
    eventually(lambda: parse(rtdw.run("agg", "list").stdout)[0]["behind"] == 0)
    assert rtdw.rows("select total, rtdw_seq() from agg.a") == [(3, 4)]
    assert rtdw.stop(follower, signal.SIGTERM) == 128 + signal.SIGTERM


def test_the_open_bucket_is_marked_and_earlier_months_are_cut_to_match(rtdw):
    times = [
        "01-01T00:00",
        "01-15T11:59",
        "01-15T12:01",
        "01-31T00:00",
        "02-15T03:00",
        "02-16T00:00",
        "03-15T09:00",
    ]
    rows = [{"id": id_, "at": f"2024-{at}:00Z", "x": 2**id_} for id_, at in enumerate(times)]
    put(rtdw, *rows[1:], {"id": 9, "at": datetime.now(UTC).replace(year=2096).isoformat(), "x": 0})
    rtdw.run("agg", "add", "a", "select sum(x) as x from t", "--time", "at", "--grain", "1d,1mo")
    rtdw.run("agg", "add", "b", "select sum(distinct x) as x from t", "--time", "at", "--grain", "1mo")
    put(rtdw, rows[0])
    assert rtdw.rows("select is_open, x from agg.a_1mo order by bucket") == [
        (False, 15),
        (False, 48),
        (False, 64),
        (True, 0),
    ]
    for name in "ab":
        shown = parse(rtdw.run("agg", "show", name, "--to-date", "--at", "2024-03-15T12:00:00Z").stdout)
        assert [(row["bucket"][:7], row["is_open"], row["x"]) for row in shown] == [
            ("2024-01", False, 3),
            ("2024-02", False, 16),
            ("2024-03", True, 64),
        ]
    drawn = rtdw.run("agg", "show", "a_1d", "--format", "chart", "--at", "2024-03-15").stdout
    assert drawn.startswith("x in agg.a_1d\n64 ┤") and "2024-03-15 (open)" in drawn


def test_a_chart_puts_values_where_they_belong():
    top, *_, bottom, _, times, legend = chart(
        [0, 1, 2], [Line("\x1bOslo", [0, None, 8])], "abc".__getitem__
    ).split("\n")
    assert top.startswith("8 ┤⠀") and top.endswith("⠈") and bottom.startswith("0 ┤⡀")
    assert times.split() == ["a", "c"] and legend.endswith("\\x1bOslo")


def test_an_input_that_changes_shape(rtdw):
    def declare(**columns):
        return {"_op": "schema", "_table": "t", "key": ["id"], "columns": {"id": "bigint", **columns}}

    def commit(position, *lines):
        opening = {"_op": "open", "_source": "db", "_after": str(position - 1) if position else None}
        rtdw.load([opening, *lines, {"_op": "commit", "_source": "db", "_pos": str(position)}])

    def row(**values):
        return {"_table": "t", "_tx": 1, **values}

    commit(0, declare(city="text", x="integer"), row(id=1, city="Oslo", x=1))
    rtdw.run("agg", "add", "-q", "-", stdin=f"-- name: a\n{BY_CITY}\n-- name: b\nselect count(*) from t")
    commit(1, declare(city="text", x="decimal(20,1)", y="text"), row(id=2, city="Oslo", x="0.5", y=""))
    assert before_and_after_a_run(rtdw, "from agg.a") == [("Oslo", 2, Decimal("1.5"), 1)]
    commit(2, declare(city="text"), row(id=3, city="Oslo"))
    assert "a no longer fits its tables" in rtdw.run("query", "from agg.a", status=1).stderr
    assert rtdw.rows("select city, count(*) from t group by 1") == [("Oslo", 3)]
    assert "a no longer fits" in rtdw.run("agg", "run", status=1).stderr
    assert [each["behind"] for each in parse(rtdw.run("agg", "list").stdout)] == [1, 0]
    commit(3, declare(city="text", x="decimal(20,1)"), row(id=4, city="Oslo", x="7"))
    assert before_and_after_a_run(rtdw, "from agg.a") == [("Oslo", 4, 7, 7)]


def test_a_file_is_applied_as_often_as_it_changes_and_drop_leaves_nothing(rtdw):
    put(rtdw, {"id": 1, "city": "Tromsø", "x": 1, "at": "2024-01-01T00:00:00Z"})
    file = rtdw.folder / "aggregates.sql"
    text = f"-- Ours.\r\n-- name: a\r\n-- time: at\r\n-- grain: 1h, 1d\r\n{BY_CITY};\r\n\r\n-- The end.\r\n"
    file.write_bytes(text.encode("utf-8-sig"))
    rtdw.shell("rtdw-agg add -q aggregates.sql && rtdw-agg add -q aggregates.sql")
    assert rtdw.rows("select city, rtdw_seq() from agg.a_1h") == [("Tromsø", 2)]
    assert "--replace" in rtdw.run("agg", "add", "a", BY_CITY, status=2).stderr
    assert "both be agg.a_1d" in rtdw.run("agg", "add", "A_1d", BY_CITY, status=2).stderr
    file.write_text(text.replace("1h, ", "").replace("sum(x)", "sum(-x)"))
    rtdw.run("agg", "-w", "elsewhere", "add", "-q", file, "-w", rtdw.warehouse)
    assert rtdw.rows("select total from agg.a_1d") == [(-1,)]
    rtdw.run("query", "from agg.a_1h", status=1)
    rtdw.shell("rtdw-sweep && rtdw-agg drop a")
    assert rtdw.run("query", "from agg.a_1d", status=1).stderr.endswith("The tables: t\n")
    assert len(list((rtdw.warehouse / "static").iterdir())) == 1


def test_awkward_names_and_types_are_kept_exactly(rtdw):
    columns = {"the key": "uuid", "it's": "json", "tags": "varchar[]", "span": "interval", "big": "hugeint"}
    values = ["00000000-0000-0000-0000-000000000001", '{"a":1}', ["x,'y", None], "1 day", str(2**100)]
    row = dict(zip(columns, values, strict=True))
    put(rtdw, {"_op": "schema", "columns": columns}, {"id": 1, "z": -0.0, **row}, {"id": 2, "z": 0.0, **row})
    sql = """select "the key", "it's", tags, span, z = 0, sum(big), quantile_cont(id, [0.1]), null as nothing
        from t group by 1, 2, 3, 4, z"""
    rtdw.run("agg", "add", "a", sql)
    put(rtdw, {"id": 3, "z": 0.0, **row}, delete(1))
    assert before_and_after_a_run(rtdw, "from agg.a") == rtdw.rows(sql, "--detail")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["../a", BY_CITY], 2, "can't name"),
        (["a", "select * from t"], 2, "no GROUP BY"),
        (["a", "select count(*) from t where now() > '2020-01-01'"], 2, "now() changes"),
        (["a", "select count(*) from history.t"], 2, "present rows"),
        (["a", "select count(*) from nowhere"], 1, "The tables: t"),
        (["a", BY_CITY, "--time", "x", "--grain", "1h"], 2, "not a date"),
        (["a", BY_CITY, "--time", "at", "--grain", "7m"], 2, "not a grain"),
        (["a", BY_CITY, "--time", "when_", "--grain", "1h"], 2, "'when_' as its time"),
        (["a", BY_CITY, "--time", "max(x)", "--grain", "1h"], 2, "the row alone"),
        (["a", "select city, count(city.upper()) from t group by 1"], 2, "upper() after a dot"),
        (["a", BY_CITY, "--grain", "1h"], 2, "go together"),
    ],
)
def test_a_bad_definition_is_refused(rtdw, arguments, status, words):
    put(rtdw, {"id": 1, "city": "Oslo", "x": 1})
    assert words in rtdw.run("agg", "add", *arguments, status=status).stderr


def test_an_aggregate_cannot_be_loaded(rtdw):
    rtdw.load([{"n": 1}], "--table", "t")
    rtdw.run("agg", "add", "total", "select sum(n) as n from t")
    rtdw.run("agg", "run")
    assert "rtdw-agg computes" in rtdw.load([{"_table": "agg.total", "_op": "truncate"}], status=1).stderr
    assert rtdw.value("select n from agg.total") == 1


def test_a_value_that_fails_names_the_aggregate_until_it_is_corrected(rtdw):
    put(rtdw, {"id": 1, "x": "1"})
    rtdw.run("agg", "add", "total", "select sum(x::int) as n from t")
    put(rtdw, {"id": 2, "x": "two"})
    for command in (["query", "from agg.total"], ["agg", "run"]):
        said = rtdw.run(*command, status=1).stderr
        assert "the aggregate total" in said and "'two'" in said and "rtdw_work" not in said
    put(rtdw, {"id": 2, "x": "2"})
    assert before_and_after_a_run(rtdw, "from agg.total") == [(3,)]
    assert "Those that it has: n." in rtdw.run("agg", "show", "total", "--measure", "m", status=2).stderr


def test_a_month_that_becomes_30_days_is_a_change_though_sql_calls_them_equal(rtdw):
    put(rtdw, {"_op": "schema", "columns": {"term": "interval"}}, {"id": 1, "term": "1 month"})
    rtdw.run("agg", "add", "a", "select max(term) as term, max(date '2024-01-01' + term) as due from t")
    rtdw.run("agg", "add", "b", "select max(term) as term from t")
    put(rtdw, {"id": 1, "term": "30 days"})
    assert before_and_after_a_run(rtdw, "from agg.a, agg.b") == [
        ("30 days", "2024-01-31T00:00:00", "30 days")
    ]

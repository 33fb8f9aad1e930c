"""Each stated limit: just under it the work is done, and past it the refusal names it."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

from rtdw_cli.errors import BadData
from rtdw_cli.stream import blocks
from rtdw_cli.stream.events import Batch
from rtdw_cli.stream.reader import Reader, ReadOptions
from tests.test_fuzz_text import as_lines, read
from tests.toolkit import ndjson, parse


def test_a_line_may_reach_the_limit_but_not_pass_it(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_LINE_BYTES", 100)

    def records(size):
        chunks = [b"x" * 90, b"x" * (size - 90) + b"\nnext\n"]
        return list(blocks.whole_records(chunks, "f", lambda data: data.rfind(b"\n") + 1))

    assert records(100) == [(b"x" * 100 + b"\nnext\n", True)]
    with pytest.raises(BadData, match="longer than the limit"):
        records(101)


def test_the_deepest_and_longest_of_everything_goes_through_and_back(rtdw):
    deep, name = "[" * 900 + "]" * 900, "n" * 4000
    schema = {"_op": "schema", "_table": name, "columns": {name: "integer" + "[]" * 10}}
    rtdw.load([schema, f'{{"_table":"{name}","{name}":{"[" * 10}7{"]" * 10},"deep":{deep}}}'])
    rtdw.shell("rtdw-sweep && rtdw-tail | rtdw-load -w copy")
    output = rtdw.run("query", "-w", "copy", f"from {name}").stdout
    assert output == f'{{"{name}":{"[" * 10}7{"]" * 10},"deep":{deep}}}\n'


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ({"_op": "schema", "columns": {"a": "integer" + "[]" * 11}}, "at most 10 deep"),
        ({"_op": "schema", "columns": {"a": "struct(a " * 11 + "int" + ")" * 11}}, "at most 10 deep"),
        ({"_op": "schema", "columns": {"n" * 4001: "int"}}, "at most 4,000 characters"),
        ({"_table": "n" * 4001}, "at most 4,000 characters"),
    ],
)
def test_a_declaration_past_a_limit_stops_the_input(line, reason):
    with pytest.raises(BadData, match=reason):
        read([as_lines([line])], "ndjson")


def test_a_row_past_a_limit_is_a_bad_line():
    data = as_lines([{"a": 1}, {"n" * 4001: 1}]) + b'{"a":%s}\n' % (b"[" * 100_000 + b"]" * 100_000)
    rows, rejected = read([data], "ndjson")
    assert (list(rows), rejected) == ([1], {2, 3})


def test_too_many_tables_store_nothing(rtdw):
    (rtdw.folder / "f.ndjson").write_text(ndjson({"_table": f"t{n}"} for n in range(10_001)))
    assert "limit of 10,000 tables" in rtdw.run("load", "f.ndjson", status=65).stderr
    assert not rtdw.rows("show tables")


def test_short_lines_of_a_wide_table_come_in_small_batches():
    data = as_lines({f"c{n % 1000}": n} for n in range(9000))
    events = Reader(ReadOptions()).read([data], "f", "t")
    parts = [rows for event in events if isinstance(event, Batch) for rows in event.rows]
    assert max(map(len, parts)) < 5000
    assert [line for rows in parts for line in rows.lines.tolist()] == list(range(1, 9001))
    assert [n for rows in parts for n in rows.values["c7"].drop_null().to_pylist()] == list(
        range(7, 9000, 1000)
    )


@pytest.mark.parametrize(
    "header", [b"a," + b"b" * 4001, b"a," + b"b" * 200_000, b"a," * 600_000 + b"b"], ids=len
)
def test_a_csv_header_past_a_limit_is_refused(header):
    with pytest.raises(BadData, match=r"at most|too long"):
        read([header + b"\n1,2\n"], "csv")


def test_the_header_is_found_below_any_number_of_skipped_lines():
    rows, rejected = read([b"a long preamble\n" * 100_000 + b"a,b\n1,2\n"], "csv", skip=100_000)
    assert (list(rows), rejected) == ([100_002], set())


def test_an_endless_file_of_sql_is_refused(rtdw):
    assert "limit of 16 MB" in rtdw.run("transform", "-q", "/dev/zero", status=2).stderr


@pytest.mark.parametrize("versions", [1, 2])
def test_a_failed_cast_names_the_users_column(rtdw, versions):
    rtdw.load([json.dumps({"id": 1, "city": "Oslo"})] * versions, "--table", "t", "--key", "id")
    result = rtdw.run("agg", "add", "a", "select id, sum(city::int) from t group by 1", status=1)
    assert ("casting from source column city" if versions == 1 else "casting t.city") in result.stderr


def test_a_feeds_transaction_past_the_limit_is_named(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_LINE_BYTES", 100)
    with pytest.raises(BadData, match="a transaction has not ended"):
        read([as_lines([{"action": "B"}, *[{"action": "I", "table": "t", "columns": []}] * 5])], "wal2json")


def peak_megabytes(rtdw, line):
    """Of the largest process. The test's time-out is the cap on time."""
    shell = rtdw.start(line)
    _, status, usage = os.wait4(shell.pid, 0)
    shell.returncode = os.waitstatus_to_exitcode(status)
    assert shell.returncode == 0
    return usage.ru_maxrss * 1024 / 1e6


def load_generated(rtdw, sql, table, options=""):
    rtdw.shell(
        f'rtdw-load < /dev/null && rtdw-query "{sql}" --format parquet > rows.parquet &&'
        f" rtdw-load rows.parquet --table {table} {options}"
    )


@pytest.mark.thorough
def test_a_trend_follows_50000_groups_and_no_more(rtdw):
    load_generated(
        rtdw,
        "select shop, timestamp '2020-01-01' + hour * interval 1 hour as at,"
        " if(hour >= 37 and shop % 10000 = 0, 900, 100) as sold from range(40) h(hour), range(50001) s(shop)",
        "sales",
    )
    rtdw.shell("rtdw-agg add hourly 'select shop, sum(sold) from sales group by 1' --time at --grain 1h")
    trend = "rtdw-trend hourly --at '2020-01-02 16:00' --cursor mail"
    assert "50,001 groups, and at most 50,000" in rtdw.shell(trend, status=1).stderr
    assert peak_megabytes(rtdw, f"{trend}2 --where 'shop > 0' > found") < 1000
    found = parse((rtdw.folder / "found").read_text())
    assert sorted((each["shop"], each["direction"]) for each in found) == [
        (shop, "up") for shop in range(10_000, 50_001, 10_000)
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("key", ["--key id", ""])
def test_a_cycle_larger_than_stages_memory_stays_within_it(rtdw, key, subtests):
    rows = 2_000_000
    select = f"select md5(range::text) as id, repeat(sha256(id), 5) as note from range({rows})"  # 700 MB
    load_generated(rtdw, select, "t", key)
    modes = ["--mode changes", "--mode net", "--mode full", "--query 'from t order by note'"]
    for number, options in enumerate(modes):
        with subtests.test(options):
            peak = peak_megabytes(rtdw, f"rtdw-stage out{number} {options}")
            [manifest] = rtdw.folder.glob(f"out{number}/manifest*")
            assert json.loads(manifest.read_text())["rows"] == rows
            rtdw.shell(f"rm out{number}/*.csv")
            assert peak < 500


@pytest.mark.thorough
@pytest.mark.parametrize(("key", "most"), [("integer primary key", 998), ("int unique", 997)])
def test_the_widest_sqlite_table_is_followed(rtdw, key, most):
    line = 'rtdw-capture "sqlite://$PWD/shop.db" --install-triggers | rtdw-load'
    with closing(sqlite3.connect(rtdw.folder / "shop.db")) as shop:
        columns = ", ".join(f"c{n} int" for n in range(1, most))
        shop.executescript(f"create table t (id {key}, {columns}); insert into t (id) values (1), (2)")
        assert peak_megabytes(rtdw, line) < 500
        shop.executescript(f"update t set c{most - 1} = 5; delete from t where id = 2")
        assert peak_megabytes(rtdw, line) < 500
        assert rtdw.rows(f"select id, c{most - 1} from t") == [(1, 5)]
        shop.executescript("alter table t add more int")
    assert f"{most + 1} columns; capture takes at most {most}." in rtdw.shell(line, status=1).stderr

"""Each limit of the stream: just under it input loads, and past it the refusal names it."""

import json

import pytest

from rtdw_cli.errors import BadData
from rtdw_cli.stream import blocks
from rtdw_cli.stream.events import Batch
from rtdw_cli.stream.reader import Reader, ReadOptions
from tests.test_fuzz_text import as_lines, read
from tests.toolkit import ndjson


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


def test_a_failed_cast_names_the_users_column(rtdw):
    rtdw.load([json.dumps({"id": 1, "city": "Oslo"})], "--table", "t", "--key", "id")
    result = rtdw.run("agg", "add", "a", "select id, sum(city::int) from t group by 1", status=1)
    assert "when casting t.city" in result.stderr


def test_a_feeds_transaction_past_the_limit_is_named(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_LINE_BYTES", 100)
    with pytest.raises(BadData, match="a transaction has not ended"):
        read([as_lines([{"action": "B"}, *[{"action": "I", "table": "t", "columns": []}] * 5])], "wal2json")

"""Mistakes that must get a message, and leave the tables right."""

import os

import pytest

from tests.toolkit import ndjson

ROWS = [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}]


def stream(after, position, row):
    return [
        {"_op": "open", "_source": "shop", "_after": after},
        {"_table": "t"} | row,
        {"_op": "commit", "_source": "shop", "_pos": position},
    ]


@pytest.mark.parametrize(
    "line", [{"_op": "open", "_source": "s"}, {"_op": "schema", "key": "id"}, {"_op": "truncate", "_ts": 5}]
)
def test_a_malformed_control_line_stops_the_load(rtdw, line):
    result = rtdw.load([ROWS[0], line, ROWS[1]], "--table", "t", status=65)
    assert "stdin:2" in result.stderr and f"The {line['_op']} line" in result.stderr
    assert rtdw.query("from t; from rejects") == ROWS[:1]


@pytest.mark.parametrize(
    ("format_", "cut"), [("ndjson", '{"id":1,"v":"new"}\n{"id":2,"v'), ("csv", 'id,v\n1,new\n2,"b')]
)
def test_input_that_is_cut_short_replaces_nothing(rtdw, format_, cut):
    rtdw.load(ROWS, "--table", "t", "--key", "id")
    result = rtdw.run("load", "--table", "t", "--replace", "--format", format_, stdin=cut, status=65)
    assert "nothing was replaced" in result.stderr
    assert rtdw.query("from t order by id; from rejects") == ROWS


def test_an_empty_file_replaces_its_table_wherever_it_is_listed(rtdw):
    for name in "abc":
        (rtdw.folder / f"{name}.ndjson").write_text(ndjson(ROWS))
    rtdw.shell("rtdw-load ?.ndjson && truncate -s 0 a.ndjson c.ndjson && rtdw-load ?.ndjson --replace")
    assert rtdw.query("from a; from b order by id; from c") == ROWS


def test_a_type_for_no_column_is_reported(rtdw):
    result = rtdw.load(ROWS, "--table", "t", "--prefix", "p_", "--type", "t.id=int", "--type", "V=text")
    assert "'V'" in result.stderr and "t.id" not in result.stderr


def test_a_source_keeps_its_prefix(rtdw):
    rtdw.load(stream(None, "1", ROWS[0]), "--prefix", "p_")
    assert "--prefix p_" in rtdw.load(stream("1", "2", ROWS[1]), status=1).stderr
    rtdw.load(stream("1", "2", ROWS[1]), "--prefix", "p_")
    assert rtdw.query("show tables; from p_t order by id") == [{"name": "p_t"}, *ROWS]


def test_an_infinite_time_is_a_bad_line(rtdw):
    rtdw.load([ROWS[0] | {"_ts": "infinity"}, ROWS[1]], "--table", "t", status=65)
    assert rtdw.query("from t") == ROWS[1:]


def test_an_argument_that_is_not_utf8_is_named(rtdw):
    assert r"caf\xe9" in rtdw.load(ROWS, "--table", os.fsdecode(b"caf\xe9"), status=2).stderr

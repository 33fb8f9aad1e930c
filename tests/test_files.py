"""Formats other than CSV, compression, and what an address may be."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sqlite_app import App
from tests.toolkit import eventually, ndjson, public_file

both_ways = pytest.mark.parametrize("way", ["rtdw-load {}", "rtdw-capture {} | rtdw-load"])


@both_ways
def test_every_format_and_compression(rtdw, way):
    files = {
        "a.csv.gz": gzip.compress(b"n\n1\n"),
        "b.tsv.bz2": bz2.compress(b"n\tm\n2\ta,b\n"),
        "c.jsonl.xz": lzma.compress(b'{"n":3}'),
        "d.json.zst": pa.compress(b'[\n {"n": 4},\n {\n  "n": 5\n }\n]', "zstd", asbytes=True),
        "e.json": b'{\r\n "n": 6\r\n}\r\n',
        "f.json": b'\xef\xbb\xbf{"n":7}\n',
        "g.json": b"[]",
        "h.csv": b"",
        "i.csv": b"n\n",
    }
    for name, content in files.items():
        (rtdw.folder / name).write_bytes(content)
    rtdw.shell(way.format("'?.*' --table t" if "capture" in way else "?.* --table t"))
    assert rtdw.value("select list(n order by n) from t") == [1, 2, 3, 4, 5, 6, 7]


@both_ways
def test_parquet_keeps_its_types(rtdw, way):
    columns = {
        "id": pa.array([1, 2], pa.int32()),
        "big": pa.array([2**64 - 1, None], pa.uint64()),
        "price": pa.array([Decimal("19.90"), None], pa.decimal128(12, 2)),
        "ratio": pa.array([0.1, float("inf")]),
        "city": pa.array(["007", "007"]).dictionary_encode(),
        "day": pa.array([date(2024, 1, 2), None]),
        "seen": pa.array([datetime(2024, 1, 2, 3, tzinfo=UTC), None], pa.timestamp("ns", "Europe/Oslo")),
        "raw": pa.array([b"\xff\0", None]),
        "tags": pa.array([[{"k": "a"}], None]),
    }
    pq.write_table(pa.table(columns), rtdw.folder / "t.parquet")
    rtdw.shell(way.format("t.parquet"))
    assert rtdw.value("select list(column_type) from (describe t)") == [
        *["INTEGER", "UBIGINT", "DECIMAL(12,2)", "DOUBLE", "VARCHAR", "DATE"],
        *["TIMESTAMP WITH TIME ZONE", "BLOB", "JSON"],
    ]
    assert rtdw.rows(
        "select big, price, ratio::text, city, day, hour(seen), hex(raw), tags from t order by id"
    ) == [
        (2**64 - 1, Decimal("19.90"), "0.1", "007", "2024-01-02", 3, "FF00", [{"k": "a"}]),
        (None, None, "inf", "007", None, None, None, None),
    ]


def test_parquet_nanoseconds_are_not_cut(rtdw):
    pq.write_table(pa.table({"seen": pa.array([1000, 1001], pa.timestamp("ns"))}), rtdw.folder / "t.parquet")
    rtdw.shell("gzip < t.parquet | rtdw-load --table t", status=65)
    assert rtdw.rows("select count(*), (select count(*) from rejects) from t") == [(1, 1)]


def test_captured_json_is_inferred_as_loaded_json_is(rtdw):
    lines = [
        '{"a":5.0,"b":9007199254740993,"c":{"_op":1}}',
        "{}",
        ' {"_table":null,"a":1,"c":"x"} ',
        '{"d":null}',
    ]
    (rtdw.folder / "t.ndjson").write_text(ndjson(lines))
    rtdw.shell("rtdw-load t.ndjson --table direct; rtdw-capture t.ndjson | rtdw-load")
    assert rtdw.query("describe t") == rtdw.query("describe direct")
    assert rtdw.query("from t") == rtdw.query("from direct")


def test_public_logs_through_a_folder(rtdw):
    folder = public_file("logs")
    rtdw.shell(f"rtdw-capture {folder} | rtdw-load", status=None)
    rtdw.shell(f"rtdw-load {folder}/* -w direct", status=None)
    for file in folder.iterdir():
        sql = f'from "{file.stem}" order by all'
        assert rtdw.query(sql) == rtdw.query(sql, "-w", "direct") != []


def test_changes_take_a_key_given_to_either_command(rtdw):
    changes = [{"id": 1, "n": 1}, {"id": 2}, {"_op": "update", "id": 1, "n": 2}, {"_op": "delete", "id": 2}]
    for name in "ab":
        (rtdw.folder / f"{name}.ndjson").write_text(ndjson(changes))
    rtdw.shell("rtdw-capture a.ndjson --key id | rtdw-load && rtdw-capture b.ndjson | rtdw-load --key id")
    assert rtdw.rows("from a union all from b") == [(1, 2), (1, 2)]


def test_bad_lines_fail_both_commands_once(rtdw):
    (rtdw.folder / "t.ndjson").write_text('{"n":1}\nnot json\n{"n":"x"}\n{"n":2}\n')
    line = 'rtdw-capture t.ndjson | rtdw-load; echo "${PIPESTATUS[@]}"'
    assert [rtdw.shell(line).stdout for _ in range(2)] == ["65 65\n", "0 0\n"]
    assert rtdw.rows("select place[-10:], line from rejects order by 1") == [
        ("t.ndjson:2", "not json"),
        ("t.ndjson:3", '{"n":"x"}'),
    ]


def test_a_damaged_file_holds_up_no_other_and_is_tried_again(rtdw):
    drop = rtdw.folder / "drop"
    drop.mkdir()
    whole = {"a.json": json.dumps([{"n": 1}, {"n": 2}]).encode(), "b.csv.gz": gzip.compress(b"n\n3\n")}
    for name, content in whole.items():
        (drop / name).write_bytes(content[:-5])
    for name in ("c.csv", ".hidden.csv", "d.csv.part", "README.md"):
        (drop / name).write_text("n\n4\n")
    result = rtdw.shell("rtdw-capture drop --table t | rtdw-load", status=65)
    assert "a.json" in result.stderr and "b.csv.gz" in result.stderr
    assert rtdw.rows("from t") == [(4,)]
    for name, content in whole.items():
        (drop / name).write_bytes(content)
    rtdw.shell("rtdw-capture drop --table t | rtdw-load")
    assert rtdw.value("select list(n order by n) from t") == [1, 2, 3, 4]


def test_a_file_that_fails_partway_leaves_no_row_and_holds_up_no_other(rtdw):
    drop = rtdw.folder / "drop"
    drop.mkdir()
    for name, numbers in (("a", [1]), ("b", range(100, 200_100)), ("c", [2])):
        pq.write_table(pa.table({"n": numbers}), drop / f"{name}.parquet", row_group_size=190_000)
    whole = (drop / "b.parquet").read_bytes()
    page = pq.read_metadata(drop / "b.parquet").row_group(1).column(0).dictionary_page_offset
    (drop / "b.parquet").write_bytes(whole[:page] + b"\xff" * 8 + whole[page + 8 :])
    os.utime(drop / "c.parquet")
    line = "rtdw-capture drop --table t | rtdw-load"
    assert "b.parquet" in rtdw.shell(line, status=65).stderr
    assert rtdw.rows("from t order by n") == [(1,), (2,)]
    (drop / "b.parquet").write_bytes(whole)
    rtdw.shell(line)
    assert rtdw.rows("select count(*), count(distinct n) from t") == [(200_002, 200_002)]


def test_a_name_that_another_kind_of_source_has_is_refused(rtdw):
    app = App(rtdw)
    app.run("CREATE TABLE t (n)")
    (rtdw.folder / "a.csv").write_text("n\n1\n")
    database = f"{app.url} --install-triggers"
    for name, first, second in (("x", "a.csv", database), ("y", database, "a.csv")):
        rtdw.shell(f"rtdw-capture {first} --name {name} | rtdw-load")
        assert "a name of its own" in rtdw.shell(f"rtdw-capture {second} --name {name}", status=1).stderr


def test_a_database_or_a_name_that_is_not_text_holds_up_no_other_file(rtdw):
    drop = rtdw.folder / "drop"
    drop.mkdir()
    (drop / "a.db").write_bytes(b"SQLite format 3\0")
    (latin := drop / "caf\udce9.csv").write_text("n\n1\n")
    (drop / "z.csv").write_text("n\n2\n")
    line = "rtdw-capture 'drop/*' --table t | rtdw-load"
    for result in (rtdw.run("capture", "drop/*", "--check", status=1), rtdw.shell(line, status=65)):
        assert "a.db is a SQLite database" in result.stderr
        assert r"caf\xe9.csv: this name is not UTF-8" in result.stderr
    assert rtdw.rows("from t") == [(2,)]
    (drop / "a.db").unlink()
    latin.rename(drop / "cafe.csv")
    rtdw.shell(line)
    assert rtdw.rows("from t order by n") == [(1,), (2,)]


def test_a_new_table_of_nothing_but_bad_lines(rtdw):
    rtdw.load(["[1]", "// note", "{"], "--table", "t", status=65)
    assert rtdw.value("select count(*) from rejects") == 3


@pytest.mark.parametrize(("format_", "sent"), [("csv", b"n\n1\n"), ("ndjson", b'{"n":1}\n')])
def test_a_pipe_is_committed_as_it_arrives(rtdw, format_, sent):
    pipeline = rtdw.start(f"rtdw-capture - --table t --format {format_} | rtdw-load", stdin=subprocess.PIPE)
    pipeline.stdin.write(sent)
    pipeline.stdin.flush()
    assert eventually(lambda: rtdw.run("query", "from t", status=None).stdout) == '{"n":1}\n'


def test_standard_input_is_new_every_time(rtdw):
    for _ in range(2):
        rtdw.shell("rtdw-capture - --format csv --table t | rtdw-load", stdin="a,b\n1,x")
    assert rtdw.rows("from t") == [(1, "x"), (1, "x")]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("missing.csv", 1, "No such file"),
        ("'missing/*.csv'", 1, "No such file"),
        ("book.xlsx", 65, "Save the sheet as CSV"),
        ("book.xlsx --check", 1, "Save the sheet as CSV"),
        ("- --format xml", 2, "no such format"),
        ("- --encoding klingon", 2, "no such encoding"),
        ("book.xlsx --columns a.b", 2, "for databases"),
        ("sqlite:///x --table t", 2, "for files"),
        ("user:secret@host/db", 2, "not an address"),
    ],
)
def test_mistakes(rtdw, arguments, status, message):
    (rtdw.folder / "book.xlsx").write_bytes(b"PK\x03\x04")
    said = rtdw.shell(f"rtdw-capture {arguments}", status=status).stderr
    assert message in said and "secret" not in said

"""Cycles from standard input."""

import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.staged import only_file, picked, schema, take, transactions
from tests.toolkit import eventually, ndjson


@pytest.fixture
def out(rtdw):
    return rtdw.folder / "out"


def test_changes_to_rows_that_it_never_saw_pass_as_they_are(rtdw, out):
    lines = [
        schema("t", ["id"], id="bigint", v="text"),
        {"_op": "delete", "id": 1},
        {"_op": "update", "id": 2, "v": "b", "_ts": "2020-01-01T00:00:00Z"},
        {"_op": "update", "id": 4, "v": "d", "_before": {"id": 3, "v": "c"}},
        {"_op": "update", "id": 4, "_unchanged": ["v"], "_before": {"id": 4, "v": "d"}},
        {"_op": "truncate"},
        {"id": 5, "v": "e"},
    ]
    rtdw.run("stage", "out", "-", "--table", "t", stdin=ndjson(lines))
    data = only_file(out)
    assert data.startswith(b"_op,_seq,_ts,id,v\n") and b",2020-01-01T00:00:00Z,2,b\n" in data
    assert picked(data, "_op", "id", "v") == [
        ("delete", "1", ""),
        ("update", "2", "b"),
        ("delete", "3", "c"),
        ("insert", "4", "d"),
        ("update", "4", "d"),
        ("truncate", "", ""),
        ("insert", "5", "e"),
    ]
    assert not rtdw.warehouse.exists()
    unsent = ndjson([lines[0], {"_op": "update", "id": 5, "_unchanged": ["v"]}])
    assert "stage from that" in rtdw.run("stage", "out", "-", "--table", "t", stdin=unsent, status=65).stderr
    assert "--mode changes" in rtdw.run("stage", "out", "-", "--mode", "full", status=2).stderr
    assert take(out) == []


def test_plain_input_is_cut_at_exactly_the_size_and_bad_lines_are_kept(rtdw, out):
    lines = [*({"n": n} for n in range(25)), "{oops"]
    done = rtdw.run("stage", "out", "-", "--rows", 10, stdin=ndjson(lines), status=65)
    assert "stdin:26" in done.stderr
    rtdw.run("stage", "out", "-")
    rtdw.run("stage", "out", "-", stdin=ndjson([{"n": 25}]))
    cycles = [[int(n) for (n,) in picked(files["stdin"], "n")] for _, files in take(out)]
    assert cycles == [list(range(10)), list(range(10, 20)), list(range(20, 25)), [25]]
    assert rtdw.value("select line from rejects", "-w", "out/.spool") == "{oops"
    rtdw.run("stage", "out", "-", "--reissue", 4)
    assert picked(only_file(out), "n") == [("25",)]


def test_net_changes_of_plain_input(rtdw, out):
    lines = [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}, {"id": 1, "v": "c"}, {"_op": "delete", "id": 2}]
    rtdw.run("stage", "out", "-", "--key", "id", "--mode", "net", stdin=ndjson(lines))
    assert picked(only_file(out), "_op", "id", "v") == [("insert", "1", "c")]


def test_a_stream_is_staged_in_whole_transactions_and_only_once(rtdw, out):
    stream = ndjson(transactions([{"_table": "t", "n": 1}], [{"_table": "t", "n": 2}], after="7", first=8))
    cut_short = stream.rpartition('{"_op": "commit"')[0]
    assert "inside a transaction" in rtdw.run("stage", "out", "-", stdin=cut_short, status=75).stderr
    assert picked(only_file(out), "n") == [("1",)]
    assert "out/.spool" in rtdw.run("stage", "out", "-", stdin=stream, status=75).stderr
    assert take(out) == []
    rtdw.run("stage", "out", "-", stdin=ndjson(transactions([{"_table": "t", "n": 2}], after="8", first=9)))
    assert picked(only_file(out), "n") == [("2",)]


def test_capture_asks_the_spool_where_to_go_on_from(rtdw, out):
    line = 'rtdw-capture "sqlite://$PWD/app.db" --install-triggers -w spool | rtdw-stage out - --spool spool'
    with closing(sqlite3.connect(rtdw.folder / "app.db")) as app:
        app.executescript(
            "CREATE TABLE t (id INTEGER PRIMARY KEY, v TEXT); INSERT INTO t VALUES (1, 'a'), (2, 'b')"
        )
        rtdw.shell(line)
        app.executescript("UPDATE t SET v = 'c' WHERE id = 1; DELETE FROM t WHERE id = 2")
    rtdw.shell(f"{line} && {line}")
    assert [picked(files["t"], "_op", "id", "v") for _, files in take(out)] == [
        [("insert", "1", "a"), ("insert", "2", "b")],
        [("update", "1", "c"), ("delete", "2", "b")],
    ]


def test_a_tail_from_the_middle_keeps_its_updates_and_deletes(rtdw, out):
    rtdw.load([{"id": 1, "v": "a"}, {"id": 2, "v": "b"}], "--table", "t", "--key", "id")
    rtdw.load([{"id": 1, "v": "c"}, {"_op": "delete", "id": 2}], "--table", "t")
    rtdw.shell("rtdw-tail --from 1 | rtdw-stage out -")
    assert picked(only_file(out), "_op", "id", "v")[-2:] == [("update", "1", "c"), ("delete", "2", "b")]
    assert "not a spool" in rtdw.run("stage", "out", "-", "--spool", "warehouse", status=2).stderr


def test_the_clock_cuts_while_the_pipe_is_quiet(rtdw, out):
    stage = rtdw.start("rtdw-stage out - --every 200ms", stdin=subprocess.PIPE)
    stage.stdin.write(b'{"n":1}\n')
    stage.stdin.flush()
    eventually((out / "manifest.000001.json").exists)
    stage.communicate(b'{"n":2}\n')
    assert stage.returncode == 0
    assert [picked(files["stdin"], "n") for _, files in take(out)] == [[("1",)], [("2",)]]


def test_input_outlasts_a_failed_cycle(rtdw, out):
    (rtdw.folder / "narrow.toml").write_text("fields = [{ column = 'n', width = 1 }]")
    failed = rtdw.run("stage", "out", "-", "--layout", "narrow.toml", stdin='{"n":10}', status=65)
    assert "don't send it again" in failed.stderr
    rtdw.run("stage", "out", "-")
    assert picked(only_file(out), "n") == [("10",)]


def test_a_large_spool_is_swept_and_goes_on(rtdw, out):
    rtdw.run("stage", "out", "-", stdin='{"n":1}\n' * 100_000)
    assert rtdw.value("select count(*) from static.stdin", "-w", "out/.spool") == 100_000
    rtdw.run("stage", "out", "-", stdin='{"n":2}')
    assert [manifest["rows"] for manifest, _ in take(out)] == [100_000, 1]


def test_a_named_table_that_never_comes_is_told_of(rtdw, out):
    done = rtdw.run("stage", "out", "-", "a", "typo", stdin=ndjson({"_table": name, "n": 1} for name in "ab"))
    assert "no table typo" in done.stderr
    assert [list(files) for _, files in take(out)] == [["a"]]

import subprocess
import sys

import duckdb
import pytest

# The real command, but it stops at the nth call of a function that changes the folder.
INTERRUPTED = """
import os, sys
from pathlib import Path
from rtdw_cli.commands.main import main
name, calls, how = sys.argv[1], int(sys.argv[2]), sys.argv[3]
owner = os if name == "fsync" else Path
original = getattr(owner, name)
def interrupted(*arguments, **options):
    global calls
    if (calls := calls - 1) == 0:
        print("stopped", flush=True)
        os.kill(os.getpid(), 9) if how == "kill" else input()
    return original(*arguments, **options)
setattr(owner, name, interrupted)
sys.argv = ["rtdw-sweep"]
main()
"""


def interrupted_sweep(rtdw, function, call, how):
    (rtdw.folder / "interrupted.py").write_text(INTERRUPTED)
    line = f"exec {sys.executable} interrupted.py {function} {call} {how}"
    sweep = rtdw.start(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert sweep.stdout.readline() == b"stopped\n"
    return sweep


def put(rtdw, ids, value):
    rtdw.load([{"id": id_, "v": value} for id_ in ids], "--table", "t", "--key", "id")


def files(rtdw, kind):
    return set(rtdw.warehouse.glob(f"static/*-{kind}-*.parquet"))


def test_a_base_file_is_rewritten_only_once_that_pays(rtdw):
    put(rtdw, range(10_000), 0)
    rtdw.run("sweep")
    base = files(rtdw, "base")
    assert duckdb.sql(f"select count(id) from '{next(iter(base))}'").fetchall() == [(10_000,)]
    for round_ in range(1, 10):
        put(rtdw, range(round_, 10_000, 1000), round_)
        rtdw.run("sweep")
    assert files(rtdw, "base") == base and len(files(rtdw, "delta")) < 8
    put(rtdw, range(5000, 6000), 10)
    rtdw.run("sweep")
    assert not files(rtdw, "base") & base and not files(rtdw, "delta")
    assert rtdw.rows("select count(*), sum(v) from t; select count(*) from history.t") == [
        (10_000, 10_405),
        (11_090,),
    ]


def test_changes_during_a_sweep_are_neither_revived_nor_doubled(rtdw):
    put(rtdw, [1, 2], "old")
    sweep = interrupted_sweep(rtdw, "fsync", 1, "wait")
    rtdw.load([{"id": 1, "_op": "delete"}, {"id": 3, "v": "new"}], "--table", "t")
    assert rtdw.run("sweep").stderr == ""
    assert rtdw.rows("from t order by id") == [(2, "old"), (3, "new")]
    sweep.communicate(b"\n")
    assert sweep.returncode == 0
    assert rtdw.rows("from t order by id; from realtime.t") == [(2, "old"), (3, "new"), (3, "new")]


@pytest.mark.parametrize("point", [("fsync", 1), ("replace", 2), ("fsync", 3), ("replace", 3), ("unlink", 1)])
def test_a_killed_sweep_changes_no_answer_and_leaves_nothing_for_long(rtdw, point):
    put(rtdw, [1, 2], "old")
    rtdw.run("sweep")
    rtdw.load([{"id": 1, "_op": "delete"}, {"id": 3, "v": "new"}], "--table", "t")
    interrupted_sweep(rtdw, *point, "kill").wait()
    for _ in range(2):
        assert rtdw.rows("from t order by id; select count(*) from history.t") == [
            (2, "old"),
            (3, "new"),
            (3,),
        ]
        rtdw.run("sweep")
    assert len(list(rtdw.warehouse.rglob("*.parquet"))) == 2


def test_a_key_that_becomes_text_is_sorted_anew(rtdw):
    put(rtdw, range(100), "old")
    rtdw.run("sweep")
    rtdw.load([{"id": "9", "v": "new"}, {"id": "x", "v": "new"}], "--table", "t", "--type", "id=text")
    for _ in range(2):
        assert rtdw.rows("select count(*), count(*) filter (v = 'new') from t") == [(101, 2)]
        rtdw.run("sweep")


def test_a_warehouse_may_have_any_path(rtdw):
    rtdw.env["RTDW_WAREHOUSE"] = str(rtdw.folder / "it's [a]=1 *?%#é")
    put(rtdw, [1], "x")
    rtdw.run("sweep")
    assert rtdw.query("from t") == [{"id": 1, "v": "x"}]

"""Plain loads: files, keys, bags, replacing, and several at once."""

import gzip
import stat
import subprocess

import pyarrow as pa
import pytest

from tests.toolkit import eventually, ndjson, parse


def test_files_are_named_by_their_stem_and_may_be_compressed(rtdw):
    (rtdw.folder / "a.ndjson").write_bytes(b'\xef\xbb\xbf{"n":1}\r\n\r\n{"n":2}')
    (rtdw.folder / "b.jsonl.gz").write_bytes(gzip.compress(b'{"n":3}\n') + gzip.compress(b'{"n":4}\n'))
    (rtdw.folder / "c.ndjson.zst").write_bytes(pa.compress(b'{"n":5}\n', "zstd", asbytes=True))
    assert rtdw.run("load", "a.ndjson", "b.jsonl.gz", "c.ndjson.zst").stderr == ""
    assert rtdw.rows("from a; from b; from c; select rtdw_seq()") == [(1,), (2,), (3,), (4,), (5,), (1,)]
    assert stat.S_IMODE(rtdw.warehouse.stat().st_mode) == 0o700


def test_files_load_all_or_nothing(rtdw):
    rtdw.load([{"n": 0}], "--table", "t")
    (rtdw.folder / "good.ndjson").write_text(ndjson([{"n": 1}]))
    (rtdw.folder / "cut.gz").write_bytes(gzip.compress(ndjson({"n": n} for n in range(9999)).encode())[:-99])
    assert "cut short" in rtdw.run("load", "good.ndjson", "cut.gz", "--table", "t", status=65).stderr
    assert (
        "absent.ndjson" in rtdw.run("load", "good.ndjson", "absent.ndjson", "--table", "t", status=1).stderr
    )
    assert rtdw.rows("from t") == [(0,)]


def test_a_pipe_commits_as_it_arrives(rtdw):
    loader = rtdw.start("rtdw-load --table t", stdin=subprocess.PIPE)
    loader.stdin.write(b'{"n":1}\n{"n"')
    loader.stdin.flush()
    eventually(lambda: rtdw.run("query", "from t", status=None).stdout == '{"n":1}\n')
    loader.communicate(b":2}\n")
    assert (loader.returncode, rtdw.rows("from t order by n")) == (0, [(1,), (2,)])


def test_empty_input_succeeds_and_rows_need_a_table(rtdw):
    rtdw.load([])
    assert "--table" in rtdw.load([{"n": 1}], status=2).stderr


def test_an_empty_row_needs_a_table_with_columns(rtdw):
    assert "no columns" in rtdw.load([{}], "--table", "t", status=65).stderr
    rtdw.load([{"n": 1}, {}], "--table", "t")
    assert rtdw.rows("from t") == [(1,), (None,)]


def test_the_key_is_remembered_and_changes_only_with_the_contents(rtdw):
    rtdw.load([{"id": 1, "n": 1}, {"id": 2, "n": 1}], "--table", "t", "--key", "id")
    assert '"id" is the key' in rtdw.load([{"id": 1, "n": 2}, {"n": 3}], "--table", "t", status=65).stderr
    assert "--replace" in rtdw.load([{"id": 9, "n": 9}], "--table", "t", "--key", "n", status=65).stderr
    rtdw.run("sweep")
    rtdw.load([{"id": 7, "n": 5}, {"id": 7, "n": 6}], "--table", "t", "--key", "n", "--replace")
    assert rtdw.rows("from t order by n") == [(7, 5), (7, 6)]
    assert (
        rtdw.rows("from t order by id", "--as-of", 2)
        == rtdw.rows("from static.t order by id")
        == [(1, 2), (2, 1)]
    )
    rtdw.run("sweep")
    assert rtdw.rows("select count(*), count(_valid_to) from history.t") == [(5, 3)]


def test_replace_keeps_only_the_difference(rtdw):
    rtdw.load([{"id": n, "v": "old"} for n in (1, 2, 3)], "--table", "t", "--key", "id")
    rtdw.load(
        [{"id": 1, "v": "old"}, {"id": 2, "v": "new"}, {"id": 4, "v": "new"}], "--table", "t", "--replace"
    )
    assert rtdw.rows("select id, v, _seq, _end_op from history.t order by all") == [
        (1, "old", 1, None),
        (2, "new", 2, None),
        (2, "old", 1, "update"),
        (3, "old", 1, "delete"),
        (4, "new", 2, None),
    ]
    rtdw.run("load", "/dev/null", "--table", "t", "--replace")
    assert rtdw.rows("from t") == []


def test_loaders_at_once_lose_nothing(rtdw):
    for number in range(4):
        rows = (
            {"id": number * 1000 + n, "shared": 0.5 if number % 2 else 1, f"own{number}": n}
            for n in range(1000)
        )
        (rtdw.folder / f"{number}.ndjson").write_text(ndjson(rows))
    loaders = [rtdw.start(f"rtdw-load {number}.ndjson --table t --key id") for number in range(4)]
    assert [loader.wait() for loader in loaders] == [0] * 4
    assert rtdw.rows("select count(*), sum(shared), count(own0), count(own3) from t") == [
        (4000, 3000, 1000, 1000)
    ]


def test_a_transaction_larger_than_memory_allows_is_whole(rtdw):
    rows = [{"id": n % 30_000, "text": f"{n:01000}"} for n in range(40_000)]
    rows += [{"id": 5, "_op": "update", "_unchanged": ["text"], "late": 1}]
    (rtdw.folder / "t.ndjson").write_text(ndjson(rows))
    rtdw.run("load", "t.ndjson", "--key", "id")
    assert rtdw.rows("select count(*), max(text::int) filter (late = 1) from t") == [(30_000, 30_005)]
    assert list((rtdw.warehouse / "scratch").iterdir()) == []


@pytest.mark.parametrize("key", [("--key", "id"), ()])
def test_each_of_many_truncates_in_one_commit_ends_the_rows_before_it(rtdw, key):
    rtdw.load([{"id": 0, "fill": "stored"}], "--table", "t", *key)
    fills = [[1, 2], [], [2, 3], [3]]
    truncate = {"_op": "truncate"}
    lines = [
        line for n, ids in enumerate(fills) for line in (truncate, *({"id": i, "fill": f"f{n}"} for i in ids))
    ]
    (rtdw.folder / "t.ndjson").write_text(ndjson(lines))
    rtdw.run("load", "t.ndjson")
    assert rtdw.rows("select id, fill, _end_seq is null from history.t order by fill, id") == [
        (1, "f0", False),
        (2, "f0", False),
        (2, "f2", False),
        (3, "f2", False),
        (3, "f3", True),
        (0, "stored", False),
    ]


@pytest.mark.parametrize("before", [0, 1])
def test_only_the_net_of_a_truncate_is_kept_however_many_its_commit_has_before_it(rtdw, before):
    rtdw.load([{"id": 0, "fill": "stored"}], "--table", "t", "--key", "id")
    rows = [{"id": 1, "fill": "draft"}, {"id": 1, "fill": "final"}]
    (rtdw.folder / "t.ndjson").write_text(ndjson([{"_op": "truncate"}] * (before + 1) + rows))
    rtdw.run("load", "t.ndjson")
    assert rtdw.rows("select fill, _end_seq is null from history.t order by id") == [
        ("stored", False),
        ("final", True),
    ]


@pytest.mark.parametrize("neighbours", [0, 100])
def test_a_bags_old_row_may_be_all_null(rtdw, neighbours):
    rtdw.load([{"a": "p"}, {"a": None}], "--table", "t")
    others = [{"_op": "update", "a": "p", "_before": {"a": "p"}}] * neighbours
    clear = [{"_op": "truncate"}, {"a": "p"}, {"a": None}]
    rtdw.load([*others, *clear, {"_op": "update", "a": "r", "_before": {"a": None}}], "--table", "t")
    assert rtdw.rows("select a from t order by a") == [("p",), ("r",)]


def test_a_time_is_spelled_alike_beside_an_infinite_one(rtdw):
    times = ["2027-01-02T09:00:00.852140Z", "2027-01-02T09:00:00.500000Z", "2027-01-02T09:00:00Z", "infinity"]
    rtdw.load([{"at": time} for time in times], "--table", "t", "--type", "at=timestamptz")
    assert [line["at"] for line in parse(rtdw.run("tail", "--from", "start").stdout) if "at" in line] == times

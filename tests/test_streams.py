"""Transactional streams: exactly once, in whole transactions."""

import subprocess

from rtdw_cli.warehouse.folder import Warehouse
from tests.toolkit import eventually, ndjson


def opening(after=None, source="shop", **more):
    return {"_op": "open", "_source": source, "_after": after} | more


def schema(key=("id",), **columns):
    return {"_op": "schema", "_table": "t", "key": key, "columns": {"id": "bigint"} | columns}


def row(id_, **values):
    return {"_table": "t", "_op": "insert", "_tx": 1, "id": id_} | values


def commit(position, source="shop"):
    return {"_op": "commit", "_source": source, "_pos": position}


TRUNCATE = {"_table": "t", "_op": "truncate", "_tx": 1}


def test_a_stream_applies_once_and_leaves_no_gap(rtdw):
    stream = [opening(), schema(key=[]), row(1), commit("a")]
    rtdw.load(stream)
    assert "the warehouse is at a" in rtdw.load(stream, status=75).stderr
    rtdw.load([opening("b"), row(3), commit("c")], status=75)
    rtdw.load([opening("a"), row(2), commit("b")])
    assert rtdw.rows("from t order by id") == [(1,), (2,)]


def test_a_second_loader_of_a_source_stops_the_first(rtdw):
    first = rtdw.start("rtdw-load", stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    first.stdin.write(ndjson([opening(), schema(key=[]), row(1), commit("a")]).encode())
    first.stdin.flush()
    eventually(lambda: rtdw.run("query", "from t", status=None).stdout)
    rtdw.load([opening("a"), row(2), commit("b")])
    first.communicate(ndjson([row(2), commit("b")]).encode())
    assert (first.returncode, rtdw.rows("from t order by id")) == (75, [(1,), (2,)])


def test_each_commit_with_changes_takes_one_seq(rtdw):
    rtdw.load([opening(), schema(), row(1), commit("a"), commit("b"), row(2), commit("c"), commit("d")])
    rtdw.load([opening("d"), schema(), commit("e")])
    assert rtdw.rows("select id, _seq, rtdw_seq() from history.t order by id") == [(1, 1, 2), (2, 2, 2)]
    rtdw.load([opening("e")])


def test_a_cut_stream_keeps_its_whole_transactions(rtdw):
    cut = ndjson([opening(), schema(), row(1), commit("a"), row(2), row(3)])[:-9]
    assert "ended inside a transaction" in rtdw.run("load", stdin=cut, status=75).stderr
    assert "ended inside" in rtdw.run("load", stdin=ndjson([opening("a"), row(2)])[:-9], status=75).stderr
    rtdw.load([opening("a"), row(9), opening("a"), row(2), commit("b")])
    assert rtdw.rows("from t order by id") == [(1,), (2,)]


def test_a_bad_line_stops_a_database_before_its_transaction(rtdw):
    rest = [row(2, n=2), row(3, n="n/a"), commit("b"), row(4, n=4), commit("c")]
    result = rtdw.load([opening(), schema(n="integer"), row(1, n=1), commit("a"), *rest], status=65)
    assert "stdin:6" in result.stderr and "--type n=text" in result.stderr
    assert rtdw.rows("from t; from rejects") == [(1, 1)]
    rtdw.load([opening("a"), schema(n="integer"), *rest], "--type", "n=text")
    assert rtdw.rows("select n from t order by id") == [("1",), ("2",), ("n/a",), ("4",)]


def test_a_bad_line_of_captured_files_is_kept_with_the_commit(rtdw):
    rtdw.load([opening(_files=True), schema(), row("x"), row(1), commit("a")], status=65)
    assert rtdw.rows("from t; select place from rejects") == [(1,), ("stdin:3",)]


def test_lost_control_lines_are_noticed(rtdw):
    assert "--plain" in rtdw.load([row(1)], status=65).stderr
    assert "--plain" in rtdw.load([commit("a")], status=65).stderr
    rtdw.load([row(1), commit("a")], "--plain")
    assert rtdw.rows("from t") == [(1,)]


def test_two_databases_cannot_write_one_table(rtdw):
    rtdw.load([opening(), schema(), row(1), commit("a")])
    other = [opening(source="crm"), schema(), TRUNCATE, row(2), commit("a", "crm")]
    assert "--prefix" in rtdw.load(other, status=1).stderr
    rtdw.load(other, "--prefix", "crm_")
    assert rtdw.rows("from t; from crm_t") == [(1,), (2,)]


def test_sources_may_share_a_stream(rtdw):
    theirs = [row(2) | {"_table": "u"}, commit("x", "crm")]
    rtdw.load([opening(), opening(source="crm"), row(1), commit("a"), *theirs, row(3), commit("b")])
    rtdw.load([opening("x", "crm"), opening("b"), *theirs, commit("c")])
    assert rtdw.rows("from t order by id; from u") == [(1,), (3,), (2,), (2,)]


def test_capture_on_another_warehouse_is_refused(rtdw):
    stream = [opening(_warehouse=str(rtdw.folder / "other")), row(1), commit("a")]
    assert "different warehouses" in rtdw.load(stream, status=1).stderr


def test_migrations_keep_the_past(rtdw):
    rtdw.load(
        [
            opening(),
            schema(n="integer", code="text", gone="text"),
            row(1, n=1, code="A1", gone="g"),
            commit("a"),
        ]
    )
    rtdw.run("sweep")
    migrated = schema(n="bigint", code="integer", new="date")
    rtdw.load([opening("a"), migrated, TRUNCATE, row(1, n=2**40, code=1, new="2027-01-02"), commit("b")])
    for _ in range(2):
        assert rtdw.query("from t") == [{"id": 1, "n": 2**40, "code": 1, "new": "2027-01-02"}]
        assert rtdw.query("from t", "--as-of", 1) == [{"id": 1, "n": 1, "code": "A1", "gone": "g"}]
        assert rtdw.rows("select code, code_2, gone from history.t order by _seq") == [
            (None, "A1", "g"),
            (1, None, None),
        ]
        rtdw.run("sweep")


def test_an_unchanged_value_of_a_missing_row_is_never_null(rtdw):
    update = row(1) | {"_op": "update", "_unchanged": ["note"]}
    assert "--resync" in rtdw.load([opening(), schema(note="text"), update, commit("a")], status=65).stderr


def test_tiny_commits_are_folded(rtdw):
    loader = rtdw.start("rtdw-load", stdin=subprocess.PIPE, bufsize=0)
    loader.stdin.write(ndjson([opening(), schema(n="integer"), commit("start")]).encode())
    eventually((rtdw.warehouse / "catalog.db").exists)
    with Warehouse.open(rtdw.warehouse) as warehouse:
        eventually(lambda: warehouse.catalog.seq)
        for n in range(300):
            loader.stdin.write(ndjson([row(n % 100, n=n), commit(str(n))]).encode())
            assert warehouse.catalog.wait_past(n + 1, 60)
            if n == 150:
                sweep = rtdw.start("rtdw-sweep")
        loader.communicate()
        assert (loader.returncode, sweep.wait()) == (0, 0)
        assert len(warehouse.catalog.segments(1)) < 40
    assert rtdw.rows("select count(*), min(n) from t") == [(100, 200)]
    assert rtdw.rows("select count(*), count(*) filter (_seq = n + 2) from history.t") == [(300, 300)]

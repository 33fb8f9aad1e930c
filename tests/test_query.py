import csv
import io
import subprocess
from decimal import Decimal

import pyarrow.parquet as pq
import pytest


@pytest.fixture
def shop(rtdw):
    first = [{"id": id_, "total": "10.10", "_ts": "2027-01-01T12:00:00Z"} for id_ in (1, 2, 3)]
    rtdw.load(first, "--table", "orders", "--key", "id", "--type", "total=decimal(12,2)")
    rtdw.run("sweep", "--freeze", "first")
    later = [{"id": 2, "total": "20.20"}, {"id": 3, "_op": "delete"}, {"id": 4, "total": "0.05"}]
    rtdw.load([line | {"_ts": "2027-01-02T12:00:00Z"} for line in later], "--table", "orders")
    return rtdw


def test_the_partitions_apart_and_together(shop):
    ids = "; ".join(f"select list(id order by id) from {part}orders" for part in ("", "static.", "realtime."))
    assert shop.rows(ids) == [([1, 2, 4],), ([1, 2, 3],), ([2, 4],)]
    shop.run("sweep")
    assert shop.rows(ids) == [([1, 2, 4],), ([1, 2, 4],), (None,)]


def test_a_frozen_time_ignores_what_arrives_late(shop):
    total = "select sum(total) from orders"
    shop.run("sweep", "--freeze", "new-year", "--as-of", "2027-01-02 13:00:00", "--tz", "Asia/Tokyo")
    shop.load([{"id": 9, "total": 1, "_ts": "2027-01-01T13:00:00Z"}], "--table", "orders")
    assert (
        shop.value(total, "--as-of", "new-year") == shop.value(total, "--as-of", "first") == Decimal("30.30")
    )
    assert shop.value(total, "--as-of", "2027-01-02") == Decimal("31.30")
    assert shop.value("select count(_valid_to) from history.orders", "--as-of", "first") == 0
    assert "already frozen" in shop.run("sweep", "--freeze", "first", status=1).stderr
    shop.run("sweep", "--freeze", "2027-01-31", status=2)
    assert "first, new-year" in shop.run("query", total, "--as-of", "frist", status=2).stderr
    assert "at _seq 3" in shop.run("query", total, "--as-of", 4, status=2).stderr


def test_statements_see_one_seq_while_loads_and_sweeps_go_on(shop):
    passes = "create temp table t as from orders; from range(300000);"
    passes += "select sum(total) from (from t union all from orders)"
    report = shop.start(f"rtdw-query '{passes}'", stdout=subprocess.PIPE)
    report.stdout.read(1)  # it has its snapshot, and now waits for us
    before = set(shop.warehouse.glob("static/*"))
    shop.load([{"id": 1, "total": 0}], "--table", "orders", "--replace")
    shop.run("sweep")
    assert report.stdout.read().endswith(b":60.70}\n") and report.wait() == 0
    assert before <= set(shop.warehouse.glob("static/*"))
    shop.run("sweep")
    assert not before & set(shop.warehouse.glob("static/*"))


def test_a_query_cannot_change_the_warehouse(shop):
    copy = "copy (select 1) to 'warehouse/catalog.db'"
    for sql in (
        "delete from orders",
        "insert into orders values (9, 9)",
        "commit; drop view orders",
        "create table kept as from orders",
        copy,
        f"explain analyze {copy}",
        f"with x as ({copy}) select 1",
        "attach 'warehouse/new.db'",
        "set profiling_output = 'warehouse/catalog.db'",
        "pragma profiling_output = 'warehouse/catalog.db'",
        "from enable_profiling(save_location = 'warehouse/p.json', format = 'json'); select 1",
        "from enable_logging(storage = 'file', storage_path = 'warehouse/log'); select 1",
    ):
        assert shop.run("query", sql, status=None).returncode in (1, 2), sql
    assert shop.rows("select count(*), count(copy) from (select id as copy from orders)") == [(3, 3)]


def test_formats(shop):
    sql = "select id, total, '=1+1' as \"@f\", 'a,\"b\"' || chr(10) as s, '' as e, null as n"
    sql += " from orders where id = 1"
    assert (
        shop.run("query", sql).stdout
        == '{"id":1,"total":10.10,"@f":"=1+1","s":"a,\\"b\\"\\n","e":"","n":null}\n'
    )
    assert list(csv.reader(io.StringIO(shop.run("query", sql, "--format", "csv").stdout))) == [
        ["id", "total", "'@f", "s", "e", "n"],
        ["1", "10.10", "'=1+1", 'a,"b"\n', "", ""],
    ]
    assert ",=1+1," in shop.run("query", sql, "--format", "csv", "--exact").stdout
    assert shop.run("query", sql, "--format", "table").stdout.splitlines()[::2] == [
        "id  total  @f    s        e  n",
        ' 1  10.10  =1+1  a,"b"\\n     NULL',
    ]
    shop.shell(
        "rtdw-query --format parquet 'select sum(id) + 9007199254740986 as n from orders' > out.parquet"
    )
    assert pq.read_table(shop.folder / "out.parquet").to_pylist() == [{"n": 9007199254740993}]


def test_output_streams_appends_and_ends_quietly(shop):
    result = shop.shell("rtdw-query 'from range(1e12::bigint)' | head -1")
    assert (result.stdout, result.stderr) == ('{"range":0}\n', "")
    assert (
        shop.shell("echo kept > out; echo 'select 1 as n' | rtdw-query - >> out; cat out").stdout
        == 'kept\n{"n":1}\n'
    )


def test_time_zones_pivots_and_mistakes(shop):
    at = "select min(_valid_from) from history.orders"
    assert shop.value(at, "--tz", "Asia/Kolkata") == "2027-01-01T17:30:00+05:30"
    assert shop.query("pivot (select id from orders) on id using count(*)") == [{"1": 1, "2": 1, "4": 1}]
    assert "The tables: orders" in shop.run("query", "from ordrs", status=1).stderr
    assert "no warehouse" in shop.run("query", "select 1", "-w", "nowhere", status=1).stderr
    assert not (shop.folder / "nowhere").exists()


def test_a_comment_may_follow_a_semicolon(rtdw):
    rtdw.load([{"n": 1}], "--table", "t")
    sql = "; select ';', n from t; -- é;\n/* two */ pivot t on n using count(*);; /* a */ ; select 3; -- end"
    assert rtdw.rows(sql) == [(";", 1), (1,), (3,)]


def test_nan_is_found_in_a_key_that_is_not_yet_swept(rtdw):
    rtdw.load([{"k": "NaN"}, {"k": 0}, {"k": 1}], "--table", "t", "--key", "k", "--type", "k=double")
    sql = "from t order by k; select max(k) from t; from t where k > 5"
    assert rtdw.rows(sql) == [(0,), (1,), ("NaN",), ("NaN",), ("NaN",)]

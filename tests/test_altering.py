import sqlite3
from contextlib import closing

from tests.erasing import traces

CAPTURE = "rtdw-capture sqlite:///$PWD/shop.db --install-triggers {} | rtdw-load"


def change(rtdw, script, options=""):
    with closing(sqlite3.connect(rtdw.folder / "shop.db")) as db:
        db.executescript(script)
    rtdw.shell(CAPTURE.format(options))


def test_a_capture_goes_on_after_each_alteration(rtdw):
    change(
        rtdw,
        """create table a (id integer primary key, name text, secret text);
        insert into a values (1, 'x', 'hunter2');
        create table b (id integer primary key); insert into b values (1)""",
    )
    assert "passed over" in rtdw.run("admin", "drop-table", "b").stderr
    rtdw.run("admin", "drop-column", "a", "secret")
    assert rtdw.query("from a", "--as-of", "1") == [{"id": 1, "name": "x", "secret": "hunter2"}]
    rtdw.run("admin", "rename-table", "a", "people")
    change(rtdw, "insert into a values (2, 'y', 'hunter3'); insert into b values (2)")
    assert rtdw.query("from people order by id") == [{"id": 1, "name": "x"}, {"id": 2, "name": "y"}]
    assert "The tables: people" in rtdw.run("query", "from b", status=1).stderr

    rtdw.load([{"_table": "a", "id": "bad", "secret": "hunter4"}], status=65)
    told = rtdw.run("admin", "drop-column", "people", "secret", "--purge", status=1).stderr
    rtdw.shell(told.partition("To remove those lines:")[2])
    assert traces(rtdw.warehouse, "hunter") == []

    change(rtdw, "", "--resync")
    assert rtdw.rows("from people join b using (id) order by id") == [
        (1, "x", "hunter2"),
        (2, "y", "hunter3"),
    ]


def test_what_depends_on_a_table_is_named(rtdw):
    rtdw.load([{"_table": "t", "id": 1, "n": 2, "note": "a"}, {"_table": "u", "id": 1}], "--key", "id")
    rtdw.shell(
        "rtdw-agg add total 'select sum(n) as n from t' && rtdw-mart add ns 'select n from t'"
        " && rtdw-cache add top 'select max(n) from t'"
        " && rtdw-tail u --cursor copy && rtdw-sweep --freeze close"
    )
    named = "the aggregate total, the mart ns, the cache top"
    for arguments in (["drop-table", "t"], ["rename-table", "t", "v"], ["drop-column", "t", "n"]):
        assert named in rtdw.run("admin", *arguments, "--force", status=1).stderr
    assert (
        "the cursor copy of rtdw-tail, the frozen snapshot close"
        in rtdw.run("admin", "drop-table", "u", status=1).stderr
    )
    rtdw.shell("rtdw-sweep --freeze final && rtdw-mart frozen closes t --snapshots close,final --columns n")
    assert "the mart closes" in rtdw.run("admin", "unfreeze", "close", status=1).stderr
    rtdw.run("mart", "drop", "closes")
    assert "key" in rtdw.run("admin", "drop-column", "t", "id", status=1).stderr
    assert "already" in rtdw.run("admin", "rename-table", "u", "T", "--force", status=1).stderr

    rtdw.shell(
        "rtdw-admin drop-column t note && rtdw-admin rename-table u v --force && rtdw-admin unfreeze close"
    )
    rtdw.load([{"_table": "v", "id": 2}, {"_table": "t", "id": 2, "n": 3}])
    assert rtdw.query("select (from agg.total) as n, count(*) as v from v") == [{"n": 5, "v": 2}]
    assert "no frozen snapshot" in rtdw.run("admin", "unfreeze", "close", status=1).stderr

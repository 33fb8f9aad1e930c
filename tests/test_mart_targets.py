"""Copies of marts, read back by the targets' own clients."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import pyarrow.parquet as pq
import pytest

from tests.postgres_server import programs, running_server
from tests.test_mart import apply, listed, load, order
from tests.toolkit import require

ODD = ["x/", "50%", "é", "", None, "NULL", "..", "007"]
TYPED = r"""
    select 12345678901234567.89 as wide, 0.10::decimal(38,2) as money, 2::hugeint ** 0 as one,
        18446744073709551617::hugeint as huge, 'nan'::double as nan, '' as empty, null::text as nothing,
        e'\\.\n"' as awkward, '\xFF\x00'::blob as bytes, date '2027-01-02' as day, [1, null] as items,
        timestamptz '2027-01-02 03:04:05.000006Z' as at, interval '1 day 1 microsecond' as "50% span"
"""


@pytest.fixture(scope="module")
def server():
    require(programs(), "PostgreSQL")
    with running_server(fsync="off") as running:
        yield running


def in_sqlite(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return [db.execute(each).fetchall() for each in statements][-1]


def in_duckdb(path, sql):
    with duckdb.connect(path) as db:
        return db.execute(sql).fetchall()


def test_every_target_follows_a_copy_by_its_changes_and_is_rebuilt_after_a_restore(rtdw, server):
    db, folder = server.database(), rtdw.folder
    rows = {id_: (id_, ODD[id_ % len(ODD)], id_) for id_ in range(80)}
    load(rtdw, [order(*row) for row in rows.values()])
    secret = db.url.replace("@", ":hunter2@") + "?schema=Shop&password=hunter2"
    apply(
        rtdw,
        f"-- name: flat\n-- to: {secret}\n-- to: bi.duckdb\n-- to: bi.sqlite\n-- to: lake\nfrom orders\n"
        "-- name: parts\n-- to: lake\n-- partition: city\n-- sort: total desc\nfrom orders",
    )
    assert not any(b"hunter2" in path.read_bytes() for path in folder.rglob("*") if path.is_file())

    def check():
        expected, select = sorted(rows.values()), "select id, city, total from {} order by id"
        assert db.rows(select.format('"Shop".flat')) == expected
        assert in_sqlite(folder / "bi.sqlite", select.format("flat")) == expected
        assert in_duckdb(folder / "bi.duckdb", select.format("flat")) == expected
        assert duckdb.sql(select.format(f"'{folder}/lake/parts/**/*.parquet'")).fetchall() == expected
        read = pq.read_table(folder / "lake" / "flat", columns=["id", "city", "total"]).to_pylist()
        assert sorted(tuple(row.values()) for row in read) == expected
        for file in folder.glob("lake/parts/*/*.parquet"):
            totals = pq.ParquetFile(file).read()["total"].to_pylist()
            assert totals == sorted(totals, reverse=True)

    check()
    shutil.copytree(rtdw.warehouse, folder / "backup")
    original, files = dict(rows), {*folder.glob("lake/parts/*/*.parquet")}
    db.execute('create view report as select * from "Shop".flat; grant select on "Shop".flat to public')
    in_sqlite(
        folder / "bi.sqlite",
        "create table written (id)",
        "create trigger noted after insert on flat begin insert into written values (new.id); end",
    )
    rows |= {0: (0, None, 500), 90: (90, "new", 1)}
    del rows[1]
    load(rtdw, [order(*rows[0]), order(*rows[90]), {"_op": "delete", "id": 1}])
    with (
        db.connect(autocommit=False) as reader,
        duckdb.connect(folder / "bi.duckdb", read_only=True) as open_,
    ):
        reader.execute("set transaction isolation level repeatable read; select count(*) from report")
        rtdw.run("mart", "run")
        assert reader.execute("select max(total) from report").fetchall() == [(79,)]
        assert open_.execute("select max(total) from flat").fetchall() == [(79,)]
    check()
    newest = 'select id from "Shop".flat where xmin = (select xmin from "Shop"._rtdw_marts) order by id'
    assert (
        db.rows(newest)
        == in_sqlite(folder / "bi.sqlite", "select * from written order by 1")
        == [(0,), (90,)]
    )
    assert len(files & {*folder.glob("lake/parts/*/*.parquet")}) == len(ODD) - 3

    # The same _seqs come again, with other changes.
    shutil.rmtree(rtdw.warehouse)
    (folder / "backup").rename(rtdw.warehouse)
    rows = original | {2: (2, "é", 600)}
    load(rtdw, [order(*rows[2])])
    rtdw.run("mart", "run")
    check()

    rows[3] = (3, "", 700)
    load(rtdw, [order(*rows[3]) | {"note": "a new column"}])
    with duckdb.connect(folder / "bi.duckdb"):
        assert "open for writing" in rtdw.run("mart", "run", status=75).stderr
    assert listed(rtdw)["flat"]["undelivered"] == [f"duckdb://{folder}/bi.duckdb"]
    shutil.rmtree(folder / "lake" / "flat")
    rtdw.run("mart", "run")
    check()
    assert db.rows('select note from "Shop".flat join report using (id) where id = 3') == [("a new column",)]
    assert db.value("""select has_table_privilege('public', '"Shop".flat', 'select')""")
    assert sorted(path.name for path in (folder / "lake").iterdir()) == ["flat", "parts"]


def test_a_large_parquet_copy_keeps_the_files_that_no_change_touches(rtdw):
    rows = "select range as id, hash(range) % 1000 as n, [range] as items from range(500000)"
    duckdb.sql(f"copy ({rows}) to '{rtdw.folder}/t.parquet'")
    rtdw.shell("rtdw-load --key id --table t t.parquet && rtdw-mart add t 'from t' --latest --to lake")
    before = {file.name: file.stat().st_ino for file in rtdw.folder.glob("lake/t/*.parquet")}
    rtdw.load([{"id": 1, "n": 7}, {"id": -1, "n": 7}, {"_op": "delete", "id": 2}], "--table", "t")
    rtdw.run("mart", "run", "--latest")
    after = {file.name: file.stat().st_ino for file in rtdw.folder.glob("lake/t/*.parquet")}
    assert set() < before.items() & after.items() < before.items()
    digest = "select count(*), sum(hash(id, n::int, items::json)) from"
    copied, loaded = rtdw.rows(f"{digest} 'lake/t/*.parquet'; {digest} t")
    assert copied == loaded


def test_an_erasure_leaves_no_bytes_in_files_and_lists_the_copies_that_it_cannot_reach(rtdw):
    folder = rtdw.folder
    load(rtdw, [order(1, "Timbuktu"), order(2, "Oslo")])
    targets = "-- to: bi.duckdb\n-- to: bi.sqlite\n-- to: lake"
    apply(rtdw, f"-- name: kept\n{targets}\nfrom orders\n-- name: gone\n-- to: old\nfrom mart.kept")
    theirs = """
        create schema own; create table own.z (id int primary key); insert into own.z values (1);
        create table own.a (id int references own.z (id)); insert into own.a values (1);
        create macro twice(n) as 2 * n; create view report as select twice(kept.id) from kept, own.a
    """
    in_duckdb(folder / "bi.duckdb", theirs)
    (folder / "bi.duckdb").chmod(0o640)
    rtdw.run("mart", "drop", "gone")
    with closing(sqlite3.connect(folder / "bi.sqlite")) as reader:
        reader.execute("select * from kept").fetchall()
        told = rtdw.run("admin", "erase", "orders", "--where", "city = 'Timbuktu'").stdout
        holders = rtdw.shell("grep -rl Timbuktu .").stdout.split()
    assert holders == ["./old/gone/data.parquet"]
    assert told.count("former mart target") == 1 and f"parquet://{folder}/old" in told
    assert in_duckdb(folder / "bi.duckdb", "from report") == [(4,)]
    assert (folder / "bi.duckdb").stat().st_mode & 0o777 == 0o640
    rtdw.run("mart", "run")  # which still knows the table for its own


def test_a_killed_run_leaves_the_marts_of_each_database_at_one_point(rtdw, server):
    db, folder = server.database(), rtdw.folder
    load(rtdw, [order(1)])
    to = f"-- to: bi.duckdb\n-- to: bi.sqlite\n-- to: {db.url}"
    apply(rtdw, f"-- name: a\n{to}\nfrom orders\n-- name: b\n{to}\nselect count(*) as n from mart.a")
    load(rtdw, [order(2)])
    counts = "select (select count(*) from {0}a), n from {0}b"

    def seen():
        files = (
            in_duckdb(folder / "bi.duckdb", counts.format("")),
            in_sqlite(folder / "bi.sqlite", counts.format("")),
        )
        return [
            rows[0] for rows in (rtdw.rows(counts.format("mart.")), *files, db.rows(counts.format("mart.")))
        ]

    for done, point in enumerate(
        ["*storing*:write@2", "*duckdb_file*:write@1", "*sqlite_file*:commit@1", "*postgres*:commit@1"]
    ):
        assert rtdw.shell(f"RTDW_FAULT='{point}=kill' rtdw-mart run", status=None).returncode
        assert seen() == [(2, 2)] * done + [(1, 1)] * (4 - done)
    rtdw.run("mart", "run")
    assert seen() == [(2, 2)] * 4


def test_values_arrive_exactly(rtdw, server):
    db, folder = server.database(), rtdw.folder
    load(rtdw, [order(1)])
    targets = [f"--to={each}" for each in (db.url, "bi.duckdb", "sqlite:///" + str(folder / "bi"), "lake")]
    rtdw.run("mart", "add", "typed", TYPED, *targets)
    wide, huge, at = Decimal("12345678901234567.89"), 2**64 + 1, datetime(2027, 1, 2, 3, 4, 5, 6, UTC)
    texts = ("", None, '\\.\n"', b"\xff\0")
    [row] = db.rows("select * from mart.typed")
    assert row[:4] == (wide, Decimal("0.10"), 1, huge) and row[4] != row[4]
    assert row[5:] == (*texts, date(2027, 1, 2), [1, None], at, timedelta(1, 0, 1))
    times = ("2027-01-02", "[1,null]", "2027-01-02T03:04:05.000006Z", "1 day 00:00:00.000001")
    assert in_sqlite(folder / "bi", "select * from typed") == [
        (str(wide), 0.1, 1, str(huge), "NaN", *texts, *times)
    ]
    assert in_duckdb(folder / "bi.duckdb", f"from typed except ({TYPED})") == []
    assert in_duckdb(folder / "bi.duckdb", "select typeof(huge) from typed") == [("HUGEINT",)]
    [read] = pq.read_table(folder / "lake" / "typed").to_pylist()
    assert (read["wide"], read["huge"], read["at"]) == (wide, huge, at)


def test_what_others_made_is_never_destroyed(rtdw, server):
    db, folder = server.database(), rtdw.folder
    load(rtdw, [order(1)])
    targets = [db.url, "bi.duckdb", "bi.sqlite", "lake"]
    rtdw.run("mart", "add", "sales", "from orders", *(f"--to={each}" for each in targets))

    rtdw.load([order(2)], "-w", "other", "--table", "orders")
    other = rtdw.run("mart", "-w", "other", "add", "sales", "from orders", "--to", "lake", status=1)
    assert "another warehouse" in other.stderr

    theirs = "drop table {0}; create table {0} as select 'mine' as note"
    db.execute(theirs.format("mart.sales"))
    in_sqlite(folder / "bi.sqlite", *theirs.format("sales").split(";"))
    in_duckdb(folder / "bi.duckdb", theirs.format("sales"))
    (folder / "lake" / "sales" / "notes.txt").write_text("mine")
    load(rtdw, [order(2)])
    assert rtdw.run("mart", "run", status=1).stderr.count("did not make") == len(targets)
    rtdw.run("mart", "drop", "sales")
    assert db.rows("table mart.sales") == in_duckdb(folder / "bi.duckdb", "from sales") == [("mine",)]
    assert in_sqlite(folder / "bi.sqlite", "select * from sales") == [("mine",)]
    assert (folder / "lake" / "sales" / "notes.txt").read_text() == "mine"

    (folder / "notes.db").write_text("not a database, but precious")
    (folder / "photos").mkdir()
    (folder / "photos" / "cat.jpg").touch()
    for name, target in (("x", "notes.db"), ("photos", "."), ("static", "warehouse"), ("x", "out.csv")):
        assert rtdw.run("mart", "add", name, "from orders", "--to", target, status=None).returncode in (1, 2)
    assert not listed(rtdw) and (folder / "photos" / "cat.jpg").exists()
    assert (folder / "notes.db").read_text() == "not a database, but precious"

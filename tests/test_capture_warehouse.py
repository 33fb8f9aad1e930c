"""Another warehouse as a source, and capture on a host that can't see the warehouse."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from rtdw_cli.sources.sqlite.changelog import LOG
from tests.mysql import server as mysql
from tests.postgres_server import programs, running_server
from tests.toolkit import eventually, ndjson, parse, require

# What ssh does: it joins its arguments for a shell, which has another folder and another environment.
SSH = """ssh() { shift; mkdir -p far; (cd far && env -u RTDW_WAREHOUSE sh -c "$*"); }; """
TYPES = {"id": "bigint", "price": "decimal(6,2)", "doc": "json", "tag": "uuid", "span": "interval"}
ROW = {"price": "1.50", "doc": '{"a":1}', "tag": "0" * 8 + "-0000" * 3 + "-" + "0" * 12, "span": "1 day"}


def write(rtdw, *lines):
    rtdw.load(lines, "-w", "origin", "--table", "t")


def sync(rtdw, flags="", status=0):
    return rtdw.shell(f"rtdw-capture rtdw://$PWD/origin {flags} | rtdw-load", status=status)


def count(rtdw, table):
    found = parse(rtdw.run("query", f"SELECT count(*) AS n FROM {table}", status=None).stdout)
    return found[0]["n"] if found else None


@pytest.fixture
def origin(rtdw):
    schema = {"_op": "schema", "key": ["id"], "columns": TYPES}
    write(rtdw, schema, ROW | {"id": 1}, ROW | {"id": 2}, *[{"_table": "bag", "n": 1}] * 2)
    return rtdw.folder / "origin"


def test_each_change_arrives_once_with_its_history(rtdw, origin):
    sync(rtdw)
    write(rtdw, {"id": 1, "price": 2, "more": "x"}, {"_op": "delete", "id": 2}, {"_table": "bag", "n": 0.5})
    rtdw.shell("rtdw-sweep -w origin")
    rtdw.shell('rtdw-capture rtdw://$PWD/origin | sed \'/"bag","_op":"insert/q\' | rtdw-load', status=75)
    sync(rtdw)
    sync(rtdw)
    everything = """FROM bag ORDER BY n; DESCRIBE t;
        SELECT * EXCLUDE (_seq, _end_seq) FROM history.t ORDER BY id, _valid_from"""
    assert rtdw.rows(everything) == rtdw.rows(everything, "-w", origin)


def test_a_table_that_is_chosen_later_is_copied_whole(rtdw, origin):
    sync(rtdw, "--tables bag")
    write(rtdw, {"id": 3}, {"_table": "bag", "n": 2})
    sync(rtdw)
    everything = "FROM bag ORDER BY n; FROM t ORDER BY id"
    assert rtdw.rows(everything) == rtdw.rows(everything, "-w", origin)


def test_a_restored_or_replaced_origin_needs_a_resync(rtdw, origin):
    shutil.copytree(origin, rtdw.folder / "backup")
    write(rtdw, {"id": 3})
    sync(rtdw)
    shutil.rmtree(origin)
    (rtdw.folder / "backup").rename(origin)
    assert "--resync" in sync(rtdw, status=1).stderr
    shutil.rmtree(origin)
    write(rtdw, {"_op": "schema", "key": ["id"]}, {"id": 7})
    assert "not the warehouse" in sync(rtdw, status=1).stderr
    sync(rtdw, "--resync")
    assert rtdw.rows("SELECT id FROM t") == [(7,)]
    assert "into itself" in rtdw.run("capture", f"rtdw://{origin}", "-w", origin, status=2).stderr


def test_a_follower_that_is_killed_goes_on(rtdw, origin):
    follower = rtdw.start("rtdw-capture rtdw://$PWD/origin -f | rtdw-load")
    write(rtdw, {"_table": "bag", "n": 2})
    eventually(lambda: count(rtdw, "bag") == 3)
    write(rtdw, {"_table": "bag", "n": 3})
    rtdw.stop(follower)
    sync(rtdw)
    assert count(rtdw, "bag") == 4


def test_a_bare_position_serves_a_warehouse(rtdw, origin):
    sync(rtdw)
    write(rtdw, {"_table": "bag", "n": 2})
    line = SSH + "ssh far rtdw-capture rtdw://$PWD/origin --after 1 | rtdw-load"
    rtdw.shell(line)
    rtdw.shell(line, status=75)
    assert count(rtdw, "bag") == 3


def test_files_on_another_host(rtdw):
    log = rtdw.folder / "app.ndjson"
    log.write_text(ndjson([{"n": 1}]))
    rtdw.load([])
    line = SSH + f"ssh far rtdw-capture {log} --after $(rtdw-status --position app) | rtdw-load"
    rtdw.shell(line)
    log.write_text(ndjson([{"n": 1}, {"n": 2}]))
    rtdw.shell(line)
    assert rtdw.rows("FROM app ORDER BY n") == [(1,), (2,)]
    assert not list((rtdw.folder / "far").iterdir())
    for position in ("", "2-abcd", "rtdw1.eJw"):  # any of these would send the file again
        assert "rtdw-status --position" in rtdw.run("capture", log, "--after", position, status=2).stderr


def test_sqlite_on_another_host_releases_its_log_while_following(rtdw):
    path = rtdw.folder / "shop.db"
    with closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as db:
        db.executescript("CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (0)")
        rtdw.load([])
        capture = f"rtdw-capture sqlite://{path} --install-triggers --after - -f"
        rtdw.start(SSH + f"rtdw-status --position shop -f | ssh far {capture} | rtdw-load")
        eventually(lambda: count(rtdw, "t") == 1)
        db.executemany("INSERT INTO t VALUES (?)", [(id_,) for id_ in range(1, 21)])
        eventually(lambda: count(rtdw, "t") == 21)
        eventually(lambda: db.execute(f"SELECT count(*) FROM {LOG}").fetchone()[0] < 5)


def test_postgres_on_another_host_keeps_its_slot(rtdw):
    require(programs(), "PostgreSQL")
    with running_server() as server:
        db = server.database()
        db.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
        rtdw.load([])
        capture = SSH + f"""rtdw-status --position shop | ssh far rtdw-capture "'{db.url}'" --after -"""
        rtdw.shell(f"{capture} | rtdw-load")
        db.execute("INSERT INTO t VALUES (2)")
        rtdw.shell(f"{capture} > lost.ndjson")
        rtdw.shell(f"{capture} | tee second.ndjson | rtdw-load")
        assert "truncate" not in (rtdw.folder / "second.ndjson").read_text()
        assert count(rtdw, "t") == 2
        rtdw.shell(f"{capture} --drop")
        assert db.rows("SELECT slot_name FROM pg_replication_slots") == []


@pytest.mark.parametrize("flags", ["", "--poll changed"])
def test_mariadb_on_another_host(rtdw, flags):
    require(mysql.program("mariadb"), "mariadb")
    with mysql.running_server("mariadb") as server:
        db = server.database()
        db.execute("CREATE TABLE t (id int PRIMARY KEY, changed timestamp NOT NULL DEFAULT now())")
        rtdw.load([])
        capture = f"""ssh far rtdw-capture "'{db.url}'" {flags} --after -"""
        for id_ in (1, 2):
            db.execute(f"INSERT INTO t (id) VALUES ({id_})")
            rtdw.shell(SSH + f"rtdw-status --position shop | {capture} | tee last.ndjson | rtdw-load")
        assert "truncate" not in (rtdw.folder / "last.ndjson").read_text()
        assert count(rtdw, "history.t") == 2


def test_max_rate_holds_back_the_first_copy(rtdw):
    write(rtdw, *({"id": id_} for id_ in range(1000)))
    slow = rtdw.shell("timeout 2 rtdw-capture rtdw://$PWD/origin --max-rate 1", status=124)
    assert '"insert"' not in slow.stdout
    sync(rtdw, "--max-rate 5000")
    assert count(rtdw, "t") == 1000

"""What capture asks of the server, and that the server comes to no harm."""

import os
import pty
import re
import subprocess

import pytest

from tests.postgres.conftest import Pipeline
from tests.toolkit import eventually, parse

ITEMS = "CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)"


def remedies(messages):
    return re.findall(r"^\s+((?:ALTER|GRANT) .*;)$", messages, re.MULTILINE)


@pytest.mark.parametrize(
    "table",
    [
        "CREATE TABLE log (n int)",
        "CREATE TABLE log (n int PRIMARY KEY DEFERRABLE)",
        "CREATE TABLE log (n int PRIMARY KEY); ALTER TABLE log REPLICA IDENTITY NOTHING",
        "CREATE TABLE log (n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF log DEFAULT",
    ],
    ids=["no key", "deferrable", "nothing", "partitioned"],
)
def test_a_table_with_no_identity_is_refused_before_anything_is_created(pipeline, db, rtdw, table):
    db.execute(table, "INSERT INTO log VALUES (1)")
    refusal = rtdw.run("capture", db.url, status=1)
    assert refusal.stdout == "" and "--exclude log" in refusal.stderr
    assert db.traces() == []
    db.execute(*remedies(refusal.stderr))
    pipeline.sync()
    db.execute("UPDATE log SET n = 2")
    assert not pipeline.sync().truncated
    pipeline.assert_equal("log")


def test_a_later_table_with_no_identity_holds_up_no_other(pipeline, db):
    db.execute(ITEMS)
    pipeline.sync()
    db.execute("CREATE TABLE log (n int); INSERT INTO items VALUES (2)")
    assert "ALTER TABLE public.log" in pipeline.sync(status=1).stderr
    db.execute("UPDATE log SET n = 1")
    pipeline.assert_equal("items")


def test_the_sql_that_check_prints_mends_the_server(own_server, rtdw):
    db = own_server.database()
    db.execute(
        "CREATE ROLE app; CREATE ROLE reader LOGIN",
        ITEMS,
        "ALTER TABLE items OWNER TO app, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        "ALTER SYSTEM SET wal_level = replica",
        "ALTER SYSTEM SET max_replication_slots = 1",
    )
    url, mended = own_server.url(db.name, "reader"), []
    for _ in range(2):
        own_server.stop()
        own_server.start()
        mended += (statements := remedies(rtdw.run("capture", url, "--check", status=1).stderr))
        db.execute(*statements)
    assert len(mended) == 6 and db.traces() == []
    assert rtdw.run("capture", url, "--check").stderr == ""
    rtdw.shell(f"rtdw-capture {url} | rtdw-load")
    db.execute("INSERT INTO items VALUES (2)")
    rtdw.shell(f"rtdw-capture {url} | rtdw-load")
    Pipeline(rtdw, db).assert_equal("items")


def test_capture_does_not_become_a_synchronous_standby(own_server, rtdw):
    db = own_server.database()
    for names, status in (("ANY 1 (near, *)", 1), ("*", 1), ("near", 0)):
        db.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'", "SELECT pg_reload_conf()")
        eventually(lambda names=names: db.value("SHOW synchronous_standby_names") == names)
        said = rtdw.run("capture", db.url, "--check", status=status).stderr
        assert ("synchronous_standby_names" in said) == bool(status)


def test_passwords_come_from_libpqs_places_and_reach_no_output(db, server, rtdw):
    db.execute(ITEMS, "CREATE ROLE guarded LOGIN SUPERUSER PASSWORD 'right-secret'")
    wrong = rtdw.run("capture", server.url(db.name, "guarded:wrong-secret"), "-f", status=1)
    assert "password authentication failed" in wrong.stderr and "PGPASSWORD" in wrong.stderr
    assert "secret" not in wrong.stderr and wrong.stdout == ""
    for misspelled in ("guarded:a%secret", "guarded:a/secret", "guarded:12/secret"):
        assert "secret" not in rtdw.run("capture", server.url(db.name, misspelled), status=2).stderr

    passwords = rtdw.folder / "pgpass"
    passwords.write_text("*:*:*:guarded:right-secret\n")
    passwords.chmod(0o600)
    rtdw.shell(f"PGPASSFILE=pgpass rtdw-capture {server.url(db.name, 'guarded')} | rtdw-load")
    rtdw.shell(f"rtdw-capture {server.url(db.name, 'guarded:right-secret')} | tee stream | rtdw-load")
    assert rtdw.rows("SELECT id FROM items") == [(1,)]
    rtdw.shell("grep -r secret stream warehouse", status=1)


def test_looking_leaves_nothing_behind(db, rtdw):
    db.execute(ITEMS, "INSERT INTO items SELECT generate_series(2, 50000)")
    assert parse(rtdw.shell(f"rtdw-capture {db.url} -f | head -n 4").stdout)[-1]["id"] == 1
    eventually(lambda: db.traces() == [])
    rtdw.shell(f"rtdw-capture {db.url} > saved")
    assert db.traces() == []

    looker = rtdw.start(f"exec rtdw-capture {db.url} -f > seen")
    seen = rtdw.folder / "seen"
    eventually(lambda: seen.exists() and '"commit"' in seen.read_text())
    db.execute("DELETE FROM items WHERE id = 1")
    eventually(lambda: '"delete"' in seen.read_text())
    rtdw.stop(looker)
    eventually(lambda: db.traces() == [])
    assert not rtdw.warehouse.exists()


def test_a_saved_stream_can_be_loaded_and_then_continued(pipeline, db, rtdw):
    db.execute(ITEMS)
    for number in (2, 3):
        rtdw.shell(f"rtdw-capture {db.url} > saved")
        db.execute(f"INSERT INTO items VALUES ({number})")
        rtdw.shell("rtdw-load < saved")
        pipeline.sync()
        pipeline.assert_equal("items")


def test_drop_removes_only_its_own_warehouses_slot(pipeline, db, rtdw):
    db.execute(ITEMS)
    rtdw.shell(f"rtdw-capture {db.url} -w other | rtdw-load -w other")
    others = db.traces()
    pipeline.sync()
    assert len(db.traces()) == 4
    rtdw.run("capture", db.url, "--drop")
    assert db.traces() == others


def test_the_slot_advances_while_only_another_database_writes(pipeline, db, server):
    db.execute(ITEMS)
    pipeline.follow()
    pipeline.await_rows("SELECT * FROM items", [(1,)])
    server.database().execute("CREATE TABLE noise AS SELECT repeat('x', 1000) FROM generate_series(1, 20000)")
    end = db.value("SELECT pg_current_wal_lsn()::text")
    eventually(lambda: db.value(f"SELECT bool_and(confirmed_flush_lsn >= '{end}') FROM pg_replication_slots"))


def test_an_idle_capture_ends_when_its_reader_does(pipeline, db, rtdw):
    db.execute(ITEMS)
    pipeline.sync()
    lines = parse(rtdw.shell(f"rtdw-capture {db.url} -f | head -n 2").stdout)
    assert lines[1]["_gauges"]["held_bytes"] >= 0 and lines[1]["_ts"]


def test_a_snapshot_shows_its_progress_on_a_terminal(db, rtdw):
    db.execute(ITEMS, "INSERT INTO items SELECT generate_series(2, 1000)", "ANALYZE")
    screen, terminal = pty.openpty()
    rtdw.env["TERM"] = "xterm"
    capture = rtdw.start(f"rtdw-capture {db.url}", stdout=subprocess.DEVNULL, stderr=terminal)
    assert capture.wait() == 0
    assert b"Copying items" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)

"""Exactly once, whatever is killed, cut or restored."""

import random
import shutil
import signal
import subprocess
import time

import pytest

from tests.postgres.conftest import Pipeline
from tests.toolkit import eventually, parse

BAG = "CREATE TABLE items (id int); ALTER TABLE items REPLICA IDENTITY FULL; INSERT INTO items VALUES (0)"
BALANCES = """SELECT (SELECT sum(abalance) FROM pgbench_accounts) AS accounts,
    (SELECT sum(tbalance) FROM pgbench_tellers) AS tellers,
    (SELECT sum(bbalance) FROM pgbench_branches) AS branches,
    (SELECT coalesce(sum(delta), 0) FROM pgbench_history) AS history"""


def test_a_stream_cut_inside_a_transaction(pipeline, db, rtdw):
    db.execute(BAG)
    pipeline.sync()
    with db.connect() as connection, connection.cursor().copy("COPY items FROM STDIN") as copy:
        copy.write("".join(f"{number}\n" for number in range(5000)))
    rtdw.shell(f"rtdw-capture {db.url} | head -n 2500 | rtdw-load", status=None)
    assert rtdw.value("SELECT count(*) FROM items") == 1
    pipeline.sync()
    pipeline.assert_equal("items")


@pytest.mark.parametrize("last_line", ["4", "5"], ids=["during", "just after"])
def test_a_first_snapshot_that_is_cut(pipeline, db, rtdw, last_line):
    db.execute(BAG)
    rtdw.shell(f"rtdw-capture {db.url} | sed -un 1,{last_line}p | rtdw-load", status=None)
    db.execute("INSERT INTO items VALUES (1)")
    pipeline.sync()
    pipeline.assert_equal("items")
    assert not pipeline.sync().truncated
    assert len(db.traces()) == 2


def assert_stops_until_resync(pipeline, attempts=1):
    for _ in range(attempts):
        refusal = pipeline.sync(status=1)
        assert "--resync" in refusal.stderr and refusal.lines == []
    pipeline.sync("--resync")
    pipeline.db.execute("INSERT INTO items VALUES (99)")
    assert not pipeline.sync().truncated
    pipeline.assert_equal("items")
    assert len(pipeline.db.traces()) == 2


@pytest.mark.parametrize(
    "mishap", ["slot dropped", "slot made anew", "publication dropped", "warehouse restored"]
)
def test_a_gap_stops_capture(pipeline, db, rtdw, mishap):
    db.execute(BAG)
    pipeline.sync()
    slot, publication = db.traces()
    db.execute("INSERT INTO items VALUES (1)")
    if mishap == "warehouse restored":
        shutil.copytree(rtdw.warehouse, rtdw.folder / "backup")
        pipeline.sync()
        pipeline.sync()
        shutil.rmtree(rtdw.warehouse)
        (rtdw.folder / "backup").rename(rtdw.warehouse)
    elif mishap == "publication dropped":
        db.execute(f"DROP PUBLICATION {publication}")
    else:
        db.drop_slots()
    if mishap == "slot made anew":
        db.execute(f"SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")
    assert_stops_until_resync(pipeline)


def test_a_follower_stops_when_its_publication_is_dropped(pipeline, db):
    db.execute(BAG)
    follower = pipeline.follow()
    pipeline.await_rows("SELECT id FROM items", [(0,)])
    db.execute(f"DROP PUBLICATION {db.traces()[-1]}")
    assert follower.wait(60) == 1 and "--resync" in pipeline.messages()


def test_a_slot_that_has_lost_its_log_stops_capture(own_server, rtdw):
    pipeline = Pipeline(rtdw, db := own_server.database())
    db.execute(BAG, "ALTER SYSTEM SET max_slot_wal_keep_size = 0", "SELECT pg_reload_conf()")
    pipeline.sync()
    db.execute(*["INSERT INTO items VALUES (1)", "SELECT pg_switch_wal()", "CHECKPOINT"] * 2)
    assert "max_slot_wal_keep_size" in pipeline.sync(status=1).stderr
    pipeline.sync("--resync")
    pipeline.assert_equal("items")


@pytest.mark.parametrize("rows_since", [0, 5000], ids=["and behind", "and already further on"])
def test_a_server_restored_with_its_slot_stops_capture(own_server, rtdw, rows_since):
    pipeline = Pipeline(rtdw, db := own_server.database())
    db.execute(BAG)
    pipeline.sync()
    own_server.stop()
    subprocess.run(["cp", "-a", own_server.data, own_server.folder / "backup"], check=True)
    own_server.start()
    db.execute("INSERT INTO items SELECT generate_series(1, 100)")
    pipeline.sync()
    own_server.stop()
    shutil.rmtree(own_server.data)
    (own_server.folder / "backup").rename(own_server.data)
    own_server.start()
    db.execute(f"INSERT INTO items SELECT -generate_series(1, {rows_since})")
    assert_stops_until_resync(pipeline, attempts=2)  # the first must not erase the evidence


def test_resync_of_one_table_repairs_it_and_invents_no_history(pipeline, db, rtdw):
    db.execute(BAG, "CREATE TABLE keyed (id int PRIMARY KEY); INSERT INTO keyed VALUES (1)")
    pipeline.sync()
    db.execute("INSERT INTO items VALUES (1); INSERT INTO keyed VALUES (2)")
    assert pipeline.sync("--resync keyed").truncated == ["keyed"]
    pipeline.assert_equal("items", "keyed")
    assert rtdw.value("SELECT count(*) FROM history.keyed") == 2
    assert "no table 'absent'" in pipeline.sync("--resync absent", status=2).stderr


def test_following_outlasts_the_server(own_server, rtdw):
    pipeline = Pipeline(rtdw, db := own_server.database())
    db.execute(BAG)
    follower = pipeline.follow()
    for count, outage in enumerate(["terminate", "fast", "immediate"], start=1):
        pipeline.await_rows("SELECT count(*) FROM items", [(count,)])
        if outage == "terminate":
            db.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_replication")
        else:
            own_server.stop(outage)
            own_server.start()
        db.execute(f"INSERT INTO items VALUES ({count})")
    pipeline.await_rows("SELECT id FROM items ORDER BY id", [(0,), (1,), (2,), (3,)])
    assert follower.poll() is None and "Connecting again" in pipeline.messages()
    rtdw.stop(follower)
    own_server.stop()
    assert "can't connect" in rtdw.run("capture", db.url, status=75).stderr


@pytest.mark.thorough
def test_pgbench_with_everything_killed_at_random(pipeline, db, rtdw):
    chance = random.Random(2)
    rtdw.shell(db.line("pgbench", "-i", "-q"))
    db.execute("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    traffic = rtdw.start(db.line("pgbench", "-n", "-c2", "-T600", "-R300"), stdout=subprocess.DEVNULL)
    seen = set()
    for round_ in range(100):
        capture = rtdw.start(f"exec rtdw-capture {db.url} -f", stdout=subprocess.PIPE)
        load = rtdw.start("exec rtdw-load", stdin=capture.stdout)
        capture.stdout.close()
        if round_ == 3:  # the first rounds die in or near the snapshot; let one get past it
            pipeline.await_rows("SELECT count(*) FROM pgbench_branches", [(1,)])
        time.sleep(chance.uniform(0.3, 1.2))
        sweep = rtdw.start("exec rtdw-sweep", stderr=subprocess.DEVNULL)
        query = rtdw.start(f"exec rtdw-query '{BALANCES}'", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        for victim in chance.sample([capture, load, sweep], 3):
            time.sleep(chance.uniform(0, 0.3))
            assert victim.poll() in (None, 0, 65, 75) or (victim is sweep and round_ < 3)
            rtdw.stop(victim, signal.SIGKILL)
        answer = parse(query.stdout.read().decode())
        assert query.wait() == 0 or round_ < 3
        for balances in answer:
            assert len(set(balances.values())) == 1, balances
            seen.add(balances["accounts"])
        if len(seen) >= 7:
            break
    assert len(seen) >= 7
    rtdw.stop(traffic)
    eventually(
        lambda: not db.value("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'")
    )
    assert not pipeline.sync().truncated
    pipeline.assert_equal("pgbench_accounts", "pgbench_tellers", "pgbench_branches")
    history = "SELECT tid, bid, aid, delta, {} AS time FROM pgbench_history ORDER BY 5, 1, 2, 3, 4"
    in_source = db.rows(history.format("(extract(epoch FROM mtime) * 1000000)::int8"))
    assert rtdw.rows(history.format("epoch_us(mtime)")) == in_source
    assert len(db.traces()) == 2

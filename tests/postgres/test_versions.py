"""What PostgreSQL 16 to 18 added. `make test-postgres` runs these on 18."""

import pytest

from tests.postgres.conftest import FAST, Pipeline
from tests.postgres_server import Database, running_server
from tests.toolkit import eventually

ITEMS = "CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)"
LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n)"


def needs(server, version):
    if server.version < version:
        pytest.skip(f"needs PostgreSQL {version}: make test-postgres")


def test_a_partition_with_its_own_expression_is_right_or_refused(pipeline, db):
    needs(db.server, 16)
    db.execute(
        "CREATE TABLE sales (id int PRIMARY KEY, tax int GENERATED ALWAYS AS (id * 2) STORED)"
        " PARTITION BY LIST (id); CREATE TABLE home PARTITION OF sales DEFAULT"
    )
    pipeline.sync()
    db.execute(
        "CREATE TABLE away PARTITION OF sales (tax GENERATED ALWAYS AS (id * 3) STORED) FOR VALUES IN (7)"
    )
    if db.server.version < 18:
        assert "its own expression for tax" in pipeline.sync(status=1).stderr
    else:
        pipeline.sync()
        db.execute("INSERT INTO sales VALUES (1), (7)")
        assert not pipeline.sync().truncated
        pipeline.assert_equal("sales")


def test_generated_columns_and_new_constraints(pipeline, db, rtdw):
    needs(db.server, 18)
    db.execute(
        """CREATE TABLE posts (
            id int PRIMARY KEY, views int, body text,
            doubled int GENERATED ALWAYS AS (views * 2) VIRTUAL NOT NULL,
            size int GENERATED ALWAYS AS (length(body)) VIRTUAL,
            digest text GENERATED ALWAYS AS (md5(body || views)) STORED
        )""",
        "CREATE TABLE coded (n int, code text GENERATED ALWAYS AS ('c' || n) STORED PRIMARY KEY)",
        "CREATE TABLE rooms (id int4range, open int4range, PRIMARY KEY (id, open WITHOUT OVERLAPS))",
        "CREATE TABLE stays (id int PRIMARY KEY, post int REFERENCES posts NOT ENFORCED, room int4range,"
        " span int4range, FOREIGN KEY (room, PERIOD span) REFERENCES rooms)",
        f"INSERT INTO posts VALUES (1, 1, {LARGE}); INSERT INTO coded VALUES (1), (2)",
        "INSERT INTO rooms VALUES ('[1,2)', '[1,9)')",
    )
    [declared] = [line for line in pipeline.sync().lines if line.get("references")]
    assert declared["references"] == [{"columns": ["post"], "table": "posts"}]
    db.execute(
        "ALTER TABLE posts ADD CONSTRAINT given NOT NULL views NOT VALID",
        "UPDATE posts SET views = 5; INSERT INTO posts VALUES (2, 2, 'b')",
        "UPDATE coded SET n = 3 WHERE n = 1; DELETE FROM coded WHERE n = 2",
        "UPDATE rooms SET open = '[1,20)'",
    )
    assert not pipeline.sync().truncated
    pipeline.assert_equal("posts", "coded")
    assert rtdw.rows("SELECT * FROM rooms") == [("[1,2)", "[1,20)")]

    [publication] = db.traces()[1:]
    db.execute(
        "ALTER TABLE posts DROP doubled, ADD doubled int GENERATED ALWAYS AS (views * 3) VIRTUAL",
        "ALTER TABLE coded ALTER code SET EXPRESSION AS ('d' || n)",
        f"ALTER PUBLICATION {publication} SET (publish_generated_columns = none)",  # as pg_upgrade leaves it
        "CREATE TABLE bag (n int, next int GENERATED ALWAYS AS (n + 1) VIRTUAL)",
        "ALTER TABLE bag REPLICA IDENTITY FULL",
    )
    result = pipeline.sync(status=1)
    assert sorted(result.truncated) == ["coded", "posts"] and "bag has a virtual column" in result.stderr
    db.execute("UPDATE bag SET n = 1; DROP TABLE bag", "UPDATE coded SET n = 4; UPDATE posts SET views = 6")
    assert not pipeline.sync().truncated
    pipeline.assert_equal("posts", "coded")


def test_a_failover_keeps_the_slot_and_an_idle_timeout_does_not(own_server, rtdw):
    needs(own_server, 18)
    db = own_server.database()
    db.execute(ITEMS, "SELECT pg_create_physical_replication_slot('standby')")
    with running_server(standby_of=db, hot_standby_feedback="on", **FAST) as standby:
        copy = Database(standby, db.name)
        db.url = f"postgres://postgres@127.0.0.1:{own_server.port},127.0.0.1:{standby.port}/{db.name}"
        pipeline = Pipeline(rtdw, db)
        follower = pipeline.follow()
        pipeline.await_rows("SELECT id FROM items", [(1,)])

        def has_the_slot():
            db.execute("SELECT pg_log_standby_snapshot()")  # which lets the slot move on
            end = db.value("SELECT pg_current_wal_lsn()::text")
            eventually(lambda: copy.value(f"SELECT pg_last_wal_replay_lsn() >= '{end}'"))
            session.execute("SELECT pg_sync_replication_slots()")
            return copy.value("SELECT bool_or(synced AND NOT temporary) FROM pg_replication_slots")

        with copy.connect() as session:
            eventually(has_the_slot)
        db.execute("INSERT INTO items VALUES (2)")
        own_server.stop()
        assert "is a standby" in rtdw.run("capture", copy.url, status=75).stderr
        standby.run("pg_ctl", "promote", "-w", "-D", standby.data)
        db.execute("INSERT INTO items VALUES (3)")
        pipeline.await_rows("SELECT id FROM items ORDER BY id", [(1,), (2,), (3,)])
        rtdw.stop(follower)

        db.execute("ALTER SYSTEM SET idle_replication_slot_timeout = 1", "SELECT pg_reload_conf()")

        def is_given_up():
            db.execute("CHECKPOINT")
            return db.value("SELECT wal_status = 'lost' FROM pg_replication_slots")

        eventually(is_given_up)
        assert "idle_replication_slot_timeout" in pipeline.sync(status=1).stderr
        db.execute("INSERT INTO items VALUES (4)")
        pipeline.sync("--resync")
        pipeline.assert_equal("items")

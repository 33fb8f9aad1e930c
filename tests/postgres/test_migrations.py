"""Migrations send no rows, and are picked up all the same."""

from rtdw_cli.sources.postgres import PostgresSource
from rtdw_cli.sources.postgres.snapshot import Snapshot
from rtdw_cli.sources.source import CaptureOptions
from rtdw_cli.stream.writer import Writer
from tests.toolkit import eventually, parse

# For each table, what is done to it. All begin as (id, n, mood) with two rows.
NEED_A_SNAPSHOT = {
    "renamed": "ALTER TABLE renamed RENAME n TO m",
    "added": "ALTER TABLE added ADD extra text DEFAULT 'new'",
    "dropped": "ALTER TABLE dropped DROP n",
    "retyped": "ALTER TABLE retyped ALTER n TYPE text USING n || '!'",
    "rewritten": "ALTER TABLE rewritten ALTER n TYPE int USING n * 100",
    "replaced": "ALTER TABLE replaced DROP mood; ALTER TABLE replaced ADD mood text",
    "rekeyed": "ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (id, n)",
    "unkeyed": "ALTER TABLE unkeyed DROP CONSTRAINT unkeyed_pkey, REPLICA IDENTITY FULL",
    "remade": "DROP TABLE remade; CREATE TABLE remade (id int PRIMARY KEY); INSERT INTO remade VALUES (7)",
    "relabelled": "ALTER TYPE relabelled_mood RENAME VALUE 'glad' TO 'happy'",
}
NEED_NONE = {
    "vacuumed": "VACUUM FULL vacuumed",
    "defaulted": "ALTER TABLE defaulted ALTER n SET DEFAULT 1; CREATE INDEX ON defaulted (n)",
    "referring": "ALTER TABLE referring ADD FOREIGN KEY (id) REFERENCES referring",
}


def test_migrations_while_capture_is_stopped(pipeline, db):
    migrations = NEED_A_SNAPSHOT | NEED_NONE
    for table in migrations:
        db.execute(
            f"CREATE TYPE {table}_mood AS ENUM ('glad')",
            f"CREATE TABLE {table} (id int PRIMARY KEY, n int, mood {table}_mood)",
            f"INSERT INTO {table} VALUES (1, 1, 'glad'), (2, 2, 'glad')",
        )
    pipeline.sync()
    for table, migration in migrations.items():
        db.execute(f"UPDATE {table} SET n = n + 10", migration, f"DELETE FROM {table} WHERE id = 2")
    db.execute("CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)")
    result = pipeline.sync()
    assert sorted(result.truncated) == sorted([*NEED_A_SNAPSHOT, "later"])
    assert any(line.get("references") for line in result.lines if line.get("_table") == "referring")
    db.execute(*(f"UPDATE {table} SET id = id + 100" for table in [*migrations, "later"]))
    assert not pipeline.sync().truncated
    pipeline.assert_equal(*migrations, "later")


def test_migrations_while_following(pipeline, db):
    db.execute("CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items VALUES (1, 1)")
    follower = pipeline.follow()
    pipeline.await_rows("SELECT * FROM items", [(1, 1)])
    db.execute("ALTER TABLE items ALTER n TYPE int USING n * 10")
    pipeline.await_rows("SELECT * FROM items", [(1, 10)])
    db.execute(
        "ALTER TABLE items ADD passing int; INSERT INTO items VALUES (2, 2, 2);"
        " ALTER TABLE items DROP passing"
    )
    pipeline.await_rows("SELECT * FROM items ORDER BY id", [(1, 10), (2, 2)])

    db.execute("CREATE TABLE later (id int); INSERT INTO later VALUES (1)")
    eventually(lambda: "ALTER TABLE public.later REPLICA IDENTITY FULL;" in pipeline.messages())
    db.execute("UPDATE later SET id = 2", "ALTER TABLE later ADD PRIMARY KEY (id)")
    pipeline.await_rows("SELECT * FROM later", [(2,)])

    db.execute("ALTER TABLE later DROP CONSTRAINT later_pkey")
    eventually(lambda: db.rows("SELECT tablename FROM pg_publication_tables") == [("items",)])
    db.execute("UPDATE later SET id = 3", "DROP TABLE later", "DELETE FROM items WHERE id = 1")
    pipeline.await_rows("SELECT * FROM items", [(2, 2)])
    assert follower.poll() is None


def test_partitions_go_under_their_parents_name(pipeline, db):
    db.execute(
        "CREATE TABLE events (id int PRIMARY KEY, note text) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF events FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE high (note text, id int NOT NULL)",
        "ALTER TABLE events ATTACH PARTITION high FOR VALUES FROM (10) TO (20)",
        "INSERT INTO events VALUES (1, 'a'), (2, 'b'), (11, 'c')",
    )
    assert pipeline.sync().truncated == ["events"]
    db.execute(
        "UPDATE events SET id = 12 WHERE id = 1; INSERT INTO high VALUES ('d', 13)",
        "CREATE TABLE empty PARTITION OF events FOR VALUES FROM (20) TO (30)",
    )
    assert not pipeline.sync().truncated
    db.execute("INSERT INTO events VALUES (21, 'e')")
    assert not pipeline.sync().truncated
    pipeline.assert_equal("events")
    for silent in (
        "DROP TABLE low",
        "TRUNCATE high",
        "CREATE TABLE filled (LIKE events); INSERT INTO filled VALUES (31, 'f');"
        " ALTER TABLE events ATTACH PARTITION filled DEFAULT",
    ):
        db.execute(silent)
        assert pipeline.sync().truncated == ["events"]
        pipeline.assert_equal("events")


def test_a_table_that_was_taken_out_of_the_publication_is_repaired(pipeline, db):
    db.execute("CREATE TABLE items (id int PRIMARY KEY)")
    pipeline.sync()
    publication = db.value("SELECT pubname FROM pg_publication")
    db.execute(f"ALTER PUBLICATION {publication} DROP TABLE items", "INSERT INTO items VALUES (1)")
    pipeline.sync()
    pipeline.assert_equal("items")


def test_a_table_rewritten_just_before_it_is_read_does_not_read_as_empty(db, tmp_path, monkeypatch):
    db.execute("CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items VALUES (1, 1)")
    lock, migrations = Snapshot.lock, ["ALTER TABLE items ALTER n TYPE int USING n + 1"]

    def migrate_first(snapshot, tables):
        if migrations:
            db.execute(migrations.pop())
        return lock(snapshot, tables)

    monkeypatch.setattr(Snapshot, "lock", migrate_first)
    with (tmp_path / "stream").open("wb") as stream:
        PostgresSource(db.url, CaptureOptions(tmp_path / "warehouse")).capture(Writer(stream.fileno()))
    lines = parse((tmp_path / "stream").read_text())
    assert [line["n"] for line in lines if line["_op"] == "insert"] == [2]

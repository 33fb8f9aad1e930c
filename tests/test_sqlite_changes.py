"""What the triggers record, and what becomes of it."""

import random
import sqlite3
from contextlib import suppress
from decimal import Decimal

import pytest

from tests.sqlite_app import App, changes, snapshots
from tests.toolkit import public_file, thorough


@pytest.fixture
def app(rtdw):
    return App(rtdw)


def test_chinook_equals_its_source(app, rtdw):
    stream = app.install(public_file("chinook/Chinook_Sqlite.sql").read_text(encoding="utf-8-sig"))
    app.assert_mirrored()
    assert rtdw.value("SELECT sum(Total) FROM Invoice") == Decimal("2328.60")
    [invoice] = [line for line in stream if line["_op"] == "schema" and line["_table"] == "Invoice"]
    assert invoice["key"] == ["InvoiceId"]
    assert invoice["references"] == [{"columns": ["CustomerId"], "table": "Customer", "to": ["CustomerId"]}]
    assert [invoice["columns"][name] for name in ("InvoiceId", "InvoiceDate", "BillingCity", "Total")] == [
        "bigint",
        "timestamp",
        "varchar",
        "decimal(10,2)",
    ]


def test_changes_come_in_order_with_both_images(app):
    app.install("CREATE TABLE t (id INTEGER PRIMARY KEY, _op TEXT); INSERT INTO t VALUES (1, 'a')")
    app.run("INSERT INTO t VALUES (2, 'b'); UPDATE t SET id = 3 WHERE id = 1; DELETE FROM t WHERE id = 2")
    stream = app.sync()
    assert changes(stream, "id", "__op") == [("insert", 2, "b"), ("update", 3, "a"), ("delete", 2, "b")]
    assert [line["_before"] for line in stream if "_before" in line] == [{"id": 1, "__op": "a"}]
    app.assert_mirrored()
    assert [line["_op"] for line in app.sync()] == ["open", "commit"]


def test_replace_evicts_through_every_kind_of_unique_index(app):
    app.install("""
        CREATE TABLE plain (id INTEGER PRIMARY KEY, a UNIQUE, b TEXT UNIQUE);
        CREATE TABLE bag (id INT, a TEXT UNIQUE, b TEXT);
        CREATE TABLE clustered (id INT, a TEXT UNIQUE ON CONFLICT REPLACE, b TEXT, PRIMARY KEY (id, b))
            WITHOUT ROWID;
        CREATE TABLE nocase (id INT, a TEXT PRIMARY KEY COLLATE NOCASE, b TEXT) WITHOUT ROWID;
        CREATE TABLE computed (id INTEGER PRIMARY KEY, a TEXT, b TEXT);
        CREATE UNIQUE INDEX "odd (name" ON computed (lower(a) /* , ) */ DESC, substr(b, 1, 0))
            WHERE computed.id < 9;
        CREATE TABLE generated (id INTEGER PRIMARY KEY, a TEXT, b TEXT, g AS (lower(a) || (id / 9)) UNIQUE);
        CREATE TABLE new (id INTEGER PRIMARY KEY, a TEXT COLLATE NOCASE UNIQUE, b TEXT);
    """)
    for table in ("plain", "bag", "clustered", "nocase", "computed", "generated", "new"):
        app.run(f"""
            INSERT INTO {table} VALUES (1, 'x', 'p'), (2, 'y', 'q'), (3, 'z', 'r'), (7, 'kept', 'k');
            INSERT OR REPLACE INTO {table} VALUES (4, 'x', 'q'), (5, 'X', 's');
            INSERT OR IGNORE INTO {table} VALUES (6, 'kept', 't');
            UPDATE OR REPLACE {table} SET a = 'z' WHERE id = 5;
            REPLACE INTO {table} VALUES (8, 'X', 'u');
        """)
    app.run("REPLACE INTO bag (rowid, id, a, b) SELECT min(rowid), 9, 'same rowid', 'v' FROM bag")
    app.sync()
    app.assert_mirrored()


def test_a_conflict_that_evicts_nothing_is_no_delete(app):
    app.install("CREATE TABLE t (id INTEGER PRIMARY KEY, a UNIQUE, n); INSERT INTO t VALUES (1, 'x', 0)")
    app.run("""
        INSERT OR IGNORE INTO t VALUES (2, 'x', 0);
        INSERT INTO t VALUES (3, 'x', 0) ON CONFLICT (a) DO UPDATE SET n = 1;
        PRAGMA recursive_triggers = ON;
        REPLACE INTO t VALUES (4, 'x', 2);
    """)
    assert changes(app.sync(), "id", "n") == [("update", 1, 1), ("delete", 1, 1), ("insert", 4, 2)]


def test_upserts_and_replaces_in_tables_with_the_same_rowids(app):
    tables, chance = ("a", "b", "c"), random.Random(3)
    app.install("".join(f"CREATE TABLE {name} (id INT PRIMARY KEY, u INT UNIQUE, n INT);" for name in tables))
    statements = [
        "INSERT OR REPLACE INTO {} VALUES ({}, {}, 0);",
        "INSERT OR IGNORE INTO {} VALUES ({}, {}, 0);",
        "INSERT INTO {} VALUES ({}, {}, 0) ON CONFLICT DO UPDATE SET n = n + 1;",
        "UPDATE OR REPLACE {} SET u = {} WHERE id = {};",
        "DELETE FROM {} WHERE id = {} AND u > {};",
    ]
    picks = (
        each.format(chance.choice(tables), chance.randrange(40), chance.randrange(40))
        for each in chance.choices(statements, k=600)
    )
    app.run(f"BEGIN; {' '.join(picks)} COMMIT;")
    assert not snapshots(app.sync())
    app.assert_mirrored()


def test_the_applications_own_triggers_and_cascades(app):
    app.install("""
        CREATE TABLE parent (id INTEGER PRIMARY KEY, name TEXT, edits INT DEFAULT 0);
        CREATE TABLE child (id INTEGER PRIMARY KEY, parent INT REFERENCES PARENT ON DELETE CASCADE);
        INSERT INTO parent (id) VALUES (1), (2); INSERT INTO child VALUES (1, 1), (2, 2);
    """)
    app.run("""
        CREATE TRIGGER count_edits AFTER UPDATE OF name ON parent
        BEGIN UPDATE parent SET edits = edits + 1 WHERE id = new.id; END;
        UPDATE parent SET name = 'a';
    """)
    app.sync()
    app.run("PRAGMA foreign_keys = ON; UPDATE parent SET name = 'b'; DELETE FROM parent WHERE id = 1")
    assert not snapshots(app.sync())
    app.assert_mirrored()


def test_a_large_transaction_has_one_commit(app):
    app.install("CREATE TABLE t (id INTEGER PRIMARY KEY, body TEXT)")
    app.run("""
        WITH RECURSIVE n (i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 45000)
        INSERT INTO t SELECT i, iif(i BETWEEN 100 AND 111, hex(zeroblob(500000)), i) FROM n
    """)
    stream = app.sync()
    assert [line["_op"] for line in stream[2:]] == ["insert"] * 45000 + ["commit"]
    assert [line["id"] for line in stream[2:-1]] == list(range(1, 45001))


def test_migrations_are_noticed_and_never_fail(app):
    app.install("""
        CREATE TABLE added (id INTEGER PRIMARY KEY, a);
        CREATE TABLE dropped (id TEXT PRIMARY KEY, a, b);
        CREATE UNIQUE INDEX dropped_a ON dropped (a);
        CREATE TABLE renamed (id INTEGER PRIMARY KEY, a UNIQUE);
        CREATE TABLE rebuilt (id INTEGER PRIMARY KEY, a INT);
        CREATE TABLE indexed (id INTEGER PRIMARY KEY, a);
        CREATE TABLE moved (id INTEGER PRIMARY KEY, a UNIQUE);
        CREATE TABLE untouched (id INTEGER PRIMARY KEY, a);
        INSERT INTO added VALUES (1, 1); INSERT INTO dropped VALUES ('k', 1, 2);
        INSERT INTO renamed VALUES (1, 1); INSERT INTO rebuilt VALUES (1, 1);
        INSERT INTO indexed VALUES (1, 1); INSERT INTO untouched VALUES (1, 1);
    """)
    app.run("""
        ALTER TABLE added ADD COLUMN b DEFAULT 'filled'; INSERT INTO added VALUES (2, 2, 'own');
        DROP INDEX dropped_a; ALTER TABLE dropped DROP COLUMN a;
        REPLACE INTO dropped VALUES ('k', 3), ('l', 4);
        ALTER TABLE renamed RENAME COLUMN a TO b; REPLACE INTO renamed VALUES (2, 1);
        CREATE TABLE next (id INTEGER PRIMARY KEY, a TEXT); INSERT INTO next SELECT id, 'n' || a FROM rebuilt;
        DROP TABLE rebuilt; ALTER TABLE next RENAME TO rebuilt; INSERT INTO rebuilt VALUES (2, 'two');
        CREATE UNIQUE INDEX indexed_a ON indexed (a); REPLACE INTO indexed VALUES (2, 1);
        ALTER TABLE moved RENAME TO arrived; REPLACE INTO arrived VALUES (1, 1), (2, 1);
        CREATE TABLE fresh (a); INSERT INTO fresh VALUES (1);
        UPDATE untouched SET a = 2;
    """)
    migrated = {"added", "dropped", "renamed", "rebuilt", "indexed", "arrived", "fresh"}
    assert set(snapshots(app.sync())) == migrated
    assert "moved is gone" in app.stderr
    app.run(
        "UPDATE added SET b = 'later'; REPLACE INTO indexed VALUES (3, 1); DELETE FROM rebuilt WHERE id = 1"
    )
    assert not snapshots(app.sync())
    app.assert_mirrored()


def test_migrations_that_leave_the_same_definition(app):
    app.install('CREATE TABLE "t" (id INTEGER PRIMARY KEY, a INT); INSERT INTO t VALUES (1, 1)')
    app.run("ALTER TABLE t DROP COLUMN a; ALTER TABLE t ADD COLUMN a INT")
    app.sync()
    app.assert_mirrored()
    saved = ";".join(sql for (sql,) in app.rows("SELECT sql FROM sqlite_master WHERE type = 'trigger'"))
    app.run(f"""
        CREATE TABLE next (id INTEGER PRIMARY KEY, a INT); INSERT INTO next SELECT id, 7 FROM t;
        DROP TABLE t; ALTER TABLE next RENAME TO t; {saved}
    """)
    app.sync()
    app.assert_mirrored()


def test_selection(app, rtdw):
    app.run("""
        CREATE TABLE users (id INTEGER PRIMARY KEY, city TEXT, password TEXT UNIQUE);
        CREATE TABLE log_a (line); CREATE VIRTUAL TABLE search USING fts5 (body);
        INSERT INTO users VALUES (1, 'Oslo', 'hunter2');
    """)
    for options, message in [
        (["--tables", "user"], "Did you mean users?"),
        (["--columns", "users.id,users.town"], "no column 'users.town'"),
        (["--columns", "users.city"], "Add users.id"),
        (["--resync", "nothing"], "no table 'nothing'"),
    ]:
        assert message in rtdw.run("capture", app.url, "--install-triggers", *options, status=2).stderr
    options = "--exclude 'log_*' --columns users.id,users.city"
    stream = app.sync(f"--install-triggers {options}")
    assert "left out: search" in app.stderr
    app.run("UPDATE users SET city = 'Rome'; REPLACE INTO users VALUES (2, 'Bern', 'hunter2')")
    stream += app.sync(options)
    assert "hunter2" not in str(stream) and snapshots(stream) == ["users"]
    assert rtdw.query("FROM users") == [{"id": 2, "city": "Bern"}]
    assert app.rows("SELECT DISTINCT tbl_name FROM sqlite_master WHERE type = 'trigger'") == [("users",)]


@pytest.mark.parametrize("seed", [0, *thorough(1)])
def test_random_workload(rtdw, seed):
    app, chance = App(rtdw, ["wal", "delete"][seed]), random.Random(seed)
    tables = {
        "keyed": "(a INTEGER PRIMARY KEY, b INT UNIQUE, c TEXT, d NUMERIC(6,2))",
        "named": "(a INT, b INT UNIQUE, c TEXT NOT NULL, d REAL, PRIMARY KEY (a, c))",
        "clustered": "(a INT, b INT UNIQUE, c TEXT COLLATE NOCASE, d REAL, PRIMARY KEY (c, a)) WITHOUT ROWID",
        "bag": "(a INT, b INT, c TEXT, d NUMERIC(6,2))",
        "unique_bag": "(a INT UNIQUE, b INT UNIQUE, c TEXT, d REAL)",
    }
    statements = [
        "INSERT OR REPLACE INTO {} VALUES (:a, :b, :c, :d)",
        "INSERT OR IGNORE INTO {} VALUES (:a, :b, :c, :d)",
        "INSERT OR FAIL INTO {} VALUES (:a, :b, :c, :d), (:a + 1, :b + 2, :c, :d)",
        "INSERT INTO {} VALUES (:a, :b, :c, :d) ON CONFLICT DO UPDATE SET d = :d",
        "UPDATE OR REPLACE {} SET a = :a, c = :c WHERE b = :b",
        "UPDATE OR REPLACE {} SET b = b + 1 WHERE a < :a",
        "UPDATE OR IGNORE {} SET b = :b, d = :d WHERE a > :a",
        "DELETE FROM {} WHERE a = :a",
    ]
    app.install(";".join(f"CREATE TABLE {name} {definition}" for name, definition in tables.items()))
    for _ in range(4):
        with app.connect() as connection:
            connection.execute(f"PRAGMA recursive_triggers = {chance.randrange(2)}")
            for _ in range(100):
                connection.execute("BEGIN")
                for _ in range(5):
                    values = {
                        "a": chance.randrange(12),
                        "b": chance.choice([None, *range(12)]),
                        "c": chance.choice(["x", "X", 'é"\n']),
                        "d": chance.choice([None, 1, 0.1, 19.99]),
                    }
                    with suppress(sqlite3.IntegrityError):
                        connection.execute(chance.choice(statements).format(chance.choice([*tables])), values)
                connection.execute(chance.choice(["COMMIT", "COMMIT", "ROLLBACK"]))
        assert not snapshots(app.sync())
        app.assert_mirrored()

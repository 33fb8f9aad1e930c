"""Rows reach the warehouse as the source has them, whatever was done to them."""

import random
import re
from collections import Counter
from datetime import datetime

import pytest

from tests.postgres.conftest import Pipeline
from tests.toolkit import eventually, public_file

LARGE = random.Random(1).randbytes(50_000).hex()  # too random to compress, so it is stored out of line


def test_a_snapshot_hands_over_to_changes(pipeline, db, rtdw):
    db.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, name text)",
        "CREATE TABLE orders (id bigint PRIMARY KEY, customer int REFERENCES customers, total numeric(12,2))",
        "INSERT INTO customers VALUES (1, 'one'), (2, 'two'); INSERT INTO orders VALUES (1, 1, 19.90)",
    )
    first = pipeline.sync()
    assert first.stderr == ""
    assert {
        "_op": "schema",
        "_table": "orders",
        "key": ["id"],
        "columns": {"id": "bigint", "customer": "integer", "total": "decimal(12,2)"},
        "references": [{"columns": ["customer"], "table": "customers"}],
    } in first.lines
    assert len({line["_tx"] for line in first.lines if "_tx" in line}) == 1

    db.execute("UPDATE orders SET total = 24.90", "DELETE FROM customers WHERE id = 2")
    second = pipeline.sync()
    update, delete = (line for line in second.lines if "_tx" in line)
    assert (update["_op"], update["total"], delete["_op"], delete["id"]) == ("update", "24.90", "delete", 2)
    assert update["_tx"] < delete["_tx"]
    assert abs((datetime.fromisoformat(update["_ts"]) - db.value("SELECT now()")).total_seconds()) < 300
    pipeline.assert_equal("customers", "orders")
    assert rtdw.value("SELECT count(*) FROM history.orders") == 2
    assert {line["_op"] for line in pipeline.sync().lines} == {"open", "commit"}


def test_changes_of_many_unlike_tables_in_turn(pipeline, db):
    values = ["n::text", "nullif(n % 3, 0) > 1", "n / 8::float8", "repeat('\"', n)", "n * 10000000000"]
    selects = {
        f"t{number}": ", ".join(["n", *(f"{values[(number + i) % 5]} AS c{i}" for i in range(number % 4))])
        for number in range(20)
    }
    db.execute(
        *(
            f"CREATE TABLE {name} AS SELECT {select} FROM generate_series(1, 4) AS n;"
            f" ALTER TABLE {name} ADD PRIMARY KEY (n)"
            for name, select in selects.items()
        ),
        "ALTER TABLE t3 REPLICA IDENTITY FULL",
    )
    pipeline.sync()
    changes = (
        "INSERT INTO {0} SELECT {1} FROM generate_series(5, 9) AS n;",
        "UPDATE {0} SET n = -n WHERE n % 2 = 0;",
        "DELETE FROM {0} WHERE n % 3 = 0;",
    )
    db.execute("".join(change.format(*table) for change in changes for table in selects.items()))
    assert "truncate" not in {line["_op"] for line in pipeline.sync().lines}
    pipeline.assert_equal(*selects)


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_a_large_value_outlives_updates_of_other_columns(pipeline, db, identity):
    db.execute(
        "CREATE TABLE notes (id int PRIMARY KEY, body text, views int)",
        f"ALTER TABLE notes REPLICA IDENTITY {identity}; INSERT INTO notes VALUES (1, '{LARGE}', 0)",
    )
    pipeline.sync()
    db.execute(f"INSERT INTO notes VALUES (2, '{LARGE}', 0), (3, 'small', 0)", "UPDATE notes SET views = 1")
    pipeline.sync()
    db.execute("UPDATE notes SET views = 2", "UPDATE notes SET id = 9 WHERE id = 1")
    assert not pipeline.sync().truncated
    pipeline.assert_equal("notes")


def test_keys_of_every_kind(pipeline, db):
    long_key = LARGE[:2400]
    db.execute(
        "CREATE TABLE plain (id int PRIMARY KEY, n int)",
        "CREATE TABLE pair (a int, b text, n int, PRIMARY KEY (b, a) INCLUDE (n))",
        "ALTER TABLE pair ALTER b SET STORAGE EXTERNAL",
        "CREATE TABLE indexed (id int PRIMARY KEY, code int NOT NULL UNIQUE, n int)",
        "ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_code_key",
        "CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, n int)",
        "ALTER TABLE deferred REPLICA IDENTITY FULL",
        "CREATE TABLE bag (n int, word text); ALTER TABLE bag REPLICA IDENTITY FULL",
        f"INSERT INTO plain VALUES (1, 1), (2, 2); INSERT INTO pair VALUES (1, 'x', 1), (1, '{long_key}', 2)",
        "INSERT INTO indexed VALUES (1, 1, 1), (2, 2, 2); INSERT INTO deferred VALUES (1, 1), (2, 2), (3, 3)",
        "INSERT INTO bag VALUES (1, NULL), (1, NULL), (1, NULL), (NULL, '')",
    )
    keys = {line["_table"]: line["key"] for line in pipeline.sync().lines if line["_op"] == "schema"}
    assert keys == {"plain": ["id"], "pair": ["b", "a"], "indexed": ["code"], "deferred": [], "bag": []}
    db.execute(
        "UPDATE plain SET id = 5 WHERE id = 1; UPDATE plain SET id = 1 WHERE id = 2",
        "UPDATE pair SET n = 7; UPDATE pair SET a = 2 WHERE b = 'x'",
        "UPDATE indexed SET code = code + 10; DELETE FROM indexed WHERE id = 2",
        "UPDATE deferred SET id = id + 1",
        "DELETE FROM bag WHERE ctid = '(0,1)'; UPDATE bag SET word = 'w' WHERE ctid = '(0,2)' OR n IS NULL",
    )
    assert not pipeline.sync().truncated
    pipeline.assert_equal(*keys)


def test_a_transaction_that_began_first_and_commits_last(pipeline, db, rtdw):
    db.execute("CREATE TABLE items (id int); ALTER TABLE items REPLICA IDENTITY FULL")
    pipeline.sync()
    with db.connect(autocommit=False) as slow:
        slow.execute("INSERT INTO items VALUES (1)")
        db.execute("INSERT INTO items VALUES (2)")
        pipeline.sync()
        assert rtdw.rows("SELECT id FROM items") == [(2,)]
    db.execute("SET synchronous_commit = off", "INSERT INTO items VALUES (3)")
    pipeline.sync()
    assert rtdw.rows("SELECT id FROM items ORDER BY id") == [(1,), (2,), (3,)]


def test_truncate_takes_its_place_among_the_changes(pipeline, db, rtdw):
    db.execute("CREATE TABLE items (id int PRIMARY KEY)")
    pipeline.sync()
    db.execute("INSERT INTO items VALUES (1), (2)", "TRUNCATE items; INSERT INTO items VALUES (3)")
    assert pipeline.sync().truncated == ["items"]
    assert rtdw.rows("SELECT id FROM items") == [(3,)]


def test_a_long_backlog_hands_over_to_following(pipeline, db, rtdw):
    totals = "SELECT count(*) AS rows, sum(n) AS total FROM items"
    db.execute("CREATE TABLE items (n int); ALTER TABLE items REPLICA IDENTITY FULL")
    pipeline.sync()
    fill = "DO $$ BEGIN FOR i IN 1..120 LOOP {} COMMIT; END LOOP; END $$"
    fill = fill.format("INSERT INTO items SELECT generate_series(1, 1000);")
    db.execute(fill, "DELETE FROM items WHERE n = 5")
    rtdw.shell(f"rtdw-capture {db.url} | rtdw-load")
    assert rtdw.rows(totals) == db.rows(totals)

    # A stream that was loaded from a file leaves the slot behind the warehouse.
    db.execute("INSERT INTO items VALUES (7)")
    rtdw.shell(f"rtdw-capture {db.url} > saved && rtdw-load < saved")
    db.execute(fill)
    pipeline.follow()
    for _ in range(50):
        db.execute("INSERT INTO items VALUES (1)")
    pipeline.await_rows(totals, db.rows(totals))
    eventually(lambda: len(db.slots()) == 1)


def test_names_stay_apart_and_stay_text(pipeline, db, rtdw):
    db.execute(
        'CREATE SCHEMA "Sales"; CREATE TABLE "Sales"."it\'s ""100%""" (_op int PRIMARY KEY, "a,b%s" text)',
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent)",
        'INSERT INTO "Sales"."it\'s ""100%""" VALUES (1, \'x\'); INSERT INTO child VALUES (1)',
    )
    pipeline.sync()
    db.execute('UPDATE "Sales"."it\'s ""100%""" SET _op = 2; INSERT INTO child VALUES (2)')
    pipeline.sync()
    assert rtdw.query('SELECT * FROM "Sales.it\'s ""100%"""') == [{"__op": 2, "a,b%s": "x"}]
    assert rtdw.rows("SELECT (SELECT count(*) FROM parent), (SELECT count(*) FROM child)") == [(0, 2)]


def test_generated_columns_are_the_same_from_snapshot_and_log(pipeline, db):
    db.execute(
        """CREATE TABLE posts (
            id int PRIMARY KEY, views int, title text, body text,
            doubled int GENERATED ALWAYS AS (views * 2) STORED,
            size int GENERATED ALWAYS AS (length(body)) STORED,
            digest text GENERATED ALWAYS AS (md5(title || body)) STORED,
            constant text GENERATED ALWAYS AS ('100%') STORED
        )""",
        "CREATE TABLE bag (n int, next int GENERATED ALWAYS AS (n + 1) STORED)",
        "ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (1), (2)",
        f"INSERT INTO posts VALUES (1, 1, 'a', '{LARGE}')",
    )
    pipeline.sync()
    db.execute(
        "INSERT INTO posts VALUES (2, NULL, 'it''s', 'short \\ one')",
        "UPDATE posts SET title = 'b', views = 5 WHERE id = 1",
        "UPDATE bag SET n = 5 WHERE n = 1; DELETE FROM bag WHERE n = 2",
    )
    assert not pipeline.sync().truncated
    pipeline.assert_equal("posts", "bag")
    db.execute("UPDATE posts SET title = 'c'", "UPDATE posts SET title = 'd'")
    pipeline.sync()
    pipeline.assert_equal("posts")


def test_the_selection_keeps_the_rest_out_of_the_stream(pipeline, db, rtdw):
    db.execute(
        "CREATE TABLE users (id int PRIMARY KEY, city text, secret text)",
        "ALTER TABLE users REPLICA IDENTITY FULL",
        "CREATE TABLE keyless (secret text); CREATE TABLE other (id int PRIMARY KEY)",
        "INSERT INTO users VALUES (1, 'Oslo', 'hidden')",
    )
    flags = "--exclude keyless --columns users.id,users.city"
    lines = pipeline.sync(flags).lines
    db.execute("UPDATE users SET city = 'Rome'", "ALTER TABLE users ADD card text DEFAULT 'hidden'")
    lines += pipeline.sync(flags).lines
    assert "hidden" not in repr(lines)
    assert rtdw.query("SELECT * FROM users") == [{"id": 1, "city": "Rome"}]

    db.execute("UPDATE users SET city = 'Bern'", "INSERT INTO other VALUES (1)")
    narrower = pipeline.sync("--tables users --columns users.id").lines
    assert "Bern" not in repr(narrower) and "other" not in repr(narrower)
    assert db.rows("SELECT tablename FROM pg_publication_tables") == [("users",)]
    assert sorted(pipeline.sync("--exclude keyless").truncated) == ["other", "users"]
    pipeline.assert_equal("users", "other")


def test_a_database_in_another_encoding(server, rtdw):
    db = server.database("TEMPLATE template0 ENCODING 'LATIN1'")
    pipeline = Pipeline(rtdw, db)
    db.execute("CREATE TABLE café (prénom text PRIMARY KEY); INSERT INTO café VALUES ('Zoé')")
    pipeline.sync()
    db.execute("INSERT INTO café VALUES ('Åse')")
    pipeline.sync()
    pipeline.assert_equal("café")
    db.drop_slots()


def test_chinook_equals_its_source(pipeline, db, rtdw):
    script = public_file("chinook/Chinook_PostgreSql.sql").read_text(encoding="utf-8-sig")
    db.execute(re.split(r"\\c chinook;", script)[1])
    tables = [name for (name,) in db.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
    pipeline.sync()
    # Half of the rows then come a second time, by way of the log.
    db.execute(
        *(
            f"UPDATE {table} SET {_first_column(db, table)} WHERE hashtext({table}::text) > 0"
            for table in tables
        )
    )
    assert not pipeline.sync().truncated
    assert len(tables) == 11
    for table in tables:
        source = [
            tuple(value.isoformat() if isinstance(value, datetime) else value for value in row)
            for row in db.rows(f"SELECT * FROM {table}")
        ]
        assert Counter(rtdw.rows(f"SELECT * FROM {table}")) == Counter(source), table


def _first_column(db, table):
    name = db.value(f"SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum = 1")
    return f"{name} = {name}"

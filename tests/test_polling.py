"""rtdw-capture --poll, as a user who may only SELECT."""

from contextlib import contextmanager

import pytest

from tests.holds import cut, held_files, is_visible
from tests.postgres.conftest import Pipeline
from tests.test_verify import databases  # noqa: F401
from tests.toolkit import parse


@pytest.fixture(params=["postgres", "mariadb"])
def db(request, databases):  # noqa: F811
    db, is_postgres = databases(request.param), request.param == "postgres"
    user = f"reader_{db.name}"
    db.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, total int, updated_at timestamp(6) NULL)",
        "INSERT INTO orders VALUES (1, 1, '2020-01-01 10:00:00'), (2, 2, '2020-01-01 12:00:00'),"
        " (3, 3, NULL), (4, 4, '2037-01-01 00:00:00')",
        "CREATE TABLE cities (id int PRIMARY KEY, name varchar(9))",
        "INSERT INTO cities VALUES (1, 'Oslo'), (2, 'Bergen')",
        "CREATE TABLE visits (page varchar(9))",
        "INSERT INTO visits VALUES ('a'), ('a')",
    )
    if is_postgres:
        db.execute(f"CREATE USER {user}", f"GRANT pg_read_all_data TO {user}")
        db.reader = db.server.url(db.name, user)
    else:
        db.execute(f"CREATE USER {user}@'127.0.0.1'", f"GRANT SELECT ON {db.name}.* TO {user}@'127.0.0.1'")
        db.reader = db.url_for(user)
    return db


def only_on(kind):
    return pytest.mark.parametrize("db", [kind], indirect=True)


@contextmanager
def transaction(db):
    with db.session() if hasattr(db, "session") else db.connect() as session:
        run = getattr(session, "execute", session)
        run("BEGIN")
        yield run
        run("COMMIT")


def poll(rtdw, db, flags):
    """The rows that one poll sends, by table and id."""
    rtdw.shell(f"rtdw-capture {db.reader} --poll {flags} | tee stream | rtdw-load")
    lines = parse((rtdw.folder / "stream").read_text())
    return sorted((line["_table"], line.get("id")) for line in lines if line["_op"] in ("insert", "update"))


def test_a_column_finds_late_commits_and_sends_nothing_twice(rtdw, db):
    with transaction(db) as run:
        run("INSERT INTO orders VALUES (5, 5, '2020-01-01 11:58:00')")
        poll(rtdw, db, "updated_at")
    db.execute("UPDATE orders SET total = 20 WHERE id = 2", "DELETE FROM cities WHERE id = 2")
    assert poll(rtdw, db, "updated_at") == [("cities", 1), ("orders", 2), ("orders", 5)]
    db.execute("UPDATE orders SET total = 30 WHERE id = 3", "INSERT INTO visits VALUES ('b')")
    assert poll(rtdw, db, "updated_at") == [("cities", 1), ("orders", 3), *[("visits", None)] * 3]
    Pipeline(rtdw, db).assert_equal("cities", "visits", "(SELECT id, total FROM orders) AS o")
    versions = "SELECT (SELECT count(*) FROM history.orders), (SELECT count(*) FROM history.cities)"
    assert rtdw.rows(versions) == [(7, 2)]


def add_items(db):
    db.execute(
        "CREATE TABLE items (name varchar(9), n int, updated_at timestamp NULL, PRIMARY KEY (name, n))"
    )
    rows = (f"('{'aBc'[n % 3]}''', {n}, '2020-01-{1 + n % 28:02} 10:00:00')" for n in range(5000))
    db.execute(f"INSERT INTO items VALUES {', '.join(rows)}")


def test_a_first_poll_that_is_cut_off_resumes(rtdw, db):
    add_items(db)
    cut(rtdw, db.reader, "--poll updated_at")
    db.execute(
        "UPDATE items SET updated_at = '2021-01-01' WHERE n % 100 = 0", "DELETE FROM cities WHERE id = 1"
    )
    cut(rtdw, db.reader, "--poll updated_at")
    assert not is_visible(rtdw, "items")
    assert poll(rtdw, db, "updated_at").count(("items", None)) < 1600
    query = "SELECT name, n, extract(year FROM updated_at) FROM items ORDER BY n"
    assert rtdw.rows(query) == list(map(tuple, db.rows(query)))
    Pipeline(rtdw, db).assert_equal("cities", "visits")
    assert not held_files(rtdw)


def test_an_extract_resumes_only_while_its_rows_stand(rtdw, db):
    add_items(db)
    cut(rtdw, db.reader, "--poll")
    db.execute("DELETE FROM items WHERE n = 3")
    cut(rtdw, db.reader, "--poll")
    db.execute("DELETE FROM items WHERE name = 'c''' AND n = 4997")
    assert 0 < poll(rtdw, db, "").count(("items", None)) < 3500
    Pipeline(rtdw, db).assert_equal("(SELECT name, n FROM items) AS i")


@only_on("mariadb")
def test_verify_finds_the_deletes_that_a_column_misses(rtdw, db):
    poll(rtdw, db, "updated_at")
    db.execute("DELETE FROM orders WHERE id = 1", "INSERT INTO orders VALUES (6, 6, now())")
    result = rtdw.run("capture", db.reader, "--poll", "updated_at", "--verify", status=1)
    assert parse(result.stdout) == [{"table": "orders", "key": {"id": 1}, "problem": "extra"}]
    poll(rtdw, db, "updated_at --resync orders --max-rate 20")
    assert rtdw.rows("SELECT id FROM orders ORDER BY id") == [(2,), (3,), (4,), (6,)]


@only_on("postgres")
def test_migrations_and_values_that_outgrow_their_type(rtdw, db):
    poll(rtdw, db, "updated_at --tables orders")
    db.execute("ALTER TABLE orders ADD rate numeric DEFAULT 1.5")
    assert len(poll(rtdw, db, "updated_at --tables orders")) == 4
    db.execute("UPDATE orders SET rate = 'NaN', updated_at = now() WHERE id = 1")
    poll(rtdw, db, "updated_at --tables orders")
    assert poll(rtdw, db, "updated_at --tables orders") == []
    assert rtdw.rows("SELECT rate FROM orders WHERE id < 3 ORDER BY id") == [("NaN",), ("1.5",)]


@only_on("postgres")
def test_following_extracts_outlasts_a_restart(rtdw, db):
    pipeline = Pipeline(rtdw, db)
    rtdw.start(f"rtdw-capture --poll {db.reader} -f --every 1s 2> log | rtdw-load")
    counts = "SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM cities)"
    pipeline.await_rows(counts, [(4, 2)])
    db.server.stop()
    db.server.start()
    db.execute("DELETE FROM orders WHERE id = 1; DELETE FROM cities WHERE id = 1")
    pipeline.await_rows(counts, [(3, 1)])
    assert rtdw.value("SELECT count(*) FROM history.orders") == 4
    assert (
        rtdw.value(
            "SELECT count(DISTINCT _end_seq) FROM (FROM history.orders UNION BY NAME FROM history.cities)"
        )
        == 1
    )


@only_on("mariadb")
def test_refusals(rtdw, db):
    assert "no captured table" in rtdw.run("capture", db.reader, "--poll", "changed", status=2).stderr
    assert "not a time stamp" in rtdw.run("capture", db.reader, "--poll", "total", status=2).stderr
    assert "for PostgreSQL and MySQL" in rtdw.run("capture", "sqlite:///a.db", "--poll", status=2).stderr

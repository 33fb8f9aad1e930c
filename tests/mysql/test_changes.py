"""Changes of every kind reach the warehouse, which then equals the source."""

import re
import threading

import pytest

from tests.mysql.conftest import only_on
from tests.mysql.server import numbers
from tests.test_limits import peak_megabytes
from tests.toolkit import public_file

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, name varchar(50))"


def test_snapshot_then_changes(pipeline, db, rtdw):
    db.execute(
        ITEMS,
        "CREATE TABLE bag (n int, `_op` text)",
        "CREATE TABLE emptied (id int NOT NULL UNIQUE) ENGINE=MyISAM",
        "INSERT INTO items VALUES (1, 'one'), (2, 'two'), (3, NULL)",
        "INSERT INTO bag VALUES (1, 'a'), (1, 'a'), (NULL, NULL)",
    )
    assert pipeline.sync().truncated == ["bag", "emptied", "items"]
    db.execute(
        "BEGIN; UPDATE items SET id = 9 WHERE id = 1; DELETE FROM items WHERE id = 2; COMMIT",
        "REPLACE INTO items VALUES (3, 'three')",
        "BEGIN; INSERT INTO items VALUES (4, 'undone'); ROLLBACK",
        "BEGIN; INSERT INTO items VALUES (5, ''); SAVEPOINT s; DELETE FROM items; ROLLBACK TO s; COMMIT",
        "DELETE FROM bag WHERE n = 1 LIMIT 1; UPDATE bag SET n = 7 WHERE n IS NULL",
        "INSERT INTO emptied VALUES (1), (2); TRUNCATE emptied; INSERT INTO emptied VALUES (3)",
    )
    result = pipeline.sync()
    assert result.truncated == ["emptied"]
    pipeline.assert_equal("items", "bag", "emptied")
    moved, deleted = [line for line in result.lines if line["_op"] in ("update", "delete")][:2]
    assert moved["_before"] == {"id": 1, "name": "one"} and moved["_tx"] == deleted["_tx"]
    assert {line["_op"] for line in pipeline.sync().lines} == {"open", "commit"}


def test_long_events_of_unlike_tables_in_one_block(pipeline, db):
    kinds = {"int": "n", "text": "repeat('x', n % 5)", "varchar(9)": "nullif(n % 3, 0)", "bigint": "NULL"}
    pairs = list(kinds.items()) * 11
    tables = {f"t{width}": pairs[width % 4 :][:width] for width in (1, 2, 7, 8, 9, 13, 40)}
    for name, columns in tables.items():
        fields = "".join(f", c{place} {kind}" for place, (kind, _) in enumerate(columns))
        db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY{fields})")
    pipeline.sync()
    for name, columns in tables.items():
        db.execute(
            f"INSERT INTO {name} SELECT n, {', '.join(value for _, value in columns)} FROM {numbers(900)}",
            f"UPDATE {name} SET c0 = 7 WHERE id % 4 = 0; DELETE FROM {name} WHERE id % 9 = 0",
        )
    assert not pipeline.sync().truncated
    pipeline.assert_equal(*tables)


@pytest.mark.thorough
@only_on("mariadb")
def test_a_wide_table_adds_no_memory_to_the_rows_of_a_busy_narrow_one(pipeline, db, rtdw):
    db.execute(ITEMS, f"CREATE TABLE wide (id int PRIMARY KEY{''.join(f', c{n} int' for n in range(900))})")
    pipeline.sync()
    inserts = (f"INSERT INTO {'items' if n % 10_000 else 'wide'} (id) VALUES ({n})" for n in range(60_000))
    db.execute("BEGIN", *inserts, "COMMIT")
    assert peak_megabytes(rtdw, f"rtdw-capture {db.url} | rtdw-load") < 350
    pipeline.assert_equal("items", "wide")


@pytest.mark.thorough
def test_chinook_equals_its_source(pipeline, db, rtdw):
    script = public_file("chinook/Chinook_MySql.sql").read_text(encoding="utf-8-sig")
    tables, rows = re.split(r"(?=INSERT INTO)", script.split("USE `Chinook`;")[1], maxsplit=1)
    db.execute(tables)
    schemas = {line["_table"]: line for line in pipeline.sync().lines if line["_op"] == "schema"}
    assert schemas["PlaylistTrack"]["key"] == ["PlaylistId", "TrackId"]
    assert schemas["Album"]["references"] == [
        {"columns": ["ArtistId"], "table": "Artist", "to": ["ArtistId"]}
    ]
    db.execute(rows)
    assert pipeline.sync().truncated == []
    for table in schemas:
        expected = [
            tuple(value.isoformat() if hasattr(value, "isoformat") else value for value in row)
            for row in db.rows(f"SELECT * FROM {table} ORDER BY 1, 2")
        ]
        assert rtdw.rows(f"SELECT * FROM {table} ORDER BY 1, 2") == expected
    pipeline.sync("--resync")  # the snapshot agrees with the log, so it adds no version
    versions = " + ".join(f"(SELECT count(*) FROM history.{table})" for table in schemas)
    assert rtdw.value(f"SELECT {versions}") == 15_607


def test_compressed_events_are_read(pipeline, db, server, setting):
    db.execute("CREATE TABLE notes (id int PRIMARY KEY, body text)")
    pipeline.sync()
    if server.is_mariadb:
        setting("log_bin_compress", 1)
        setting("log_bin_compress_min_len", 10)
    db.execute(
        "DO 0" if server.is_mariadb else "SET binlog_transaction_compression = ON",
        "INSERT INTO notes VALUES (0, 'gone'); TRUNCATE TABLE notes",
        f"INSERT INTO notes SELECT n, repeat(concat('note ', n), 400) FROM {numbers(2000)}",
        "UPDATE notes SET body = 'short' WHERE id % 2; DELETE FROM notes WHERE id % 3 = 0",
    )
    file = db.rows("SHOW BINARY LOGS")[-1][0]
    assert re.search(
        "compressed|payload", str([row[2] for row in db.rows(f"SHOW BINLOG EVENTS IN '{file}'")])
    )
    assert pipeline.sync().truncated == ["notes"]
    pipeline.assert_equal("notes")


def test_xa_rows_count_only_once_committed(pipeline, db, rtdw):
    def prepare(name, id_):
        db.execute(
            f"XA START '{name}'; INSERT INTO items VALUES ({id_}, ''); XA END '{name}'; XA PREPARE '{name}'"
        )

    db.execute(ITEMS)
    pipeline.sync()
    for id_, name in enumerate(("undone", "done", "late")):
        prepare(name, id_)
    db.execute(
        "XA START 'one'; INSERT INTO items VALUES (3, ''); XA END 'one'; XA COMMIT 'one' ONE PHASE",
        "XA ROLLBACK 'undone'",
        "XA COMMIT 'done'",
    )
    assert pipeline.sync().truncated == []
    assert rtdw.rows("SELECT id FROM history.items ORDER BY 1") == [(1,), (3,)]
    db.execute("XA COMMIT 'late'")
    pipeline.sync()
    assert rtdw.rows("SELECT id FROM history.items ORDER BY 1") == [(1,), (2,), (3,)]


def test_what_foreign_keys_do_is_not_lost(pipeline, db, server):
    db.execute(
        "CREATE TABLE shops (id int PRIMARY KEY, name text)",
        "CREATE TABLE orders (id int PRIMARY KEY, shop int,"
        " FOREIGN KEY (shop) REFERENCES shops (id) ON DELETE CASCADE ON UPDATE CASCADE)",
        "CREATE TABLE parcels (id int PRIMARY KEY, o int,"
        " FOREIGN KEY (o) REFERENCES orders (id) ON DELETE SET NULL)",
        "INSERT INTO shops VALUES (1, 'a'), (2, 'b')",
        "INSERT INTO orders VALUES (1, 1), (2, 2); INSERT INTO parcels VALUES (1, 1), (2, 2)",
    )
    pipeline.sync("--exclude shops")
    db.execute("UPDATE shops SET name = 'renamed'; INSERT INTO shops VALUES (3, 'c')")
    assert pipeline.sync("--exclude shops").truncated == []
    for change in ("UPDATE shops SET id = 5 WHERE id = 2", "DELETE FROM shops WHERE id = 1"):
        db.execute(change)
        pipeline.sync("--exclude shops")
        pipeline.assert_equal("orders", "parcels")


def test_sessions_that_log_too_little_cost_a_snapshot(pipeline, db):
    db.execute(
        ITEMS, "CREATE TABLE other (id int PRIMARY KEY)", "INSERT INTO items VALUES (1, 'a'), (2, 'b')"
    )
    pipeline.sync()
    db.execute("SET binlog_row_image = MINIMAL", "UPDATE items SET id = 3 WHERE id = 1")
    assert pipeline.sync().truncated == ["items"]
    pipeline.assert_equal("items")
    db.execute("SET binlog_format = STATEMENT", "DELETE FROM items WHERE id = 2")
    pipeline.sync()
    pipeline.assert_equal("items")


def test_migrations(pipeline, db, rtdw, server):
    elsewhere = server.database()
    db.execute(ITEMS, "CREATE TABLE quiet (id int PRIMARY KEY)", "CREATE TABLE doomed (id int PRIMARY KEY)")
    pipeline.sync()
    elsewhere.execute(
        "CREATE TABLE quiet (x text); INSERT INTO quiet VALUES ('x'); TRUNCATE quiet; DROP TABLE quiet"
    )
    db.execute(
        "INSERT INTO items VALUES (1, 'before')",
        "/* a tool */ ALTER TABLE `items` ADD size int DEFAULT 4 AFTER id",
        "INSERT INTO items VALUES (2, 5, 'after')",
        "CREATE TABLE added (id int PRIMARY KEY, q int REFERENCES quiet (id))",
        "INSERT INTO added VALUES (1, NULL)",
        "CREATE INDEX by_id ON quiet (id); INSERT INTO quiet VALUES (1)",
        "INSERT INTO doomed VALUES (1); DROP TABLE doomed",
    )
    assert pipeline.sync().truncated == ["added", "items"]
    assert rtdw.query("FROM items ORDER BY id") == [
        {"id": 1, "size": 4, "name": "before"},
        {"id": 2, "size": 5, "name": "after"},
    ]
    assert rtdw.rows("FROM doomed") == [(1,)]
    # These leave the catalog as it was.
    elsewhere.execute(
        f"CREATE TABLE fresh LIKE {db.name}.items; INSERT INTO fresh VALUES (7, 7, 'swapped in')",
        f"RENAME TABLE {db.name}.items TO stale, fresh TO {db.name}.items",
    )
    assert pipeline.sync().truncated == ["items"]
    pipeline.assert_equal("items", "added", "quiet")


@only_on("mariadb")
def test_selection(pipeline, db, rtdw):
    db.execute(
        "CREATE TABLE users (id int PRIMARY KEY, email text, city text); CREATE TABLE audit (what text)",
        "INSERT INTO users VALUES (1, 'secret', 'Oslo')",
    )
    flags = "--exclude audit --columns users.id,users.city"
    first = pipeline.sync(flags)
    db.execute("UPDATE users SET city = 'Rome'; INSERT INTO audit VALUES ('secret')")
    assert "secret" not in str(first.lines + pipeline.sync(flags).lines)
    assert rtdw.query("FROM users") == [{"id": 1, "city": "Rome"}]
    assert "Did you mean users?" in rtdw.run("capture", db.url, "--tables", "user", status=2).stderr
    assert pipeline.sync("--exclude audit").truncated == ["users"]
    assert pipeline.sync("--resync users").truncated == ["audit", "users"]
    pipeline.assert_equal("users", "audit")


def test_snapshots_among_writers_miss_and_double_nothing(pipeline, db, rtdw, server, setting):
    if not server.is_mariadb:  # something is then always committing, so that capture must take the lock
        setting("binlog_group_commit_sync_delay", 50_000)
    db.execute(
        "CREATE TABLE bag (n int); CREATE TABLE total (id int PRIMARY KEY, n int)",
        "INSERT INTO total VALUES (1, 0)",
    )
    done = threading.Event()

    def write():
        with db.session() as run:
            while not done.is_set():
                run("BEGIN; INSERT INTO bag VALUES (1); UPDATE total SET n = n + 1; COMMIT;" * 5)

    writers = [threading.Thread(target=write) for _ in range(3)]
    for writer in writers:
        writer.start()
    try:
        for flags in ("", "--resync bag"):
            pipeline.sync(flags)
            assert rtdw.value("SELECT (SELECT count(*) FROM bag) = (SELECT n FROM total)")
    finally:
        done.set()
        for writer in writers:
            writer.join()
    pipeline.sync()
    assert rtdw.value("SELECT count(*) FROM bag") == db.value("SELECT count(*) FROM bag") > 0


@only_on("mariadb")
def test_a_row_longer_than_a_packet(pipeline, db, rtdw):
    db.execute("CREATE TABLE big (id int PRIMARY KEY, body longtext, n int)")
    db.execute("INSERT INTO big VALUES (1, concat(repeat('a', 17000000), 'z'), 1)")
    rtdw.shell(f"rtdw-capture {db.url} | rtdw-load")
    db.execute("INSERT INTO big SELECT 2, body, 2 FROM big")
    rtdw.shell(f"rtdw-capture {db.url} | rtdw-load")
    sums = "SELECT id, md5(body), n FROM big ORDER BY id"
    assert rtdw.rows(sums) == db.rows(sums)

"""Snapshots that are cut off resume, and are seen whole or not at all."""

from collections import Counter

import pytest

from tests.holds import cut, held_files, is_visible
from tests.toolkit import eventually, parse, require

ROWS = 5000
SHOP = f"""
    CREATE TABLE a_regions (id int PRIMARY KEY, name text);
    CREATE TABLE items (id int PRIMARY KEY, amount int, note text);
    CREATE TABLE z_totals (id int PRIMARY KEY, amount bigint);
    INSERT INTO a_regions VALUES (1, 'north');
    INSERT INTO items SELECT n, 1, 'note' FROM generate_series({ROWS}, 1, -1) n;
    INSERT INTO z_totals VALUES (1, {ROWS});
"""
TABLES = "a_regions", "items", "z_totals"
WRITES = """
    UPDATE items SET amount = amount + 1 WHERE id % 100 = 0;
    DELETE FROM items WHERE id % 100 = 1;
    UPDATE items SET id = id + 10000 WHERE id IN (2, 4902);
    UPDATE items SET id = -id WHERE id IN (3, 4903);
    INSERT INTO items VALUES (0, 7, 'early'), (20000, 7, 'late');
    UPDATE z_totals SET amount = (SELECT sum(amount) FROM items);
    UPDATE a_regions SET name = 'south';
"""


def test_two_cuts_with_writes_and_sweeps_between(pipeline, db, rtdw):
    db.execute(SHOP)
    cut(rtdw, db.url)
    db.execute(WRITES)
    rtdw.run("sweep")
    cut(rtdw, db.url)
    assert not is_visible(rtdw, "a_regions") and not is_visible(rtdw, "items")
    db.execute("UPDATE items SET note = 'again' WHERE id % 7 = 0")
    last = pipeline.sync()
    assert last.truncated == ["z_totals"]
    assert 0 < sum(line["_op"] == "insert" for line in last.lines) < 1200
    pipeline.assert_equal(*TABLES)
    stamps = " UNION ".join(f"SELECT _valid_from FROM history.{table}" for table in TABLES)
    assert len(rtdw.rows(stamps)) == 1
    assert not held_files(rtdw) and len(db.traces()) == 2
    db.execute("DELETE FROM items WHERE id < 100")
    assert not pipeline.sync().truncated
    pipeline.assert_equal("items")


@pytest.mark.parametrize("resync", ["--resync", "--resync items"])
def test_a_resumed_resync_invents_no_history(pipeline, db, rtdw, resync):
    db.execute(SHOP)
    pipeline.sync()
    cut(rtdw, db.url, resync)
    db.execute("UPDATE items SET amount = 2 WHERE id IN (1, 4999); DELETE FROM items WHERE id IN (2, 4998)")
    assert rtdw.value("SELECT count(*) FROM items") == ROWS
    assert "items" not in pipeline.sync(resync).truncated
    pipeline.assert_equal(*TABLES)
    assert rtdw.value("SELECT count(*) FROM history.items") == ROWS + 2
    assert len(db.traces()) == 2


def test_collated_keys_and_large_values(pipeline, db, rtdw):
    require(db.rows("SELECT 1 FROM pg_collation WHERE collname = 'und-x-icu'"), "PostgreSQL's ICU support")
    db.execute(rf"""
        CREATE TABLE items (
            name text COLLATE "und-x-icu", day int, amount int, body text, PRIMARY KEY (name, day)
        );
        ALTER TABLE items ALTER body SET STORAGE EXTERNAL;
        INSERT INTO items SELECT chr(CASE WHEN n % 2 = 0 THEN 65 ELSE 97 END + n % 26) || '''\%', n, 0,
            CASE WHEN n % 499 = 0 THEN repeat('x', 3000) END FROM generate_series(1, {ROWS}) n
    """)
    cut(rtdw, db.url)
    db.execute("UPDATE items SET amount = day")
    assert not pipeline.sync().truncated
    pipeline.assert_equal("items")


def test_through_rules_that_rename_and_filter(pipeline, db, rtdw):
    db.execute(SHOP)
    rule = "CREATE TABLE amounts AS SELECT id AS number, amount FROM items WHERE amount < 2"
    rest = f"rtdw-transform '{rule}' | rtdw-load --prefix shop_"
    cut(rtdw, db.url, rest=rest)
    db.execute(WRITES)
    rtdw.shell(f"rtdw-capture {db.url} | {rest}")
    expected = db.rows("SELECT id, amount FROM items WHERE amount < 2")
    assert Counter(rtdw.rows("FROM shop_amounts")) == Counter(expected)


def test_rows_kept_under_other_rules_are_never_seen(pipeline, db, rtdw):
    db.execute(SHOP)
    cut(rtdw, db.url)
    line = f"rtdw-capture {db.url} | rtdw-transform 'SELECT id, upper(note) AS note FROM items' | rtdw-load"
    assert "other rules" in rtdw.shell(line, status=75).stderr
    rtdw.shell(line)
    assert rtdw.rows("SELECT note, count(*) FROM items GROUP BY note") == [("NOTE", ROWS)]
    assert not held_files(rtdw) and len(db.traces()) == 2


@pytest.mark.parametrize(
    "mishap",
    [
        "ALTER TABLE items ADD extra int DEFAULT 5",
        "TRUNCATE items; INSERT INTO items VALUES (1, 1, 'a'), (4000, 1, 'b')",
        "ALTER TABLE items RENAME TO goods",
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT temporary",
    ],
    ids=["migrated", "truncated", "renamed", "slot dropped"],
)
def test_what_was_copied_no_longer_stands(pipeline, db, rtdw, mishap):
    db.execute(SHOP)
    cut(rtdw, db.url)
    db.execute(mishap)
    pipeline.sync()
    table = "goods" if "goods" in mishap else "items"
    pipeline.assert_equal(table)
    assert rtdw.value(f"SELECT count(*) FROM history.{table}") == db.value(f"SELECT count(*) FROM {table}")
    assert table == "items" or not is_visible(rtdw, "items")
    assert not held_files(rtdw) and len(db.traces()) == 2


def test_a_follower_resumes_after_a_lost_connection(pipeline, db, rtdw):
    db.execute(SHOP)
    rtdw.start(f"rtdw-capture {db.url} -f --max-rate 1500 2> capture.log | tee stream.ndjson | rtdw-load")
    eventually(lambda: held_files(rtdw))
    db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'rtdw-capture'",
        WRITES,
    )
    pipeline.await_rows("SELECT name FROM a_regions", [("south",)])
    pipeline.assert_equal(*TABLES)
    assert (rtdw.folder / "stream.ndjson").read_text().count('"truncate","_table":"items"') == 1


def test_from_another_host(pipeline, db, rtdw):
    db.execute(SHOP)
    rtdw.load([])
    elsewhere = f'{db.url} -w nowhere --after "$(rtdw-status --position {db.name})"'
    cut(rtdw, elsewhere)
    db.execute(WRITES)
    rtdw.shell(f"rtdw-capture {elsewhere} | tee stream | rtdw-load")
    assert '"truncate","_table":"items"' not in (rtdw.folder / "stream").read_text()
    pipeline.assert_equal(*TABLES)
    assert len(db.traces()) == 2


def test_looking_and_small_snapshots_have_no_holds(pipeline, db, rtdw):
    db.execute(SHOP)
    looked = parse(rtdw.shell(f"rtdw-capture {db.url} --max-rate 2000 | head -n 2500", status=None).stdout)
    eventually(lambda: not db.traces())
    assert not rtdw.warehouse.exists()
    assert "hold" not in {line["_op"] for line in [*looked, *pipeline.sync().lines]}

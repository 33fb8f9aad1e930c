"""Snapshots that are cut off resume, and are seen whole or not at all."""

from collections import Counter

from tests.holds import cut, held_files, is_visible
from tests.mysql.conftest import only_on
from tests.mysql.server import numbers

ROWS = 5000


def test_a_key_of_several_kinds_with_writes_between_the_runs(pipeline, db, rtdw):
    db.execute(
        "CREATE TABLE items (name varchar(9) CHARSET latin1, at timestamp(3), tag binary(2), id int,"
        " amount int, PRIMARY KEY (name, at, tag, id))",
        "CREATE TABLE totals (id int PRIMARY KEY, amount int)",
        "INSERT INTO items SELECT elt(1 + n % 3, 'a''', 'B', 'é'), from_unixtime(1e9 + n % 2 / 4),"
        f" char(n % 5), n, 1 FROM {numbers(ROWS)}",
    )
    cut(rtdw, db.url)
    db.execute(
        "UPDATE items SET amount = 2 WHERE id % 7 = 0",
        "DELETE FROM items WHERE id % 100 = 1",
        "UPDATE items SET name = if(name = 'é', 'A', 'z') WHERE id % 100 = 2",
        "INSERT INTO totals SELECT 1, sum(amount) FROM items",
    )
    cut(rtdw, db.url)
    assert not is_visible(rtdw, "items")
    db.execute("UPDATE items SET amount = amount + 1")
    last = pipeline.sync()
    assert last.truncated == ["totals"]
    assert 0 < sum(line["_op"] == "insert" for line in last.lines) < 1200
    query = "SELECT name, id, amount FROM items"
    assert Counter(rtdw.rows(query)) == Counter(db.rows(query))
    assert not held_files(rtdw)


@only_on("mariadb")
def test_a_table_that_is_migrated_or_renamed_meanwhile_starts_again(pipeline, db, rtdw):
    db.execute("CREATE TABLE items (id int PRIMARY KEY)", f"INSERT INTO items SELECT n FROM {numbers(ROWS)}")
    cut(rtdw, db.url)
    db.execute("ALTER TABLE items ADD extra int DEFAULT 5")
    cut(rtdw, db.url)
    db.execute("RENAME TABLE items TO goods")
    assert "discarded" in pipeline.sync().stderr
    pipeline.assert_equal("goods")
    assert not is_visible(rtdw, "items")

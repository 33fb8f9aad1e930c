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


def test_a_key_of_the_other_kinds(pipeline, db, rtdw):
    """Each part sorts otherwise as text, and every part decides the order of some rows."""
    own = ("uuid", "concat(lpad(n % 2, 8, 0), '-0000-1000-8000-', lpad(1 - n % 2, 12, 0))")
    parts = {
        "a": ("enum('z', 'it''s', 'a')", "1 + n % 3"),
        "b": own if "MariaDB" in db.value("SELECT version()") else ("bit(4)", "9 + n % 2"),
        "c": ("decimal(30,20)", "9.00000000000000000001 + n % 5"),
        "d": ("time(2)", "sec_to_time(n % 7 / 4)"),
        "e": ("year", "2000 + n % 2"),
        "f": ("float", "n / 7"),
    }
    columns = ", ".join(f"{name} {type_}" for name, (type_, _) in parts.items())
    db.execute(
        f"CREATE TABLE items ({columns}, id int, amount int, PRIMARY KEY ({', '.join(parts)}))",
        f"INSERT INTO items SELECT {', '.join(it for _, it in parts.values())}, n, 1 FROM {numbers(ROWS)}",
    )
    cut(rtdw, db.url)
    db.execute("UPDATE items SET amount = id", "DELETE FROM items WHERE id % 100 = 1")
    last = pipeline.sync()
    assert not last.truncated
    counts = Counter(line["_op"] for line in last.lines)
    assert counts["update"] > 1000 and counts["update"] + counts["insert"] - counts["delete"] == ROWS - 50
    query = "SELECT a, id, amount FROM items"
    assert Counter(rtdw.rows(query)) == Counter(db.rows(query))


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

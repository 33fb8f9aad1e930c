"""A source that goes on after rows were erased, after others expired, and after a restore."""

from tests.erasing import traces

TABLES = """
    CREATE TABLE people (id int PRIMARY KEY, name text, essay text);
    CREATE TABLE notes (id int PRIMARY KEY, written date, seen int, essay text);
    CREATE TABLE visits (name text);
    ALTER TABLE people ALTER essay SET STORAGE EXTERNAL;
    ALTER TABLE notes ALTER essay SET STORAGE EXTERNAL;
    ALTER TABLE visits REPLICA IDENTITY FULL;
    INSERT INTO people VALUES (1, 'Lovelace', repeat('a', 9000)), (2, 'b', repeat('b', 9000));
    INSERT INTO notes VALUES (1, '2001-01-01', 0, repeat('c', 9000));
    INSERT INTO visits VALUES ('Lovelace'), ('b');
"""


def test_changes_to_lost_rows_pass_and_a_restore_is_noticed(pipeline, db, rtdw):
    db.execute(TABLES)
    pipeline.sync()
    rtdw.shell(
        "rtdw-admin erase people --where 'id = 1' && rtdw-admin erase visits --where \"name <> 'b'\""
        " && rtdw-sweep --retain notes:written=30d && rtdw-admin backup copy"
    )
    db.execute("UPDATE people SET name = name || '!'; UPDATE notes SET seen = 1")
    db.execute("DELETE FROM visits WHERE name = 'Lovelace'")
    pipeline.sync()
    assert rtdw.rows("select id, name, length(essay), (select count(*) from notes) from people") == [
        (2, "b!", 9000, 0)
    ]
    assert traces(rtdw.warehouse, "Lovelace") == []

    db.execute("UPDATE notes SET written = current_date")  # it is wanted again, but its essay has gone
    assert "--resync" in pipeline.sync(status=65).stderr

    rtdw.shell("rm -r warehouse && rtdw-admin backup -w copy warehouse")
    assert "restored from a backup" in pipeline.sync(status=1).stderr
    pipeline.sync("--resync")
    db.execute("INSERT INTO visits VALUES ('c')")
    pipeline.sync()
    pipeline.assert_equal("people", "visits")
    assert rtdw.rows("select id, seen, length(essay) from notes") == [(1, 1, 9000)]

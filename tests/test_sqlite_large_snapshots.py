"""Snapshots that are cut off resume, and are seen whole or not at all."""

import re

import pytest

from rtdw_cli.sources import pacing
from tests import events
from tests.holds import cut, held_files, is_visible
from tests.sqlite_app import App, changes, snapshots
from tests.toolkit import parse

NUMBERS = "WITH n (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 5000)"
SHOP = f"""
    CREATE TABLE items (id INTEGER PRIMARY KEY, amount INTEGER);
    CREATE TABLE totals (name TEXT PRIMARY KEY, amount INTEGER);
    {NUMBERS} INSERT INTO items SELECT id, 1 FROM n;
"""


def test_two_cuts_with_writes_between(rtdw):
    app = App(rtdw)
    app.run(SHOP)
    cut(rtdw, app.url, "--install-triggers")
    app.run("""
        UPDATE items SET amount = 2 WHERE id % 7 = 0;
        DELETE FROM items WHERE id % 100 = 1;
        UPDATE items SET id = iif(id < 100, id + 10000, -id) WHERE id IN (2, 4902);
        INSERT INTO totals SELECT 'all', sum(amount) FROM items;
    """)
    cut(rtdw, app.url)
    assert not is_visible(rtdw, "items")
    last = app.sync()
    assert snapshots(last) == ["totals"] and 0 < len(changes(last)) < 1200
    app.assert_mirrored()
    assert not held_files(rtdw)


def test_a_value_that_changes_a_type_starts_the_table_again(rtdw):
    app = App(rtdw, "delete")
    app.run(SHOP + "UPDATE items SET amount = 1.5")
    cut(rtdw, app.url, "--install-triggers")
    app.run("UPDATE items SET amount = 'n/a' WHERE id = 4000")
    assert "items" in snapshots(app.sync())
    assert rtdw.value("SELECT count(*) FROM history.items") == 5000


@pytest.mark.parametrize(
    "definition",
    [
        "(name TEXT PRIMARY KEY, n INTEGER, amount INTEGER)",
        "(name TEXT, n INTEGER, amount INTEGER, PRIMARY KEY (name COLLATE NOCASE, n DESC)) WITHOUT ROWID",
        "(name TEXT, n INTEGER, amount INTEGER)",
    ],
    ids=["text", "composite", "none"],
)
def test_other_keys_resume_too(rtdw, definition):
    app = App(rtdw)
    app.run(f"""
        CREATE TABLE items {definition}; {NUMBERS}
        INSERT INTO items SELECT substr('aBé', 1 + id % 3, 1) || id, id, 1 FROM n;
    """)
    cut(rtdw, app.url, "--install-triggers")
    app.run("""
        UPDATE items SET amount = 2 WHERE n % 7 = 0;
        DELETE FROM items WHERE n % 100 = 1;
        UPDATE items SET name = iif(name LIKE 'a%', 'z', 'A') || n WHERE n % 100 = 2;
        REPLACE INTO items SELECT name, n, 3 FROM items WHERE n % 100 = 3;
    """)
    last = app.sync()
    assert not snapshots(last) and len(changes(last)) < 3600
    app.assert_mirrored()


def test_rowids_that_may_have_been_renumbered_are_not_relied_on(rtdw):
    app = App(rtdw)
    app.run(f"CREATE TABLE items (n INTEGER); {NUMBERS} INSERT INTO items SELECT id FROM n")
    cut(rtdw, app.url, "--install-triggers")
    app.run("DELETE FROM items WHERE n < 500; VACUUM; CREATE VIEW later AS SELECT 1")
    app.sync()
    app.assert_mirrored("items")


def test_events_before_and_between_the_runs_come_once(rtdw):
    app = App(rtdw)
    app.run(events.SHOP + SHOP)
    events.write_template(rtdw, events.SHIPPED)
    cut(rtdw, app.url, events.FLAGS)
    app.run(events.ship(1))
    assert "items" not in snapshots(app.sync())
    app.run(events.ship(2))
    cut(rtdw, app.url, "--resync items")
    app.run(events.ship(3) + "UPDATE customers SET name = name || '!'")
    assert not snapshots(app.sync("--resync items"))
    assert rtdw.rows(events.EVENTS) == [(1, "Ada", None), (2, "Bo", None), (3, "Bo", None)]


def test_status_a_lost_resume_line_and_another_host(rtdw):
    app = App(rtdw)
    app.run(SHOP)
    rtdw.load([])
    elsewhere = f'{app.url} -w nowhere --install-triggers --after "$(rtdw-status --position shop)"'
    cut(rtdw, elsewhere)
    [source] = [line for line in parse(rtdw.run("status").stdout) if line["kind"] == "source"]
    assert (source["snapshot_rows"], source["snapshot_tables"]) == (2000, ["items"])
    assert re.search(r"shop +1 +2,000 ", rtdw.run("status", "--format", "table").stdout)
    for rate in ("", "--max-rate 2000"):  # the rest ends in a commit, or in another hold
        line = f"""rtdw-capture {elsewhere} {rate} | grep -v '"_op":"resume"' | rtdw-load"""
        assert "resume line is missing" in rtdw.shell(line, status=65).stderr
    rtdw.shell(f"rtdw-capture {elsewhere} | tee stream | rtdw-load")
    assert len(changes(parse((rtdw.folder / "stream").read_text()))) == 3000
    app.assert_mirrored()


def test_no_row_comes_sooner_than_the_rate_allows(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(pacing.time, "monotonic", lambda: clock[0])
    pace = pacing.Pace(100, lambda seconds: clock.append(clock.pop() + seconds))
    for piece in pace.pieces(255):
        assert clock[0] == pytest.approx(piece.stop / 100)
    clock[0] += 60  # a stall earns no burst
    times = [clock[0] for _ in pace.pieces(110)]
    assert times[-1] - times[0] == pytest.approx(1)

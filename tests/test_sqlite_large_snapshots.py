"""Snapshots that are cut off resume, and are seen whole or not at all."""

import pytest

from rtdw_cli.sources import pacing
from tests.holds import cut, held_files, is_visible
from tests.sqlite_app import App, changes, snapshots

SHOP = """
    CREATE TABLE items (id INTEGER PRIMARY KEY, amount INTEGER);
    CREATE TABLE totals (name TEXT PRIMARY KEY, amount INTEGER);
    WITH n (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 5000)
    INSERT INTO items SELECT id, 1 FROM n;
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


def test_no_row_comes_sooner_than_the_rate_allows(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(pacing.time, "monotonic", lambda: clock[0])
    pace = pacing.Pace(100, lambda seconds: clock.append(clock.pop() + seconds))
    for piece in pace.pieces(255):
        assert clock[0] == pytest.approx(piece.stop / 100)
    clock[0] += 60  # a stall earns no burst
    times = [clock[0] for _ in pace.pieces(110)]
    assert times[-1] - times[0] == pytest.approx(1)

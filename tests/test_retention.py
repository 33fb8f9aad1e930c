from datetime import UTC, datetime, timedelta

from rtdw_cli.warehouse.locks import exclusive
from tests.erasing import traces
from tests.toolkit import eventually

NOW = datetime.now(UTC)


def ago(days):
    return (NOW - timedelta(days=days)).isoformat()


def test_history_expires_but_for_what_is_needed(rtdw):
    def version(n, days):
        rtdw.load([{"_table": "t", "id": 1, "n": n, "_ts": ago(days)}])

    rtdw.load([{"_table": "t", "id": id_, "n": 1, "_ts": ago(100)} for id_ in range(1, 100)], "--key", "id")
    rtdw.run("sweep", "--freeze", "close")
    version(2, 90)
    version(3, 80)
    rtdw.shell("rtdw-tail t --cursor copy | rtdw-load -w copy")
    version(4, 70)
    version(5, 5)
    history = "select n from history.t where id = 1 order by n"

    rtdw.run("sweep", "--retain", "t=30d")
    assert rtdw.rows(history) == [(1,), (3,), (4,), (5,)]
    rtdw.shell("rtdw-tail t --cursor copy | rtdw-load -w copy && rtdw-sweep --retain t=30d")
    assert rtdw.rows(history) == [(1,), (4,), (5,)]

    assert "expired up to _seq 4" in rtdw.run("query", history).stderr
    assert rtdw.run("query", "select count(*) as history from t").stderr == ""
    for point, n in (("close", 1), ("4", 4), (ago(60), 4)):
        assert rtdw.value("select n from t where id = 1", "--as-of", point) == n
    for arguments in (
        ["query", "from t", "--as-of", "3"],
        ["query", "from t", "--as-of", ago(75)],
        ["tail", "--from", "1"],
        ["tail", "--from", "4"],
        ["stage", "outbox"],
        ["sweep", "--freeze", "late", "--as-of", "2"],
    ):
        assert "has expired" in rtdw.run(*arguments, status=1).stderr
    assert "begins with the rows" in rtdw.shell("rtdw-tail | rtdw-load -w fresh").stderr
    present = rtdw.rows("from t order by id")
    assert (
        rtdw.rows("from t order by id", "-w", "fresh")
        == rtdw.rows("from t order by id", "-w", "copy")
        == present
    )

    rtdw.shell("rtdw-admin unfreeze close && rtdw-sweep --retain t=30d")
    assert rtdw.rows(history) == [(4,), (5,)]
    rtdw.run("query", "from t", "--as-of", "1", status=1)
    for rule in ("30d", "t=99999999w", "t:n=1d"):
        rtdw.run("sweep", "--retain", rule, status=2)


def test_old_events_expire_and_aggregates_keep_their_past(rtdw):
    def events(*pairs, options=()):
        rtdw.load([{"_table": "events", "at": ago(days), "who": who} for days, who in pairs], *options)

    events((50, "a"), (50, "b"), (40, "a"), (1, "c"))
    rtdw.run("agg", "add", "people", "select count(distinct who) as n from events")
    assert "would lose its past" in rtdw.run("sweep", "--retain", "events:at=30d", status=1).stderr
    rtdw.shell(
        "rtdw-agg drop people && rtdw-agg add total 'select count(*) as n from events'"
        " && rtdw-agg add daily 'select count(distinct who) as n from events' --time '\"at\"' --grain 1d"
        " && rtdw-sweep --retain events:at=30d"
    )
    assert rtdw.rows("select who from history.events") == [("c",)]
    seq = rtdw.value("select rtdw_seq()")

    events((50, "a"), (1, "c"), (1, "d"), options=["--replace"])  # the first is sent again
    both = "select (from agg.total), (select list(n order by bucket) from agg.daily_1d)"
    assert rtdw.rows(both) == [(5, [2, 1, 2])]
    rtdw.run("agg", "run")
    assert rtdw.rows(both) == [(5, [2, 1, 2])]
    assert rtdw.rows(both, "--as-of", seq) == [(4, [2, 1, 1])]
    assert rtdw.value("select count(*) from events", "--explain") == 3
    events((45, "late"))
    assert rtdw.rows(both) == [(6, [2, 1, 2])]  # a distinct count would need the day's other rows
    assert "may lack 2 of the rows" in rtdw.run("sweep", "--retain", "events:at=30d").stderr
    assert rtdw.rows(both) == [(6, [2, 1, 2])]


def test_a_late_row_with_a_higher_key_is_counted_though_another_sweep_is_under_way(rtdw):
    def events(*pairs):
        rtdw.load([{"id": id_, "seen": ago(days)} for id_, days in pairs], "--table", "t", "--key", "id")

    events((1, 50), (2, 40), (3, 1))
    rtdw.run("agg", "add", "total", "select count(*) as n from t")
    with exclusive(rtdw.warehouse / "static"):
        retaining = rtdw.start("rtdw-sweep --freeze now --retain t:seen=30d")
        eventually(lambda: rtdw.run("query", "from t", "--as-of", "now", status=None).returncode == 0)
    assert retaining.wait() == 0
    events((2, 40), (4, 45))
    assert "may lack 1 of the rows" in rtdw.run("sweep", "--retain", "t:seen=30d").stderr
    events((4, 45))
    assert rtdw.rows("select (from agg.total), list(id order by id) from t") == [(4, [3, 4])]


def test_erasing_reaches_an_aggregates_history_of_expired_versions(rtdw):
    rtdw.load([{"id": 1, "who": "ada@x.org"}], "--table", "t", "--key", "id")
    rtdw.run("agg", "add", "names", "select who, count(*) as n from t group by 1")
    rtdw.load([{"id": 1, "who": "nobody"}], "--table", "t")
    rtdw.shell("rtdw-sweep --retain t=0 && rtdw-admin erase t --where \"who = 'ada@x.org'\"")
    assert traces(rtdw.warehouse, "ada@") == []

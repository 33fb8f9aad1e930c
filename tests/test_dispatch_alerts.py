"""rtdw-dispatch on stdin, and rows that persist: actions set off by rtdw-watch and rtdw-trend."""

import os
import shlex
import signal
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.dispatching import received, subscribe
from tests.toolkit import ROOT, eventually, ndjson

QUERIES = """
-- name: delays
select city, count(*) as heavy from packages where weight > 100 and status = 'delayed' group by city;
-- name: everywhere
select count(*) as heavy from packages where status = 'delayed';
"""


def packages(rtdw, ids, status="delayed"):
    rows = [{"id": id_, "city": "Chicago", "weight": 150, "status": status} for id_ in ids]
    rtdw.load(rows, "--table", "packages", "--key", "id")


def test_delays_reroute_once_through_restarts_and_then_tell_a_supervisor(rtdw):
    def alerts(after):
        chicago = {"tables": ["delays"], "where": "city = 'Chicago' and heavy > 2"}
        subscribe(
            rtdw,
            reroute={**chicago, "on": ["enter"], "command": "cat >> rerouted"},
            supervisor={**chicago, "after": after, "command": "cat >> told"},
            keyless={"tables": ["everywhere"], "where": "heavy > 2", "on": ["enter", "leave"], "file": "all"},
        )

    (rtdw.folder / "delays.sql").write_text(QUERIES)
    once = "rtdw-watch -q delays.sql | rtdw-dispatch subs.toml --stdin"
    alerts("1h")
    packages(rtdw, range(2))
    following = rtdw.start(once.replace("watch", "watch -f"))
    packages(rtdw, [2])
    eventually(lambda: received(rtdw, "rerouted") and received(rtdw, "all"))
    time.sleep(0.2)
    rtdw.stop(following, signal.SIGTERM)
    eventually(lambda: rtdw.shell("flock -n subs.spool/stdin.lock true", status=None).returncode == 0)
    packages(rtdw, [3])
    rtdw.shell(once)
    assert received(rtdw, "rerouted", "heavy") == received(rtdw, "all", "heavy") == [(3,)]
    assert received(rtdw, "told") == []

    alerts("1ms")  # the time is up
    rtdw.shell(f"{once} && {once}")
    assert received(rtdw, "told", "_op", "city", "heavy") == [("insert", "Chicago", 4)]

    alerts("1h")
    packages(rtdw, range(4), "delivered")
    rtdw.shell(once)
    packages(rtdw, range(5))
    rtdw.shell(once)
    packages(rtdw, range(5), "delivered")
    alerts("1ms")  # the time is up again, but it has cleared while nothing ran
    rtdw.shell(once)
    assert received(rtdw, "rerouted", "heavy") == [(3,), (5,)] and len(received(rtdw, "told")) == 1
    assert received(rtdw, "all", "_op") == [("insert",), ("delete",)] * 2


def test_a_row_that_persists_in_the_log_is_told_of_by_the_clock(rtdw):
    def row(id_, status, minutes_ago):
        return {
            "id": id_,
            "status": status,
            "_ts": (datetime.now(UTC) - timedelta(minutes=minutes_ago)).isoformat(),
        }

    subscribe(rtdw, late={"start": True, "where": "status = 'held'", "after": "10m", "file": "late"})
    rows = [row(1, "held", 30), row(2, "held", 30), row(3, "held", 30), row(2, "free", 5), row(3, "free", 5)]
    rtdw.load([*rows, row(3, "held", 4), row(4, "held", 9.96)], "--table", "orders", "--key", "id")
    rtdw.start("exec rtdw-dispatch subs.toml -f")
    eventually(lambda: received(rtdw, "late", "id") == [(1,), (4,)])
    eventually(lambda: rtdw.rows("select line::json->>'id' from dispatch.waiting") == [("3",)])


def test_departures_of_rtdw_trend_page_once(rtdw):
    rtdw.shell(f"python {shlex.quote(str(ROOT / 'sample_data' / 'visits.py'))} | rtdw-load --table visits")
    sql = "select city, count(*) as visits from visits group by city"
    rtdw.run("agg", "add", "site", sql, "--time", "seen_at", "--grain", "1h")
    reports = rtdw.run("trend", "site").stdout
    (rtdw.folder / "reports").write_text(reports)
    starts = [(city,) for event, city in received(rtdw, "reports", "event", "city") if event == "start"]
    last = {
        id_: (event, city) for id_, event, city in received(rtdw, "reports", "departure", "event", "city")
    }
    subscribe(
        rtdw,
        page={"where": "until is null", "on": "enter", "file": "paged"},
        supervisor={"where": "until is null", "after": "1ms", "file": "told"},
        vague={"where": "direction is not null", "after": "1ms", "file": "vague"},
    )
    for _ in range(2):  # as from cron, with no cursor
        rtdw.run("dispatch", "subs.toml", "--stdin", stdin=reports)
    assert received(rtdw, "vague", "city") == received(rtdw, "told", "city")
    assert received(rtdw, "paged", "city") == starts and starts
    assert sorted(received(rtdw, "told", "city")) == sorted(
        (city,) for e, city in last.values() if e == "start"
    )


def test_changes_on_stdin_go_as_they_were_sent_and_wait_for_a_dead_target(rtdw):
    subscribe(
        rtdw,
        oslo={"where": "city = 'Oslo'", "file": "oslo"},
        dead={"command": "test -e mended && cat >> dead"},
    )
    changes = [
        {"id": 1, "city": "Oslo"},
        {"_op": "delete", "id": 7, "city": "Oslo"},
        {"_op": "update", "id": 8, "city": "Rome", "_before": {"id": 8, "city": "Oslo"}},
        {"_op": "truncate"},
        {"id": 9, "city": "Oslo", "new": True},
    ]
    rtdw.run("dispatch", "subs.toml", "--stdin", "--patience", "0", stdin=ndjson(changes), status=75)
    seen = [("insert", 1), ("delete", 7), ("delete", 8), ("truncate", None), ("insert", 9)]
    assert received(rtdw, "oslo", "_op", "id") == seen
    (rtdw.folder / "mended").touch()
    assert "stdin:1" in rtdw.run("dispatch", "subs.toml", "--stdin", stdin="not JSON\n", status=65).stderr
    assert received(rtdw, "dead", "_op", "id") == [
        (row.get("_op", "insert"), row.get("id")) for row in changes
    ]
    assert len(received(rtdw, "oslo")) == len(seen) and not rtdw.warehouse.exists()


def test_capture_asks_the_spool_so_each_line_is_dispatched_once(rtdw):
    subscribe(rtdw, all={"file": "all"})
    pipeline = "rtdw-capture -w subs.spool clicks.ndjson | rtdw-dispatch subs.toml --stdin"
    rtdw.shell(f"""echo '{{"n": 1}}' > clicks.ndjson; {pipeline}""")
    rtdw.shell(f"""echo '{{"n": 2}}' >> clicks.ndjson; {pipeline}""")
    assert received(rtdw, "all", "_table", "n") == [("clicks", 1), ("clicks", 2)]
    assert "-w " in rtdw.shell(pipeline.replace(" -w subs.spool", ""), status=75).stderr


@pytest.mark.parametrize("options", [(), ("--key", "id")], ids=["journal", "mirror"])
def test_a_spool_keeps_changes_only_until_all_have_had_them(rtdw, options):
    def dispatch(numbers, status=0):
        rows = ndjson({"id": n % 10, "n": n} for n in numbers)
        rtdw.run("dispatch", "subs.toml", "--stdin", "--patience", "0", *options, stdin=rows, status=status)
        return rtdw.value("select count(*) from history.stdin", "-w", "subs.spool")

    subscribe(rtdw, live={"where": "n % 10000 = 0", "file": "live"}, dead={"file": "later/dead"})
    assert dispatch(range(30_000), status=75) == 30_000
    (rtdw.folder / "later").mkdir()
    assert dispatch([30_000]) <= 11
    dispatch([40_000])
    assert received(rtdw, "later/dead", "n") == [(n,) for n in (*range(30_001), 40_000)]
    assert {n for (n,) in received(rtdw, "live", "n")} == set(range(0, 40_001, 10_000))
    rtdw.run("admin", "check", "-w", "subs.spool")


def test_erasing_in_a_spool_sends_nothing_again(rtdw):
    subscribe(rtdw, all={"file": "all"}, refusing={"columns": ["pay"], "command": "exit 65"})
    following = rtdw.start("exec rtdw-dispatch subs.toml --stdin", stdin=subprocess.PIPE)
    os.write(following.stdin.fileno(), ndjson([{"id": 1, "pay": 987654321}, {"id": 2, "pay": 5}]).encode())
    letters = "rtdw-dispatch subs.toml --stdin --dead-letters"
    eventually(lambda: received(rtdw, "all") and rtdw.shell(letters).stdout.count("\n") == 2)
    rtdw.run("admin", "erase", "stdin", "--where", "id = 1", "-w", "subs.spool")
    os.write(following.stdin.fileno(), ndjson([{"id": 3, "pay": 6}]).encode())
    eventually(lambda: (3,) in received(rtdw, "all", "id"))
    assert received(rtdw, "all", "id") == [(1,), (2,), (3,)]
    assert "987654321" not in rtdw.shell(letters).stdout

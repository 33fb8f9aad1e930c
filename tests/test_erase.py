import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import duckdb

from tests.erasing import traces
from tests.toolkit import eventually, ndjson, parse

ADA = "email = 'ada@x.org'"
TRACES = ("ada@", "Lovelace", "countess@", "Byron")
SUBSCRIPTION = """
[mail]
command = "false"
attempts = 1
"""
# The real command, killed as it enters a function.
KILLED = """
import os, sys
from rtdw_cli.commands.main import main
from rtdw_cli.serving.admin import derived, erase
owner, name = sys.argv[1].split(".")
setattr({"derived": derived, "erase": erase}[owner], name, lambda *arguments: os.kill(os.getpid(), 9))
sys.argv = ["rtdw-admin", *sys.argv[2:]]
main()
"""


def person(id_, email, name, total=1, **more):
    return {"_table": "people", "id": id_, "email": email, "name": name, "total": total, **more}


def others(ids, total=1):
    return [person(id_, f"p{id_}@x.org", f"P {id_}", total) for id_ in ids]


def erase(rtdw, table, where, *options, status=0):
    return parse(
        rtdw.run("admin", "erase", table, "--where", where, "--wait", "0", *options, status=status).stdout
    )


def test_a_person_leaves_every_file_and_every_result(rtdw):
    rtdw.load([*others(range(10, 60)), person(7, "ada@x.org", "Ada Byron", 5)], "--key", "id")
    by_email = "select email, max(name) as name, sum(total) as total from people group by 1"
    rtdw.run("agg", "add", "spend", by_email)
    rtdw.run("sweep", "--freeze", "close")
    rtdw.load([person(7, "countess@x.org", "Ada Lovelace", 6), *others([10], 2)])
    rtdw.run("sweep")  # too few changes to merge, so they make a delta
    moved = person(8, "countess@x.org", "Ada Lovelace", 7, _op="update", _before={"id": 7})
    bad = [
        person(8, None, "Lovelace", "n/a"),
        '{"email":"ada@x.org","na',
        "Ada Lovelace;7",
        person(11, "", "", "?"),
    ]
    rtdw.load([moved, *bad], "--table", "people", status=65)
    rtdw.shell(
        "rtdw-agg run && rtdw-mart add names 'select id, name from people' --latest"
        " && rtdw-cache add everyone 'select name from people' && rtdw-cache get everyone"
        " && rtdw-tail people --cursor copy | rtdw-load -w copy && rtdw-stage outbox people"
        " && rtdw-watch --cursor w 'select id, name from people' | rtdw-load -w watched"
        " && rtdw-admin backup kept"
    )
    before = rtdw.rows("from history.people where id >= 10 order by all")
    found = traces(rtdw.warehouse, *TRACES)

    planned = erase(rtdw, "people", ADA, "--dry-run")
    assert traces(rtdw.warehouse, *TRACES) == found != []
    done = erase(rtdw, "people", ADA)

    assert traces(rtdw.warehouse, *TRACES) == []
    assert [line | {"action": ""} for line in planned] == [line | {"action": ""} for line in done]
    assert [(line["name"], line["rows"], line["versions"]) for line in done[:2]] == [
        ("people", 1, 3),
        ("rejects", 3, 3),
    ]
    reported = {(line["kind"], line["name"].rpartition("/")[2]) for line in done}
    assert reported >= {
        ("staged folder", "outbox"),
        ("backup", "kept"),
        ("rtdw-tail", "copy"),
        ("mart", "names"),
    }
    assert rtdw.rows("from history.people order by all") == before
    assert rtdw.value("select count(*) from people", "--as-of", "close") == 50
    assert [json.loads(line)["id"] for (line,) in rtdw.rows("select line from rejects")] == [11]

    rtdw.load(others([99]))
    present = rtdw.rows("select id, name from people order by id")
    assert rtdw.rows("from agg.spend order by 1") == rtdw.rows(by_email + " order by 1", "--detail")
    rtdw.shell(
        "rtdw-tail people --cursor copy | rtdw-load -w copy && rtdw-mart run --latest && rtdw-admin check"
        " && rtdw-watch --cursor w 'select id, name from people' | rtdw-load -w watched"
    )
    [(watched,)] = rtdw.rows("select name from (show tables)", "-w", "watched")
    for table, folder in (("people", "copy"), (watched, "watched"), ("mart.names", "warehouse")):
        assert rtdw.rows(f"select id, name from {table} order by id", "-w", folder) == present
    assert "--mode full" in rtdw.run("stage", "outbox", "people", status=1).stderr
    rtdw.shell("rtdw-stage outbox people --mode full && rtdw-stage outbox people")


def test_keys_eras_dropped_columns_and_bags(rtdw):
    def schema(key, *columns):
        return {"_op": "schema", "_table": "t", "key": key, "columns": dict.fromkeys(columns, "varchar")}

    def from_database(lines, after, position):
        opening = {"_op": "open", "_source": "db", "_after": after}
        rtdw.load([opening, *lines, {"_op": "commit", "_source": "db", "_pos": position}])

    def row(id_, email, **more):
        return {"_table": "t", "id": id_, "email": email, **more}

    first = [row("1", "ada@x.org", maiden="Byron"), row("2", "b@x.org")]
    from_database([schema(["email"], "id", "email", "maiden"), *first], None, "1")
    rtdw.run("sweep")  # her key is now a bound in the catalog
    again = [{"_op": "truncate", "_table": "t"}, row("1", "ada@x.org"), row("2", "b@x.org")]
    from_database([schema(["id"], "id", "email"), *again], "1", "2")
    visit = {"_table": "visits", "who": "Lovelace"}
    renamed = visit | {"who": "countess@x.org", "_op": "update", "_before": {"who": "Lovelace"}}
    stray = row("9", "Byron", _op="delete")
    rtdw.load([row("1", "countess@x.org"), stray, visit, visit | {"who": "b"}, renamed])

    assert erase(rtdw, "t", "maiden = 'Byron' or email = 'Byron'")[0]["versions"] == 3
    assert erase(rtdw, "visits", "who = 'countess@x.org'")[0]["versions"] == 2

    assert traces(rtdw.warehouse, *TRACES) == []
    assert rtdw.rows("select id from history.t union all select who from history.visits order by 1") == [
        ("2",),
        ("2",),
        ("b",),
    ]
    assert (
        "Its columns: id, email, maiden"
        in rtdw.run("admin", "erase", "t", "--where", "x = 1", status=2).stderr
    )
    for mistake in ("true); drop view t; --", "7", "id in (select id from t)"):
        rtdw.run("admin", "erase", "t", "--where", mistake, status=2)


def test_the_condition_is_asked_once_and_slips_are_refused(rtdw):
    rtdw.load([*others(range(10, 200)), person(200, "ada@x.org", "Åda O'Byron")], "--key", "id")
    rtdw.load([{"_table": "requests", "who": 200}])
    rtdw.run(
        "agg", "add", "hers", "select id, count(*) as n from people where name = 'Åda O''Byron' group by 1"
    )
    for slip, why in (
        ("id in (select id from requests)", "--force"),
        ("id in (select id from agg.hers)", "aggreg"),
    ):
        assert why in rtdw.run("admin", "erase", "people", "--where", slip, status=2).stderr

    done = erase(rtdw, "people", "id = (select max(id) from history.people where _valid_to is null)")

    assert rtdw.rows("select count(*), max(id) from history.people") == [(190, 199)]
    assert [line["name"] for line in done if line["kind"].endswith("entry")] == ["hers"]


def test_backups_and_spools(rtdw):
    rtdw.load([person(1, "ada@x.org", "Ada Byron"), *others([2])], "--key", "id")
    rtdw.shell(
        "rtdw-admin backup next && rtdw-sweep"
        " && rtdw-mart add names 'select id, name from people' --to names.duckdb"
        " && rtdw-admin backup kept && rtdw-load && rtdw-mart run --latest && rtdw-stage outbox - </dev/null",
        ndjson(others([3])),
    )
    listed = {(line["kind"], line["name"].rpartition("/")[2]) for line in erase(rtdw, "people", ADA)}
    assert listed >= {("backup", "kept"), ("backup", "next"), ("spool", ".spool")}
    rtdw.run("admin", "backup", "next")
    there = erase(rtdw, "people", ADA, "-w", "kept")

    assert traces(rtdw.folder / "next", *TRACES) == traces(rtdw.folder / "kept", *TRACES) == []
    assert not any(line["name"].endswith("/kept") for line in there)
    with duckdb.connect(rtdw.folder / "names.duckdb") as target:  # the backup has not set it back
        assert target.execute("select id from names order by id").fetchall() == [(2,), (3,)]


def test_dead_letters_a_trend_and_an_unfinished_snapshot(rtdw):
    now = datetime.now(UTC)
    visits = [
        {"_table": "visits", "who": who, "seen": (now - timedelta(hours=hour)).isoformat()}
        for hour in range(1, 300)
        for who in ("ada@x.org", "b@x.org")
        for _ in range(2 + hour % 2 + 20 * (hour < 6))
    ]
    rtdw.load(visits)
    rtdw.run(
        "agg",
        "add",
        "v",
        "select who, count(*) as n from visits group by 1",
        "--time",
        "seen",
        "--grain",
        "1h",
    )
    rtdw.run("trend", "v_1h", "--cursor", "t")
    (rtdw.folder / "subs.toml").write_text(SUBSCRIPTION)
    rtdw.run("dispatch", "subs.toml")
    rtdw.load([visits[0], visits[-1]])
    rtdw.run("dispatch", "subs.toml", status=None)
    hold = {"_op": "hold", "_source": "db", "_id": "1", "_pos": "0", "_state": {}}
    rtdw.load([{"_op": "open", "_source": "db", "_after": None}, visits[0], hold], status=75)
    assert rtdw.value("select count(*) from dispatch.dead_letters") == 2

    done = erase(rtdw, "visits", "who = 'ada@x.org'")

    assert traces(rtdw.warehouse, "ada@") == []
    assert {"action": "discarded", "kind": "unfinished snapshot", "name": "db"} in done
    assert "b@x.org" in rtdw.value("select line from dispatch.dead_letters")
    rtdw.shell("rtdw-admin backup copy && rtdw-admin drop-table dispatch.dead_letters")
    rtdw.load([visits[-1]])
    rtdw.run("dispatch", "subs.toml", status=None)
    assert rtdw.value("select count(*) from dispatch.dead_letters") == 1
    rtdw.run("admin", "erase", "visits", "--where", "who = 'b@x.org'", "--force", "--wait", "0", "-w", "copy")
    assert "restored from" in rtdw.run("trend", "v_1h", "--cursor", "t", "-w", "copy", status=1).stderr


def test_a_second_run_finishes_a_killed_one(rtdw):
    rtdw.load([*others(range(3)), person(7, "ada@x.org", "Ada Byron")], "--key", "id")
    rtdw.run("agg", "add", "emails", "select email, count(*) as n from people group by 1")
    for point in ("derived.run_aggregates", "derived.purge_derived", "erase.scrub"):
        command = [sys.executable, "-c", KILLED, point, "erase", "people", "--where", ADA]
        assert subprocess.run(command, env=rtdw.env).returncode == -9
    erase(rtdw, "people", ADA)
    assert traces(rtdw.warehouse, *TRACES) == []
    assert rtdw.value("select sum(n) from agg.emails") == 3


def test_beside_a_load_a_follower_and_a_reader_with_old_files(rtdw):
    rtdw.load([*others(range(10, 20_000)), person(7, "ada@x.org", "Ada Byron")], "--key", "id")
    loader = rtdw.start("rtdw-load", stdin=subprocess.PIPE, text=True)
    rtdw.start(f"rtdw-tail people -f --from {rtdw.value('select rtdw_seq() + 1')} --cursor live > changes")
    reader = rtdw.start("rtdw-query 'from people'", stdout=subprocess.PIPE)
    reader.stdout.readline()
    loader.stdin.write(ndjson(others([1])))
    loader.stdin.flush()
    eventually(lambda: (rtdw.folder / "changes").exists() and "p1@" in (rtdw.folder / "changes").read_text())

    stopped = rtdw.run("admin", "erase", "people", "--where", ADA, "--wait", "2s", status=75)
    assert "keeps the old files" in stopped.stderr and parse(stopped.stdout)[0]["rows"] == 1
    assert len(reader.stdout.readlines()) == 19_990
    loader.communicate(ndjson(others([2])))
    rtdw.run("admin", "erase", "people", "--where", ADA)

    assert traces(rtdw.warehouse, *TRACES) == []
    assert rtdw.value("select count(*) from people") == 19_992
    eventually(lambda: "p2@" in (rtdw.folder / "changes").read_text())
    sent = [
        (line["_op"], line["id"]) for line in parse((rtdw.folder / "changes").read_text()) if "id" in line
    ]
    assert sent == [("insert", 1), ("delete", 7), ("insert", 2)]

"""rtdw-admin check and backup, restoring, and read-only access."""

import csv
import os
import random
import shutil
import subprocess

import pytest

from tests.toolkit import eventually, ndjson, parse

EVERYTHING = "from history.orders order by all"


def orders(ids, status="placed"):
    return [{"_table": "orders", "id": id_, "status": status} for id_ in ids]


def static_files(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "static").iterdir()}


def spoil(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_backup_copies_only_what_is_new_and_mends_damage(rtdw):
    copy = rtdw.folder / "copy"
    rtdw.load(orders(range(1000)), "--key", "id")
    rtdw.shell("rtdw-sweep && rtdw-admin backup copy")
    first = static_files(copy)
    rtdw.load(orders([1, 2], "shipped"))
    rtdw.run("sweep")
    rtdw.load(orders([3], "lost"))
    assert rtdw.shell("rtdw-admin backup copy && rtdw-admin check && rtdw-admin -w copy check").stderr == ""
    assert first.items() < static_files(copy).items()
    assert static_files(copy).keys() == static_files(rtdw.warehouse).keys()
    expected = rtdw.query(EVERYTHING)
    assert rtdw.query(EVERYTHING, "-w", copy) == expected and len(expected) == 1003
    assert copy.stat().st_mode & 0o077 == 0

    [base] = rtdw.warehouse.glob("static/*-base-*")
    spoil(base)
    found = rtdw.run("admin", "check", status=1).stderr
    assert f"{base.name} is not as it was written. It has 1,000 rows of orders" in found
    assert "left as it was" in rtdw.run("admin", "backup", "second", status=1).stderr
    rtdw.shell(found.partition("nothing is lost: ")[2] + "rtdw-admin check")
    assert rtdw.query(EVERYTHING) == expected

    (copy / "static" / base.name).unlink()
    assert "This is a backup" in rtdw.run("admin", "check", "-w", copy, status=1).stderr
    rtdw.shell("rtdw-admin backup copy && rtdw-admin check -w copy")


def test_without_a_backup_each_way_back_works(rtdw):
    rtdw.load(orders(range(10)), "--key", "id")
    rtdw.shell(
        "rtdw-agg add n 'select count(*) as n from orders' && rtdw-admin backup copy && rm -r warehouse"
        " && rtdw-admin backup -w copy warehouse && rtdw-sweep"
    )
    for path in rtdw.warehouse.glob("static/*"):
        path.write_bytes(b"")
    assert "rtdw-admin check" in rtdw.run("query", "from orders", status=1).stderr
    found = rtdw.run("admin", "check", status=1).stderr  # a restored folder is not taken for a backup
    ways = ["rtdw-agg drop n", "rtdw-admin drop-table orders"]
    assert all(f"{way};" in found for way in ways) and "copy NEW" in found
    rtdw.shell(" && ".join([*ways, "rtdw-load --key id", "rtdw-admin check"]), ndjson(orders([1])))
    assert rtdw.rows("from orders") == [(1, "placed")]


def test_a_backup_overwrites_only_its_own_past(rtdw):
    rtdw.load(orders([1]), "--key", "id")
    rtdw.load(orders([7]), "-w", "other")
    rtdw.shell("rtdw-admin backup copy; mkdir papers; touch papers/will.txt")
    rtdw.load(orders([2]), "-w", "copy")
    rtdw.load(orders([3]))
    for folder, why in [
        ("other", "another warehouse"),
        ("copy", "has commits that this warehouse lacks"),
        ("papers", "other files"),
        ("warehouse/inner", "in the warehouse itself"),
    ]:
        assert why in rtdw.run("admin", "backup", folder, status=None).stderr
    assert rtdw.rows("select id from orders order by id", "-w", "copy") == [(1,), (2,)]


def test_backups_are_whole_beside_loads_and_sweeps_and_through_kills(rtdw):
    loader = rtdw.start("rtdw-load --key id", stdin=subprocess.PIPE)
    loader.stdin.write(ndjson([{"_op": "open", "_source": "bank", "_after": None}]).encode())
    chance = random.Random(7)

    def transfer(step):
        rows = [
            {
                "_table": table,
                "_tx": step,
                "id": id_,
                "amount": sign * step,
                "note": chance.randbytes(40).hex(),
            }
            for table, sign in (("debits", -1), ("credits", 1))
            for id_ in range(2000)
        ]
        loader.stdin.write(ndjson([*rows, {"_op": "commit", "_source": "bank", "_pos": str(step)}]).encode())
        loader.stdin.flush()

    transfer(1)
    eventually(lambda: rtdw.run("query", "from debits limit 0", status=None).returncode == 0)
    rtdw.run("admin", "backup", "copy")
    for step in range(2, 7):
        transfer(step)
        rtdw.shell(
            f"rtdw-sweep & timeout -s KILL {chance.uniform(0.05, 0.3):.2f} rtdw-admin backup copy; wait $!"
        )
        balance = "select count(*), sum(amount) from (from debits union all from credits)"
        assert rtdw.rows(balance, "-w", "copy") == [(4000, 0)]
    rtdw.shell("rtdw-admin backup copy && rtdw-admin check -w copy")
    assert static_files(rtdw.folder / "copy").keys() <= static_files(rtdw.warehouse).keys()


def test_after_a_restore_every_cursor_notices_and_a_resync_brings_it_level(rtdw):
    tail = "rtdw-tail orders --where 'id < 9' --cursor c {} | rtdw-load -w tailed"
    watch = "rtdw-watch 'select id, status from orders' --cursor c | rtdw-load -w watched --plain"
    followers = f"{tail.format('')} && {watch} && rtdw-stage outbox"
    rtdw.load(orders([1, 2, 9]), "--key", "id")
    rtdw.shell(f"{followers} && rtdw-admin backup copy")
    rtdw.load(orders([2, 3], "lost"))
    rtdw.shell(f"{followers} && rm -r warehouse outbox/* && rtdw-admin backup -w copy warehouse")
    rtdw.load(orders([4], "new"))

    for line in (tail.format(""), "rtdw-stage outbox"):
        assert "restored from a backup" in rtdw.shell(line, status=1).stderr
    rtdw.shell(f"{tail.format('--resync')} && {watch} && rtdw-stage outbox --resync 3")
    rtdw.load(orders([5], "new"))
    rtdw.shell(followers)

    expected = rtdw.rows("from orders order by id")
    assert rtdw.rows("from orders order by id", "-w", "tailed") == expected[:-1]
    assert rtdw.rows("from result order by id", "-w", "watched") == expected
    staged = {
        path.name: [row["id"] for row in csv.DictReader(path.read_text().splitlines())]
        for path in rtdw.folder.glob("outbox/*.csv")
    }
    assert staged == {"orders.000003.csv": ["1", "2", "4", "9"], "orders.000004.csv": ["5"]}


def test_a_colleague_who_may_only_read_can_query_and_follow(rtdw):
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("acting as another user needs root and setpriv")
    # Still root to the installation's files, but with no power over another user's.
    colleague = "setpriv --bounding-set -all --inh-caps -all --groups 4242 "
    rtdw.load(orders(range(1000)), "--key", "id")
    rtdw.shell("rtdw-agg add n 'select status, count(*) as n from orders group by 1' && rtdw-sweep")
    rtdw.shell("rtdw-cache add c 'select count(*) as n from orders' && rtdw-cache run")
    rtdw.shell("chown -R 4243 warehouse")
    refused = rtdw.shell(f"{colleague} rtdw-query 'from orders'", status=2).stderr
    assert "not readable" in refused
    rtdw.shell("chgrp -R 4242 warehouse && chmod -R g+rX warehouse")
    counts = f"{colleague} rtdw-query 'select sum(n) as n from agg.n'"
    assert parse(rtdw.shell(counts).stdout) == [{"n": 1000}]
    cached = f"{colleague} rtdw-cache get c"
    hit = rtdw.shell(cached)
    assert (parse(hit.stdout)[0]["rows"], hit.stderr) == ([{"n": 1000}], "")

    follower = rtdw.start(f"{colleague} rtdw-tail -f --rows-only --from 3 > seen")
    rtdw.shell("umask 077; rtdw-load && rtdw-sweep", ndjson(orders(range(1500))))
    assert {path.stat().st_uid for path in rtdw.warehouse.glob("static/*")} == {4243}  # as under sudo
    assert parse(rtdw.shell(cached).stdout)[0]["rows"] == [{"n": 1500}]
    assert parse(rtdw.shell(counts).stdout) == [{"n": 1500}]
    rtdw.shell(f"{colleague} rtdw-status && {colleague} rtdw-admin check")
    rtdw.shell(f"{colleague} rtdw-watch 'select count(*) from orders'")
    eventually(lambda: (rtdw.folder / "seen").read_text().count("\n") == 1500)
    rtdw.stop(follower)
    for command in ("rtdw-sweep", "rtdw-load", "rtdw-tail --cursor c"):
        assert "you may read" in rtdw.shell(f"{colleague} {command}", ndjson(orders([2000])), status=1).stderr
    assert rtdw.value("select count(*) from orders") == 1500

"""Cycles from a warehouse: what is in them, and when they are cut."""

import json
import random
import signal
from collections import Counter
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from rtdw_cli.serving.stage.schedule import next_tick
from tests.staged import only_file, picked, records, schema, take, transactions
from tests.toolkit import eventually


def order(id_, total=None, op="insert", **more):
    return {"_table": "orders", "_op": op, "id": id_, "total": total, **more}


ORDERS = schema("orders", ["id"], id="bigint", total="decimal(8,2)")


@pytest.fixture
def out(rtdw):
    return rtdw.folder / "out"


def test_cycles_are_numbered_with_no_gap_and_hold_each_change_once(rtdw, out):
    rtdw.load(
        [ORDERS, order(1, "1.50"), order(2, "2.00"), {"_table": "notes", "text": "a"}, "bad"], status=65
    )
    done = rtdw.run("stage", "out")
    assert done.stdout == done.stderr == ""
    assert {path.name for path in out.iterdir()} == {
        "orders.000001.csv",
        "notes.000001.csv",
        "manifest.000001.json",
    }
    [(first, files)] = take(out)
    assert files["orders"].startswith(b"_op,_seq,_ts,id,total\n")
    assert picked(files["orders"], "_op", "id", "total") == [("insert", "1", "1.50"), ("insert", "2", "2.00")]

    rtdw.run("stage", "out")
    assert list(out.iterdir()) == []

    rtdw.load([order(1, "9.00"), order(2, op="delete"), order(5, "9.00", "update", _before={"id": 1})])
    rtdw.run("sweep")
    rtdw.run("stage", "out")
    [(second, files)] = take(out)
    assert picked(files["orders"], "_op", "id", "total") == [
        ("update", "1", "9.00"),
        ("delete", "2", "2.00"),
        ("delete", "1", "9.00"),
        ("insert", "5", "9.00"),
    ]
    assert files["notes"] == b"_op,_seq,_ts,text\n"
    assert (first["cycle"], first["first_seq"], first["rows"]) == (1, 1, 3)
    assert (second["cycle"], second["first_seq"], second["rows"]) == (2, first["last_seq"] + 1, 4)

    rtdw.run("stage", "out", "--empty")
    [(third, files)] = take(out)
    assert (third["cycle"], third["rows"], records(files["orders"])) == (3, 0, [])


def test_each_mode_keeps_a_consumer_equal_to_the_source(rtdw):
    chance, keyed, bag = random.Random(3), {}, Counter()
    copies = {mode: ({}, Counter()) for mode in ("changes", "net", "full")}
    rtdw.load([schema("keyed", ["id"], id="bigint", v="text"), schema("bag", [], v="text")])
    for round_ in range(3):
        before, lines = dict(keyed), []
        for step in range(150):
            id_, v = str(chance.randrange(25)), chance.choice("abc")
            if (round_, step) == (1, 70):
                keyed.clear()
                lines.append({"_table": "keyed", "_op": "truncate"})
            elif chance.random() < 0.3:
                keyed.pop(id_, None)
                lines.append({"_table": "keyed", "_op": "delete", "id": int(id_)})
            else:
                keyed[id_] = v
                lines.append({"_table": "keyed", "id": int(id_), "v": v})
            op = chance.choice(["insert", "update", "delete"]) if bag[v] else "insert"
            new = chance.choice("abc")
            bag.update({"insert": [v], "update": [new], "delete": []}[op])
            bag[v] -= op != "insert"
            lines.append({"_table": "bag", "_op": op, "v": v})
            if op == "update":
                lines[-1] |= {"v": new, "_before": {"v": v}}
        rtdw.load(lines)
        if round_ == 1:
            rtdw.run("sweep")
        for mode, (keyed_copy, bag_copy) in copies.items():
            rtdw.run("stage", mode, "--mode", mode)
            [(_, files)] = take(rtdw.folder / mode)
            if mode == "full":
                assert dict(picked(files["keyed"], "id", "v")) == keyed
                assert Counter(v for (v,) in picked(files["bag"], "v")) == +bag
                continue
            changes = picked(files["keyed"], "_op", "id", "v")
            for op, id_, v in changes:
                assert (id_ in keyed_copy) == (op != "insert")
                assert op != "delete" or keyed_copy.pop(id_) == v
                keyed_copy |= {} if op == "delete" else {id_: v}
            for op, v in picked(files["bag"], "_op", "v"):
                bag_copy[v] += {"insert": 1, "delete": -1}[op]
                assert bag_copy[v] >= 0
            assert (keyed_copy, +bag_copy) == (keyed, +bag)
            if mode == "net":
                differing = [id_ for id_ in before | keyed if before.get(id_) != keyed.get(id_)]
                assert sorted(id_ for _, id_, _ in changes) == sorted(differing)


def test_many_changes_come_in_their_order(rtdw, out):
    ids = random.Random(1).choices(range(100_000), k=250_000)
    lines = "".join(f'{{"id":{id_},"n":{n}}}\n' for n, id_ in enumerate(ids))
    rtdw.run("load", "--table", "t", "--key", "id", stdin=lines)
    rtdw.run("sweep")
    rtdw.run("stage", "out")
    assert [int(line.rpartition(b",")[2]) for line in only_file(out).split()[1:]] == list(range(len(ids)))


def test_cycles_by_size_end_between_transactions_in_all_tables(rtdw, out):
    sizes = [2, 2, 7, 1, 1, 3, 1]
    rtdw.load(
        transactions(
            *([{"_table": "ab"[n % 2], "tx": tx} for n in range(size)] for tx, size in enumerate(sizes))
        )
    )
    rtdw.run("stage", "out", "--rows", 4)
    found = [
        Counter(tx for data in files.values() for (tx,) in picked(data, "tx"))
        for _, files in take(out)
        if files
    ]
    assert found == [{"0": 2, "1": 2}, {"2": 7}, {"3": 1, "4": 1, "5": 3}, {"6": 1}]


def test_a_follower_waits_for_a_cycle_to_fill(rtdw, out):
    rtdw.load([ORDERS, order(1), order(2)])
    follower = rtdw.start("exec rtdw-stage out -f --rows 3")
    for id_ in (3, 4, 5, 6):
        rtdw.load([order(id_)])
    eventually((out / "manifest.000002.json").exists)
    rtdw.load([order(7)])
    assert rtdw.stop(follower, signal.SIGTERM) == 128 + signal.SIGTERM
    assert [[id_ for (id_,) in picked(files["orders"], "id")] for _, files in take(out)] == [
        list("123"),
        list("456"),
    ]


def test_a_follower_cuts_by_the_clock(rtdw, out):
    rtdw.load([ORDERS, order(1)])
    follower = rtdw.start("exec rtdw-stage out --every 1s --empty")
    eventually((out / "manifest.000002.json").exists)
    rtdw.stop(follower)
    manifests = [manifest for manifest, _ in take(out)]
    assert [manifest["rows"] for manifest in manifests[:2]] == [1, 0]
    assert len({manifest["created"] for manifest in manifests}) == len(manifests)


@pytest.mark.parametrize(
    ("zone", "every", "start", "ticks"),
    [
        ("UTC", 0.25, "2027-01-02T09:07Z", ["02T09:15", "02T09:30"]),
        ("Asia/Kolkata", 1, "2027-01-02T09:07Z", ["02T09:30", "02T10:30"]),
        ("America/Chicago", 1, "2022-11-06T05:30Z", ["06T06:00", "06T07:00", "06T08:00"]),
        ("America/Chicago", 24, "2022-11-05T12:00Z", ["06T05:00", "07T06:00"]),
        ("America/Chicago", 2, "2022-03-13T06:30Z", ["13T08:00", "13T09:00", "13T11:00"]),
        ("Europe/Oslo", 168, "2027-01-02T09:07Z", ["03T23:00", "10T23:00"]),
    ],
)
def test_the_clock_is_the_zones(zone, every, start, ticks):
    moment = datetime.fromisoformat(start).timestamp()
    for tick in ticks:
        moment = next_tick(moment, timedelta(hours=every), ZoneInfo(zone))
        assert f"{datetime.fromtimestamp(moment, ZoneInfo('UTC')):%dT%H:%M}" == tick


def test_a_query_in_each_mode(rtdw):
    by_parity = "select id % 2 as odd, sum(total) as total from orders group by 1 order by 1;"
    queries = {
        "full": ["--query", by_parity, "--name", "sales"],
        "net": ["--query", by_parity, "--mode", "net"],
        "changes": ["--query", "select _op, id, (select count(*) from orders) as n from changes.orders -- c"],
    }

    def staged():
        for folder, options in queries.items():
            rtdw.run("stage", folder, *options)
        return [only_file(rtdw.folder / folder).decode().split() for folder in queries]

    rtdw.load([ORDERS, order(1, "1.00"), order(2, "2.00")])
    assert staged() == [
        ["odd,total", "0,2.00", "1,1.00"],
        ["_op,odd,total", "insert,0,2.00", "insert,1,1.00"],
        ["_op,id,n", "insert,1,2", "insert,2,2"],
    ]
    rtdw.load([order(3, "0.25")])
    assert staged() == [
        ["odd,total", "0,2.00", "1,1.25"],
        ["_op,odd,total", "delete,1,1.00", "insert,1,1.25"],
        ["_op,id,n", "insert,3,3"],
    ]
    assert (
        "another --query" in rtdw.run("stage", "net", "--mode", "net", "--query", "select 1", status=2).stderr
    )


def test_keep_removes_old_cycles_and_reissue_brings_one_back(rtdw, out):
    rtdw.load([ORDERS, order(1, "1.00"), order(2, "2.00")])
    rtdw.run("stage", "out", "--format", "tsv", "--mode", "full", "--tz", "Asia/Tokyo")
    original = {path.name: path.read_bytes() for path in out.iterdir()}
    (out / "theirs.000001.csv").touch()
    for id_ in (1, 2):
        rtdw.load([order(id_, "7.00", later="x")])
        rtdw.run("stage", "out", "--keep", 2)
    assert [path.name for path in out.glob("*01.*")] == ["theirs.000001.csv"]
    assert [manifest["cycle"] for manifest, _ in take(out)] == [2, 3]

    rtdw.run("sweep")
    assert rtdw.run("stage", "out", "--reissue", 1).stderr == ""
    assert {path.name: path.read_bytes() for path in out.iterdir()} == original | {"theirs.000001.csv": b""}
    assert "1 to 3" in rtdw.run("stage", "out", "--reissue", 4, status=2).stderr


def test_a_table_that_was_left_out_goes_on_from_where_it_was(rtdw, out):
    rtdw.load([{"_table": "a", "n": 0}, {"_table": "b", "n": 0}])
    rtdw.run("stage", "out", "--from", "now")
    rtdw.load([{"_table": "a", "n": 1}, {"_table": "b", "n": 2}])
    rtdw.run("stage", "out", "a", "--from", "now")
    rtdw.run("stage", "out")
    found = [{table: picked(data, "n") for table, data in files.items()} for _, files in take(out)]
    assert found == [{"a": [("1",)]}, {"a": [], "b": [("2",)]}]


def test_from_a_seq_begins_with_its_changes_as_in_tail(rtdw, out):
    for n in (1, 2, 3):
        rtdw.load([{"_table": "a", "n": n}])
    rtdw.run("stage", "out", "--from", "2")
    assert [picked(files["a"], "n") for _, files in take(out)] == [[("2",), ("3",)]]


def test_any_table_name_stays_inside_the_folder(rtdw, out):
    tables = ["../x", "/etc/x", ".hidden", "-rf", "a b'\"*", "%2E", "Ünï", "é" * 300, "manifest", "T", "t"]
    rtdw.load([{"_table": table, "_seq": table} for table in tables])
    rtdw.run("stage", "out")
    assert {path.name for path in rtdw.folder.iterdir()} == {"out", "warehouse"}
    assert all(path.is_file() and path.name[0] not in ".-" for path in out.iterdir())
    assert len({path.name.lower() for path in out.iterdir()}) == len(tables) + 1
    [(_, files)] = take(out)
    assert sorted(picked(data, "_seq_2")[0][0] for data in files.values()) == sorted(tables)


def test_another_feeds_files_are_never_overwritten(rtdw, out):
    rtdw.load([ORDERS, order(1)])
    rtdw.run("stage", "out")
    moved = out.rename(rtdw.folder / "moved")
    rtdw.load([order(2)])
    assert "--cursor" in rtdw.run("stage", "moved", status=1).stderr
    assert json.loads((moved / "manifest.000001.json").read_text())["rows"] == 1
    rtdw.run("stage", "moved", "--cursor", out)
    assert [picked(files["orders"], "id") for _, files in take(moved)] == [[("1",)], [("2",)]]


def test_mistakes_get_a_message_and_no_files(rtdw, out):
    rtdw.run("stage", "out", status=1)
    assert list(rtdw.folder.iterdir()) == []
    rtdw.load([ORDERS, order(1)])
    for options, status, words in [
        (["order"], 1, "The tables: orders"),
        (["--format", "fixed"], 2, "--layout"),
        (["--every", "15"], 2, "not a duration"),
        (["--tz", "Mars/Olympus"], 2, "not a time zone"),
        (["--from", "99"], 2, "up to 2"),
        (["--query", "copy orders to 'x.csv'"], 2, "refused"),
        (["--query", "select nope from orders"], 1, "nope"),
        (["--query", "from orders", "--mode", "changes"], 2, "changes.orders"),
    ]:
        assert words in rtdw.run("stage", "out", *options, status=status).stderr
    assert list(out.iterdir()) == []


def test_a_dropped_column_and_a_new_key(rtdw, out):
    rows = [{"_table": "t", "a": 1, "b": 5, "c": "x"}, {"_table": "t", "a": 2, "b": 6, "c": "y"}]
    rtdw.load(transactions([schema("t", ["a"], a="bigint", b="bigint", c="text"), *rows]))
    for mode in ("changes", "net"):
        rtdw.run("stage", mode, "--mode", mode)
    first = only_file(rtdw.folder / "changes")
    take(rtdw.folder / "net")
    anew = [
        schema("t", ["b"], a="bigint", b="bigint"),
        {"_table": "t", "_op": "truncate"},
        {"_table": "t", "a": 1, "b": 6},
    ]
    rtdw.load(transactions(anew, after="1", first=2))
    for mode in ("changes", "net"):
        rtdw.run("stage", mode, "--mode", mode)
        found = picked(only_file(rtdw.folder / mode), "_op", "a", "b")
        assert found == [("delete", "1", "5"), ("delete", "2", "6"), ("insert", "1", "6")]
    rtdw.run("stage", "changes", "--reissue", 1)
    assert only_file(rtdw.folder / "changes") == first


@pytest.mark.parametrize("length", [1, 50_000])  # large rows are sorted on disk
def test_every_type_is_spelled_alike_in_each_mode_and_by_rtdw_query(rtdw, length):
    values = {
        "varchar": "x" * length,
        "boolean": True,
        "uuid": "123e4567-e89b-12d3-a456-426614174000",
        "blob": "AAEC",
        "json": '{"a": 1.10}',
        "integer[]": [1, None],
        "interval": "1 month",
        "hugeint": str(2**100),
        "date": "infinity",
        "time": "09:00:00.5",
        "timestamptz": "2027-01-02T09:00:00Z",
        "float": 0.1,
        "double": "NaN",
        "decimal(3,3)": "-0.125",
        "ubigint": str(2**64 - 1),
    }
    rtdw.load(
        [schema("t", [], **{type_: type_ for type_ in values}), values | {"unknown": None}], "--table", "t"
    )
    [expected] = records(
        rtdw.run("query", "from t", "--format", "csv", "--exact", "--tz", "Asia/Tokyo").stdout.encode()
    )
    assert len(expected) == len(values) + 1
    for mode in ("changes", "net", "full"):
        rtdw.run("stage", mode, "--mode", mode, "--tz", "Asia/Tokyo")
        [found] = records(only_file(rtdw.folder / mode))
        assert expected.items() <= found.items()


def test_a_query_reads_aggregates_at_the_cycles_seq_however_long_ago_they_ran(rtdw, out):
    rtdw.load([ORDERS, order(1, "1.00")])
    rtdw.run("agg", "add", "sales", "select sum(total) as total from orders")
    rtdw.run("agg", "run")
    net = ["stage", "net", "--query", "from agg.sales", "--mode", "net"]
    rtdw.run(*net)
    assert only_file(rtdw.folder / "net").split() == [b"_op,total", b"insert,1.00"]
    rtdw.start("rtdw-stage out -f --query 'from agg.sales'")
    eventually((out / "manifest.000001.json").exists)
    rtdw.load([order(2, "2.00")])
    rtdw.run(*net)
    assert only_file(rtdw.folder / "net").split() == [b"_op,total", b"delete,1.00", b"insert,3.00"]
    eventually((out / "manifest.000002.json").exists)
    assert (out / "query.000002.csv").read_text().split() == ["total", "3.00"]

import json
import os
import random
import signal
import subprocess
import time
from collections import deque
from contextlib import closing
from datetime import UTC, datetime
from itertools import count

import pytest

from rtdw_cli.flow.order.keys import parse_keys
from rtdw_cli.sources.clock import clock_offset
from rtdw_cli.stream.routing import route
from rtdw_cli.warehouse.catalog import Catalog
from tests.sqlite_app import App
from tests.toolkit import eventually, ndjson, parse, thorough

REFERENCE = "--reference orders.customer_id=customers.id"
CUSTOMERS = {"_op": "schema", "_table": "customers", "key": ["id"], "columns": {"id": "bigint"}}
ORDERS = {
    "_op": "schema",
    "_table": "orders",
    "key": ["id"],
    "columns": {"id": "bigint", "customer_id": "bigint", "total": "bigint"},
}
FOREIGN_KEY = {"references": [{"columns": ["customer_id"], "table": "customers"}]}


def instant(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def opening(source, after=None, **more):
    return [{"_op": "open", "_source": source, "_after": after, **more}]


def commit(source, seconds, *lines, **more):
    stamp = {"_ts": instant(seconds)}
    rows = [line if line["_op"] == "schema" else line | stamp for line in lines]
    return [*rows, {"_op": "commit", "_source": source, "_pos": str(seconds), **stamp, **more}]


def customer(id_, op="insert"):
    return {"_table": "customers", "_op": op, "id": id_}


def order(id_, customer_id, total=1, op="insert"):
    return {"_table": "orders", "_op": op, "id": id_, "customer_id": customer_id, "total": total}


def merge(rtdw, crm, shop, flags="", status=0):
    for name, lines in (("crm", crm), ("shop", shop)):
        (rtdw.folder / name).write_text(ndjson(lines))
    return rtdw.shell(f"rtdw-order shop crm {flags}", status=status)


def rows(output):
    return [f"{line['_table'][0]}{line['id']}" for line in parse(output) if "id" in line]


class Live:
    """rtdw-order between two named pipes and files."""

    def __init__(self, rtdw, flags):
        self._folder = rtdw.folder
        rtdw.shell("mkfifo crm shop; touch out err")
        self.process = rtdw.start(f"rtdw-order crm shop {flags} > out 2> err")
        self.pipes = {name: (rtdw.folder / name).open("wb", buffering=0) for name in ("crm", "shop")}
        for name in self.pipes:
            self.send(name, opening(name, _follows=True))
        eventually(lambda: self.read("out").count("open") == 2)

    def send(self, name, lines):
        self.pipes[name].write(ndjson(lines).encode())

    def read(self, name):
        return (self._folder / name).read_text()

    def await_rows(self, *expected):
        eventually(lambda: rows(self.read("out")) == list(expected))


@pytest.fixture
def live(rtdw):
    started = []
    yield lambda flags="": started.append(Live(rtdw, flags)) or started[0]
    for pipe in started[0].pipes.values():
        pipe.close()


def test_by_time_then_by_each_sources_own_order_with_lines_as_they_came(rtdw):
    crm = opening("crm") + commit("crm", 10, customer(1), customer(2)) + commit("crm", 30, customer(3))
    crm += commit("crm", 5, customer(4)) + commit("crm", 3640, customer(5), _gauges={"clock_offset": 3600})
    shop = opening("shop") + commit("shop", 20, order(1, 9)) + commit("shop", 50, order(2, 9))
    output = merge(rtdw, crm, shop).stdout
    assert rows(output) == ["c1", "c2", "o1", "c3", "c4", "c5", "o2"]
    assert sorted(output.splitlines()) == sorted(ndjson(crm + shop).splitlines())


@pytest.mark.parametrize(("schema", "flags"), [(ORDERS | FOREIGN_KEY, ""), (ORDERS, REFERENCE)])
def test_parents_come_first_and_leave_last(rtdw, schema, flags):
    crm = opening("crm") + commit("crm", 10.02, CUSTOMERS, customer(1)) + commit("crm", 25, customer(2))
    crm += commit("crm", 30, customer(1, "delete")) + commit("crm", 40, customer(2, "delete"))
    shop = opening("shop") + commit("shop", 10, schema, order(1, 1)) + commit("shop", 11, order(3, None))
    shop += commit("shop", 20, order(2, "2")) + commit("shop", 30.04, order(1, 1, op="delete"))
    shop += commit("shop", 41, order(2, 2, op="delete"))
    assert rows(merge(rtdw, crm, shop, flags).stdout) == [
        "c1",
        "o1",
        "o3",
        "c2",
        "o2",
        "o1",
        "c1",
        "c2",
        "o2",
    ]


def small_transactions(size):
    """For each source, its transactions as (time, row). A few parents are late, and a few are deleted."""
    chance, born, crm, shop = random.Random(size), 1, [(0, customer(0))], []
    for number in range(size):
        moment, luck = 1 + number // 3 / 64, chance.random()
        if luck < 0.3:
            crm.append((moment, customer(born)))
            born += 1
        elif luck < 0.302:
            crm.append((moment, customer(chance.randrange(born), "delete")))
        else:
            parent = born + 2 if luck > 0.998 and number < size - 100 else chance.randrange(born)
            shop.append((moment, order(number, chance.choice([parent, str(parent), None]))))
    return crm, shop


def merged_by_the_rules(crm, shop):
    crm, shop, known, merged = deque(crm), deque(shop), {"None"}, []
    while crm and shop:
        (crm_time, parent), (shop_time, child) = crm[0], shop[0]
        is_due = shop_time <= crm_time + 0.05 * (parent["_op"] == "delete")
        if is_due and str(child["customer_id"]) in known:
            merged.append(shop.popleft())
        else:
            known.add(str(parent["id"]))
            merged.append(crm.popleft())
    return [f"{row['_table'][0]}{row['id']}" for _, row in [*merged, *crm, *shop]]


@pytest.mark.parametrize("size", [6000, *thorough(60_000)])
def test_many_small_transactions_keep_to_the_same_rules(rtdw, size):
    crm, shop = small_transactions(size)
    streams = [
        opening(name) + [line for moment, row in each for line in commit(name, moment, row)]
        for name, each in (("crm", crm), ("shop", shop))
    ]
    output = merge(rtdw, *streams, REFERENCE).stdout
    assert rows(output) == merged_by_the_rules(crm, shop)
    assert sorted(output.splitlines()) == sorted(ndjson(streams[0] + streams[1]).splitlines())


def test_a_delay_stops_in_the_midst_of_a_backlog(live):
    merger, now = live("--delay 1h"), time.time()
    times = [now - 7200 + number for number in range(200)] + [now] * 50
    merger.send("crm", commit("crm", now))
    merger.send("shop", [line for id_, at in enumerate(times) for line in commit("shop", at, order(id_, 1))])
    merger.await_rows(*(f"o{number}" for number in range(200)))


def test_an_orphan_is_named_and_kept_for_the_next_run(rtdw):
    crm = opening("crm") + commit("crm", 1, CUSTOMERS, customer(1))
    shop = opening("shop") + commit("shop", 2, ORDERS, order(1, 1)) + commit("shop", 3, order(2, 77))
    first = merge(rtdw, crm, shop, f"{REFERENCE} | rtdw-load", status=75)
    assert "orders with customer_id '77', not found in customers" in first.stderr
    rest = opening("shop", "2") + commit("shop", 3, order(2, 77), order(3, 1))
    relaxed = merge(rtdw, opening("crm", "1"), rest, f"{REFERENCE} --max-wait 0")
    assert rows(relaxed.stdout) == ["o2", "o3"] and "customer_id '77', not" in relaxed.stderr
    merge(rtdw, opening("crm", "1") + commit("crm", 9, customer(77)), rest, f"{REFERENCE} | rtdw-load")
    assert rtdw.rows("SELECT id, _seq FROM history.orders ORDER BY id") == [(1, 2), (2, 4), (3, 4)]


def test_composite_keys_in_the_warehouse_and_a_late_parent_from_the_same_source(rtdw):
    columns = {"day": "date", "code": "varchar"}
    rate = {"_table": "rates", "_op": "insert", "day": "2026-01-01", "code": "it's"}
    rtdw.load(
        [{"_op": "schema", "_table": "rates", "key": [*columns], "columns": columns}, rate], "--prefix", "x_"
    )
    shop = opening("shop") + commit("shop", 1, order(1, 1) | rate | {"_table": "orders"}, _state={"kept": 1})
    shop += commit("shop", 2, customer(1))
    output = merge(rtdw, [], shop, f"{REFERENCE} --reference orders.day,code=rates --prefix x_").stdout
    assert rows(output) == ["o1", "c1"]
    assert [(line["_pos"], line["_state"]) for line in parse(output) if "_pos" in line] == [
        ("2", {"kept": 1})
    ]


def test_a_second_open_abandons_rows_and_a_cut_stream_fails(rtdw):
    crm = opening("crm") + commit("crm", 5, customer(1)) + [customer(8)] + opening("crm", "5")
    crm += [*commit("crm", 6, customer(2)), customer(9)]
    shop = opening("shop") + commit("shop", 1, order(1, 1)) + commit("shop", 7, order(2, 1))
    result = merge(rtdw, crm, shop, "| tee out | rtdw-load", status=75)
    assert "crm ended inside a transaction" in result.stderr
    assert rows((rtdw.folder / "out").read_text()) == ["o1", "c1", "c2"]


def test_a_transaction_too_large_for_memory(rtdw):
    padded = [order(id_, id_ % 7) | {"note": "x" * 10_000} for id_ in range(3_000)]
    crm = opening("crm") + commit("crm", 2, *map(customer, range(7))) + commit("crm", 3, customer(8))
    shop = opening("shop") + commit("shop", 1, *padded, order(-1, 8))
    assert merge(rtdw, crm, shop, REFERENCE).stdout.endswith(ndjson(crm[-2:] + shop[1:]))


@pytest.mark.parametrize(
    ("crm", "flags", "status", "message"),
    [
        ([customer(1)], "", 65, "rtdw-capture"),
        (opening("shop"), "", 2, "--name"),
        (opening("crm") + commit("crm", 1, ORDERS), "", 1, "write orders"),
        ([], "--reference orders.customer=customers.id", 2, "no column customer"),
        ([], "--reference order.customer_id=customers.id", 2, "no table order"),
        ([], "--reference orders", 2, "CHILD.COLUMNS"),
        ([], "absent", 1, "No such file"),
    ],
)
def test_mistakes(rtdw, crm, flags, status, message):
    shop = opening("shop") + commit("shop", 1, ORDERS, order(1, 1))
    assert message in merge(rtdw, crm, shop, flags, status).stderr


def test_a_stalled_source_holds_the_others_and_an_idle_one_does_not(live):
    pipes = live(f"{REFERENCE} --warn-after 0")
    pipes.send("shop", commit("shop", 10, order(1, None)) + commit("shop", 11, order(2, 5)))
    eventually(lambda: "waiting for crm" in pipes.read("err"))
    assert rows(pipes.read("out")) == []
    pipes.send("crm", commit("crm", 12))
    eventually(lambda: "customer_id '5'" in pipes.read("err"))
    pipes.await_rows("o1")
    pipes.send("shop", commit("shop", 14))
    pipes.send("crm", commit("crm", 13, customer(5)))
    pipes.await_rows("o1", "c5", "o2")
    pipes.pipes["crm"].close()
    assert pipes.process.wait() == 75


def test_max_wait_and_delay(live):
    pipes, now = live("--max-wait 100ms --delay 1s"), time.time()
    pipes.send("shop", commit("shop", now - 5, order(1, 1)) + commit("shop", now, order(2, 1)))
    pipes.await_rows("o1", "o2")
    assert time.time() >= now + 1 and "going on without crm" in pipes.read("err")


@pytest.mark.parametrize("seed", [0, *thorough(1)])
def test_revenue_by_customer_adds_up_at_every_seq(rtdw, seed):
    """The clocks err, commit lines cover one transaction or many, and runs stop anywhere."""
    chance, ids, clock = random.Random(seed), count(), 1000.0
    logs, customers, orders = {"crm": [], "shop": []}, [], {}
    for _ in range(600):
        clock += chance.uniform(0, 0.03)
        if not customers or chance.random() < 0.3:
            customers.append(next(ids))
            logs["crm"].append((clock + chance.choice([0.04, 0.04, 3]), customer(customers[-1])))
        else:
            id_ = chance.choice([*orders][-3:] + [next(ids)] * 6)
            orders[id_] = order(id_, chance.choice(customers[-2:] + customers[:1]), chance.randrange(1, 99))
            logs["shop"].append((clock, orders[id_]))
    commits = {"crm": [commit("crm", 1, CUSTOMERS)], "shop": [commit("shop", 1, ORDERS | FOREIGN_KEY)]}
    for name, log in logs.items():
        while log:
            taken, log = log[: (size := chance.choice([1, 1, 2, 9]))], log[size:]
            commits[name].append(commit(name, taken[-1][0], *(row for _, row in taken)))
    stored = {}
    for share in (0.3, 0.7, 1):
        streams = []
        for name, own in commits.items():
            positions = [None, *(each[-1]["_pos"] for each in own)]
            sent = own[
                positions.index(stored.get(name)) : round(len(own) * share ** chance.uniform(0.7, 1.4))
            ]
            streams.append(opening(name, stored.get(name)) + [line for each in sent for line in each])
        assert merge(rtdw, *streams, "| rtdw-load", None).returncode in (0, 75)
        status = parse(rtdw.run("status").stdout)
        stored = {line["name"]: line["position"] for line in status if "position" in line}
    versions = rtdw.rows("SELECT _seq, id, customer_id, total FROM history.orders ORDER BY _seq, _valid_from")
    born = dict(rtdw.rows("SELECT id, _seq FROM history.customers"))
    for seq in range(versions[-1][0] + 1):
        then = {id_: (owner, total) for at, id_, owner, total in versions if at <= seq}.values()
        assert sum(total for owner, total in then if born[owner] <= seq) == sum(total for _, total in then)
    assert sorted(rtdw.rows("FROM orders")) == sorted(tuple(row.values())[2:] for row in orders.values())


def test_each_source_exactly_once_through_kills(rtdw):
    """A database and a file. Neither table has a key, so a row sent twice would be there twice."""
    crm, chance, done = App(rtdw), random.Random(1), 0
    crm.install("CREATE TABLE customers (id INTEGER)")
    log = rtdw.folder / "orders.ndjson"
    log.touch()
    line = "rtdw-order <(rtdw-capture orders.ndjson {1}) <(rtdw-capture {0} {1}) {2} | rtdw-load"
    for victim in ("order", "capture", "load"):
        running, seq = (
            rtdw.start(line.format(crm.url, "-f", REFERENCE), stderr=subprocess.DEVNULL),
            last_seq(rtdw),
        )
        target = seq + chance.randrange(3, 9)
        while last_seq(rtdw) < target:
            done += 1
            with log.open("a") as file:
                file.write(ndjson([{"customer_id": done}]))
            crm.run(f"INSERT INTO customers VALUES ({done})")
            time.sleep(0.02)
            assert running.poll() is None
        members = subprocess.check_output(["ps", "-o", "pid=,args=", "-s", str(running.pid)], text=True)
        found = next(each for each in members.splitlines() if f"bin/rtdw-{victim}" in each)
        os.kill(int(found.split()[0]), signal.SIGKILL)
        assert running.wait() != 0
        rtdw.stop(running)
    rtdw.shell(line.format(crm.url, "", REFERENCE))
    pairs = """SELECT c.id, c._seq < o._seq
        FROM history.customers c FULL JOIN history.orders o ON customer_id = c.id"""
    assert sorted(rtdw.rows(pairs)) == [(id_, True) for id_ in range(1, done + 1)]


@pytest.mark.parametrize(("ahead", "shown"), [(0, "+0ms"), (-0.25, "-250ms"), (90, "+1m30s")])
def test_a_clock_offset_is_what_the_round_trip_cannot_explain(rtdw, monkeypatch, ahead, shown):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1000.5)
        offset = clock_offset(1000, int(1e6 * (ahead + {0: 1000.2, -0.25: 1000, 90: 1000.5}[ahead])))
    assert offset == ahead
    rtdw.load(opening("crm") + commit("crm", 1, _gauges={"clock_offset": offset}))
    assert shown in rtdw.run("status", "--format", "table").stdout


@pytest.mark.parametrize("odd", ["1", "-5", "1.5", '"7"', "null", "9" * 18, "9" * 19, '3,"x":{"k":4}'])
def test_keys_are_read_exactly_by_either_way(odd):
    lines = [f'{{"_table":"t","_op":"insert","kk":1,"k":{value}}}\n' for value in ("0", "1234567", odd, "80")]
    keys = parse_keys(route("".join(lines).encode()), "t", ("k",))
    assert keys.written == [json.loads(line)["k"] for line in lines]


def last_seq(rtdw):
    with closing(Catalog(rtdw.warehouse)) as catalog:
        return catalog.seq

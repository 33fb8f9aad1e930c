"""After any transactions, sweeps and kills, each result equals its SQL run from scratch on a model."""

import json
import os
import random
from decimal import Decimal

import duckdb
import pytest

from tests.toolkit import ndjson
from tests.watching import Replica, Watcher

TABLES = {
    "package": (
        ["id"],
        {"id": "bigint", "zip": "integer", "weight": "double", "service": "varchar", "fee": "decimal(8,2)"},
    ),
    "city": (["zip"], {"zip": "integer", "name": "varchar"}),
    "scan": ([], {"package": "bigint", "gate": "varchar"}),
    "step": (["id"], {"id": "integer", "number": "integer"}),
}
SINGLE = {
    "step": "select number from step",
    "routed": """select city.name, sum(package.weight) from package, city where package.weight > 100
        and package.service = 'priority' and package.zip = city.zip group by city.name""",
    "measures": """select service, count(*) n, count(fee) fees, sum(fee) fee, avg(zip) a, min(weight) lo,
        max(fee) hi, count(distinct zip) zips, median(weight) m, stddev_pop(zip) s
        from package group by all""",
    "nameless": "select count(*) from package group by zip",
    "services": "select distinct service from package",
    "placed": "select id, name from package join city using (zip)",
    "outer_join": "select p.id, c.name from package p left join city c on p.zip = c.zip",
    "pairs": "select a.id, b.id from package a, package b where a.zip = b.zip and a.weight < b.weight",
    "gates": """select gate, name, count(*) n from scan, package, city
        where package = id and package.zip = city.zip group by 1, 2""",
    "scans": "select * from scan",
    "scanned": "select count(*) from scan",
    "heaviest": "select id, weight from package order by weight desc, id limit 3",
    "unscanned": "select id from package where id not in (select package from scan)",
    "busy": "select service, n from measures where n > 2",
    "layered": "select count(*) n, max(lo) lo from busy join measures using (service)",
    "of_a_member": "select count(*) from in_zip_1 join heaviest using (id)",
}
SHAPES = {
    "in_zip": "select * from package where zip = {n}",
    "total": """select {n} as label, count(*), sum(fee), max(weight), count(distinct service)
        from package where zip = {n} and weight > {n}0.5""",
    "over": """select zip, sum(weight) w from package where service <> '{service}'
        group by all having w > {n}00""",
    "named": """select 'q{n}' as q, name, min(fee) from package p
        left join city c on p.zip = c.zip and c.zip >= '{n}' group by name""",
    "kinds": "select distinct zip from package where service like '{service}%' and id between {n} and 1{n}",
    "listed": "select count(*) from package where zip in ('2', '0{n}', '4') and id in (1, {n}, 7, 8, 9)",
    "among": "select * from package where id in (2, {n}, 1{n})",
    "share": """select count(*) filter (where abs(weight - {n}00) < 9{n}) as near,
        sum(case when service = '{service}' then fee end) as fees from package""",
    "top": "select id from package order by id limit {n}",
}
SEEDS = range(int(os.environ.get("RTDW_TEST_SEEDS", 1)))
SERVICES = ["priority", "ground", "air"]
QUERIES = SINGLE | {
    f"{name}_{n}": sql.format(n=n, service=SERVICES[n % 3]) for name, sql in SHAPES.items() for n in (1, 2, 3)
}


class Shop:
    """Random transactions, and the tables that they leave."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.tables = {name: [] for name in TABLES}
        self.states = []

    def transaction(self):
        number = len(self.states)
        lines = [{"_op": "open", "_source": "shop", "_after": str(number - 1) if number else None}]
        if not number:
            lines += [
                {"_op": "schema", "_table": name, "key": key, "columns": columns}
                for name, (key, columns) in TABLES.items()
            ]
        for _ in range(self.random.choice([1, 2, 5, 20]) if number else 40):
            lines.append(self._change(self.random.choice(["package"] * 4 + ["city", "scan", "scan"])))
        self.tables["step"] = [{"id": 0, "number": number}]
        self.states.append(json.dumps(self.tables))
        return [
            *lines,
            {"_table": "step", "id": 0, "number": number},
            {"_op": "commit", "_source": "shop", "_pos": str(number)},
        ]

    def _row(self, table):
        pick = self.random.choice
        if table == "city":
            return {"zip": pick(range(5)), "name": pick(["Oslo", "Rome", "Rome", "Bern", None])}
        if table == "scan":
            return {"package": pick(range(6)), "gate": pick(["a", "b", None])}
        return {
            "id": pick(range(16)),
            "zip": pick([0, 1, 1, 2, 3, 4, None]),
            "weight": pick([None, *(quarters / 4 for quarters in range(40, 1600, 131))]),
            "service": pick([*SERVICES, "priority", "priority", None]),
            "fee": pick([None, "1.10", "19.99", "-3.00"]),
        }

    def _change(self, table):
        rows, key, row = self.tables[table], TABLES[table][0], self._row(table)
        op = self.random.choices(["insert", "update", "delete", "truncate"], [50, 25, 20, 1])[0]
        line = {"_table": table, "_op": op}
        old = self.random.choice(rows) if rows and self.random.random() < 0.9 else self._row(table)
        if op == "truncate":
            rows.clear()
            return line
        if op == "update" and table == "package" and old in rows and self.random.random() < 0.4:
            row |= {"service": old["service"]}
            line["_unchanged"] = ["service"]
        if key:
            gone = {"insert": [row], "update": [old, row], "delete": [old]}[op]
            rows[:] = [each for each in rows if all(each[key[0]] != other[key[0]] for other in gone)]
            old = {key[0]: old[key[0]]}
        elif op != "insert" and old in rows:
            rows.remove(old)
        else:  # a database never changes a row that its bag lacks
            op = line["_op"] = "insert"
        if op == "delete":
            return line | old
        rows.append(row)
        sent = {name: value for name, value in row.items() if name not in line.get("_unchanged", ())}
        return line | sent | ({"_before": old} if op == "update" else {})


def check(replica, shop):
    """Against the transaction that the results say they are at, which it returns."""
    [(number,)] = replica.rows("step")
    with duckdb.connect(config={"threads": 1}) as oracle:
        for name, rows in json.loads(shop.states[number]).items():
            columns = TABLES[name][1]
            oracle.execute(f"create table {name} ({', '.join(map(' '.join, columns.items()))})")
            for row in rows:
                oracle.execute(
                    f"insert into {name} values ({', '.join('?' * len(columns))})",
                    [row[each] for each in columns],
                )
        for name in ("measures", "busy", "in_zip_1", "heaviest"):
            oracle.execute(f"create view {name} as {QUERIES[name]}")
        for name, sql in QUERIES.items():
            assert rounded(replica.rows(name)) == rounded(oracle.sql(sql).fetchall()), f"{name} at {number}"
    return number


def rounded(rows):
    def spelled(value):
        return (
            round(float(value), 9)
            if isinstance(value, int | float)
            else str(value)
            if isinstance(value, Decimal)
            else value
        )

    return sorted((tuple(map(spelled, row)) for row in rows), key=repr)


@pytest.fixture
def queries(rtdw):
    (rtdw.folder / "all.sql").write_text(
        "".join(f"-- name: {name}\n{sql};\n" for name, sql in QUERIES.items())
    )
    return "all.sql"


def catch_up(watcher, shop):
    """Every step on the way must be right too, which shows that none splits a transaction."""
    while watcher.step() and check(watcher.replica, shop) < len(shop.states) - 1:
        pass


@pytest.mark.parametrize("seed", SEEDS)
def test_stdin_equals_recomputing(rtdw, queries, seed):
    shop, watcher = Shop(seed), Watcher(rtdw, f"rtdw-watch --stdin -q {queries} --explain")
    for _ in range(16):
        watcher.send(line for _ in range(shop.random.choice([1, 1, 2])) for line in shop.transaction())
        catch_up(watcher, shop)
    said = watcher.stderr.splitlines()
    shared = {line.split()[1] for line in said if "(and 2 more" in line and "in 1 evaluation." in line}
    assert shared == {f"{name}_1" for name in SHAPES if name != "top"}
    recomputed = {line.split()[1] for line in said if "is recomputed" in line}
    assert recomputed == {"heaviest", "unscanned", "top_1", "top_2", "top_3"}


@pytest.mark.parametrize("seed", SEEDS)
def test_warehouse_equals_recomputing_across_sweeps_and_kills(rtdw, queries, seed):
    shop, replica, watcher = Shop(seed + 100), Replica(), None
    for turn in range(12):
        rtdw.load(line for _ in range(shop.random.choice([1, 1, 2])) for line in shop.transaction())
        if turn % 3 == 2:
            rtdw.run("sweep")
        watcher = watcher or Watcher(rtdw, f"rtdw-watch -f -q {queries} --cursor c", replica)
        catch_up(watcher, shop)
        if turn % 4 == 3:
            rtdw.stop(watcher.process)
            watcher = None


@pytest.mark.parametrize("seed", SEEDS)
def test_loaded_results_equal_recomputing(rtdw, queries, seed):
    shop = Shop(seed + 200)
    for _ in range(3):
        rtdw.shell("rtdw-load", stdin=ndjson(shop.transaction() + shop.transaction()))
        rtdw.shell(f"rtdw-watch -q {queries} --cursor c | rtdw-load -w results")
    tables = {name: sql for name, sql in QUERIES.items() if name not in ("busy", "layered", "of_a_member")}
    loaded = rtdw.rows(";".join(f"select '{name}', * from {name}" for name in tables), "-w", "results")
    expected = rtdw.rows(";".join(f"select '{name}', * from ({sql})" for name, sql in tables.items()))
    assert sorted(map(nine_places, loaded), key=repr) == sorted(map(nine_places, expected), key=repr)


def nine_places(row):
    return tuple(round(each, 9) if isinstance(each, Decimal) else each for each in row)

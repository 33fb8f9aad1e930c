"""Loading the transformed stream must equal running the SELECT on the source's final table."""

import json
import random
from collections import Counter

import duckdb
import pytest

from tests.postgres_server import programs, running_server
from tests.toolkit import ndjson, parse, require, thorough

COLUMNS = {"id": "bigint", "city": "varchar", "email": "varchar", "total": "decimal(12,2)"}
CITIES = "city,country\nOslo,NO\nRome,IT\n"
RULES = {
    "oslo": "select * from t where city = 'Oslo'",
    "extended": "select *, total * 2 as twice, upper(city) as loud from t where total > 3 or city is null",
    "masked": "select * replace (md5(email) as email) from t",
    "rekeyed": "select md5(id::text) as ref, total + 1 as more, more * 2 as most from t where most > 8",
    "joined": "select t.id, country, total from t join cities using (city)",
    "translated": "select id, coalesce(country, '?') as land from t left join cities c on c.city = t.city",
    "elsewhere": "select id, email from t where city not in (select city from cities)",
    "coded": "with k(c, n) as (values ('Oslo', 1), ('Bern', 2)) select id, n from t join k on c = city",
}
BAG_RULES = {
    "keyless": "select total from t where city <> 'Rome'",
    "multiplied": "select email, unnest(range(id % 3)) as n from t",
}


def random_row(chance, id_):
    return {
        "id": id_,
        "city": chance.choice(["Oslo", "Rome", "Bern", None]),
        "email": chance.choice(["a@example.com", "b@example.com", None]),
        "total": chance.choice(["1.50", "3.25", "7.00", None]),
    }


def keyed_changes(chance, count):
    table, lines = {}, []
    for _ in range(count):
        id_, roll = chance.randrange(25), chance.random()
        old, new = table.get(id_), random_row(chance, id_)
        if roll < 0.005:
            table.clear()
            lines.append({"_op": "truncate"})
        elif roll < 0.2:
            table.pop(id_, None)
            lines.append(
                {"_op": "delete", **chance.choice([{"id": id_}, old or new, {"_before": old or new}])}
            )
        elif old and roll < 0.35:
            new["id"] = chance.randrange(25)
            del table[id_]
            table[new["id"]] = new
            lines.append({"_op": "update", **new, "_before": chance.choice([old, {"id": id_}])})
        else:
            table[id_] = new
            before = {"_before": old} if old and chance.random() < 0.5 else {}
            lines.append(
                {"_op": "update" if before else chance.choice(["insert", "update"]), **new, **before}
            )
    return list(table.values()), lines


def bag_changes(chance, count):
    table, lines = [], []
    for _ in range(count):
        roll, new = chance.random(), random_row(chance, chance.randrange(4))
        if table and roll < 0.6:
            old = table.pop(chance.randrange(len(table)))
            if roll < 0.25:
                lines.append({"_op": "delete", **chance.choice([old, {"_before": old}])})
                continue
            lines.append({"_op": "update", **new, "_before": old})
        else:
            lines.append({"_op": "insert", **new})
        table.append(new)
    return table, lines


def as_transactions(chance, lines):
    stream = [{"_op": "open", "_source": "shop", "_after": None}]
    for number, line in enumerate(lines):
        stream.append({"_table": "t", **line})
        if chance.random() < 0.1 or number == len(lines) - 1:
            stream.append({"_op": "commit", "_source": "shop", "_pos": str(number)})
    return stream


def assert_equal_to_select(rtdw, rules, final):
    with duckdb.connect() as oracle:
        oracle.execute(f"create table t ({', '.join(map(' '.join, COLUMNS.items()))})")
        oracle.executemany("insert into t values (?, ?, ?, ?)", [list(row.values()) for row in final])
        oracle.execute("create table cities as from (values ('Oslo', 'NO'), ('Rome', 'IT')) v(city, country)")
        expected = Counter(
            (name, *row) for name, sql in rules.items() for row in oracle.execute(sql).fetchall()
        )
    loaded = rtdw.rows("; ".join(f"select '{name}' as rule, * from {name}" for name in rules))
    assert len(expected) > len(rules)
    assert Counter(loaded) == expected


def write_rules(rtdw, rules):
    (rtdw.folder / "cities.csv").write_text(CITIES)
    (rtdw.folder / "rules.sql").write_text(
        "".join(f"-- name: {name}\n{sql};\n" for name, sql in rules.items())
    )
    return "rtdw-transform -q rules.sql --lookup cities=cities.csv"


@pytest.mark.parametrize("seed", [1, *thorough(2)])
@pytest.mark.parametrize("key", [["id"], [], None], ids=["keyed", "bag", "unstated"])
def test_random_changes(rtdw, key, seed):
    chance = random.Random(seed)
    final, lines = (keyed_changes if key else bag_changes)(chance, 600)
    lines.insert(0, {"_op": "schema", "key": key, "columns": COLUMNS})
    stream = (
        as_transactions(chance, lines) if key is not None else [{"_table": "t", **each} for each in lines]
    )
    rules = RULES if key else RULES | BAG_RULES
    rtdw.shell(f"{write_rules(rtdw, rules)} | rtdw-load", ndjson(stream))
    assert_equal_to_select(rtdw, rules, final)


def test_a_rule_that_only_adds_columns_keeps_its_table(rtdw):
    chance = random.Random(3)
    final, lines = keyed_changes(chance, 600)
    stream = as_transactions(chance, [{"_op": "schema", "key": ["id"], "columns": COLUMNS}, *lines])
    rtdw.shell(f"rtdw-transform {json.dumps(RULES['extended'])} | rtdw-load", ndjson(stream))
    assert_equal_to_select(rtdw, {"t": RULES["extended"]}, final)


def test_postgres_through_resumed_runs(rtdw):
    require(programs(), "PostgreSQL")
    rule = "select id, city, md5(note) as note, total * 2 as twice from orders where city <> 'Rome'"
    with running_server(fsync="off") as server:
        db = server.database()
        sync = f'rtdw-capture {db.url} | rtdw-transform "{rule}" | tee -a stream.ndjson | rtdw-load'
        for statements in (
            [
                "create table orders (id int primary key, city text, note text, total numeric(12,2))",
                "alter table orders alter note set storage external",
                "create table others (id int primary key); insert into others values (1)",
                "insert into orders select n, (array['Oslo', 'Rome'])[n % 2 + 1], repeat('secret', 900), n"
                " from generate_series(1, 20) n",
            ],
            ["update orders set total = 0.5 where id < 9", "update orders set city = 'Rome' where id = 2"],
            ["delete from orders where id > 15", "update orders set id = 40 where id = 4"],
            [
                "update orders set city = 'Bern', note = 'secret' where id = 3",
                "insert into others values (2)",
            ],
        ):
            db.execute(*statements)
            rtdw.shell(sync)
            assert Counter(rtdw.rows("from orders")) == Counter(db.rows(rule))
    assert rtdw.rows("from others order by id") == [(1,), (2,)]
    stream = (rtdw.folder / "stream.ndjson").read_text()
    assert "secret" not in stream
    assert any(line.get("_unchanged") == ["note"] for line in parse(stream))

"""One pass gives each value the rows that DuckDB gives for it alone, in the bytes that `get` computes."""

import json
import random
from decimal import Decimal

import duckdb
import pytest

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.cache import running
from rtdw_cli.serving.cache.computing import computing
from rtdw_cli.serving.cache.definition import Definition
from rtdw_cli.serving.cache.keys import file_name, key_of
from rtdw_cli.warehouse.folder import Warehouse
from tests.toolkit import Toolkit, ndjson

# The SQL, whether it fixes the order of its rows, whether one pass can run it, and how many objects it has.
CASES = [
    ("select $city, count(*) from o where city = $city and n > 100 group by all", False, None, 3),
    ("select $city c, count(*) from o where city = $city and n > 100 group by 1", False, None, 3),
    ("select count(*) + $n, sum($n), max(n + $n) from o where n = $n and id < 3", False, None, 5),
    ("select id from o where kind = $k order by if($k = 'a', id, -id) limit 2", True, None, 3),
    ("select id, if(n > 1, 'y', 'n') from o where kind = $k order by id desc limit 2", True, True, 3),
    ("select id from c where id not in (select n from o where city = $city and id < 9)", False, True, 3),
    (
        "select kind, count(*) from o where n = $n and id < 9 group by grouping sets ((), kind)",
        False,
        None,
        5,
    ),
    ("select sum(n) over (order by id) from o where city = $city order by id limit 10%", True, None, 3),
    ("from o where city = $city", False, True, 3),
    ("select count(*) n, sum(n) s, max(id) from o where city = $city and n > 100", False, True, 3),
    ("select count(*) n from o where city = $City having count(*) > 18", False, True, 3),
    ("select id from o where $city = city order by n desc nulls first, id limit 3 offset 1", True, True, 3),
    (
        "select kind, sum(n) from o where city = $city group by 1 order by count(*), kind; -- $no",
        True,
        True,
        3,
    ),
    ("select -id as id from o where city = $city order by id limit 4", True, True, 3),
    ("select -id as id from o where city = $city order by o.id limit 4", True, True, 3),
    ("select -id as id from o where city = $city order by id + 0 limit 4", True, True, 3),
    ("select kind, id from o where city = $city order by kind collate nocase, id", True, True, 3),
    ("select distinct kind from o where city = $city order by all desc", True, True, 3),
    ("select distinct on (kind) kind, id from o where city = $city order by kind, id desc", True, True, 3),
    ("select id, '$city' t from o where city is not distinct from $city and kind = $kind", False, True, 12),
    ("select id, rank() over (order by n) r from o where city = $city qualify r < 3", False, True, 3),
    ("select kind, count(*) from o where city = $city and n > 100 group by rollup (kind)", False, None, 3),
    ("select kind, n, count(*) from o where city = $city group by cube (kind, n)", False, None, 3),
    ("select list(id order by id desc) l from o where n = $n", False, True, 5),
    (
        "select name, count(o.id) from c left join o on o.n = c.id where c.id = $id group by all",
        False,
        True,
        8,
    ),
    ("with a as (from o where city = $city) select count(*) from a, a b where a.n = b.n", False, True, 3),
    ("select id from o where n = $n union select id from c where id = $n order by 1 desc", True, True, 5),
    ("select (select count(*) from o where n = c.id) from c where id = $id", False, True, 8),
    ("select a.id, c.name from (from o where city = $city) a full join c on a.n = c.id", False, None, 3),
    ("select id from (from o where city = $city order by id desc)", True, False, 3),
    ("select id from o where id % 2 = $odd order by id limit $odd", True, None, 2),
    ("select id from o where day = $day and paid = $paid", False, True, 4),
    ("pivot (select kind, n from o where city = $city) on kind in ('a', 'B') using sum(n)", False, None, 3),
]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    rtdw, chance = Toolkit(tmp_path_factory.mktemp("shop")), random.Random(1)
    orders = [
        {
            "id": id_,
            "city": chance.choice(["Oslo", "oslo", "../R'ome", None]),
            "kind": chance.choice(["a", "B", "c"]),
            "n": chance.choice([0, 1, 2, 3, 4, None]),
            "day": chance.choice(["2027-01-01", "2027-01-02"]),
            "paid": chance.random() < 0.5,
        }
        for id_ in range(80)
    ]
    oracle = duckdb.connect()
    for table, rows in {"o": orders, "c": [{"id": id_, "name": f"n{id_}"} for id_ in range(8)]}.items():
        (rtdw.folder / f"{table}.ndjson").write_text(ndjson(rows))
        oracle.execute(f"create table {table} as from '{rtdw.folder}/{table}.ndjson'")
    rtdw.run("load", "o.ndjson", "c.ndjson", "--key", "id")
    with Warehouse.open(rtdw.warehouse) as warehouse:
        yield warehouse, oracle


def define(warehouse, sql, **options):
    definition = Definition("q", sql, "json", options.pop("values", {}), options.pop("types", {}), **options)
    return running.add(warehouse, [definition], replace=True)[0]


@pytest.mark.parametrize(("sql", "is_ordered", "in_one_pass", "count"), CASES)
def test_each_object_has_its_own_query_s_rows(shop, sql, is_ordered, in_one_pass, count):
    warehouse, oracle = shop
    cached = define(warehouse, sql)
    assert in_one_pass in (None, cached.plan.in_one_pass)
    with computing(warehouse, cached) as computed:
        bodies = [each.render(1) for each in computed.objects]
    assert len(bodies) == count
    for body in bodies:
        answer = json.loads(body, parse_float=Decimal)
        bound = {
            name: oracle.execute(f"select ?::{cached.plan.types[name]}", [text]).fetchone()[0]
            for name, text in answer["parameters"].items()
        }
        expected = json.loads(json.dumps(oracle.execute(sql, bound).fetchall(), default=str))
        found = [list(row.values()) for row in answer["rows"]]
        assert found == expected if is_ordered else sorted(found, key=repr) == sorted(expected, key=repr)
    with computing(warehouse, cached, answer["parameters"]) as computed:
        assert [each.render(1) for each in computed.objects] == bodies[-1:]


@pytest.mark.parametrize(
    ("type_", "spellings", "stem", "refused"),
    [
        ("bigint", ["7", "007", "+7", "7.0"], "7", ["7.5", "", "1e3", "7 or 1=1", str(2**63)]),
        ("varchar", ["007"], "007", ["\udcff"]),
        ("decimal(6,2)", ["-.5", "-0.50"], "-0.5", ["0.125"]),
        ("double", ["100", "1e2", "100.0"], "100", ["x"]),
        ("boolean", ["TRUE", "1"], "true", ["maybe"]),
        ("date", ["2027-01-02", "20270102"], "2027-01-02", ["2027-01-02 10:00"]),
        ("timestamptz", ["2027-01-02 10:00", "2027-01-02T09:00Z"], "2027-01-02T09%3A00%3A00Z", ["noon"]),
    ],
)
def test_a_value_has_one_spelling(shop, type_, spellings, stem, refused):
    cached = define(shop[0], "select $v", types={"v": type_}, tz="Europe/Oslo")
    assert cached.plan.columns == ["v"]
    assert {file_name(cached, key_of(cached, {"v": text})) for text in spellings} == {f"v={stem}.json"}
    for text in refused:
        with pytest.raises(UsageError):
            key_of(cached, {"v": text})


def test_values_have_distinct_and_harmless_names_even_where_case_is_ignored(shop):
    cached = define(shop[0], "select $v")._replace(folds_case=True)
    values = [None, "", "..", "../x", "a", "A", "%41", "\xe9", "e\u0301", "a&v=b", "x" * 999, "x" * 998, "\n"]
    names = [file_name(cached, {"v": value}) for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all(name.isascii() and "/" not in name and name[0] != "." and len(name) < 255 for name in names)


@pytest.mark.parametrize(
    ("sql", "unseen"),
    [
        ("select now()", True),
        ("select current_timestamp", True),
        ("from o order by random()", True),
        ("from duckdb_tables()", True),
        ("select 'now()' -- random()", False),
        ("from range(3), unnest([1])", False),
    ],
)
def test_what_the_catalog_cannot_see_is_known(shop, sql, unseen):
    assert define(shop[0], sql).plan.reads.unseen == unseen

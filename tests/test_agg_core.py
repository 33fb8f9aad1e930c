"""The incremental core against DuckDB running the same SQL from scratch."""

import random
from collections import Counter

import duckdb
import pytest

from rtdw_cli.incremental.core import delta, state
from rtdw_cli.incremental.core.analysis import analyze
from rtdw_cli.incremental.core.plan import Unmaintainable
from rtdw_cli.incremental.core.syntax import parse, write

TABLES = {
    "package": {
        "zip INTEGER": [1, 2, 3, 4, None],
        "weight BIGINT": [50, 150, 200, 2**62, None],
        "service VARCHAR": ["priority", "priority", "slow", None],
        "price DECIMAL(12,2)": ["0.10", "-19.99", "7.07", None],
        "ratio DOUBLE": [0.5, 0.25, -8.0, float("nan"), None],
    },
    "city": {"zip INTEGER": [1, 2, 3, None], "name VARCHAR": ["Oslo", "Rome", None], "land INTEGER": [1, 2]},
    "land": {"id INTEGER": [1, 2], "code VARCHAR": ["no", "it"]},
}
QUERIES = [
    "select city.name, sum(package.weight) from package, city where package.weight > 100"
    " and package.service = 'priority' and package.zip = city.zip group by city.name",
    "select service, count(*), count(price), sum(price), round(avg(price), 9), avg(zip),"
    " min(price), max(ratio)"
    " from package group by all",
    "select count(*), sum(ratio), avg(ratio), min(service), count(distinct zip), median(price) from package",
    "select zip % 2 as odd, sum(weight) as weight, bool_or(price > 0), count(*) filter (ratio > 0) as n"
    " from package group by odd having weight > 200 and count(*) > 1 order by 2",
    "select name, code, count(*), max(weight), round(stddev(price), 6) from package p left"
    " join city c using (zip)"
    " left join land on land.id = c.land and p.service = 'slow' group by 1, 2",
    "select p.*, upper(name) from package p left join city c on c.zip = p.zip where c.land is"
    " distinct from 2",
    "select * exclude (ratio) from package join city using (zip) join land on id = land",
    "select a.name, b.name as other, count(*) from city a, city b where a.zip < b.zip group by"
    " (a.name, b.name)",
    "select distinct service, zip + 1 from package",
    "select count(*) from package, land",
    "select sum(price) / count(*) as mean, mean * 2, percentile_cont(0.5) within group (order by zip),"
    " quantile_disc(weight, [0.5, 0.9]) from"
    " package group by zip",
]


@pytest.fixture
def db():
    with duckdb.connect(config={"threads": 1}) as connection:
        for table, columns in TABLES.items():
            connection.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
        yield connection


def bag(rows):
    return Counter(map(repr, rows))


def change(db, chance, table):
    db.execute(f"CREATE OR REPLACE TABLE {table}_changes AS SELECT *, 1 AS _weight FROM {table} LIMIT 0")
    doomed = f"FROM {table} WHERE hash(rowid, {chance.randrange(999)}) % 9 < {chance.choice([0, 0, 2, 4, 9])}"
    db.execute(f"INSERT INTO {table}_changes SELECT *, -1 {doomed}; DELETE {doomed}")
    for _ in range(chance.randrange(8 if table == "package" else 3)):
        row = [chance.choice(values) for values in TABLES[table].values()]
        places = ", ".join("?" * len(row))
        db.execute(f"INSERT INTO {table} VALUES ({places})", row)
        db.execute(f"INSERT INTO {table}_changes VALUES ({places}, 1)", row)


def updated(plan, inputs, old):
    """The new state of the groups that the changes touch."""
    touched = state.merge(plan, state.differences(plan, inputs), old)
    if plan.by_weights_alone:
        return f"(SELECT * EXCLUDE (_stale) FROM {touched})"
    return f"""(
        WITH _merged AS MATERIALIZED {touched}
        SELECT * EXCLUDE (_stale) FROM _merged WHERE NOT _stale
        UNION ALL FROM {state.recomputed(plan, inputs, "(FROM _merged WHERE _stale)")}
    )"""


@pytest.mark.parametrize("sql", QUERIES)
def test_following_changes_equals_recomputing(db, sql):
    chance, plan = random.Random(sql), analyze(db, sql)
    kept = Counter()
    if plan.is_grouped:
        db.execute(f"CREATE TABLE kept AS {state.from_scratch(plan, delta.empty_inputs(plan.sources))}")
    for _ in range(14):
        inputs = {table: delta.Input(table) for table in plan.tables}
        for table in (table for table in plan.tables if chance.random() < 0.8):
            change(db, chance, table)
            changes = chance.choice([f"{table}_changes", delta.net(plan, table, f"{table}_changes")])
            inputs[table] = delta.Input(table, changes)
        if plan.is_grouped:
            db.execute(f"CREATE OR REPLACE TABLE new AS {updated(plan, inputs, 'kept')}")
            db.execute(f"DELETE FROM kept USING new WHERE {state.same_keys(plan.key_names, 'kept', 'new')}")
            db.execute("INSERT INTO kept FROM new" + " WHERE _count > 0" * bool(plan.keys))
            kept = bag(db.execute(state.result(plan, "kept")).fetchall())
        else:
            for *row, weight in db.execute(delta.changed_rows(plan, inputs)).fetchall():
                kept[repr(tuple(row))] += weight
        assert kept == bag(db.execute(sql).fetchall())


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("select zip from package limit 3", "LIMIT"),
        ("select zip, rank() over (order by zip) from package", "window"),
        ("select count(*) from package where zip in (select zip from city)", "subquery"),
        ("select count(*) from package where now() > '2020-01-01'", "now"),
        ("select count(*) from package full join city using (zip)", "FULL"),
        ("select zip from package union select zip from city", "single SELECT"),
        ("select zip, count(*) from package group by rollup (zip)", "grouping sets"),
        ("select zip.sum() from package", "after a dot"),
    ],
)
def test_what_can_only_be_recomputed_says_why(db, sql, reason):
    with pytest.raises(Unmaintainable, match=reason):
        analyze(db, sql)


EXPRESSIONS = r"""
    j->>'a.b'; j->'a'->>'b'; upper(j->'a'); j->>'$.a.b'; j->>'/a/b'; j->'l'->0; j.a.b
    interval '1.5 hours'; interval '1 day 2 hours'; interval '2' day; interval (n) minute; interval '01:30'
    t + interval '1 day' + interval 2 hour; t - interval '1 month' * 2; t::date - 1; timestamp '2020-01-01'
    date_trunc('week', t); t at time zone 'Asia/Tokyo'; extract(dow from t); extract('isoyear' from t)
    n / 2; n // 2; -n % 4; n ** 2; 2 ^ n ^ 2; - -n; n << 1; n & 3 | 8; ~n; 1_000 + n; 1e2; 1.50; 0.1 + 0.2
    log(n); n::decimal; n::float; n::numeric(5); n::int8; n::int1; s::char(1); t::datetime; t::timestamp(0)
    n is not null; not n > 3 is true; n not between 1 and 3; n not in (1, null); n isnull
    s is distinct from s
    s || null; s ~ 'A.*'; s !~ 'A'; s ~~ 'A%'; s not ilike 'a%'; s similar to 'A'; s glob 'A*'; s ^@ 'A'
    s like 'A!%' escape '!'; 'b' in s; s[2]; s[2:3]; s[-1:]; [n, 2][1]; e'a\\tb'; 'a\\b'; $$it's$$; s.lower()
    trim(s, 'A'); trim(leading 'A' from s); trim(s); substring(s, 2); substring(s from 2 for 1)
    position('b' in s); if(n > 1, 1, 2); case n when 7 then 'a' end; try_cast(s as int); try(s::int)
    {'a': n}.a; (n, s); map {1: n}; [x + n for x in [1, 2] if x > 1]; list_transform([1], lambda x: x + n)
    greatest(n, null); concat(s, null); round(n / 3, 1); ceil(n / 2); coalesce(null, n); n = any([7])
    percentile_cont(0.5) within group (order by n desc); string_agg(s, '-' order by n); count(distinct (n, s))
"""


def test_an_expression_means_the_same_after_a_trip_through_the_parser(db):
    row = """(SELECT 7 n, 'Abc' s, '2024-03-10 09:30:00.5'::TIMESTAMP t,
        '{"a.b": 1, "a": {"b": 2}, "l": [3]}'::JSON j)"""

    def value(sql):
        try:
            return db.execute(f"SELECT v::VARCHAR, typeof(v) FROM (SELECT {sql} AS v FROM {row})").fetchall()
        except duckdb.Error as error:
            return error  # equal to nothing else

    expressions = [each.strip() for each in EXPRESSIONS.strip().replace("\n", ";").split(";")]
    written = {each: write(parse(f"SELECT {each}").expressions[0]) for each in expressions}
    assert {each: sql for each, sql in written.items() if value(each) != value(sql)} == {}

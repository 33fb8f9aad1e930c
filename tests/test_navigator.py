"""A query has the detail's answer, whether an aggregate gives it or not."""

import random
import re
from datetime import UTC, datetime, timedelta
from functools import partial

import duckdb
import pytest

from rtdw_cli.incremental.aggregates.grains import INSTANT, Calendar, Grain
from rtdw_cli.incremental.navigator.preparing import with_aggregates
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.query import run_query
from tests.toolkit import Toolkit

DEFINITIONS = """
-- name: sales
-- time: ts
-- grain: 15m,1h,1d,1w,1mo
select city, shop, sum(total), max(total), count(*) from orders group by all having sum(total) > 500;
-- name: paid
-- time: day
-- grain: 1d,1mo
select o.status, count(distinct buyer), median(total), first(buyer) from orders o where o.paid group by 1;
-- name: regional
select region, sum(items) from orders, shops where shops.id = orders.shop group by 1;
-- name: local
-- tz: Asia/Tokyo
select ts::date as date, min(items) from orders group by 1;
"""
MONTHLY = "select date_trunc('month', ts) m, sum(total) from orders group by 1 order by 1"
CASES = [
    (MONTHLY, "sales_1mo"),
    ("select count(*), sum(total), max(total), count(total), round(avg(total), 9) from orders", "sales_1mo"),
    ("select count(*), sum(total), max(total) from orders where city = 'Nowhere'", "sales_1mo"),
    (
        "select upper(x.city) c, sum(x.total) / count(*) from orders x group by c order by 2 desc limit 2",
        "sales_1mo",
    ),
    (
        "select year(ts), extract(quarter from ts), count(*) from orders group by all order by all",
        "sales_1mo",
    ),
    (
        "select strftime(ts, '%b %Y') m, sum(total) total from orders group by m having total > 9 order by m",
        "sales_1mo",
    ),
    ("select date_trunc('week', ts), count(*) from orders group by 1 order by 1", "sales_1w"),
    ("select dayname(ts), count(*) from orders group by 1 order by 1", "sales_1d"),
    ("select ts::date, count(*) from orders where ts >= '2024-02-14' group by 1 order by 1", "sales_1d"),
    ("select count(*) from orders where ts >= '2024-02-01' and ts < '2024-03-01'", "sales_1mo"),
    ("select count(*) from orders where ts::date between '2024-02-01' and '2024-02-29'", "sales_1mo"),
    ("select count(*) from orders where ts < date_trunc('year', now()) or ts is null", "sales_1mo"),
    ("select hour(ts), sum(total) from orders group by 1 order by 1", "sales_1h"),
    (
        "select time_bucket(interval '30 minutes', ts), count(*) from orders group by 1 order by 1",
        "sales_15m",
    ),
    (
        "select month(ts at time zone 'Asia/Kathmandu'), count(*) from orders group by 1 order by 1",
        "sales_15m",
    ),
    (
        "select count(distinct city), min(city), sum(shop), sum(total) filter (shop = 1) from orders",
        "sales_1mo",
    ),
    ("select distinct city from orders order by 1", "sales_1mo"),
    ("select month(ts) m, sum(sum(total)) over (order by m) from orders group by m order by m", "sales_1mo"),
    (
        "select region, max(total) from shops join orders on shops.id = shop group by 1 order by 1",
        "sales_1mo",
    ),
    (
        "select region, max(total) from orders left join shops on shops.id = shop group by 1 order by 1",
        "sales_1mo",
    ),
    ("select (select sum(total) from orders where city is not null and shop not in (2)) as x", "sales_1mo"),
    (f"with r as ({MONTHLY}) select m, #2 from r order by 1", "sales_1mo"),
    ("select sum(items) from shops s join orders on shop = s.id where region <> 'north'", "regional"),
    (
        "select status, last_day(day), median(total) from orders where paid group by all order by all",
        "paid_1mo",
    ),
    (
        "select day, count(distinct buyer) from orders where paid and status = 'a' group by 1 order by 1",
        "paid_1d",
    ),
    # Each of these would be answered wrongly.
    ("select count(*) from orders where ts <= '2024-02-01'", None),
    ("select count(*) from orders where ts between '2024-02-01' and '2024-03-01'", None),
    ("select count(*) from orders where ts >= '2024-02-01 00:07'", None),
    ("select count(*) from orders where minute(ts) % 15 in (0, 14)", None),
    ("select count(*) from orders where strftime(ts, '%S') <> '30'", None),
    ("select max(ts) from orders", None),
    ("select 1 as one from orders group by all", None),
    ("select sum(total) from orders where total > 50", None),
    ("select sum(total * total), min(total) from orders", None),
    ("select sum(distinct total) from orders", None),
    ("select sum(items) from orders", None),
    ("select sum(items) from orders left join shops on shops.id = shop", None),
    ("select count(*) from shops left join orders on shops.id = shop", None),
    ("select count(*) from orders a, orders b where a.buyer = b.buyer", None),
    ("select status, count(distinct buyer) from orders where paid group by 1 order by 1", None),
    ("select status, day, median(total) from orders where not paid group by all order by all", None),
    ("select ts::date, min(items) from orders group by 1 order by 1", None),
    ("select count(*) from history.orders", None),
    ("with orders as (select 1 as total) select sum(total) from orders", None),
    ("create temp table orders as select 1 as total; select sum(total) from orders", None),
    ("select city, count(*) from orders group by rollup (city) order by all", None),
]


def orders(chance, ids):
    for id_ in ids:
        at = datetime(2024, 1, 31, tzinfo=UTC) + timedelta(
            minutes=chance.choice([0, 1440, 43200]) + chance.randrange(1500)
        )
        yield {
            "_table": "orders",
            "id": id_,
            "ts": None if id_ % 97 == 0 else at.isoformat(),
            "day": at.date().isoformat(),
            "city": chance.choice(["Oslo", "OSLO", "Rome", None]),
            "shop": chance.choice([1, 2, 3, None]),
            "status": chance.choice("ab"),
            "paid": chance.random() < 0.7,
            "buyer": chance.randrange(30),
            "items": chance.randrange(999),
            "total": chance.choice([None, f"{chance.randrange(9999) / 100:.2f}"]),
        }


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Its aggregates are a few changes behind."""
    rtdw, chance = Toolkit(tmp_path_factory.mktemp("navigator")), random.Random(1)
    schema = {"_op": "schema", "_table": "orders", "columns": {"total": "decimal(12,2)", "day": "date"}}
    shops = [
        {"_table": "shops", "id": id_, "region": region}
        for id_, region in [(1, "north"), (2, "south"), (9, "east")]
    ]
    rtdw.load([schema, *orders(chance, range(1500)), *shops], "--key", "id")
    rtdw.run("agg", "add", "-q", "-", stdin=DEFINITIONS)
    rtdw.load([*orders(chance, range(1450, 1550)), {"_table": "orders", "_op": "delete", "id": 3}])
    return rtdw


def answer(rtdw, sql, navigate, tz="UTC"):
    results, routes = [], []

    def keep(result):
        results.append(
            (result.columns, list(map(str, result.types)), result.project("columns(*)::varchar").fetchall())
        )

    with Warehouse.open(rtdw.warehouse) as warehouse:
        run_query(
            warehouse,
            sql,
            keep,
            tz=tz,
            prepare=partial(with_aggregates, navigate=navigate, tell=routes.append),
        )
    return results, routes[0]


@pytest.mark.parametrize(
    ("sql", "level", "tz"),
    [
        *((sql, level, "UTC") for sql, level in CASES),
        (MONTHLY, "sales_1h", "America/Chicago"),
        (MONTHLY, "sales_15m", "Asia/Kolkata"),
        ("select ts::date, min(items) from orders group by 1 order by 1", "local", "Asia/Tokyo"),
    ],
)
def test_the_answer_is_the_details(shop, sql, level, tz):
    results, route = answer(shop, sql, True, tz)
    assert route.levels == ([level] if level else []), route.reasons
    assert results == answer(shop, sql, False, tz)[0]


def test_subqueries_that_catch_up_different_measures_keep_apart(shop):
    sql = "select (select max(total) from orders) as a, (select sum(total) from orders) as b"
    results, route = answer(shop, sql, True)
    assert route.levels == ["sales_1mo"] * 2
    assert results == answer(shop, sql, False)[0]


def test_explain_says_which_and_why(shop):
    routed, direct = (shop.run("query", "--explain", MONTHLY, *more) for more in ([], ["--detail"]))
    assert routed.stdout == direct.stdout != ""
    assert routed.stderr.startswith("rtdw-query: answered from agg.sales_1mo.\n  Without --explain, ")
    assert direct.stderr.startswith("rtdw-query: answered from the detail.\n")
    assert (
        "Not sales: it has no min(total)."
        in shop.run("query", "--explain", "select min(total) from orders").stderr
    )
    assert shop.value("select count(*) from orders", "--as-of", "0") == 0


def imports(rtdw, sql):
    return rtdw.shell(f"PYTHONPROFILEIMPORTTIME=1 rtdw-query '{sql}'").stderr


def test_only_a_large_table_is_worth_navigating(rtdw):
    rtdw.load([{"n": 1}], "--table", "t")
    rtdw.run("agg", "add", "counts", "select n, count(*) from t group by n")
    assert "navigator.routing" not in imports(rtdw, "select count(*) from t")
    rtdw.run("load", "--table", "t", stdin='{"n":2}\n' * 250_000)
    rtdw.run("agg", "run")
    assert "navigator.routing" in imports(rtdw, "select count(*) from t")
    assert "navigator.routing" not in imports(rtdw, "select n from t limit 1")
    explained = rtdw.run("query", "--explain", "select count(*) from t")
    assert explained.stderr == "rtdw-query: answered from agg.counts.\n"


@pytest.mark.parametrize(
    "sql",
    [
        "select * from orders where id = 7",
        "select count(*) from shops",
        "select status, sum(id) from orders group by 1",
        "select avg(buyer) from orders",
    ],
)
def test_a_query_that_no_aggregate_could_serve_imports_nothing_for_them(shop, sql):
    imported = shop.shell(f"PYTHONPROFILEIMPORTTIME=1 rtdw-query --explain '{sql}'").stderr
    assert "duckdb" in imported and not re.search(
        "sqlglot| pyarrow|msgspec|incremental.(core|aggregates)", imported
    )


@pytest.mark.parametrize(
    "tz", ["America/Havana", "America/Sao_Paulo", "Australia/Lord_Howe", "Europe/Oslo", "UTC"]
)
def test_buckets_nest_and_hold_their_rows_wherever_clocks_change(tz):
    calendar, grains = (
        Calendar(tz, INSTANT),
        [Grain.parse(name) for name in ("15m", "1h", "2h", "1d", "1w", "1mo")],
    )
    with duckdb.connect() as db:
        db.execute(f"SET TimeZone = '{tz}'")
        db.execute(
            "CREATE TABLE moments AS SELECT to_timestamp(1483228800 + range * 1700) AS t FROM range(19000)"
        )
        for grain in grains:
            bucket = calendar.bucket(grain, "t")
            wrong = [f"t >= {calendar.end(grain, bucket)}"]
            wrong += [
                f"{calendar.holding(grain, finer, calendar.bucket(finer, 't'))} <> {bucket}"
                for finer in grains
                if finer < grain and finer.divides(grain)
            ]
            assert (
                db.execute(f"SELECT t::VARCHAR FROM moments WHERE {' OR '.join(wrong)}").fetchall() == []
            ), grain


def test_the_day_of_a_uuid_depends_on_the_zone(rtdw):
    rtdw.load([{"id": "018cc251-f400-7000-8000-000000000000"}], "--table", "t")  # the first moment of 2024
    sql = "select uuid_extract_timestamp(id::uuid)::date as day, count(*) from t group by 1"
    rtdw.run("agg", "add", "daily", sql)
    assert rtdw.rows(sql, "--explain", "--tz", "America/Chicago") == [("2023-12-31", 1)]

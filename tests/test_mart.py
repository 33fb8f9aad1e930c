"""rtdw-mart in the warehouse. The oracle is the same SQL on the tables, at the mart's _seq."""

import random
import time
from collections import Counter
from decimal import Decimal

import pytest

from tests.toolkit import eventually, parse

BY_CITY = "select city, sum(total) as total from orders group by city"


def order(id_, city="Oslo", total=1):
    return {"id": id_, "city": city, "total": total}


def load(rtdw, rows, sweep=True):
    rtdw.load(rows, "--table", "orders", "--key", "id")
    if sweep:
        rtdw.run("sweep")


def listed(rtdw):
    return {each["name"]: each for each in parse(rtdw.run("mart", "list").stdout)}


def apply(rtdw, text, *arguments, status=0):
    return rtdw.run("mart", "add", "-q", "-", *arguments, stdin=text, status=status)


def files(rtdw):
    return {path.name for path in (rtdw.warehouse / "static").iterdir()}


def test_marts_are_of_the_last_sweep_unless_asked_and_never_go_back(rtdw):
    load(rtdw, [order(1)], sweep=False)
    assert "orders has not been swept" in rtdw.run("mart", "add", "sales", BY_CITY).stderr
    assert "--latest" in rtdw.run("mart", "run", status=1).stderr
    rtdw.run("sweep")
    load(rtdw, [order(2) | {"note": "new"}], sweep=False)
    assert rtdw.run("mart", "run").stderr == ""
    assert rtdw.rows("from mart.sales", "--as-of", 1) == [("Oslo", 1)]
    assert [(each["seq"], each["rows"], each["is_behind"]) for each in listed(rtdw).values()] == [
        (1, 1, True)
    ]
    assert "column note has not been" in rtdw.run("mart", "add", "notes", "select note from orders").stderr
    rtdw.run("mart", "run", "--latest")
    load(rtdw, [order(3)], sweep=False)
    rtdw.run("mart", "run", "--rebuild")
    assert rtdw.rows("from mart.sales") == [("Oslo", 2)]
    assert "no history" in rtdw.run("query", "from mart.sales", "--as-of", 1, status=1).stderr
    rtdw.run("sweep", "--freeze", "first", "--as-of", 1)


def test_a_run_builds_in_order_at_one_seq_and_skips_what_cannot_have_changed(rtdw):
    rtdw.load([{"id": 1}], "--table", "quiet")
    load(rtdw, [order(1), order(2, "Rome", 5)])
    rtdw.run("agg", "add", "cities", BY_CITY)
    (rtdw.folder / "rates.csv").write_text("rate\n2\n")
    apply(
        rtdw,
        f"""
        -- name: top
        select max(total) as total from mart.sales; -- before what it reads
        -- name: sales
        -- sort: total desc
        {BY_CITY}
        -- name: versions
        select count(*) as n from history.orders
        -- name: on_agg
        select sum(total) as total from agg.cities
        -- name: wide
        pivot orders on city using sum(total) group by id
        -- name: still
        select count(*) as orders from quiet
        -- name: clock
        select epoch_us(now()) as at
        -- name: rates
        from 'rates.csv'
        """,
    )
    state = "select (from mart.top), (from mart.versions), (from mart.on_agg), (from mart.rates)"
    stamps = 'select (select _seq from history."mart.still"), (from mart.clock)'
    assert rtdw.rows(f"{state}; from mart.sales") == [(5, 2, 6, 2), ("Rome", 5), ("Oslo", 1)]
    [(still, clock)], before = rtdw.rows(stamps), files(rtdw)
    load(rtdw, [order(1, total=7)])
    load(rtdw, [order(3, "Bern", 100)], sweep=False)
    (rtdw.folder / "rates.csv").write_text("rate\n3\n")
    rtdw.shell("mkdir elsewhere && cd elsewhere && rtdw-mart run")
    assert rtdw.rows(f"{state}; from mart.wide order by id") == [(7, 3, 12, 3), (1, 7, None), (2, None, 5)]
    [(same, later)] = rtdw.rows(stamps)
    assert same == still and later > clock
    assert len({each["seq"] for each in listed(rtdw).values()}) == 1
    assert len(files(rtdw) - before) >= 7 and len(files(rtdw)) <= len(before) + 3, "no old versions stay"
    assert "top reads sales" in rtdw.run("mart", "drop", "sales", status=2).stderr
    rtdw.run("mart", "drop", "sales", "TOP")
    assert "does not exist" in rtdw.run("query", "from mart.sales", status=1).stderr


def test_mistakes_change_nothing_and_a_failure_holds_up_only_its_readers(rtdw):
    load(rtdw, [order(1, "7")])
    apply(
        rtdw,
        "-- name: a\nselect city::int as n from orders\n-- name: b\nfrom mart.a\n-- name: c\nfrom orders\n",
    )
    before = listed(rtdw)
    for arguments, status, words in [
        (["a", "from mart.b", "--replace"], 2, "cycle"),
        (["A", "select 1"], 2, "--replace"),
        (["../x", "select 1"], 2, "can't name"),
        (["x", "from nowhere"], 1, "nowhere"),
        (["x", "copy orders to 'leak.csv'"], 2, "refused"),
        (["x", "select 1; select 2"], 2, "one SELECT"),
        (["x", "from orders", "--sort", "size"], 2, "no column size"),
        (["x", "select city from orders", "--partition", "City"], 2, "all its columns"),
        (["x", "select error('bad') as e from orders"], 1, "bad"),
        (["x", "from orders", "--to", "mysql://me:hunter2@127.0.0.1/db"], 2, "not a target"),
    ]:
        said = rtdw.run("mart", "add", *arguments, status=status).stderr
        assert words in said and "hunter2" not in said
    apply(rtdw, "-- name: good\nselect 1\n-- name: bad\nselect missing from mart.good", status=1)
    assert listed(rtdw) == before
    assert "computes" in rtdw.load([{"n": 1}], "--table", "mart.a", status=1).stderr
    load(rtdw, [order(2, "Oslo")])
    assert "b: left as it was" in rtdw.run("mart", "run", status=1).stderr
    assert rtdw.rows("select (from mart.b), count(*) from mart.c") == [(7, 2)]


def test_values_of_every_type_come_back(rtdw):
    sql = """
        select 170141183460469231731687303715884105727::hugeint as huge, 'nan'::double as nan, null as none,
            interval '1 month 1 microsecond' as span, {'a': [1.10, null], 'B': '\\xFF'::blob} as nested,
            map {1: 'x'} as pairs, 'b'::enum('a', 'b') as label, '{"n": 1.10}'::json as document,
            '2027-01-01 00:00:00.000000001'::timestamp_ns as fine, [timestamptz '2027-01-01 00:00Z'] as times,
            1 as _seq, 2 as "a""b", 3 as c1, '00000000-0000-0000-0000-000000000001'::uuid as id
    """
    load(rtdw, [order(1)])
    rtdw.run("mart", "add", "odd", sql, "--tz", "Asia/Kolkata")
    kept, direct = rtdw.query(f"from mart.odd; {sql}")
    assert kept == direct and kept["nested"]["a"] == [Decimal("1.10"), None]


def test_plain_copies_follow_random_changes_without_rewriting(rtdw):
    chance = random.Random(6)
    load(rtdw, [order(id_, total=id_ % 9) for id_ in range(400)])
    queries = {
        "plain": "from orders",
        "some": "select o.id, total as amount from orders o where total > 4",
        "no_key": "select total as id from orders",
    }
    apply(rtdw, "".join(f"-- name: {name}\n{sql}\n" for name, sql in queries.items()))
    first = files(rtdw)
    for round_, size in enumerate([12, 12, 12, 300, 5]):
        changes = [
            order(chance.randrange(450), total=chance.randrange(9))
            | ({"_op": "delete"} if chance.random() < 0.3 else {})
            | ({"added": True} if round_ == 4 else {})
            for _ in range(size)
        ]
        load(rtdw, changes, sweep=round_ % 2)
        rtdw.run("mart", "run", *["--latest"] * (1 - round_ % 2))
        both = "; ".join(
            f"select '{name}' as name, {side} as side, row::varchar as row from ({rows}) as row"
            for name, sql in queries.items()
            for side, rows in ((1, sql), (-1, f"from mart.{name}"))
        )
        difference, sizes = Counter(), Counter()
        for name, side, row in rtdw.rows(both):
            difference[name, row] += side
            sizes[name] += side > 0
        assert not any(difference.values())
        if round_ == 2:
            assert len(first & files(rtdw)) == 3, "the bases of the table and its two copies"
            assert {name: each["rows"] for name, each in listed(rtdw).items()} == sizes


@pytest.mark.thorough
def test_readers_see_whole_marts_through_sweeps_and_kills(rtdw):
    load(rtdw, [order(1)])
    rtdw.run("mart", "add", "big", "select range as n, epoch_us(now()) as made from range(200000), orders")
    whole = "select count(*), count(distinct made), sum(n) from mart.big"
    for pause in (0, 0.05, 0.2):
        runs = rtdw.start("while rtdw-mart run; do touch ran; rtdw-sweep; done")
        eventually((rtdw.folder / "ran").exists)
        assert rtdw.rows(whole) == [(200000, 1, 19999900000)]
        time.sleep(pause)
        assert runs.poll() is None
        rtdw.stop(runs)
    rtdw.run("mart", "run")
    assert rtdw.rows(whole) == [(200000, 1, 19999900000)]
    assert len(files(rtdw)) == 2 and not any((rtdw.warehouse / "scratch").iterdir())


def test_followers_of_a_mart_are_not_misled_by_its_lack_of_history(rtdw):
    load(rtdw, [order(1), order(2, "Rome")])
    rtdw.run("mart", "add", "sales", BY_CITY)
    rtdw.run("agg", "add", "all", "select count(*) as n from mart.sales")
    assert "no history" in rtdw.run("tail", "mart.sales", "--from", "start", status=1).stderr
    rtdw.run("mart", "add", "above", "from agg.all")
    load(rtdw, [order(2, "Oslo")])
    rtdw.run("mart", "run", "above")
    assert rtdw.rows("from agg.all; select count(*) from mart.sales; from mart.above") == [(1,), (1,), (1,)]

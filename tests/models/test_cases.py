"""The models' commands, on small histories whose answers can be seen by eye."""

import hashlib
from decimal import Decimal

from tests.test_mart_targets import in_sqlite


def change(table, at, op="insert", **row):
    return {"_table": table, "_op": op, "_ts": f"2024-{at}Z", **row}


def schema(table, key, references=(), **columns):
    return {"_op": "schema", "_table": table, "key": key, "columns": columns, "references": references}


def test_a_brief_hold_shows_and_a_late_change_restates_its_month(rtdw):
    rtdw.load(
        [
            schema("accounts", ["id"], id="bigint", status="text", balance="decimal(8,2)", tags="text[]"),
            change("accounts", "01-10T00:00:00", id=1, status="open", balance="5.00", tags=["a"]),
            change("accounts", "01-20T00:00:00", id=1, status="hold", balance="9.50", tags=["a"]),
            change("accounts", "01-20T00:00:02", id=1, status="open", balance="7.25", tags=["b"]),
            change("accounts", "01-25T00:00:00", id=2, status="open", balance="1.00"),
        ]
    )
    rtdw.shell("""set -e
        rtdw-sweep --freeze first --as-of '2024-01-31 23:59:59'
        rtdw-mart states stays accounts --state status
        rtdw-mart balances ends accounts --period 1mo --columns balance --until 2024-02-29
    """)
    rtdw.load(
        [
            change("accounts", "01-31T23:00:00", id=1, status="open", balance="8.00", tags=["b"]),
            change("accounts", "02-29T23:59:59", "delete", id=2),
            {**change("accounts", "", id=3, status="open", balance="2.00"), "_ts": "2023-12-31T00:00:00Z"},
            change("accounts", "01-01T00:00:00", "delete", id=3),
        ]
    )
    rtdw.shell("""set -e
        rtdw-sweep --freeze final --as-of '2024-01-31 23:59:59'
        rtdw-mart run
        rtdw-mart frozen close accounts --snapshots first,final --columns balance,tags
    """)
    assert rtdw.rows("""
        select status, seconds, balance, tags from mart.stays where status = 'hold';
        select period_end, id, balance from mart.ends order by all;
        select id, balance_first, balance_final, balance_change from mart.close where is_changed
    """) == [
        ("hold", 2, Decimal("9.50"), ["a"]),
        ("2023-12-31", 3, 2),
        ("2024-01-31", 1, 8),
        ("2024-01-31", 2, 1),
        ("2024-02-29", 1, 8),
        (1, Decimal("7.25"), 8, Decimal("0.75")),
    ]


def test_facts_in_a_bag_join_a_dimension_in_two_roles_by_local_dates(rtdw):
    rtdw.load(
        [
            schema("people", ["id"], id="bigint", city="text"),
            change("people", "01-01T00:00:00", id=1, city="Oslo"),
            change("people", "01-31T23:00:00", id=1, city="Rome"),
            change("people", "01-01T00:00:00", id=2, city="Bern"),
            schema("deals", [], buyer="text", seller="integer", day="date"),
            change("deals", "03-01T00:00:00", buyer="1", seller=2, day="2024-01-31"),
            change("deals", "03-01T00:00:00", buyer="2", seller=1, day="2024-02-01"),
        ]
    )
    rtdw.shell("""set -e
        rtdw-mart dimension person people --type2 '*' --latest
        rtdw-mart facts deal deals --time day --tz Europe/Oslo --latest \
            --dimension person=buyer --dimension person=seller
    """)
    assert rtdw.rows("""
        select b.city as buyer, s.city as seller from mart.deal
        join mart.person b on b.person_key = buyer_key join mart.person s on s.person_key = seller_key
        order by day
    """) == [("Oslo", "Bern"), ("Bern", "Rome")]

    for line, words in {
        "dimension d people --type2 town": "--type2: people has no column town",
        "dimension d people --type2 city --type3 city": "--type3: city comes twice",
        "facts f deals --time day --dimension person=day": "--dimension person: day is date, but its id",
        "states s deals --state buyer": "deals has no key",
        "facts f deals --time buyer --dimension person=buyer": "--time needs one column of dates",
        "facts f deals --time day --dimension deal=buyer": "--dimension: deal is not a dimension",
        "balances b people --period 5m": "--period '5m' is not a period",
        "frozen f people --snapshots a,b": "--snapshots: nothing is frozen as a",
    }.items():
        assert words in rtdw.shell(f"rtdw-mart {line} --latest", status=2).stderr


def test_history_outlasts_a_change_of_the_tables_key(rtdw):
    rtdw.load(
        [
            schema("people", ["code"], id="bigint", code="text", city="text"),
            change("people", "01-01T00:00:00", id=1, code="a", city="Oslo"),
            change("people", "01-02T00:00:00", id=1, code="a", city="Rome"),
            change("people", "01-03T00:00:00", id=2, code="b", city="Bern"),
        ]
    )
    rtdw.run("mart", "dimension", "person", "people", "--type2", "city", "--latest")
    sql = "select person_key, id, city, valid_from, is_current from mart.person order by 1"
    before = rtdw.rows(sql)
    rtdw.load(
        [
            schema("people", ["id"], id="bigint", code="text", city="text"),
            {"_table": "people", "_op": "truncate", "_ts": "2024-02-01T00:00:00Z"},
            change("people", "02-01T00:00:00", id=1, code="a", city="Rome"),
            change("people", "02-01T00:00:00", id=2, code="b", city="Bern"),
        ],
        "--replace",
    )
    rtdw.run("mart", "run", "--latest")
    assert len(before) == 3 and rtdw.rows(sql) == before


def test_a_dropped_column_keeps_its_past_until_it_is_purged(rtdw):
    rtdw.load(
        [
            schema("people", ["id"], id="bigint", fax="text", city="text"),
            change("people", "01-01T00:00:00", id=1, fax="one", city="Oslo"),
            change("people", "01-02T00:00:00", id=1, fax="two", city="Oslo"),
        ]
    )
    rtdw.shell("""set -e
        rtdw-mart add sat people --model satellite --latest
        rtdw-admin drop-column people fax
    """)
    rtdw.load([change("people", "01-03T00:00:00", id=1, city="Rome")])
    rtdw.shell("rtdw-mart run --latest && rtdw-mart add later people --model satellite --latest")
    assert rtdw.rows("select fax, city from mart.sat order by version") == [
        ("one", "Oslo"),
        ("two", "Oslo"),
        (None, "Rome"),
    ]
    assert "fax" not in rtdw.query("from mart.later")[0]
    rtdw.run("admin", "drop-column", "people", "fax", "--purge")
    assert not any(row.get("fax") for row in rtdw.query("from mart.sat"))


def test_a_vault_follows_references_under_a_prefix_and_says_what_it_leaves_out(rtdw):
    references = [
        {"columns": ["boss"], "table": "staff"},
        {"columns": ["badge"], "table": "staff", "to": ["badge"]},
        {"columns": ["desk"], "table": "desks"},
    ]
    rtdw.load(
        [
            schema("staff", ["id"], references, id="bigint", boss="decimal(5,2)", badge="text", desk="text"),
            change("staff", "01-01T00:00:00", id=10, boss="20.00"),
            change("notes", "01-01T00:00:00", text="no key"),
        ],
        "--prefix",
        "hr.",
    )
    told = rtdw.run("mart", "vault", "dv", "--latest").stderr
    assert "hr.notes, which has no key" in told and "(badge)" in told and "(desk)" in told
    ten, twenty = (hashlib.md5(text).hexdigest() for text in (b"10", b"20"))
    assert rtdw.rows("""
        select hr_staff_hk, id from mart.dv_hub_hr_staff order by id;
        select hr_staff_hk, parent_hr_staff_hk from mart.dv_link_hr_staff_hr_staff
    """) == [(ten, 10), (twenty, 20), (ten, twenty)]


def test_retention_spares_a_models_history_so_that_no_rebuild_loses_rows(rtdw):
    rtdw.load(
        [
            schema("people", ["id"], id="bigint", city="text"),
            change("people", "01-01T00:00:00", id=1, city="Oslo"),
            change("people", "01-01T00:00:00", id=2, city="Bern"),
            change("people", "01-02T00:00:00", id=1, city="Rome"),
            change("people", "01-02T00:00:00", "delete", id=2),
        ]
    )
    rtdw.run("mart", "dimension", "person", "people", "--type2", "city", "--latest")
    sql = "from mart.person order by id, valid_from"
    before = rtdw.rows(sql)
    assert "built from it: person" in rtdw.run("sweep", "--retain", "people=1d").stderr
    rtdw.run("admin", "erase", "people", "--where", "city = 'Bern'")
    assert len(before) == 3 and rtdw.rows(sql) == before[:2]

    # One that is made after a trim starts with what is left.
    rtdw.shell("""set -e
        rtdw-mart drop person
        rtdw-sweep --retain people=1d
        rtdw-mart dimension person people --type2 city
    """)
    assert rtdw.rows(sql) == before[1:2]


def test_facts_change_with_their_dimension_in_one_commit_and_only_where_they_must(rtdw):
    rtdw.load(
        [
            schema("people", ["id"], id="bigint", city="text"),
            change("people", "01-01T00:00:00", id=1, city="Oslo"),
            schema("deals", ["id"], id="bigint", buyer="bigint", day="date"),
            *(change("deals", "03-01T00:00:00", id=n, buyer=1, day=f"2024-01-{n}") for n in range(10, 30)),
        ]
    )
    rtdw.shell("""set -e
        rtdw-mart dimension person people --type2 city --latest --to bi.sqlite
        rtdw-mart facts deal deals --time day --dimension person=buyer --latest --to bi.sqlite
    """)
    path, joined = rtdw.folder / "bi.sqlite", "select city, count(*) from {0}deal left join {0}person"
    joined += " using (person_key) group by 1 order by 1"
    in_sqlite(
        path,
        "create table written (id)",
        "create trigger noted after insert on deal begin insert into written values (new.id); end",
        "create trigger refused before insert on person begin select raise(abort, 'not now'); end",
    )
    rtdw.load([change("people", "01-28T00:00:00", id=1, city="Rome")])
    seq = rtdw.value("select rtdw_seq()")
    assert "it waits for person" in rtdw.run("mart", "run", "--latest", status=1).stderr
    moved = [("Oslo", 18), ("Rome", 2)]
    assert rtdw.rows(f"{joined.format('mart.')}; select rtdw_seq()") == [*moved, (seq + 1,)]
    assert in_sqlite(path, "drop trigger refused", joined.format("")) == [("Oslo", 20)]
    assert '"is_behind": true' not in rtdw.shell("rtdw-mart run && rtdw-mart list").stdout
    assert in_sqlite(path, joined.format("")) == moved
    assert in_sqlite(path, "select id from written order by 1") == [(28,), (29,)]

    rtdw.run("mart", "dimension", "person", "people", "--replace", "--to", "bi.sqlite")
    assert rtdw.rows(joined.format("mart.")) == in_sqlite(path, joined.format("")) == [("Rome", 20)]


def test_a_run_adds_the_periods_after_its_last_and_a_late_delete_takes_rows_out(rtdw):
    def week_ends(*changes):
        rtdw.load(changes)
        span = "--since 2024-03-10 --until 2024-03-30 --tz America/Chicago"
        rtdw.shell(f"rtdw-mart balances w accounts --period 1w {span} --latest")
        return rtdw.rows("select period_end, id, balance from mart.w order by all")

    # The clocks go forward on Sunday the 10th, so that week ends at 05:00 UTC.
    assert week_ends(
        schema("accounts", ["id"], id="bigint", balance="bigint"),
        change("accounts", "02-01T00:00:00", id=1, balance=1),
        change("accounts", "03-11T04:59:59", id=1, balance=2),
        change("accounts", "03-11T05:00:00", "delete", id=1),
    ) == [("2024-03-10", 1, 2)]
    assert week_ends(change("accounts", "03-09T00:00:00", id=2, balance=5)) == [
        ("2024-03-10", 1, 2),
        *((f"2024-03-{day}", 2, 5) for day in (10, 17, 24)),
    ]
    assert week_ends(change("accounts", "03-12T00:00:00", "delete", id=2)) == [
        ("2024-03-10", 1, 2),
        ("2024-03-10", 2, 5),
    ]

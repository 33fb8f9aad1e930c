"""Rules that name a table wrongly, and foreign keys to tables that rules rename."""

import sqlite3
from contextlib import closing

import pytest

from tests.toolkit import ndjson, parse

EMAIL = "someone@example.com"
OPEN = {"_op": "open", "_source": "shop", "_after": None}
COMMIT = {"_op": "commit", "_source": "shop", "_pos": "1"}
HIDE = "select * replace (md5(email) as email) from {}"


def schema(table, **more):
    columns = {"id": "bigint", "email": "varchar"}
    return {"_op": "schema", "_table": table, "key": ["id"], "columns": columns, **more}


def row(table):
    return {"_table": table, "id": 1, "email": EMAIL}


@pytest.mark.parametrize(
    ("written", "real"),
    [("custmers", "customers"), ("public.people", "people"), ("people", "crm.people"), ("stdin", "people")],
)
def test_a_near_miss_is_refused_before_a_row_passes(rtdw, written, real):
    result = rtdw.run("transform", HIDE.format(written), stdin=ndjson([row(real)]), status=2)
    assert f"Did you mean {real}?" in result.stderr and EMAIL not in result.stdout + result.stderr


def test_tables_of_like_names_may_both_exist(rtdw):
    def passed(table, lines, *flags):
        return parse(rtdw.run("transform", HIDE.format(table), *flags, stdin=ndjson(lines)).stdout)[0]

    assert passed("users", [row("user"), row("users")]) == row("user")
    assert passed("users", [row("user")], "--type", "users.email=text") == row("user")
    assert passed("log_1", [{"_table": "log_2", "id": 1}]) == {"_table": "log_2", "id": 1}


@pytest.mark.parametrize(
    "rule",
    [
        HIDE.format("clients"),
        "select * exclude (EMAIL, phone) from clients",
        "select c.* exclude (c.email) from clients c",
        "select id, city from clients",
        "select id, age, md5(lower(email)) as email from clients",
    ],
)
def test_a_table_of_any_name_is_refused_if_it_has_what_an_unused_rule_hides(rtdw, rule):
    lines = ndjson([{"_table": "orders", "id": 1}, row("people") | {"city": "Oslo"}])
    result = rtdw.run("transform", rule, stdin=lines, status=2)
    assert "Did you mean people?" in result.stderr and EMAIL not in result.stdout + result.stderr


def test_a_database_without_the_table_stores_nothing_in_the_first_run_or_a_later_one(rtdw):
    def write(sql):
        with closing(sqlite3.connect(rtdw.folder / "shop.db")) as db:
            db.executescript(sql)

    def pipe(table, status=0):
        capture = f"rtdw-capture sqlite://{rtdw.folder}/shop.db --install-triggers"
        line = f"{capture} | rtdw-transform '{HIDE.format(table)}' | rtdw-load --prefix eu"
        result = rtdw.shell(line, status=None)
        assert bool(result.returncode) == bool(status), result.stderr
        return result.stderr

    write(f"""create table people (id integer primary key, email text); create table peoples (id integer);
        insert into people values (1, '{EMAIL}')""")
    assert "no table clients" in pipe("clients", status=2)
    assert not rtdw.rows("show tables")
    pipe("people")
    write("insert into peoples values (1)")
    pipe("people")
    write(f"insert into people values (2, '{EMAIL}')")
    assert "no table clients" in pipe("clients", status=2)
    pipe("people")
    assert rtdw.rows("select count(*), max(length(email)) from eupeople where email not like '%@%'") == [
        (2, 32)
    ]


def test_the_change_log_without_the_table_is_refused(rtdw):
    rtdw.load([row("people")])
    result = rtdw.shell(f"rtdw-tail | rtdw-transform '{HIDE.format('clients')}'", status=2)
    assert "no table clients" in result.stderr and '"commit"' not in result.stdout


def test_a_misspelt_column_never_lets_the_real_one_pass(rtdw):
    misplaced = "select * replace (md5(email) as address) from people"
    result = rtdw.run("transform", misplaced, stdin=ndjson([row("people")]), status=2)
    assert "Did you mean email?" in result.stderr and not result.stdout
    rtdw.load([row("people") | {"empty": None}])
    result = rtdw.shell("rtdw-tail | rtdw-transform 'select * exclude (address) from people'", status=2)
    assert "column address" in result.stderr and EMAIL not in result.stdout
    rtdw.shell("rtdw-tail | rtdw-transform 'select * exclude (empty) from people'")


def test_a_stray_row_with_no_table_is_withheld(rtdw):
    lines = ndjson([row("people"), {"id": 2, "email": EMAIL}])
    result = rtdw.shell(f"rtdw-transform '{HIDE.format('people')}' | rtdw-load", lines, status=65)
    assert "no _table" in result.stderr
    assert EMAIL not in rtdw.run("query", "from rejects; from people").stdout


def test_no_part_of_a_snapshot_is_held_until_every_rule_has_met_its_table(rtdw):
    hold = {"_op": "hold", "_source": "shop", "_pos": "1", "_id": "h"}
    for table, is_held in (("a", False), ("people", True)):
        sent = rtdw.run("transform", HIDE.format("people"), stdin=ndjson([OPEN, schema(table), hold])).stdout
        assert ('"hold"' in sent) == is_held
    rest = [OPEN, {"_op": "resume", "_source": "shop", "_id": "h"}, schema("z"), COMMIT]
    assert parse(rtdw.run("transform", HIDE.format("people"), stdin=ndjson(rest)).stdout)[-1] == COMMIT


@pytest.mark.parametrize("child_rule", ["", "from orders"])
@pytest.mark.parametrize(
    ("rules", "parent"),
    [
        ("-- name: clients\nfrom people", {"table": "clients", "to": ["id"]}),
        (
            "select id as person, upper(email) e from people where age > 1",
            {"table": "people", "to": ["person"]},
        ),
        ("-- name: old\nfrom people;\n-- name: people\nfrom staff", {"table": "old", "to": ["id"]}),
        ("select md5(id::text) as id from people", None),
    ],
)
def test_foreign_keys_follow_their_parent(rtdw, child_rule, rules, parent):
    child = schema("orders", references=[{"columns": ["id"], "table": "people", "to": ["id"]}])
    [sent] = parse(rtdw.run("transform", "--", f"{rules};\n{child_rule}", stdin=ndjson([child])).stdout)
    assert sent.get("references", []) == ([{"columns": ["id"], **parent}] if parent else [])

"""Every model, run again and again on a random history, against what its oracle makes of the same."""

import os
import re
from collections import Counter, defaultdict
from copy import deepcopy
from datetime import date, datetime
from decimal import Decimal

import pytest

from tests.models import oracles
from tests.models.histories import ODD, Bank

QUOTED = '"' + ODD.replace('"', '""') + '"'
SEEDS = range(int(os.environ.get("RTDW_TEST_SEEDS", 1)))
TYPE2 = ["status", ODD]
MODELS = f"""
-- name: account
-- model: dimension
-- with: type2=status,{QUOTED}
-- with: type3=city
accounts
-- name: plain
-- model: dimension
-- with: type1=status
-- with: type3=city,balance
accounts
-- name: paid
-- model: facts
-- with: time=at
-- with: dimension=account=to_bank,to_no; plain=to_bank,to_no
payments
-- name: stays
-- model: states
-- with: state=status
-- with: columns=balance,city
accounts
-- name: months
-- model: balances
-- with: every=1mo
-- with: columns=balance,status
-- with: until=2024-05-31
-- tz: Europe/Oslo
accounts
-- name: dv
-- model: vault
*
"""


def read(rtdw, queries):
    """Each query's rows, from one call."""

    def parsed(value):
        if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d", value):
            return (datetime if "T" in value else date).fromisoformat(value)
        return float(value) if isinstance(value, Decimal) else value

    results = defaultdict(list)
    for name, *row in rtdw.rows(
        ";".join(f"select '{name}', * from ({sql})" for name, sql in queries.items())
    ):
        results[name].append(tuple(map(parsed, row)))
    return results


def check(rtdw, bank):
    """Compare each model with its oracle, and return what each surrogate key stands for."""
    described = list(bank.columns["accounts"])[2:]
    rest = described[3:]
    rest_in_mart = ", ".join(["valid_from_2", *rest[1:]])
    cases = {
        "account": (
            f"select bank, no, valid_from, valid_to, is_current, status, {QUOTED}, {rest_in_mart},"
            " city, previous_city from mart.account",
            oracles.dimension(bank, rest, TYPE2, ["city"]),
        ),
        "plain": (
            "select * exclude (plain_key) from mart.plain",
            oracles.dimension(bank, ["status"], [], ["city", "balance"]),
        ),
        "paid": (
            "select id, a.valid_from, (p.bank = to_bank and p.no = to_no) is true from mart.paid"
            " left join mart.account a using (account_key) left join mart.plain p using (plain_key)",
            oracles.facts(bank, TYPE2),
        ),
        "stays": (
            "select * exclude (stays_key) from mart.stays",
            oracles.states(bank, "status", ["balance", "city"]),
        ),
        "months": (
            "from mart.months",
            oracles.month_ends(bank, ["balance", "status"], "Europe/Oslo", range(1, 6)),
        ),
        "hub": ("select * exclude (record_source) from mart.dv_hub_accounts", oracles.hub(bank)),
        "link": ("select * exclude (record_source) from mart.dv_link_payments_accounts", oracles.link(bank)),
        "satellite": (
            "select * exclude (version, record_source, bank, no) from mart.dv_sat_accounts",
            oracles.satellite(bank, described),
        ),
    }
    keys = f"""
        select 'account', account_key, to_json((bank, no, valid_from, status, {QUOTED}))::text
        from mart.account
        union all select 'plain', plain_key, to_json((bank, no))::text from mart.plain
        union all select 'stays', stays_key, to_json((bank, no, entered_at, status))::text from mart.stays
    """
    results = read(rtdw, {name: sql for name, (sql, _) in cases.items()} | {"keys": keys})
    for name, (_, expected) in cases.items():
        expected = Counter(expected)
        assert expected, name
        assert Counter(results[name]) == expected, name
    assert len({row[:2] for row in results["keys"]}) == len(results["keys"])
    return set(results["keys"])


@pytest.mark.parametrize("seed", SEEDS)
def test_models_follow_a_random_history_and_keep_their_keys(rtdw, seed):
    bank = Bank(seed)
    rtdw.load(bank.trade(20))
    rtdw.run("mart", "add", "-q", "-", "--latest", stdin=MODELS)
    keys = check(rtdw, bank)
    first = {"commit": bank.commits}
    rtdw.run("sweep", "--freeze", "first")

    steps = [{"resnapshot": True}, {"truncate": True}, {"added_column": "branch"}, {}]
    for number, step in enumerate(steps):
        rtdw.load(bank.trade(35, **step))
        seen = deepcopy(bank)
        if number % 2:
            rtdw.run("mart", "run", "--latest")
        else:
            rtdw.run("sweep")
            rtdw.load(bank.trade(5))  # which this run must not see
            rtdw.run("mart", "run")
        earlier, keys = keys, check(rtdw, seen)
        assert earlier < keys

    rtdw.run("mart", "run", "--rebuild")
    assert check(rtdw, bank) == keys

    final = {"moment": datetime.fromisoformat("2024-02-29T23:00Z")}
    rtdw.run("sweep", "--freeze", "final", "--as-of", final["moment"].isoformat())
    rtdw.run("mart", "frozen", "close", "accounts", "--snapshots", "first,final", "--columns", "balance")
    closed = read(rtdw, {"close": "from mart.close"})["close"]
    assert Counter(closed) == Counter(oracles.side_by_side(bank, first, final))


@pytest.mark.parametrize("seed", SEEDS)
def test_models_outlive_expired_history_and_an_erasure_moves_no_key(rtdw, seed):
    bank = Bank(100 + seed)
    rtdw.load(bank.trade(90))
    rtdw.run("mart", "add", "-q", "-", "--latest", stdin=MODELS)
    for step in ({}, {"added_column": "branch"}):
        rtdw.run("sweep", "--retain", "accounts=1d")
        rtdw.load(bank.trade(30, **step))
        rtdw.run("mart", "run", "--latest")
        check(rtdw, bank)
    rtdw.run("sweep", "--retain", "accounts=1d")
    assert rtdw.value("select count(*) from history.accounts where _valid_to is not null") == 0

    current = """
        select 'account' as mart, account_key, bank, no, valid_from from mart.account where is_current;
        select 'plain' as mart, plain_key, bank, no from mart.plain where not is_deleted;
        select 'stays' as mart, stays_key, bank, no, entered_at from mart.stays where is_current
    """
    before = set(rtdw.rows(current))
    number = min(no for _, no in bank.rows["accounts"])
    rtdw.run("admin", "erase", "accounts", "--where", f"no = {number}")
    assert set(rtdw.rows(current)) == {row for row in before if row[3] != number} != before
    assert rtdw.value(f"select count(*) from mart.account where no = {number}") == 0

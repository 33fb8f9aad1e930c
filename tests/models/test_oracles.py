"""Every model, run again and again on a random history, against what its oracle makes of the same."""

import os

import pytest

from tests.models import oracles
from tests.models.histories import ODD, Bank

QUOTED = '"' + ODD.replace('"', '""') + '"'
SEEDS = range(int(os.environ.get("RTDW_TEST_SEEDS", 1)))
TYPE2 = ["status", QUOTED]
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
-- with: state=to_bank
-- with: columns=to_no
payments
-- name: months
-- model: balances
-- with: period=1mo
-- with: columns=balance,status
-- with: until=2024-05-31
-- tz: Europe/Oslo
accounts
-- name: dv
-- model: vault
*
"""


def compare(rtdw, cases, *arguments):
    """By name, a model's rows and its oracle's. Both must have some, and the same."""
    queries = (
        f"""
        with ours as materialized ({ours}), oracle as materialized ({oracle})
        select '{name}' as name, (select count(*) > 0 from oracle) as has_rows,
            (select list(each::text) from (from ours except all from oracle) as each) as extra,
            (select list(each::text) from (from oracle except all from ours) as each) as missing
        """
        for name, (ours, oracle) in cases.items()
    )
    assert rtdw.rows(";".join(queries), *arguments) == [(name, True, None, None) for name in cases]


def check(rtdw, bank, *arguments):
    """Compare each model with its oracle, and return what each surrogate key stands for."""
    described = [QUOTED if name == ODD else name for name in list(bank.columns["accounts"])[2:]]
    rest = described[3:]
    rest_in_mart = ", ".join(["valid_from_2", *rest[1:]])
    cases = {
        "account": (
            f"select bank, no, valid_from, valid_to, is_current, status, {QUOTED}, {rest_in_mart},"
            " city, previous_city from mart.account",
            oracles.type2(TYPE2, rest),
        ),
        "plain": ("select * exclude (plain_key) from mart.plain", oracles.TYPES_1_AND_3),
        "paid": (
            "select id, a.valid_from, (p.bank = to_bank and p.no = to_no) is true from mart.paid"
            " left join mart.account a using (account_key) left join mart.plain p using (plain_key)",
            oracles.facts(TYPE2),
        ),
        "paid_columns": ("select * exclude (account_key, plain_key) from mart.paid", "from payments"),
        "stays": ("select * exclude (stays_key) from mart.stays", oracles.STATES),
        "months": ("from mart.months", oracles.MONTH_ENDS),
        "hub": ("select * exclude (record_source) from mart.dv_hub_accounts", oracles.HUB),
        "link": ("select * exclude (record_source) from mart.dv_link_payments_accounts", oracles.LINK),
        "satellite": (
            "select * exclude (version, record_source, bank, no) from mart.dv_sat_accounts",
            oracles.satellite(described),
        ),
    }
    compare(rtdw, cases, *arguments)
    keys = rtdw.rows(f"""
        select 'account', account_key, no, to_json((bank, valid_from, status, {QUOTED}))::text
        from mart.account
        union all select 'plain', plain_key, no, bank from mart.plain
        union all select 'stays', stays_key, null, to_json((id, entered_at, to_bank))::text from mart.stays
    """)
    assert len({row[:2] for row in keys}) == len(keys)
    return set(keys)


@pytest.mark.parametrize("seed", SEEDS)
def test_models_follow_a_random_history_and_keep_their_keys(rtdw, seed):
    bank = Bank(seed)
    rtdw.load(bank.trade(20))
    first = rtdw.value("select rtdw_seq()")
    rtdw.run("sweep", "--freeze", "first")
    rtdw.run("mart", "add", "-q", "-", stdin=MODELS)
    keys = check(rtdw, bank)

    steps = [{"resnapshot": True}, {"truncate": True}, {"added_column": "branch"}, {}]
    for number, step in enumerate(steps):
        rtdw.load(bank.trade(35, **step))
        if number % 2:
            rtdw.run("mart", "run", "--latest")
            earlier, keys = keys, check(rtdw, bank)
        else:
            rtdw.run("sweep", "--freeze", f"step{number}")
            rtdw.load(bank.trade(5))  # which this run must not see
            rtdw.run("mart", "run")
            earlier, keys = keys, check(rtdw, bank, "--as-of", f"step{number}")
        assert earlier < keys

    moment = "2024-02-29T23:00:00Z"
    rtdw.run("sweep", "--freeze", "final", "--as-of", moment)
    rtdw.run("mart", "frozen", "close", "accounts", "--snapshots", "first,final", "--columns", "balance")
    compare(rtdw, {"close": ("from mart.close", oracles.side_by_side(first, moment))})

    # An erasure builds them all again, from a history that retention has left whole.
    told = rtdw.run("sweep", "--retain", "accounts=1d").stderr
    assert "all the history of accounts is kept" in told and "account, dv_hub_accounts" in told
    rtdw.run("admin", "erase", "accounts", "--where", "no = 1")
    left = check(rtdw, bank)
    assert left < keys and {row for row in keys if row[2] not in (None, 1)} & left
    assert not any(row[2] == 1 for row in left)

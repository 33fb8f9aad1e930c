"""A warehouse of each format that has been released must go on opening, whole, and go on working."""

from decimal import Decimal
from pathlib import Path

import pytest

from rtdw_cli.warehouse.catalog import FORMAT
from tests.toolkit import parse

KEPT = Path(__file__).parent / "formats"


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_kept_warehouse_answers_as_it_did_and_goes_on(rtdw, number):
    asked = rtdw.shell(f"tar xzf '{KEPT}/{number}.tar.gz' && rtdw-admin check && bash -e '{KEPT}/ask.sh'")
    assert parse(asked.stdout) == parse((KEPT / f"{number}.answers").read_text())

    delete = {"_table": "orders", "_op": "delete", "_tx": 5, "id": 1}
    rtdw.load(
        [
            {"_op": "open", "_source": "shop", "_after": "4"},
            delete,
            {"_op": "commit", "_source": "shop", "_pos": "5"},
        ]
    )
    rtdw.shell("rtdw-agg run && rtdw-sweep && rtdw-mart run && rtdw-cache run && rtdw-admin check")
    total = Decimal("11.25")  # nine orders of 1.00, and one of 2.25
    each_way = """select (select sum(total) from static.orders where city = 'c9') as detail,
        (select sum(total) from agg.sales_1h where city = 'c9') as aggregated,
        (select n from mart.by_city where city = 'c9') as mart"""
    assert rtdw.rows(each_way) == [(total, total, 10)]
    assert parse(rtdw.run("cache", "get", "totals", "city=c9").stdout)[0]["rows"] == [{"total": total}]
    assert parse(rtdw.run("tail", "orders", "--cursor", "audit", "--rows-only").stdout)[-1]["_op"] == "delete"

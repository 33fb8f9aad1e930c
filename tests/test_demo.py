"""The demo, the sample data and the examples in the manual."""

import re
import shlex
import sqlite3
from contextlib import closing
from decimal import Decimal

from tests.toolkit import ROOT

SAMPLE_DATA = ROOT / "sample_data"


def test_the_demo_starts_afresh_and_ends_equal_to_its_shop(rtdw):
    demo = rtdw.folder / "demo"
    demo.mkdir()
    (demo / "shop.db").write_text("left by an earlier run")
    shown = rtdw.shell(shlex.join(["bash", str(SAMPLE_DATA / "demo.sh"), str(rtdw.folder)])).stdout
    commands = {
        name for line in re.findall(r"^\$ .*", shown, re.M) for name in re.findall(r"rtdw-(\w+)", line)
    }
    assert commands >= {"capture", "load", "query", "sweep"}
    assert not rtdw.warehouse.exists(), "the demo must leave the user's own warehouse alone"

    sql = "select id, city, status, total from orders order by id"
    with closing(sqlite3.connect(demo / "shop.db")) as shop:
        expected = [(*row, Decimal(str(total))) for *row, total in shop.execute(sql)]
    assert len(expected) > 2000
    assert rtdw.rows(sql, "-w", demo / "warehouse") == expected


def test_the_sample_file_is_what_the_seed_gives(rtdw):
    generated = rtdw.shell(shlex.join(["python", str(SAMPLE_DATA / "shop.py"), "sample"])).stdout
    assert generated == (SAMPLE_DATA / "orders.ndjson").read_text()


def test_the_example_of_the_stream_format_loads(rtdw):
    example = re.search(
        r"```json\n(.*?)```", (ROOT / "docs" / "stream.md").read_text(encoding="utf-8"), re.S
    )[1]
    rtdw.run("load", stdin=example)
    assert rtdw.rows("select * from orders") == [(1, Decimal("24.90"))]

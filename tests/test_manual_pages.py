"""The examples of the manual's reference pages, run in order on a small shop. Each must succeed.

Their hosts and absolute paths are replaced by the test's own, and a follower is run up to the present.
"""

import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests.dispatching import Receiver
from tests.kafka_broker import Broker
from tests.postgres_server import programs, running_server
from tests.toolkit import ROOT, require

pytestmark = pytest.mark.thorough

PRELUDE = """trap 'echo "FAILED $?: $BASH_COMMAND" >&2' ERR; mkdir -p srv var/log"""
CAPTURE = 'rtdw-capture "$SHOP" | rtdw-load'
SALES = "rtdw-agg add sales 'select city, sum(total) from orders group by 1' --time ordered_at --grain 1h"
RULES = "echo 'select * replace (mask(email) as email) from customers' > rules.sql"
KEY = "export RTDW_MASK_KEY=$(printf %064d 7); (umask 077; echo $RTDW_MASK_KEY > key)"
PRICES = """echo '{"sku": "a", "price": 1}' > prices.ndjson; printf 'sku,price\\na,1\\n' > prices.csv"""
ORDERS = "cp sample_data/orders.ndjson ."
DROP = "mkdir drop; printf 'id,total\\n1,2\\n' > drop/orders-1.csv"


class Page(NamedTuple):
    before: str = CAPTURE
    files: tuple[str, ...] = ()  # the names of its blocks of SQL, TOML and Python
    after: str = ""  # which uses those that the page's own commands don't


PAGES = {
    "aggregates": Page(files=("a.sql",), after="rtdw-agg add -q a.sql --replace"),
    "backups": Page(f"{CAPTURE}; mkdir -p mnt/backup"),
    "cache": Page(files=("c.sql",), after="rtdw-cache add -q c.sql; rtdw-cache run"),
    "capture": Page(""),
    "delta": Page(files=("read.py",), after="python read.py"),
    "dispatch": Page(
        f"""{CAPTURE}; {SALES}; {RULES}; {KEY}
        export BILLING_SECRET=$(openssl rand -base64 32) PAGER_URL=$HOOK
        echo '[all]\nfile = "all.ndjson"' | tee trends.toml > shop.toml
        echo '#!/bin/cat' > reroute.sh; chmod +x reroute.sh""",
        ("subscriptions.toml", "alerts.toml"),
    ),
    "envelopes": Page(
        """echo '{"op": "c", "after": {"id": 1}, "source": {"table": "a"}}' | gzip > events.json.gz
        echo '{"database": "d", "table": "b", "type": "insert", "data": {"id": 1}}' > var/log/maxwell.json
        tap-github() { echo '{"type": "SCHEMA", "stream": "c", "schema": {"properties": {"id": {}}}}
        {"type": "RECORD", "stream": "c", "record": {"id": 1}}
        {"type": "STATE", "value": {"id": 1}}'; }""",
        after="grep id state.json",
    ),
    "erasing": Page(),
    "events": Page(
        "",
        ("events.toml", "paid.sql"),
        """psql "$SHOP" -f paid.sql -c "update orders set status = 'shipped'"
        rtdw-capture "$SHOP" --template events.toml | rtdw-load
        rtdw-query 'from order_paid' | grep card; rtdw-query 'from order_shipped' | grep Mocha""",
    ),
    "files": Page(
        f"""{PRICES}; {DROP}; echo '{{"level": "info"}}' > var/log/app.log
        mkdir -p var/spool/shop; python emit.py""",
        ("emit.py",),
        "rtdw-capture var/spool/shop/events.ndjson -w all | grep backup_done",
    ),
    "kafka": Page(CAPTURE, ("kafka.toml",)),
    "load": Page(f"{ORDERS}; {PRICES}"),
    "marts": Page(files=("m.sql",), after="rtdw-mart add -q m.sql"),
    "models": Page(
        f"{CAPTURE}; rtdw-sweep --freeze dec_first; rtdw-sweep --freeze dec_final",
        ("q.sql", "m.sql"),
        "rtdw-query - < q.sql; rtdw-mart dimension product products; rtdw-mart add -q m.sql --replace",
    ),
    "polling": Page(""),
    "postgres": Page("", ("drop.sql",)),
    "query": Page(files=("q.sql",), after="rtdw-query - < q.sql"),
    "remote": Page("rtdw-load -w srv/oslo/warehouse sample_data/orders.ndjson"),
    "retention": Page(),
    "sqlite": Page("python sample_data/shop.py open srv/shop.db"),
    "stage": Page(
        f"{CAPTURE}; {RULES}; {KEY}; mv rules.sql mask.sql; cp sample_data/orders.ndjson events.ndjson",
        ("layout.toml",),
        "rtdw-stage fixed orders --layout layout.toml",
    ),
    "status": Page(
        f"""{CAPTURE.replace(" |", " --name shop |")}
        echo '{{"n": 1}}' > ledger.ndjson; rtdw-capture ledger.ndjson --name ledger | rtdw-load"""
    ),
    "stream": Page(""),
    "tail": Page(),
    "transform": Page(
        f"""{KEY}; psql "$SHOP" --csv -c 'table cities' > cities.csv; psql "$SHOP" -c 'drop table cities'
        rtdw-load cities.csv""",
        ("rules.sql",),
    ),
    "trend": Page(),
    "verify": Page(
        f"""{KEY}; echo 'from orders' > rules.sql; {CAPTURE}; {DROP}
        rtdw-capture 'drop/orders-*.csv' --table orders | rtdw-load --prefix dropped_"""
    ),
    "watch": Page(
        f"""{CAPTURE}; cp alerts.sql reports.sql; echo '{{"page": "home"}}' > clicks.ndjson""",
        ("alerts.sql",),
    ),
}
# These need a program, a server or a right that the test does not have.
LEFT_OUT = re.compile(r"\b(pip|sudo|pg_recvlogical|chgrp)\b|--group|--share|s3://|mysql://")
ELSEWHERE = re.compile(r"(?<!sqlite)(?<!rtdw)://(?!(\w+@)?127\.0\.0\.1:)")


def localized(text, places):
    for pattern, own in places.items():
        text = re.sub(pattern, own, text)
    return text


def commands(block):
    """Each may have several lines."""
    pending = ""
    for line in block.splitlines(keepends=True):
        pending += line
        is_open = subprocess.run(["bash", "-n"], input=pending.encode(), capture_output=True).returncode
        if not is_open and not line.endswith("\\\n"):
            yield pending
            pending = ""
    assert not pending


@pytest.fixture(scope="module")
def server():
    require(programs() and shutil.which("jq") and shutil.which("openssl"), "PostgreSQL, jq or openssl")
    with running_server() as running:
        yield running


@pytest.fixture
def hook():
    with Receiver() as receiver:
        yield f"http://{receiver.address}/hook"


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_examples_run(rtdw, server, hook, name):
    page, shop, broker = PAGES[name], server.database(), Broker()
    shop.execute((ROOT / "tests" / "manual_shop.sql").read_text())
    for topic in ("clicks", "db.shop.orders", "db.shop.users", "shop"):
        broker.partitions(topic)  # which creates it
    places = {
        r"postgres://(\w+@)?(db|db1,db2)?/(shop|reports)": shop.url,
        "kafka://broker:9092": f"kafka://{broker.servers}",
        r"https://billing\.example\.com/hooks/orders": hook,
        r"(?<![\w.])/(srv|var|mnt)/": rf"{rtdw.folder}/\1/",
        "ssh db ": "",
        "--from 1200": "--from 1",
        r"(?m)^client = .*": "",  # the mock has no TLS
        r"\btail -f clicks": "cat clicks",
        r"(?m) -f(?=\s|$)": "",
    }
    text = localized((ROOT / "docs" / f"{name}.md").read_text(), places)
    for file, block in zip(
        page.files, re.findall(r"```(?:sql|toml|python)\n(.*?)```", text, re.S), strict=True
    ):
        assert not ELSEWHERE.search(block)
        (rtdw.folder / file).write_text(block)
    lines = [
        line
        for block in re.findall(r"```sh\n(.*?)```", text, re.S)
        for line in commands(block)
        if not LEFT_OUT.search(line)
    ]
    assert lines and not ELSEWHERE.search("".join(lines))
    (rtdw.folder / "sample_data").symlink_to(ROOT / "sample_data")
    del rtdw.env["RTDW_WAREHOUSE"]
    rtdw.env |= {"SHOP": shop.url, "HOOK": hook, "PATH": f"{rtdw.env['PATH']}:{programs()}"}
    script = [PRELUDE, page.before, *lines, page.after]
    try:
        result = rtdw.shell("\n".join(script))
    finally:
        shop.drop_slots()
    assert "FAILED" not in result.stderr, result.stderr

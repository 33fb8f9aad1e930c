"""rtdw-cache, through the installed command."""

import csv
import fcntl
import io
import json
import os
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest

from rtdw_cli.serving.cache.erasing import remove_objects_reading
from rtdw_cli.warehouse.folder import Warehouse
from tests.toolkit import eventually, parse

BY_CITY = "select count(*) as n, sum(total) as total from orders where city = $city"
ORDERS = [
    {"id": id_, "city": city, "total": 10 * id_} for id_, city in enumerate(["Oslo", "Oslo", "Rome"], 1)
]


@pytest.fixture
def shop(rtdw):
    rtdw.load(ORDERS, "--table", "orders", "--key", "id")
    return rtdw


def get(rtdw, *arguments):
    done = rtdw.run("cache", "get", *arguments)
    return json.loads(done.stdout), done.stderr


def files(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir() if path.name[0] != "_"}


def test_a_run_rewrites_only_what_changed_and_a_hit_imports_no_data_library(shop):
    shop.run("cache", "add", "live", BY_CITY)
    shop.run("cache", "add", "swept", BY_CITY.replace("orders", "static.orders"))
    assert shop.shell("rtdw-sweep && rtdw-cache run").stderr == ""
    hit = shop.shell("PYTHONPROFILEIMPORTTIME=1 rtdw-cache get live city=Oslo")
    oslo = {"name": "live", "parameters": {"city": "Oslo"}, "_seq": 1, "rows": [{"n": 2, "total": 30}]}
    assert json.loads(hit.stdout) == oslo
    assert not re.search("duckdb|pyarrow|numpy|sqlglot|jinja2|msgspec|typer|zoneinfo|delay", hit.stderr)
    folder = shop.warehouse / "cache" / "live"
    before = files(folder)

    shop.load([{"id": 3, "city": "Bern", "total": 5}], "--table", "orders")
    assert parse(shop.run("cache", "probe", "live", "city=Rome", status=1).stdout)[0]["state"] == "stale"
    assert parse(shop.run("cache", "probe", "swept", "city=Rome").stdout)[0]["_seq"] == 1
    assert get(shop, "live", "city=Oslo", "--guaranteed", "9s") == (
        oslo,
        "rtdw-cache: stale object, at _seq 1.\n",
    )
    shop.run("cache", "run")
    assert files(folder).keys() == {"city=Oslo.json", "city=Bern.json"}
    assert files(folder)["city=Oslo.json"] == before["city=Oslo.json"]
    assert get(shop, "live", "city=Oslo") == (oslo, "")

    shop.run("sweep")
    listed = parse(shop.run("cache", "list").stdout)
    assert [(each["name"], each["objects"], each["current"]) for each in listed] == [
        ("live", 2, True),
        ("swept", 2, False),
    ]
    (folder / "city=Oslo.json").write_text("damaged")
    answer, warning = get(shop, "live", "city=Oslo")
    assert answer["rows"] == oslo["rows"] and "delay" in warning
    with Warehouse.open(shop.warehouse) as warehouse:
        assert remove_objects_reading(warehouse, ["other"]) == 0
        assert remove_objects_reading(warehouse, ["orders"]) == 4
    assert not any(b"Oslo" in path.read_bytes() for path in folder.parent.rglob("*") if path.is_file())
    shop.run("cache", "drop", "live")
    assert not folder.exists() and "swept" in shop.run("cache", "get", "live", status=2).stderr


def test_the_guarantee_holds_whatever_is_locked(shop):
    shop.shell(f"rtdw-cache add q '{BY_CITY}' --default '[]' && rtdw-cache run")
    asking = ("--guaranteed", "2s")
    assert get(shop, "q", "city=Bern", *asking) == ([], "rtdw-cache: default: there is no such object.\n")
    assert "city" in shop.run("cache", "get", "q", "town=Oslo", *asking, status=2).stderr
    with closing(sqlite3.connect(shop.warehouse / "catalog.db")) as catalog:
        catalog.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        answer, told = get(shop, "q", "city=Oslo", *asking)
        assert answer["rows"] == [{"n": 2, "total": 30}] and "stale object" in told
    stuck = shop.warehouse / "cache" / "q" / "city=Rome.json"
    stuck.unlink()
    os.mkfifo(stuck)  # reading it never ends, as on a disk that hangs
    late = shop.run("cache", "get", "q", "city=Rome", "--headers", *asking)
    assert late.stdout.endswith("Rtdw-Answer: default\r\n\r\n[]\n") and "in time" in late.stderr


def test_callers_that_miss_together_compute_once(shop):
    shop.run("cache", "add", "q", "select random() as r", "--max-age", "1h")
    with (shop.warehouse / "cache" / "q.lock").open() as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        callers = [
            shop.start("rtdw-cache get q", stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(4)
        ]
        assert all(b"delay" in caller.stderr.readline() for caller in callers)
    [answer] = {caller.stdout.read() for caller in callers}
    assert [caller.wait() for caller in callers] == [0] * 4
    shop.run("cache", "add", "q", "select random() as r", "--replace")
    assert len({answer.decode(), *(shop.run("cache", "get", "q").stdout for _ in range(2))}) == 3


@pytest.mark.parametrize("how", ["pipe", "parent"])
def test_the_query_stops_when_the_caller_goes_away(shop, how):
    shop.run("cache", "add", "slow", "select sum(hash(range)) from range(1000000000000), orders")
    caller = shop.start("rtdw-cache get slow; exit $?", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    eventually(lambda: (shop.warehouse / "cache" / "slow.flights").exists())
    if how == "pipe":
        caller.stdout.close()
    else:
        caller.kill()
    assert caller.stderr.read().count(b"\n") == 1  # it ends only when the command does
    assert caller.wait() == (143 if how == "pipe" else -9)


def test_a_restore_a_new_type_and_a_dropped_table_are_noticed(shop):
    shop.run("cache", "add", "q", "select city from orders where total = $total", "--dir", "www")
    shutil.copytree(shop.warehouse, shop.folder / "backup", ignore=shutil.ignore_patterns("cache"))
    shop.load([{"id": 1, "city": "Bern", "total": 10}], "--table", "orders")
    assert get(shop, "q", "total=010")[0]["rows"] == [{"city": "Bern"}]
    assert "BIGINT" in shop.run("cache", "get", "q", "total=2.5", status=2).stderr
    shutil.copytree(shop.folder / "backup", shop.warehouse, dirs_exist_ok=True)
    shop.load([{"id": 1, "city": "Riga", "total": 10}], "--table", "orders")
    assert "default" in get(shop, "q", "total=10", "--guaranteed", "9s")[1]
    assert get(shop, "q", "total=10")[0]["rows"] == [{"city": "Riga"}]
    shop.load([{"id": 4, "city": "Kyiv", "total": 2.5}], "--table", "orders")
    assert get(shop, "q", "total=2.5")[0]["rows"] == [{"city": "Kyiv"}]
    with Warehouse.open(shop.warehouse) as warehouse:
        warehouse.catalog.drop_table("orders")
    assert "default" in get(shop, "q", "total=2.5", "--guaranteed", "9s")[1]
    assert "orders" in shop.run("cache", "run", status=1).stderr
    assert files(shop.folder / "www" / "q") == {}


def test_an_aggregate_s_objects_follow_its_input(shop):
    shop.run("agg", "add", "sales", "select city, sum(total) as total from orders group by 1")
    shop.shell("rtdw-cache add q 'select total from agg.sales where city = $city' && rtdw-cache run")
    assert get(shop, "q", "city=Rome")[1] == ""
    shop.load([{"id": 4, "city": "Rome", "total": 1}], "--table", "orders")
    assert get(shop, "q", "city=Rome")[0]["rows"] == [{"total": 31}]


def test_size_and_access_are_bounded(shop):
    options = ("--values", "n=1,2,3", "--max-size", "8KiB", "--dir", "www/cache", "--group", os.getgid())
    shop.run("cache", "add", "q", "select repeat('x', $n::int) as x", *options)
    assert "full" in shop.run("cache", "run").stderr
    folder = shop.folder / "www" / "cache" / "q"
    for n in (1, 9, 9000):
        assert get(shop, "q", f"n={n}")[0]["rows"] == [{"x": "x" * n}]
    assert files(folder).keys() == {"n=1.json", "n=9.json"}
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
    assert {path.stat().st_mode & 0o777 for path in (folder, folder.parent)} == {0o750}
    assert not any(path.stat().st_mode & 0o077 for path in (shop.warehouse / "cache").rglob("*"))


def test_text_stays_text_in_every_format(rtdw):
    nasty = "=1+<script>&\"',\r\n../é"
    rtdw.load([{"id": 1, "<b>": nasty, "items": 3}, {"id": 2, "<b>": nasty, "items": None}], "--table", "t")
    templates = {
        "page.html.j2": '<p>{{ row["<b>"] }} {{ row.items }}</p>',
        "offer.json": '{"v": "{{ v }}", "last": {{ rows[-1].items }}}',
    }
    lines = [f'rtdw-cache add {name} "$SQL" --format {name}' for name in ("csv", "xml", "parquet", "html")]
    for name, text in templates.items():
        (rtdw.folder / name).write_text(text)
        lines.append(f'rtdw-cache add {name.split(".")[0]} "$SQL" --template {name}')
    rtdw.env["SQL"] = 'from t where "<b>" = $v order by id'
    rtdw.shell(" && ".join([*lines, "rtdw-cache run"]))

    def stored(name):
        [path] = (rtdw.warehouse / "cache" / name).glob("v=*")
        assert path.stat().st_mode & 0o777 == 0o600
        return path.read_bytes()

    assert list(csv.reader(io.StringIO(stored("csv").decode(), newline=""))) == [
        ["id", "<b>", "items"],
        ["1", "'" + nasty, "3"],
        ["2", "'" + nasty, ""],
    ]
    xml = ElementTree.fromstring(stored("xml"))
    assert (xml.get("_seq"), xml.findtext("parameter")) == ("1", nasty)
    assert [(each.get("name"), each.text) for each in xml[-1]] == [
        ("id", "2"),
        ("<b>", nasty),
        ("items", None),
    ]
    cube = pq.ParquetFile(io.BytesIO(stored("parquet"))).read()
    assert cube["<b>"].to_pylist() == [nasty] * 2 and cube.schema.metadata[b"_seq"] == b"1"
    for page in (stored("html"), stored("page")):
        assert b"&lt;script&gt;&amp;" in page and b"<script" not in page
    assert re.findall(rb'section id="(\w+)"', stored("html")) == [b"chart", b"pivot", b"rows"]
    assert b'<th scope="row">Total</th><td class="n sum">3</td>' in stored("html")
    assert stored("page").endswith(b" 3</p>")
    assert json.loads(stored("offer")) == {"v": nasty, "last": None}


def test_the_report_s_pivot_adds_up(shop):
    sql = "select range % 2 as year, 'k' || range // 2 as kind, (range + 1) * 0.1::double as x from range(20)"
    shop.run("cache", "add", "r", sql, "--format", "html", "--pivot", "year,kind,x")
    pivot = re.search('(?s)id="pivot".*?</section>', shop.run("cache", "get", "r").stdout)[0]
    heading, even, _, total = (re.findall(">([^<>]+)</t[hd]>", row) for row in pivot.split("<tr>")[1:])
    assert heading == ["year", *(f"k{number}" for number in range(3, 10)), "3 others", "Total"]
    assert (even[1], even[-2:], total[-2:]) == ("0.7", ["0.9", "10.0"], ["2.1", "21.0"])


def test_a_follower_keeps_up_with_a_new_value_even_null(shop):
    shop.run("cache", "add", "q", "select id from orders where city is not distinct from $city")
    shop.start("rtdw-cache run -f --every 100ms")
    folder = shop.warehouse / "cache" / "q"
    eventually((folder / "city=Rome.json").exists)
    shop.load([{"id": 3, "city": None, "total": 0}], "--table", "orders")
    eventually(lambda: not (folder / "city=Rome.json").exists())
    answer, warning = get(shop, "q", "--is-null", "city")
    assert (answer["rows"], warning) == ([{"id": 3}], "")


def test_mistakes_are_refused_and_nothing_is_lost(shop):
    (shop.folder / "www" / "q").mkdir(parents=True)
    (shop.folder / "www" / "q" / "mine").touch()
    (shop.folder / "t.txt").write_text("{{ rows.__class__.__mro__ }}")
    for words, *arguments in [
        ("can't be a name", "../q", "select 1"),
        ("one SELECT", "q", "create temp table t as select 1"),
        ("a name of", "q", "select ?"),
        ("did not write", "q", "select 1", "--dir", "www"),
        ("outside the warehouse", "realtime", "select 1", "--dir", "warehouse"),
    ]:
        assert words in shop.run("cache", "add", *arguments, status=2).stderr
    assert (shop.folder / "www" / "q" / "mine").exists()
    shop.run("cache", "add", "q", "select 1", "--template", "t.txt")
    assert "--replace" in shop.run("cache", "add", "q", "select 2", status=2).stderr
    assert "unsafe" in shop.run("cache", "get", "q", status=1).stderr


def test_a_file_of_definitions_is_applied_whole_or_not_at_all(shop):
    (shop.folder / "defs").mkdir()
    (shop.folder / "defs" / "hello.txt").write_text("{{ n }} over {{ least }}")
    text = f"""
        -- name: by_city
        -- format: csv
        -- max-size: 1MB
        {BY_CITY};
        -- name: large
        -- template: hello.txt
        -- values: least=5,15
        -- default: none
        select count(*) as n from orders where total > $least;
    """
    (shop.folder / "defs" / "objects.sql").write_text(text)
    broken = shop.run(
        "cache", "add", "-q", "-", stdin="-- name: a\nfrom orders;\n-- name: b\nfrom no", status=None
    )
    assert broken.returncode and "b: " in broken.stderr
    shop.shell("rtdw-cache add -q defs/objects.sql && rtdw-cache run && rtdw-cache add -q defs/objects.sql")
    asked = "rtdw-cache get by_city city=Oslo; rtdw-cache get large least=15 --guaranteed 9s; rtdw-cache list"
    assert re.fullmatch(r"n,total\n2,30\n2 over 15(\{.*\n){2}", shop.shell(asked).stdout)


def test_an_object_on_history_goes_stale_when_versions_expire(shop):
    shop.load([{"id": 1, "city": "Bern", "total": 1}], "--table", "orders")
    shop.shell("rtdw-cache add q 'select count(*) as n from history.orders' && rtdw-cache run")
    shop.run("sweep", "--retain", "orders=0")
    assert get(shop, "q")[0]["rows"] == [{"n": 3}]

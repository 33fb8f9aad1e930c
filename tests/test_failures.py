"""Damage and a full disk get one clear message, and lose nothing."""

import os
import sqlite3
from contextlib import closing

import pytest

from tests.toolkit import ndjson

COMMANDS = [("query", "from t"), ("sweep",), ("load", "--table", "t")]


def noise(count):
    return [{"id": id_, "v": os.urandom(40).hex()} for id_ in range(count)]


def message(result):
    [line] = [line for line in result.stderr.splitlines() if not line.startswith("  ")]
    return line


@pytest.fixture
def swept(rtdw):
    rtdw.load(noise(100), "--table", "t", "--key", "id")
    rtdw.run("sweep")
    return rtdw


def test_a_newer_format_is_refused(swept):
    with closing(sqlite3.connect(swept.warehouse / "catalog.db")) as catalog:
        catalog.execute("pragma user_version = 99")
    for command in COMMANDS:
        assert "format 99" in message(swept.run(*command, status=1))


@pytest.mark.parametrize("contents", [None, b"", b"not a catalog" * 999])
def test_a_damaged_catalog_is_never_started_afresh(swept, contents):
    catalog = swept.warehouse / "catalog.db"
    sound = catalog.read_bytes()
    catalog.unlink() if contents is None else catalog.write_bytes(contents)
    for command in COMMANDS:
        assert "is damaged" in message(swept.run(*command, status=1))
    catalog.write_bytes(sound)
    assert swept.value("select count(*) from t") == 100


def test_a_damaged_file_is_named_and_never_rewritten(swept):
    [path] = swept.warehouse.glob("static/*.parquet")
    sound = path.read_bytes()
    swept.load(noise(50), "--table", "t")
    path.write_bytes(sound[:2000] + bytes([sound[2000] ^ 1]) + sound[2001:])
    assert path.name in message(swept.run("sweep", status=1))
    path.write_bytes(sound[:-100])
    assert f"damaged: static/{path.name}" in message(swept.run("query", "from t", status=1))
    path.unlink()
    assert f"{path.name} is missing" in message(swept.run("query", "from t", status=1))


def test_a_full_disk_loses_nothing(swept):
    (swept.folder / "t.ndjson").write_text(ndjson(noise(20_000)))
    (swept.folder / "small.ndjson").write_text(ndjson(noise(1200)))
    for line in ("rtdw-load t.ndjson", "rtdw-load small.ndjson --table t"):
        assert "disk" in message(swept.shell(f"ulimit -f 64; {line}", status=1))
    assert swept.rows("select count(*), rtdw_seq() from t") == [(100, 1)]
    swept.run("load", "t.ndjson")
    assert "disk is full" in message(swept.shell("ulimit -f 64; rtdw-sweep", status=1))
    assert "disk is full" in message(swept.shell("rtdw-query 'from t' > /dev/full", status=1))
    swept.run("sweep")
    assert swept.value("select count(*) from t") == 20_000


def test_a_log_on_a_full_disk_stops_nothing(rtdw):
    rtdw.shell("rtdw-load --table t 2> /dev/full", stdin='{"id": 1}\nnot JSON\n{"id": 2}\n', status=65)
    assert rtdw.value("select count(*) from t") == 2

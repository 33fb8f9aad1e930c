"""A command line of each kind that writes, what comes before it, and how to read what it writes outside."""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Callable
from typing import NamedTuple

import duckdb

from tests import lake
from tests.toolkit import ndjson

ROWS = 1500  # with their notes, too many to be stored in the catalog


class Scene(NamedTuple):
    before: str | None  # a line to run once the warehouse has its orders; None for no warehouse
    line: str
    outside: Callable = lambda folder: {}  # by name, what must at each moment be wholly old or wholly new
    delivered: Callable = lambda folder: None  # what need only be right once the line has succeeded


def write_inputs(folder):
    def order(id_, total):
        note = hashlib.shake_128(f"{id_}/{total}".encode()).hexdigest(60)
        return {"id": id_, "city": "ABC"[id_ % 3], "total": total, "note": note}

    deletes = [{"_op": "delete", "id": id_} for id_ in range(5)]
    (folder / "orders.ndjson").write_text(ndjson(order(id_, id_) for id_ in range(ROWS)))
    (folder / "changes.ndjson").write_text(ndjson(deletes + [order(id_ + 900, 1) for id_ in range(ROWS)]))
    (folder / "subscriptions.toml").write_text(
        '[all]\nfrom = "start"\nfile = "sent.ndjson"\nbackoff = "10ms"\n'
    )
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as shop, shop:
        shop.execute("create table visits (page text)")  # with no key, a doubled row shows
        shop.executemany("insert into visits values (?)", [(f"page {n % 7}",) for n in range(ROWS)])


def _received(name, identity):
    """Lines may come twice, and a killed writer may leave half of one, but never spoil another."""

    def read(folder):
        seen = {}
        for line in (folder / name).read_text().splitlines() if (folder / name).exists() else []:
            with contextlib.suppress(ValueError):
                change = json.loads(line)
                seen[identity(change)] = (change["_op"], change["id"], change["total"])
        return list(seen.values())

    return read


def _staged(folder):
    """A consumer that takes each file as it appears would notice one that came twice."""
    taken = folder / "taken"
    taken.mkdir(exist_ok=True)
    for path in folder.glob("outbox/[!.]*"):
        assert not (taken / path.name).exists(), f"{path.name} came twice"
        path.rename(taken / path.name)
    files = [file for path in taken.glob("*.json") for file in json.loads(path.read_text())["files"]]
    for file in files:
        assert hashlib.sha256((taken / file["name"]).read_bytes()).hexdigest() == file["sha256"]
    return {"cycles": sorted((file["name"], file["rows"]) for file in files)}


def _mart_copies(folder):
    select = "select id, city, total from {} order by id"
    with (
        duckdb.connect(str(folder / "reports.duckdb"), read_only=True) as duck,
        contextlib.closing(sqlite3.connect(folder / "reports.sqlite")) as lite,
    ):
        return {
            "duckdb": duck.execute(select.format("copied")).fetchall(),
            "parquet": duck.execute(select.format(f"'{folder}/lake/copied/*/*.parquet'")).fetchall(),
            "sqlite": lite.execute(select.format("copied")).fetchall(),
        }


def _cached(folder):
    return {path.name: path.read_text() for path in folder.glob("warehouse/cache/sales/[!._]*")}


def _published(folder):
    versions = lake.manifest(folder / "lake")["tables"]["orders"]
    rows = [
        sorted(
            (row["id"], row["total"]) for row in lake.by_duckdb(folder / "lake" / at["path"], at["version"])
        )
        for at in (versions["present"], versions["history"])
    ]
    return {"delta": rows}


def _files_with_erased_row(folder):
    note = json.loads((folder / "orders.ndjson").read_text().splitlines()[7])["note"].encode()
    return [path for path in folder.glob("warehouse/**/*") if path.is_file() and note in path.read_bytes()]


_CHANGE = "rtdw-load changes.ndjson --table orders"
_CAPTURE = 'rtdw-capture "sqlite://$PWD/shop.db" --install-triggers{} | rtdw-load'
_SALES = "'select city, sum(total) as total from orders group by 1'"
_OF_A_CITY = "'select sum(total) from orders where city = $city'"
_WATCH = f"rtdw-watch {_SALES} --cursor board"
_TARGETS = "--to lake --to reports.sqlite --to reports.duckdb"

SCENES = {
    "capture": Scene(None, _CAPTURE.format("")),
    "hold": Scene(None, _CAPTURE.format(f" --max-rate {ROWS * 2 // 3}")),
    "load": Scene("rtdw-sweep", _CHANGE),
    "sweep": Scene(f"rtdw-sweep && {_CHANGE}", "rtdw-sweep"),
    "agg": Scene(f"rtdw-agg add sales {_SALES} && {_CHANGE}", "rtdw-agg run"),
    "tail": Scene(
        _CHANGE,
        "rtdw-tail --cursor audit --rows-only >> audit.ndjson",
        delivered=_received("audit.ndjson", json.dumps),
    ),
    "watch": Scene(f"{_WATCH} | rtdw-load && {_CHANGE}", f"{_WATCH} | rtdw-load"),
    "stage": Scene(_CHANGE, "rtdw-stage outbox orders", _staged),
    "dispatch": Scene(
        _CHANGE,
        "rtdw-dispatch subscriptions.toml",
        delivered=_received("sent.ndjson", lambda change: (change["_delivery"], change["id"])),
    ),
    "mart": Scene(
        f"rtdw-mart add copied 'from orders' --latest --partition city {_TARGETS} && {_CHANGE}",
        "rtdw-mart run --latest",
        _mart_copies,
    ),
    "cache": Scene(
        f"rtdw-cache add sales {_OF_A_CITY} && rtdw-cache run && {_CHANGE}",
        "rtdw-cache run",
        delivered=_cached,
    ),
    "backup": Scene(f"rtdw-admin backup backup && {_CHANGE}", "rtdw-admin backup backup"),
    "erase": Scene(
        _CHANGE, "rtdw-admin erase orders --where 'id = 7' --wait 0", delivered=_files_with_erased_row
    ),
    "publish": Scene(f"rtdw-sweep --publish lake && {_CHANGE}", "rtdw-sweep --publish lake", _published),
}

"""A command line of each kind that writes, what comes before it, and how to read what it writes outside."""

import contextlib
import hashlib
import json
import re
import sqlite3
from collections.abc import Callable
from typing import NamedTuple

import duckdb

from tests import lake
from tests.fault_points import servers
from tests.toolkit import ndjson

ROWS = 1500  # with their notes, too many to be stored in the catalog


class Scene(NamedTuple):
    before: str | None  # a line to run once the warehouse has its orders; None for no warehouse
    line: str
    outside: Callable = lambda folder: {}  # by name, what must at each moment be wholly old or wholly new
    delivered: Callable = lambda folder: None  # what need only be right once the line has succeeded
    server: Callable | None = None
    is_one_off: bool = False  # once it has had its effect, the same line is refused
    is_gradual: bool = False  # its input has no transactions, so a fault may leave a first part stored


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
    (folder / "events.toml").write_text(
        '[visited]\ntable = "visits"\non = "insert"\ncontext = "select count(*) as visits from visits"\n'
    )
    (folder / "kafka.toml").write_text('[all]\nkafka = { env = "TOPIC" }\nbackoff = "10ms"\n')
    (folder / "refused.toml").write_text(
        '[all]\nfrom = "start"\nwhere = "id = 7"\nattempts = 1\n'
        'command = ["sh", "-c", "test -e mended && cat >> sent.ndjson"]\n'
    )
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as shop, shop:
        shop.execute("create table visits (page text)")  # with no key, a doubled row shows
        shop.executemany("insert into visits values (?)", [(f"page {n % 7}",) for n in range(ROWS)])


def _received(name, identity, fields=("_op", "id", "total")):
    """Lines may come twice, and a killed writer may leave half of one, but never spoil another."""

    def read(folder):
        seen = {}
        for line in (folder / name).read_text().splitlines() if (folder / name).exists() else []:
            with contextlib.suppress(ValueError):
                change = json.loads(line)
                seen[identity(change)] = [change[field] for field in fields]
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


def _reported(folder):
    [rows] = re.findall(
        r"^COPY public.copied .*?\n(.*?)^\\\.", (folder / "reports.sql").read_text(), re.M | re.S
    )
    return {"postgres": sorted(rows.splitlines())}


def _defined(folder):
    """The names of cursors, snapshots, aggregates and the like."""
    with contextlib.closing(sqlite3.connect(folder / "warehouse" / "catalog.db")) as catalog:
        return catalog.execute("select kind, name from entries where kind <> 'run' order by 1, 2").fetchall()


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


def _one_off(before, line, outside=lambda folder: {}):
    return Scene(before, line, outside, _defined, is_one_off=True)


def _to_kafka(publish):
    """The reader looks even if the publisher has failed. A transaction's marker could not be restored."""
    return Scene(
        f"{_WITHOUT_TRANSACTIONS} && {_FETCH} && {_CHANGE}",
        f"{publish}; sent=$?; {_FETCH} && exit $sent",
        server=servers.kafka,
    )


def _changed_table(name, rows, hashes):
    """Each of its rows is loaded and then updated."""
    select = f"select range as id, repeat(sha256((range + $n)::text), {hashes}) as note from range({rows})"
    return f'for n in 1 2; do rtdw-query "{select}" | rtdw-load --table {name} --key id; done'


_VISITS = (
    "select timestamp '2020-01-01' + range * interval 1 hour as at, 'ABC'[part + 1] as city,"
    " 100 + range * 7 % 5 + (range between 60 + 9 * part and 65 + 9 * part)::int * 80 as seconds"
    " from range(100), range(3) parts(part)"
)
_HOURLY = (
    f'rtdw-query "{_VISITS}" | rtdw-load --table visits &&'
    " rtdw-agg add hourly 'select city, sum(seconds) from visits group by 1' --time at --grain 1h"
)
_TREND = "rtdw-trend hourly --cursor mail --baseline recent --at '2020-01-05 04:00'"
_FETCH = 'rtdw-capture "$TOPIC" -w copy --name shop | rtdw-load -w copy'
_WITHOUT_TRANSACTIONS = 'TOPIC="$TOPIC?transactional.id=" rtdw-dispatch kafka.toml'
_TO_S3 = "rtdw-sweep --publish s3://lake"
_RELAY = 'rtdw-capture "rtdw://$PWD/warehouse" -w {}'
_COPIED = f"rtdw-mart add copied 'from orders' --latest --partition city {_TARGETS}"
_REFUSED = "rtdw-dispatch refused.toml"
_CHANGE_ONE = """echo '{{"id": 3, "city": "A", "total": '{}'}}' | rtdw-load --table orders"""
_LARGE = "select range as id, 1 as total, repeat('x', 3000000) as note from range(4)"
_EVENTS = _CAPTURE.format(" --template events.toml")
_DISPATCHED = SCENES["dispatch"]

# The default run leaves these out.
FURTHER_SCENES = {
    "trend": Scene(
        _HOURLY,
        f"{_TREND} >> alerts.ndjson",
        delivered=_received("alerts.ndjson", json.dumps, ("event", "city", "since", "departure")),
    ),
    "kafka-capture": Scene(
        None, _FETCH.replace(" |", " --table clicks |"), server=servers.kafka_with_clicks, is_gradual=True
    ),
    "kafka-publish": _to_kafka("rtdw-dispatch kafka.toml"),
    "kafka-publish-plainly": _to_kafka(_WITHOUT_TRANSACTIONS),
    "s3": Scene(f"{_TO_S3} && {_CHANGE}", _TO_S3, _published, server=servers.bucket),
    "mart-postgres": Scene(
        f"""rtdw-mart add copied 'from orders' --latest --to "$REPORTS?schema=public" && {_CHANGE}""",
        "rtdw-mart run --latest",
        _reported,
        server=servers.postgres,
    ),
    "files": Scene(
        None,
        "rtdw-capture orders.ndjson | rtdw-transform 'select id, total from orders'"
        " | rtdw-order - | rtdw-load",
        is_gradual=True,
    ),
    "hold-resumed": Scene(
        f"! (export RTDW_FAULT='loading.holds.*:committed@1=kill'; {SCENES['hold'].line})",
        SCENES["hold"].line,
    ),
    "verify": Scene(
        f"{_CAPTURE.format('')} && rtdw-admin erase visits --where \"page = 'page 1'\" --wait 0",
        _CAPTURE.format(" --verify --resync"),
    ),
    "replace": Scene(_CHANGE, "head -n 9 orders.ndjson | rtdw-load --table orders --replace"),
    "rejects": Scene(
        """! echo '{"id": 1, "total": "n/a"}' | rtdw-load --table orders""",
        "rtdw-load --type total=text --replay-rejects",
    ),
    "watch-to-file": Scene(_CHANGE, f"{_WATCH} >> board.ndjson", delivered=_defined),
    "stage-stdin": Scene("true", f"{_RELAY.format('outbox/.spool')} | rtdw-stage outbox -", _staged),
    "stage-recovered": Scene(
        "! RTDW_FAULT='stage.outbox.publish:sync@1=kill' rtdw-stage outbox orders",
        "rtdw-stage outbox orders",
        _staged,
    ),
    "dispatch-stdin": _DISPATCHED._replace(
        line=f"{_RELAY.format('subscriptions.spool')} | {_DISPATCHED.line} --stdin"
    ),
    "dead-letters": Scene("true", f"{_REFUSED}; exit $(($? == 65 ? 0 : $?))"),
    "dead-letters-replayed": Scene(
        f"{{ {_REFUSED}; touch mended; }}",
        f"{_REFUSED} --replay",
        delivered=_received("sent.ndjson", json.dumps),
    ),
    "dispatch-spilled": _DISPATCHED._replace(before=f'rtdw-query "{_LARGE}" | rtdw-load --table orders'),
    "tail-spilled": Scene(
        " && ".join(
            _changed_table(*each) for each in (("few", 9, 1), ("many", 60_000, 5), ("long", 300, 900))
        ),
        "rtdw-tail | rtdw-order - | sed -n /_table/p | wc -l > count",
        delivered=lambda folder: (folder / "count").read_text(),
    ),
    "events": Scene(f"{_EVENTS} && sqlite3 shop.db \"insert into visits values ('home')\"", _EVENTS),
    "fold": Scene(f"for n in $(seq 15); do {_CHANGE_ONE.format('$n')}; done", _CHANGE_ONE.format(0)),
    "delete-unkeyed": _one_off(
        """echo '{"n": 1}' | rtdw-load --table bag""",
        """echo '{"_op": "delete", "n": 1}' | rtdw-load --table bag""",
    ),
    "mart-partition": SCENES["mart"]._replace(before=f"{_COPIED} && {_CHANGE_ONE.format(0)}"),
    "erase-copies": Scene(
        f"{_COPIED} && rtdw-cache add sales {_OF_A_CITY} && rtdw-cache run"
        " && rtdw-sweep --publish delta && rtdw-admin backup backup",
        SCENES["erase"].line,
        _mart_copies,
        _files_with_erased_row,
    ),
    "erase-group": Scene(f"{_HOURLY} && {_TREND}", "rtdw-admin erase visits --where \"city = 'A'\" --wait 0"),
    "retain": Scene(_HOURLY, "rtdw-sweep --retain visits:at=1d"),
    "agg-add": Scene("true", f"rtdw-agg add sales {_SALES} --replace"),
    "mart-add": Scene("true", "rtdw-mart add copied 'from orders' --latest --replace --to lake"),
    "mart-unswept": Scene("true", "rtdw-mart add copied 'from orders' --replace"),
    "cache-add": Scene(
        "true",
        f"rtdw-cache add sales {_OF_A_CITY} --replace && rtdw-cache get sales city=A",
        delivered=_cached,
    ),
    "freeze": _one_off(_CHANGE, "rtdw-sweep --freeze january")._replace(
        delivered=lambda folder: [entry for entry in _defined(folder) if "january" in entry]
    ),
    "unfreeze": _one_off("rtdw-sweep --freeze january", "rtdw-admin unfreeze january"),
    "drop-table": _one_off("true", "rtdw-admin drop-table orders"),
    "rename-table": _one_off("true", "rtdw-admin rename-table orders sales"),
    "drop-column": _one_off(_CHANGE, "rtdw-admin drop-column orders note --purge")._replace(
        delivered=_files_with_erased_row
    ),
    "agg-drop": _one_off(SCENES["agg"].before, "rtdw-agg drop sales"),
    "mart-drop": _one_off(_COPIED, "rtdw-mart drop copied", _mart_copies),
    "cache-drop": _one_off(SCENES["cache"].before, "rtdw-cache drop sales"),
    "forget": _one_off(SCENES["publish"].before, "rtdw-sweep --forget lake", _published),
    "tail-drop": _one_off(SCENES["tail"].line, "rtdw-tail --drop-cursor audit"),
    "watch-drop": _one_off(_WATCH, "rtdw-watch --drop-cursor board"),
    "trend-drop": _one_off(f"{_HOURLY} && {_TREND}", "rtdw-trend --drop-cursor mail"),
    "dispatch-drop": _one_off(_DISPATCHED.line, "rtdw-dispatch --drop-cursor all"),
}
ALL_SCENES = SCENES | FURTHER_SCENES

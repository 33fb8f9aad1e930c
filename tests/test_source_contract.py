"""The promises that every source makes: snapshot, resume, kill, schema change and types."""

import random
import re
import subprocess
from collections import Counter
from decimal import Decimal

import pytest

from tests import feeds
from tests.mysql import server as mysql
from tests.sqlite_app import App
from tests.test_verify import databases  # noqa: F401
from tests.toolkit import eventually, ndjson, parse, thorough

TEXT = 'it\'s "é😀"\t\n, '
# For each column: a type and a literal in standard SQL, and the value as a query gives it.
TYPED = {
    "big": ("bigint", "-9007199254740993", -9007199254740993),
    "ratio": ("double precision", "0.30000000000000004", Decimal("0.30000000000000004")),
    "total": ("decimal(12,2)", "19.99", Decimal("19.99")),
    "day": ("date", "'2026-02-28'", "2026-02-28"),
    "zip": ("text", "'00501'", "00501"),
    "blank": ("text", "''", ""),
    "note": ("text", "'" + TEXT.replace("'", "''") + "'", TEXT),
}


class Database:
    """Its table `items` has no key, so that a row sent twice would be there twice."""

    def __init__(self, url, run, flags=""):
        self.capture, self._run = f"rtdw-capture {url} {flags}", run
        self.sends_changes = "--poll" not in flags  # and not extracts

    def create(self, columns):
        self._run(f"CREATE TABLE items ({', '.join(f'{name} {type_}' for name, type_ in columns.items())})")
        if "postgres:" in self.capture:
            self._run("ALTER TABLE items REPLICA IDENTITY FULL")

    def add_column(self, name, type_):
        self._run(f"ALTER TABLE items ADD {name} {type_}")

    def insert(self, rows):
        """In one transaction."""
        values = ", ".join(
            f"({', '.join(TYPED[name][1] if name in TYPED else str(value) for name, value in row.items())})"
            for row in rows
        )
        self._run(f"INSERT INTO items ({', '.join(rows[0])}) VALUES {values}")

    def change(self, old, new, gone):
        self._run(f"UPDATE items SET n = {new} WHERE n = {old}; DELETE FROM items WHERE n = {gone}")


class Lines:
    """A source that is written as NDJSON: a file, or another warehouse."""

    sends_changes = True

    def __init__(self, address, write):
        self.capture, self._write = f"rtdw-capture {address}", write

    def create(self, columns):
        types = {name: type_.removesuffix(" precision") for name, type_ in columns.items()}
        self._write([{"_op": "schema", "_table": "items", "columns": types}])

    def add_column(self, name, type_):
        """Its first value adds it."""

    def insert(self, rows):
        spelled = [
            {name: str(it) if isinstance(it, Decimal) else it for name, it in row.items()} for row in rows
        ]
        self._write([{"_table": "items", "_op": "insert"} | row for row in spelled])

    def change(self, old, new, gone):
        self.insert([{"_op": "update", "n": new, "_before": {"n": old}}, {"_op": "delete", "n": gone}])


class Feed:
    """Another tool's messages, in a file."""

    sends_changes = True

    def __init__(self, format_, write):
        self._messages, self._write, self._columns = getattr(feeds, format_), write, {}
        # These two tell no types here, as is usual.
        types = "--type 'total=decimal(12,2)' --type day=date" * (format_ in ("debezium", "maxwell"))
        self.capture = f"rtdw-capture items.ndjson --format {format_.removesuffix('_v1')} {types}"

    def create(self, columns):
        self._columns = dict(columns)

    def add_column(self, name, type_):
        self._columns[name] = type_

    def insert(self, rows):
        self._send([("insert", dict.fromkeys(self._columns) | row, None) for row in rows])

    def change(self, old, new, gone):
        self._send([("update", {"n": new}, {"n": old}), ("delete", None, {"n": gone})])

    def _send(self, changes):
        self._write(map(feeds.as_json, self._messages(self._columns, changes)))


FEEDS = ["debezium", "maxwell", "canal", "wal2json", "wal2json_v1", "singer"]


SERVED = ["postgres", *mysql.FLAVOURS, "postgres-poll", "mariadb-poll"]
KINDS = ["sqlite", *SERVED, "file", "rtdw", *FEEDS]
VARIANTS = ["mariadb-poll", "wal2json_v1", "canal"]


@pytest.fixture(params=[*(each for each in KINDS if each not in VARIANTS), *thorough(*VARIANTS)])
def kind(request):
    return request.param


@pytest.fixture
def source(kind, rtdw, databases):  # noqa: F811
    name, _, polls = kind.partition("-")
    rtdw.env["HOME"] = str(rtdw.folder)  # away from the developer's ~/.my.cnf
    rtdw.env.pop("MYSQL_PWD", None)

    def append(lines):
        with (rtdw.folder / "items.ndjson").open("a") as file:
            file.write(ndjson(lines))

    def load_upstream(lines):
        (rtdw.folder / "batch.ndjson").write_text(ndjson(lines))
        rtdw.run("load", "batch.ndjson", "-w", "upstream")

    if name == "sqlite":
        app = App(rtdw)
        return Database(app.url, app.run, "--install-triggers")
    if name == "file":
        return Lines("items.ndjson", append)
    if name == "rtdw":
        return Lines(f"rtdw://{rtdw.folder}/upstream", load_upstream)
    if name in FEEDS:
        return Feed(name, append)
    database = databases(name)
    return Database(database.url, database.execute, "--poll" if polls else "")


def sync(rtdw, source):
    """Capture and load once, in silence. Gives the operations that were sent."""
    assert rtdw.shell(f"{source.capture} | tee stream | rtdw-load").stderr == ""
    return Counter(line["_op"] for line in parse((rtdw.folder / "stream").read_text()))


def numbered(numbers):
    return [{"n": n} for n in numbers]


def test_snapshot_then_resume_wherever_the_stream_was_cut(rtdw, source, kind):
    def cut_then_sync():
        rtdw.shell(f'{source.capture} | sed -u \'/"n": *"*[0-9]*50[",}}]/q\' | rtdw-load', status=None)
        return sync(rtdw, source)

    source.create({"n": "integer"})
    source.insert(numbered(range(100)))
    assert cut_then_sync()["insert"] == 100
    source.insert(numbered(range(100, 200)))
    if has_changes := kind != "singer":  # which can't change a row that has no key
        source.change(old=1, new=-1, gone=2)
    sent = cut_then_sync()
    if source.sends_changes:
        assert not sent["truncate"] and sent["insert"] + sent["update"] == 100 + has_changes
    expected = (-1, 0, *range(3, 200)) if has_changes else range(200)
    assert rtdw.rows("FROM items ORDER BY n") == [(n,) for n in expected]
    assert sync(rtdw, source).keys() <= {"open", "schema", "commit"}
    if kind in SERVED and source.sends_changes:  # a server, whose clock is this machine's
        assert parse((rtdw.folder / "stream").read_text())[-1]["_gauges"]["clock_offset"] == 0


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mariadb"])
def test_a_change_that_matches_no_row_stops_the_load_until_a_resync(rtdw, source):
    source.create({"n": "integer"})
    source.insert(numbered(range(4)))
    sync(rtdw, source)
    rtdw.load([{"_table": "items", "_op": "delete", "n": 1}])
    source.change(old=1, new=-1, gone=2)
    assert "--resync" in rtdw.shell(f"{source.capture} | rtdw-load", status=65).stderr
    assert rtdw.value("SELECT count(*) FROM items WHERE n = -1") == 0
    rtdw.shell(f"{source.capture} --resync items | rtdw-load")
    assert rtdw.rows("FROM items ORDER BY n") == [(-1,), (0,), (3,)]


def test_kills_lose_nothing_double_nothing_and_split_no_transaction(rtdw, source):
    chance, total = random.Random(5), 0
    source.create({"n": "integer"})

    def write():
        nonlocal total
        source.insert(numbered(range(total, total := total + 50)))

    write()
    for _ in range(2):
        follow = "-f" if source.sends_changes else "-f --every 200ms"
        running = rtdw.start(f"{source.capture} {follow} | tee stream | rtdw-load", stderr=subprocess.DEVNULL)
        write()
        stream = rtdw.folder / "stream"
        eventually(lambda: stream.exists() and re.search(f'"n": *"?{total - 1}', stream.read_text()))  # noqa: B023
        eventually(lambda: rtdw.run("query", "FROM items LIMIT 1", status=None).stdout)
        for _ in range(chance.randrange(1, 3)):
            write()
        rtdw.stop(running)
    sync(rtdw, source)
    assert rtdw.rows("FROM items ORDER BY n") == [(n,) for n in range(total)]
    assert (
        rtdw.value("SELECT count(*) FROM (SELECT 1 FROM history.items GROUP BY _seq HAVING count(*) % 50)")
        == 0
    )


def test_types_are_the_same_from_snapshot_and_changes_and_a_column_may_be_added(rtdw, source):
    row = {name: value for name, (_, _, value) in TYPED.items()}
    source.create({"n": "integer"} | {name: type_ for name, (type_, _, _) in TYPED.items()})
    source.insert([{"n": 1} | row])
    sync(rtdw, source)
    source.insert([{"n": 2} | row])
    source.insert([{"n": 3}])
    assert sync(rtdw, source)["truncate"] == (not source.sends_changes)
    expected = [{"n": 1} | row, {"n": 2} | row, {"n": 3} | dict.fromkeys(row)]
    assert rtdw.query("FROM items ORDER BY n") == expected

    source.insert([{"n": 4} | row])  # still unsent when the table changes
    source.add_column("added", "integer")
    source.insert([{"n": 5, "added": 7} | row])
    sync(rtdw, source)
    expected = [each | {"added": None} for each in (*expected, {"n": 4} | row)]
    assert rtdw.query("FROM items ORDER BY n") == [*expected, {"n": 5, "added": 7} | row]

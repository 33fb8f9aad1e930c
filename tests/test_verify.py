"""rtdw-capture --verify on each database. Faults are planted by loading plain lines behind capture's back."""

import threading
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from tests import postgres_server
from tests.mysql import server as mysql_server
from tests.postgres.conftest import FAST
from tests.sqlite_app import App
from tests.toolkit import eventually, parse, require

SHOP = (
    "CREATE TABLE orders (id int PRIMARY KEY, note varchar(20), total int)",
    "INSERT INTO orders VALUES " + ", ".join(f"({n}, 'n{n}', {n})" for n in range(1, 51)),
    "CREATE TABLE visits (page varchar(20))",
    "INSERT INTO visits VALUES ('a'), ('a'), (NULL)",
)


@pytest.fixture(scope="module")
def databases():
    """Gives a new database on a server of a kind, which is started once."""
    with ExitStack() as stack:

        @cache
        def server(kind):
            if kind == "postgres":
                require(postgres_server.programs(), "PostgreSQL")
                return stack.enter_context(postgres_server.running_server(**FAST))
            require(mysql_server.program(kind), kind)
            return stack.enter_context(mysql_server.running_server(kind))

        yield lambda kind: server(kind).database()


@pytest.fixture(params=["postgres", "mariadb", "sqlite"])
def shop(request, rtdw, databases):
    if request.param == "sqlite":
        db = App(rtdw)
        db.execute = lambda *statements: db.run(";".join(statements))
        db.capture = f"rtdw-capture {db.url} --install-triggers"
    else:
        db = databases(request.param)
        db.capture = f"rtdw-capture {db.url}"
    db.execute(*SHOP)
    if request.param == "postgres":
        db.execute("ALTER TABLE visits REPLICA IDENTITY FULL")
    return db


def only_on(kind):
    return pytest.mark.parametrize("shop", [kind], indirect=True)


def verify(rtdw, db, *flags, status):
    result = rtdw.run("capture", db.url, "--verify", *flags, status=status)
    return [tuple(line.values()) for line in parse(result.stdout)]


@contextmanager
def writing(db):
    """Inserts, updates and deletes, of the orders from 40 on and of visits."""
    stop = threading.Event()

    def write():
        number = 100
        while not stop.wait(0.1):
            number += 1
            db.execute(
                f"INSERT INTO orders VALUES ({number}, 'new', 0)",
                f"DELETE FROM orders WHERE id = {number - 5}",
                "UPDATE orders SET total = total + 1 WHERE id >= 40",
                "INSERT INTO visits VALUES ('b')",
            )

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_names_the_keys_of_a_warehouse_that_is_behind_and_mends_them(rtdw, shop):
    rtdw.shell(f"{shop.capture} | rtdw-load --prefix s_")
    rtdw.load(
        [
            {"_table": "s_orders", "id": 1, "note": "n1", "total": 999},
            {"_table": "s_orders", "_op": "delete", "id": 2},
            {"_table": "s_orders", "id": 77, "note": None, "total": 0},
            {"_table": "s_visits", "page": "a"},
        ]
    )
    shop.execute(
        "DELETE FROM orders WHERE id = 3",
        "UPDATE orders SET id = 60 WHERE id = 4",
        "DELETE FROM visits WHERE page IS NULL",
    )
    traces = getattr(shop, "traces", list)
    before = traces()
    assert verify(rtdw, shop, status=1) == [
        ("s_orders", {"id": 1}, "changed", ["total"]),
        ("s_orders", {"id": 2}, "missing"),
        ("s_orders", {"id": 77}, "extra"),
        ("s_visits", {"page": "a"}, "extra"),
    ]
    assert traces() == before
    assert not any((rtdw.warehouse / "scratch").iterdir())
    assert rtdw.value("SELECT count(*) FROM s_orders WHERE id = 3") == 1
    # The changes that were only looked at must still be there for the loader.
    rtdw.shell(f"{shop.capture} --verify --resync | rtdw-load --prefix s_")
    assert rtdw.rows("FROM s_orders ORDER BY id") == shop.rows("SELECT * FROM orders ORDER BY id")
    assert rtdw.rows("FROM s_visits") == [("a",), ("a",)]


def test_writes_in_flight_are_no_differences(rtdw, shop):
    rtdw.start(f"{shop.capture} -f | rtdw-load")
    eventually(lambda: (rtdw.warehouse / "catalog.db").exists())
    eventually(lambda: rtdw.run("query", "FROM orders", status=None).stdout)
    with writing(shop):
        assert verify(rtdw, shop, status=0) == []


@pytest.mark.parametrize("shop", ["postgres", "sqlite"], indirect=True)
def test_a_failed_event_that_is_waiting_is_no_obstacle(rtdw, shop):
    (rtdw.folder / "events.toml").write_text(
        '[changed]\ntable = "orders"\non = "update"\ncontext = "SELECT new.id WHERE new.id > 1"'
    )
    rtdw.shell(f"rtdw-capture {shop.url} --template events.toml --install-triggers | rtdw-load")
    shop.execute("UPDATE orders SET total = 0 WHERE id < 3")
    assert verify(rtdw, shop, status=0) == []
    rtdw.shell(f"{shop.capture} | rtdw-load", status=65)
    assert (rtdw.rows("FROM changed"), rtdw.value("SELECT count(*) FROM rejects")) == ([(2,)], 1)


@only_on("mariadb")
def test_rules_and_a_selection(rtdw, shop):
    (rtdw.folder / "rules.sql").write_text(
        "-- name: big\nSELECT id, total * 2 AS twice FROM orders WHERE total > 9"
    )
    chosen = "--tables orders --columns orders.id,orders.total"
    rtdw.shell(f"{shop.capture} {chosen} | rtdw-transform -q rules.sql | rtdw-load")
    shop.execute("SET sql_log_bin = 0", "UPDATE orders SET total = 11, note = 'x' WHERE id IN (5, 11)")
    shop.execute("UPDATE orders SET total = 0 WHERE id = 20")
    assert verify(rtdw, shop, *chosen.split(), "-q", "rules.sql", status=1) == [("big", {"id": 5}, "missing")]


@only_on("mariadb")
def test_a_table_that_awaits_its_snapshot_is_not_judged(rtdw, shop):
    assert "no warehouse" in rtdw.run("capture", shop.url, "--verify", status=1).stderr
    rtdw.shell(f"{shop.capture} | rtdw-load")
    assert "--name" in rtdw.run("capture", shop.url, "--verify", "--name", "other", status=1).stderr
    shop.execute("ALTER TABLE orders ADD city int DEFAULT 1", "CREATE TABLE added (id int PRIMARY KEY)")
    result = rtdw.run("capture", shop.url, "--verify", status=75)
    assert "orders was not compared" in result.stderr and "added was not compared" in result.stderr
    assert not result.stdout


@only_on("mariadb")
def test_a_wider_type_is_no_difference_and_hides_none(rtdw, shop):
    rtdw.shell(f"{shop.capture} | rtdw-load --type orders.total=text")
    rtdw.load([{"_table": "orders", "id": 7, "note": "n7", "total": "7.2"}])
    assert verify(rtdw, shop, status=1) == [("orders", {"id": 7}, "changed", ["total"])]

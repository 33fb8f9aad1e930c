"""Capture from MySQL and MariaDB."""

from collections.abc import Callable

from benchmarks.harness import Bench, Job, faster, peer_script
from tests.mysql.server import Database, numbers, running_server

_SCHEMA = """
    CREATE TABLE orders (
        id bigint PRIMARY KEY, customer_id bigint, product_id bigint, city varchar(40), status varchar(20),
        quantity int, total decimal(12,2), paid boolean, ordered_at datetime, note text
    )
"""
_VALUES = """
    n, n * 7919 % 1000000, n * 31 % 10000, concat('City ', n % 10), 'placed', n % 9 + 1,
    n * 104729 % 100000 / 100, n % 7 > 0, TIMESTAMP '2026-01-01 00:00:00' + INTERVAL n SECOND,
    concat('Leave it at the office; reference ', n + 10000000)
"""
_TOTALS = "SELECT count(*) AS orders, sum(quantity) AS items FROM orders"


def _in_bulk(db: Database, changes: int) -> None:
    """Six inserts to three updates and one delete."""
    db.execute(
        f"INSERT INTO orders SELECT {_VALUES} FROM {numbers(changes * 6 // 10)}",
        "UPDATE orders SET status = 'shipped', quantity = quantity + 1 WHERE id % 2 = 0",
        "DELETE FROM orders WHERE id % 6 = 0",
    )


def _one_by_one(db: Database, changes: int) -> None:
    db.execute(
        f"""CREATE PROCEDURE take_orders() BEGIN
            DECLARE n bigint DEFAULT 1;
            WHILE n <= {changes} DO INSERT INTO orders VALUES ({_VALUES}); SET n = n + 1; END WHILE;
        END""",
        "CALL take_orders()",
    )


def _backlog(
    bench: Bench, db: Database, write: Callable[[Database, int], None], changes: int, work: str
) -> None:
    pipeline = f"rtdw-capture {db.url} | rtdw-load"
    db.execute(_SCHEMA)
    bench.shell(f"rm -rf warehouse before; {pipeline}; mv warehouse before")
    file, offset, *_ = db.rows("SHOW BINARY LOGS")[-1]
    write(db, changes)
    ours, peer = bench.measure(
        Job("rtdw", pipeline, before="rm -rf warehouse; cp -a before warehouse"),
        Job("mysql-replication", peer_script("mysql_rows", db.server.port, db.name, file, offset)),
    )
    [loaded] = bench.query(_TOTALS)
    assert [tuple(loaded.values())] == db.rows(_TOTALS) and abs(int(peer.output) - changes) < 3
    bench.compare(f"{changes:,} {work}, until queryable", ours, peer, faster(2))
    bench.limit_memory("Memory for those changes", ours, 500)


def _backlogs(bench: Bench, flavour: str, name: str) -> None:
    # The peer needs the full metadata, and rtdw does not.
    with running_server(flavour, "--binlog-row-metadata=FULL") as server:
        _backlog(bench, server.database(), _in_bulk, bench.scaled(1_000_000), f"{name} changes")
        _backlog(bench, server.database(), _one_by_one, bench.scaled(100_000), f"one-row {name} transactions")


def bench_mysql(bench: Bench) -> None:
    _backlogs(bench, "mysql", "MySQL")


def bench_mariadb(bench: Bench) -> None:
    _backlogs(bench, "mariadb", "MariaDB")

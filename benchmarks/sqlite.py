"""Capture from SQLite, and what its triggers cost the application."""

import shlex

from benchmarks.harness import Bench, Job, within

_SCHEMA = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE orders (
        id INTEGER PRIMARY KEY, customer_id INTEGER, product_id INTEGER, city TEXT, status TEXT,
        quantity INTEGER, total NUMERIC(10,2), paid BOOLEAN, ordered_at DATETIME, note TEXT
    );
"""
_TOTALS = "SELECT count(*) AS orders, sum(quantity) AS items FROM orders"


def _insert(rows: str) -> str:
    return f"""
        INSERT INTO orders SELECT value, value * 7919 % 1000000, value * 31 % 10000, 'City ' || (value % 10),
            'placed', value % 9 + 1, value * 104729 % 100000 / 100.0, value % 7 > 0,
            datetime(1767225600 + value, 'unixepoch'),
            'Leave it at the office; reference ' || (value + 10000000)
        FROM {rows};
    """


def _workload(changes: int) -> str:
    """Six inserts to three updates and one delete."""
    return f"""
        {_insert(f"generate_series(1, {changes * 6 // 10})")}
        UPDATE orders SET status = 'shipped', quantity = quantity + 1 WHERE id % 2 = 0;
        DELETE FROM orders WHERE id % 6 = 0;
    """


def _sqlite(database: str, sql: str, options: str = "") -> str:
    return f"sqlite3 {options} {database} {shlex.quote(sql)}"


def _prepare(bench: Bench) -> str:
    """An empty shop, captured once, beside one with no triggers. Gives the line that captures it again."""
    capture = f"rtdw-capture sqlite://{shlex.quote(str(bench.folder))}/shop.db"
    bench.shell(
        f"{_sqlite('shop.db', _SCHEMA)}; cp shop.db plain.db; {capture} --install-triggers | rtdw-load"
    )
    return f"{capture} | rtdw-load"


def bench_backlog(bench: Bench) -> None:
    changes, pipeline = bench.scaled(1_000_000), _prepare(bench)
    bench.shell(f"{_sqlite('shop.db', _workload(changes))}; mv warehouse before")
    ours, peer = bench.measure(
        Job("rtdw", pipeline, before="rm -rf warehouse; cp -a before warehouse"),
        Job("sqlite3 -json", _sqlite("shop.db", "SELECT * FROM _rtdw_changes", "-json") + " > /dev/null"),
    )
    [loaded] = bench.query(_TOTALS)
    assert f"{loaded['orders']}|{loaded['items']}" == bench.shell(_sqlite("shop.db", _TOTALS)).strip()
    bench.compare(f"{changes:,} SQLite changes, until queryable", ours, peer, within(2))
    bench.limit_memory("Memory for those changes", ours, 500)


def bench_triggers(bench: Bench) -> None:
    changes, commits = bench.scaled(1_000_000), bench.scaled(5_000)
    _prepare(bench)
    (bench.folder / "bulk.sql").write_text(_workload(changes))
    (bench.folder / "single.sql").write_text(
        "".join(_insert(f"(SELECT {n} AS value)") for n in range(commits))
    )
    for script, work in (
        ("bulk", f"The application's {changes:,} changes in three statements, with triggers"),
        ("single", f"The application's {commits:,} one-row commits, with triggers"),
    ):
        line = f"sqlite3 run.db < {script}.sql"
        ours, peer = bench.measure(
            Job("with triggers", line, before="cp shop.db run.db"),
            Job("without", line, before="cp plain.db run.db"),
        )
        bench.compare(work, ours, peer)

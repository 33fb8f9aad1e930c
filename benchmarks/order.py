"""Two sources through rtdw-order, beside the same rows loaded one source after the other."""

import json

from benchmarks import orders
from benchmarks.harness import Bench, Job, within

_TRANSACTIONS = 200  # commit lines of each source


def _write_stream(bench: Bench, source: str, table: str, sql: str, early: int) -> None:
    """Its commits are a second apart, and `early` milliseconds before the full second."""
    rows = bench.folder / "rows.ndjson"
    bench.shell(orders.copy_line(f"SELECT '{table}' AS _table, 'insert' AS _op, * FROM ({sql})", rows))
    lines = rows.read_text().splitlines(keepends=True)
    size = -(-len(lines) // _TRANSACTIONS)
    with (bench.folder / source).open("w") as stream:

        def control(op: str, **fields: object) -> None:
            print(json.dumps({"_op": op, **fields}, separators=(",", ":")), file=stream)

        control("open", _source=source, _after=None)
        control("schema", _table=table, key=["id"])
        for turn in range(_TRANSACTIONS):
            stream.writelines(lines[turn * size : (turn + 1) * size])
            ts = f"2026-01-01T00:{turn // 60:02}:{turn % 60:02}.{999 - early:03}Z"
            control("commit", _source=source, _pos=str(turn), _ts=ts)


def bench_two_sources(bench: Bench) -> None:
    customers = bench.scaled(1_000) * _TRANSACTIONS
    count = 10 * customers
    _write_stream(bench, "crm", "customers", f"SELECT id, city, note FROM ({orders.select(customers)})", 0)
    # The shop's clock is behind, so each of its commits has to wait for its customers.
    sql = f"SELECT * REPLACE (customer_id % (id // 10 + 1) AS customer_id) FROM ({orders.select(count)})"
    _write_stream(bench, "shop", "orders", sql, 20)
    merge = "rtdw-order <(cat crm) <(cat shop)"
    peer, by_time, by_reference = bench.measure(
        Job("without", "cat crm shop | rtdw-load", "rm -rf warehouse"),
        Job("rtdw", f"{merge} | rtdw-load", "rm -rf warehouse"),
        Job("rtdw", f"{merge} --reference orders.customer_id=customers.id | rtdw-load", "rm -rf warehouse"),
    )
    assert bench.query(
        """SELECT count(*) AS n FROM history.orders o
           JOIN history.customers c ON c.id = o.customer_id AND c._seq < o._seq"""
    ) == [{"n": count}]
    work = f"{count + customers:,} rows of two sources through rtdw-order, until queryable"
    bench.compare(work, by_time, peer, within(1.5))
    bench.compare("The same, with each order waiting for its customer", by_reference, peer, within(1.5))
    bench.limit_memory("Memory for those rows", by_reference, 500)

"""How far one machine goes: the everyday jobs on one large table, under two kinds of key."""

from benchmarks import orders
from benchmarks.harness import Bench, Job, parse

ROWS = 100_000_000
CHANGES = 100_000
BY_CITY = "select city, count(*) as n, sum(total) as total from orders group by city"


def bench_integer_keys(bench: Bench) -> None:
    _everyday(bench, "integer", "bigint", "{}")


def bench_uuid_keys(bench: Bench) -> None:
    _everyday(bench, "random UUID", "uuid", "md5({}::VARCHAR)::UUID")


def _everyday(bench: Bench, kind: str, type_: str, key: str) -> None:
    rows = bench.scaled(ROWS)
    changes = min(CHANGES, rows // 100)

    def keyed(select: str) -> str:
        return f"SELECT * REPLACE ({key.format('id')} AS id) FROM ({select})"

    def time(work: str, line: str) -> str:
        [timing] = bench.measure(Job("rtdw", line), runs=1)
        bench.report(f"{rows:,} rows, {kind} keys: {work}", str(timing))
        return timing.output

    bench.shell(orders.copy_line(keyed(orders.select(rows)), "orders.parquet", "parquet"))
    bench.shell(orders.copy_line(keyed(orders.select(changes, rows // changes, 1)), "changes.ndjson"))
    time("load from Parquet", f"rtdw-load orders.parquet --key id --type id={type_}")
    bench.shell("rm orders.parquet")
    time("first sweep", "rtdw-sweep")
    bench.report(f"{rows:,} rows, {kind} keys: on disk", bench.shell("du -sh warehouse | cut -f1").strip())
    time("GROUP BY", f"rtdw-query '{BY_CITY}'")
    time("add an aggregate", f"rtdw-agg add by_city '{BY_CITY}'")
    time(f"load {changes:,} scattered updates", "rtdw-load changes.ndjson --table orders")
    detail = time("GROUP BY with those unswept", f"rtdw-query --detail '{BY_CITY}'")
    assert sum(row["n"] for row in parse(detail)) == rows
    time("one row by its key", f'rtdw-query "from orders where id = {key.format(rows // 2)}"')
    time("run the aggregate", "rtdw-agg run")
    time("tail the updates, with their old rows", f"rtdw-tail orders -n {changes} > /dev/null")
    time("sweep them", "rtdw-sweep")
    time("check", "rtdw-admin check")

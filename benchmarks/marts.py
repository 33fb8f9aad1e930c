"""Building a mart, beside DuckDB running the same SQL from clean Parquet into Parquet."""

import shlex

from benchmarks import orders
from benchmarks.harness import Bench, Job, duckdb_line, parse, within

ROWS = 10_000_000
MARTS = {
    "A mart that filters and projects": """
        SELECT id, customer_id, city, ordered_at::DATE AS day, quantity, total * 1.25 AS gross
        FROM orders WHERE status != 'returned'
    """,
    "A mart of each customer's totals, from": """
        SELECT customer_id, count(*) AS orders, sum(quantity) AS quantity, max(ordered_at) AS latest
        FROM orders GROUP BY customer_id
    """,
    "A sorted mart of": "SELECT city, ordered_at, id, quantity, total FROM orders ORDER BY city, ordered_at",
}


def bench_build(bench: Bench) -> None:
    rows = bench.scaled(ROWS)
    clean = orders.parquet_file(bench, rows)
    bench.shell(f"rtdw-load --table orders --key id {clean}; rtdw-sweep")
    for work, sql in MARTS.items():
        bench.shell(f"rtdw-mart add built {shlex.quote(sql)} --replace")
        copy = f"CREATE VIEW orders AS FROM '{clean}'; COPY ({sql}) TO 'built.parquet'"
        ours, peer = bench.measure(
            Job("rtdw", "rtdw-mart run --rebuild"), Job("DuckDB", duckdb_line(copy), "rm -f built.parquet")
        )
        summary = "SELECT count(*) AS count, sum(quantity)::BIGINT AS quantity FROM "
        assert bench.query(f"{summary} mart.built") == parse(
            bench.shell(duckdb_line(f"{summary} 'built.parquet'"))
        )
        bench.compare(f"{work} {rows:,} rows", ours, peer, within(1.3))

"""CSV into the warehouse, directly and through capture."""

from benchmarks import orders
from benchmarks.harness import Bench, Job, duckdb_line, parse, within

_TOTALS = "SELECT count(*) AS orders, sum(quantity)::BIGINT AS items, max(ordered_at)::VARCHAR AS last FROM "


def bench_csv(bench: Bench) -> None:
    rows = bench.scaled(2_000_000)
    bench.shell(orders.copy_line(orders.select(rows), "orders.csv", "csv"))
    direct, captured, peer = bench.measure(
        Job("rtdw", "rtdw-load orders.csv -w direct", before="rm -rf direct"),
        Job("rtdw", "rtdw-capture orders.csv | rtdw-load", before="rm -rf warehouse"),
        Job("DuckDB COPY to Parquet", orders.copy_line("FROM 'orders.csv'", "orders.parquet", "parquet")),
    )
    expected = parse(bench.shell(duckdb_line(_TOTALS + "'orders.parquet'")))
    for folder in ("direct", "warehouse"):
        assert parse(bench.shell(f"rtdw-query -w {folder} '{_TOTALS} orders'")) == expected
    bench.compare(f"{rows:,} CSV rows through capture and load", captured, peer, within(3))
    bench.compare(f"{rows:,} CSV rows by rtdw-load FILE", direct, peer, within(1.25))
    bench.limit_memory("Memory for those rows", direct, 500)

"""A type 2 dimension brought up to date, beside building it anew from the same history."""

import itertools

from benchmarks import orders
from benchmarks.harness import Bench, Job, duckdb_line, faster

ROWS = 10_000_000
TRACKED = ("customer_id", "city", "status")
_LISTED = ", ".join(TRACKED)
_DIFFERS = " OR ".join(f"{name} IS DISTINCT FROM lag({name}) OVER next" for name in TRACKED)
REBUILD = f"""
    SELECT id, _valid_from AS valid_from, lead(_valid_from) OVER next AS valid_to, {_LISTED}
    FROM (
        FROM 'history.parquet' WINDOW next AS (PARTITION BY id ORDER BY _seq)
        QUALIFY lag(_seq) OVER next IS NULL OR {_DIFFERS}
    ) WINDOW next AS (PARTITION BY id ORDER BY _seq)
"""


def bench_type2(bench: Bench) -> None:
    rows = bench.scaled(ROWS)
    versions = itertools.count(1)
    bench.shell(f"rtdw-load {orders.ndjson_file(bench, rows)} --key id; rtdw-sweep")
    bench.shell(f"rtdw-mart dimension dim orders --type2 {','.join(TRACKED)} --type1 ''")

    def change_one_in_a_hundred() -> None:
        """Spread evenly over the table, so that no file or row group can be passed over."""
        changed = orders.select(rows // 100, step=100, version=next(versions))
        bench.shell(f"{orders.copy_line(changed)} | rtdw-load --table orders; rtdw-sweep")

    # The peer gets the history as one clean file, with only the columns that it needs.
    export = f"rtdw-query --format parquet 'SELECT id, {_LISTED}, _seq, _valid_from FROM history.orders'"
    ours, peer = bench.measure(
        Job("rtdw", "rtdw-mart run", change_one_in_a_hundred),
        Job(
            "DuckDB, with window functions",
            duckdb_line(f"COPY ({REBUILD}) TO 'rebuilt.parquet'"),
            f"{export} > history.parquet",
        ),
    )
    kept, rebuilt = f"SELECT id, valid_from, valid_to, {_LISTED} FROM mart.dim", "FROM 'rebuilt.parquet'"
    digest = "SELECT count(*) AS rows, sum(hash(each)) AS digest FROM ({}) AS each"
    assert bench.query(digest.format(kept)) == bench.query(digest.format(rebuilt))
    bench.compare(f"A type 2 dimension after 1% of {rows:,} rows change", ours, peer, faster(3))

"""rtdw-transform as a filter beside jq, Miller and DuckDB, and in the pipe from PostgreSQL."""

import shlex
from functools import partial

from benchmarks import orders
from benchmarks.harness import Bench, Job, duckdb_line, faster, parse, within
from benchmarks.postgres import _ORDERS, _database, _fill

_RULE = "SELECT *, total * quantity AS amount FROM {} WHERE paid AND total > 100"
_JQ = "select(.paid and .total > 100) | .amount = .total * .quantity"
_MILLER = "filter '$paid && $total > 100' then put '$amount = $total * $quantity'"
_MASKING = "SELECT * REPLACE (md5(note) AS note), total * quantity AS amount FROM orders WHERE paid"


def bench_filter(bench: Bench) -> None:
    count = bench.scaled(2_000_000)
    file = orders.ndjson_file(bench, count)
    ours, duckdb = bench.measure(
        Job("rtdw", f"rtdw-transform '{_RULE.format('stdin')}' < {file} > rtdw.ndjson"),
        Job("DuckDB COPY", orders.copy_line(_RULE.format(f"'{file}'"), "duckdb.ndjson")),
    )
    jq, miller = bench.measure(
        Job("jq", f"jq -c '{_JQ}' {file} > jq.ndjson"),
        Job("Miller", f"mlr --jsonl {_MILLER} {file} > miller.ndjson"),
        runs=1,
    )
    first, *others = (
        parse(bench.shell(duckdb_line(f"SELECT count(*), sum(amount::DECIMAL(12,2)) FROM '{name}.ndjson'")))
        for name in ("rtdw", "duckdb", "jq", "miller")
    )
    assert others == [first] * 3
    work = f"Filter and derive on {count:,} rows, NDJSON in and out"
    for peer, target in ((jq, faster(8)), (miller, faster(8)), (duckdb, within(1.3))):
        bench.compare(work, ours, peer, target)
    bench.limit_memory("Memory for those rows", ours, 500)


def bench_postgres_backlog(bench: Bench) -> None:
    count = bench.scaled(10_000) * 100
    with _database() as db:
        db.execute(_ORDERS)
        _fill(bench, db, count, table="staged")
        capture = f"rtdw-capture {shlex.quote(db.url)}"

        def fall_behind(pipeline: str) -> None:
            db.execute("TRUNCATE orders")
            db.drop_slots()
            bench.shell(f"rm -rf warehouse; {pipeline}")
            db.execute(
                "SET synchronous_commit = off",
                f"""DO $$ BEGIN FOR low IN 0..{count - 1} BY 100 LOOP
                    INSERT INTO orders SELECT * FROM staged WHERE id BETWEEN low AND low + 99; COMMIT;
                END LOOP; END $$""",
                "CHECKPOINT",
            )

        pipelines = {
            "without": f"{capture} | rtdw-load",
            "rtdw": f"{capture} | rtdw-transform '{_MASKING}' | rtdw-load",
        }
        peer, ours = bench.measure(
            *(Job(name, line, partial(fall_behind, line)) for name, line in pipelines.items())
        )
        assert bench.query("SELECT count(*) AS n FROM orders") == [
            {"n": db.value("SELECT count(*) FROM orders WHERE paid")}
        ]
    bench.compare(f"A backlog of {count:,} changes, filtered, masked and derived", ours, peer, within(1.5))
    bench.limit_memory("Memory for that backlog", ours, 500)

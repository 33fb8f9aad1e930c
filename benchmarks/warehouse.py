"""Loading, sweeping and querying. Each case also checks its answers against DuckDB's."""

import json
import subprocess
import time
from pathlib import Path

from benchmarks import orders
from benchmarks.harness import Bench, Job, duckdb_line, faster, parse, peer_script, within
from rtdw_cli.sources.handshake import Handshake

TABLE_ROWS = 10_000_000
CHANGE_STEP = 100  # every hundredth row changes, so the changes fall in every file
COMMITS_A_WRITE = 20  # the loader gives each its own _seq; a durable write for each would take minutes
BY_CITY = """
    SELECT city, count(*) AS orders, sum(quantity) AS items, round(sum(total) / 1000) AS thousands
    FROM {} GROUP BY city ORDER BY city
"""
QUERY = f"rtdw-query '{BY_CITY.format('orders')}'"


def bench_plain_load(bench: Bench) -> None:
    rows = bench.scaled(2_000_000)
    file = orders.ndjson_file(bench, rows)
    ours, keyed, dlt, duckdb = bench.measure(
        Job("rtdw", f"rtdw-load {file}", before="rm -rf warehouse"),
        Job("rtdw", f"rtdw-load {file} --key id -w keyed", before="rm -rf keyed"),
        Job("dlt's Arrow path", peer_script("dlt_load", file, "dlt"), before="rm -rf dlt"),
        Job("DuckDB COPY to Parquet", duckdb_line(f"COPY (FROM '{file}') TO 'orders.parquet'")),
    )
    expected = _by_city(bench, "'orders.parquet'")
    _check(
        expected,
        bench.shell(QUERY),
        bench.shell(f"{QUERY} -w keyed"),
        _by_city(bench, "'dlt/**/orders/*.parquet'"),
    )
    work = f"Load {rows:,} plain rows, {file.stat().st_size / 1e6:,.0f} MB"
    bench.compare(work, ours, dlt, faster(2))
    bench.compare(work, ours, duckdb, within(1.25))
    bench.compare("The same, with a key", keyed, duckdb)


def bench_scattered_updates(bench: Bench) -> None:
    rows, swept, changes = _table_and_changes(bench)
    bench.shell(peer_script("delta_table", "create", "delta.base", orders.parquet_file(bench, rows)))
    ours, delta = bench.measure(
        Job("rtdw", f"rtdw-load {changes} --table orders && rtdw-sweep", _afresh(swept, "warehouse")),
        Job(
            "deltalake MERGE",
            peer_script("delta_table", "merge", "delta", changes),
            _afresh("delta.base", "delta"),
        ),
    )
    _check(_by_city(bench, f"({_changed_table(bench, rows)})"), bench.shell(QUERY))
    assert int(delta.output) == rows // CHANGE_STEP
    bench.compare(
        f"Load and sweep {rows // CHANGE_STEP:,} scattered updates into {rows:,} rows", ours, delta, faster(3)
    )


def bench_group_by(bench: Bench) -> None:
    rows, swept, changes = _table_and_changes(bench)
    bench.shell(f"{_afresh(swept, 'warehouse')} && rtdw-load {changes} --table orders")
    bench.shell(orders.copy_line(_changed_table(bench, rows), "clean.parquet", "parquet"))
    base = f"file('{orders.parquet_file(bench, rows)}')"
    unmerged = (
        "CREATE DATABASE shop",
        "CREATE TABLE shop.orders ENGINE = ReplacingMergeTree ORDER BY id"
        f" EMPTY AS SELECT * FROM {base} SETTINGS schema_inference_make_columns_nullable = 0",
        f"INSERT INTO shop.orders SELECT * FROM {base}",
        "OPTIMIZE TABLE shop.orders FINAL",
        "ALTER TABLE shop.orders MODIFY SETTING max_bytes_to_merge_at_max_space_in_pool = 1",
        f"INSERT INTO shop.orders SELECT * FROM file('{changes}', JSONEachRow)",
    )
    bench.shell(peer_script("chdb_sql", "chdb", *unmerged))
    ours, duckdb, chdb = bench.measure(
        Job("rtdw", QUERY),
        Job("DuckDB on clean Parquet", duckdb_line(BY_CITY.format("'clean.parquet'"))),
        Job("chdb FINAL", peer_script("chdb_sql", "chdb", BY_CITY.format("shop.orders FINAL"))),
        runs=3 * bench.runs,
    )
    _check(duckdb.output, ours.output, chdb.output)
    work = f"GROUP BY on {rows:,} rows, 1% of them changed and unswept"
    bench.compare(work, ours, duckdb, within(1.5))
    bench.compare(work, ours, chdb)


def bench_tiny_commits(bench: Bench) -> None:
    rows, swept, changes = _table_and_changes(bench)
    bench.shell(_afresh(swept, "warehouse"))
    updates = changes.read_text().splitlines()
    writes = _trickle(bench, updates)
    assert bench.query("SELECT count(DISTINCT _seq) AS n FROM history.orders")[0]["n"] > len(updates)
    bench.shell(f"{_afresh('warehouse', 'swept')} && rtdw-sweep -w swept")
    ours, after_sweep = bench.measure(
        Job("rtdw", QUERY), Job("itself after a sweep", f"{QUERY} -w swept"), runs=3 * bench.runs
    )
    _check(_by_city(bench, f"({_changed_table(bench, rows)})"), ours.output, after_sweep.output)
    work = f"The same query after {len(updates):,} one-row commits, in {writes:,} writes, and no sweep"
    bench.compare(work, ours, after_sweep, within(1.5))


def bench_large_transaction(bench: Bench) -> None:
    rows = bench.scaled(20_000_000)
    stream = (
        """echo '{"_op":"open","_source":"shop","_after":null}'""",
        """echo '{"_op":"schema","_table":"orders","key":["id"]}'""",
        orders.copy_line(
            f"SELECT 'orders' AS _table, 'insert' AS _op, 1 AS _tx, * FROM ({orders.select(rows)})"
        ),
        """echo '{"_op":"commit","_source":"shop","_pos":"1"}'""",
    )
    bench.shell(f"({' && '.join(stream)}) | cat > stream.ndjson")  # DuckDB would truncate a file
    load, sweep = bench.measure(
        Job("rtdw", "rtdw-load < stream.ndjson"), Job("rtdw", "rtdw-sweep", "rm stream.ndjson"), runs=1
    )
    assert bench.query("SELECT count(*) AS n, max(id) AS last FROM orders") == [{"n": rows, "last": rows - 1}]
    bench.limit_memory(f"Load one transaction of {rows:,} rows", load, 500)
    bench.limit_memory("Sweep it", sweep, 1000)


def _trickle(bench: Bench, rows: list[str]) -> int:
    """Load each row as a commit, a few at a time and only once the last few are stored. Returns how often."""
    handshake = Handshake(bench.folder / "warehouse", "shop")
    lines = [
        f'{{"_table":"orders","_op":"update","_tx":{number},{row[1:]}\n'
        f'{{"_op":"commit","_source":"shop","_pos":"{number}"}}\n'
        for number, row in enumerate(rows, 1)
    ]
    starts = range(0, len(lines), COMMITS_A_WRITE)
    with subprocess.Popen(
        ["rtdw-load"], stdin=subprocess.PIPE, cwd=bench.folder, env=bench.env, text=True
    ) as loader:
        print(
            json.dumps({"_op": "open", "_source": "shop", "_after": None, "_files": True}), file=loader.stdin
        )
        for start in starts:
            few = lines[start : start + COMMITS_A_WRITE]
            print("".join(few), end="", file=loader.stdin, flush=True)
            while handshake.stored().position != str(start + len(few)):
                assert loader.poll() is None, "the loader stopped"
                time.sleep(0.0005)
    assert loader.returncode == 0
    return len(starts)


def _table_and_changes(bench: Bench) -> tuple[int, Path, Path]:
    """The number of orders, a swept warehouse of them, and a file of updates. They are made once a run."""
    rows = bench.scaled(TABLE_ROWS // CHANGE_STEP) * CHANGE_STEP
    swept, changes = bench.shared / "swept-orders", bench.shared / "changed-orders.ndjson"
    if not changes.exists():
        bench.shell(f"{orders.copy_line(orders.select(rows))} | rtdw-load -w {swept} --table orders --key id")
        bench.shell(f"rtdw-sweep -w {swept}")
        bench.shell(orders.copy_line(f"{_changes(rows)} ORDER BY hash(id)", changes))
    return rows, swept, changes


def _changes(rows: int) -> str:
    return orders.select(rows // CHANGE_STEP, CHANGE_STEP, version=1)


def _changed_table(bench: Bench, rows: int) -> str:
    return (
        f"FROM '{orders.parquet_file(bench, rows)}' WHERE id % {CHANGE_STEP} > 0 UNION ALL {_changes(rows)}"
    )


def _afresh(original: Path | str, copy: str) -> str:
    return f"rm -rf {copy} && cp -a {original} {copy}"


def _by_city(bench: Bench, table: str) -> str:
    return bench.shell(duckdb_line(BY_CITY.format(table)))


def _check(expected: str, *answers: str) -> None:
    for answer in answers:
        assert parse(answer) == parse(expected), f"{answer}\ndiffers from\n{expected}"

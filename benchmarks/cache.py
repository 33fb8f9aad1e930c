"""The response cache: a hit, the guarantee under load, and precomputing."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter

from benchmarks import orders
from benchmarks.harness import Bench, Job, faster, within

_SQL = "select id, total, ordered_at from orders where customer_id = $id order by ordered_at desc limit 5"
_HITS = 20
_SAMPLE = 1_000
_GUARANTEE = 0.2
# One process and one connection, on clean Parquet: the cheapest way to run a query for each.
_ONE_QUERY_EACH = """
import duckdb, json, os, sys
sql, count = sys.argv[1], int(sys.argv[2])
connection = duckdb.connect().execute("CREATE VIEW orders AS FROM 'orders.parquet'")
os.makedirs("each", exist_ok=True)
for id in range(count):
    with open(f"each/{id}.json", "w") as file:
        json.dump(connection.execute(sql, {"id": id}).fetchall(), file, default=str)
"""


def bench_hit(bench: Bench) -> None:
    _prepare(bench, bench.scaled(10_000))
    bench.shell("rtdw-cache run")
    lines = ("rtdw-cache get latest id=7", f"{sys.executable} -c 'import typer'")
    ours, peer = bench.measure(
        *(
            Job(name, f"for _ in $(seq {_HITS}); do {line}; done")
            for name, line in zip(("rtdw", "python -c 'import typer'"), lines, strict=True)
        )
    )
    assert ours.output.count('"rows":[{') == _HITS
    bench.compare(f"{_HITS} cache hits", ours, peer, within(1.5))


def bench_guarantee(bench: Bench) -> None:
    """Every second call asks for an object that is not there."""
    customers, calls = bench.scaled(10_000), bench.scaled(1_000)
    _prepare(bench, customers)
    bench.shell("rtdw-cache run")
    load = f"rtdw-load {orders.ndjson_file(bench, bench.scaled(1_000_000))} --table orders"
    busy = f"while {load}; do :; done & while rtdw-sweep; do sleep 0.5; done"
    others = subprocess.Popen(["bash", "-c", busy], cwd=bench.folder, env=bench.env, start_new_session=True)
    seconds, kinds = [], Counter[str]()
    try:
        for call in range(calls):
            id_ = -1 if call % 2 else call % customers
            command = ["rtdw-cache", "get", "latest", f"id={id_}", "--guaranteed", f"{_GUARANTEE}s"]
            start = time.perf_counter()
            done = subprocess.run(command, cwd=bench.folder, env=bench.env, capture_output=True, check=True)
            seconds.append(time.perf_counter() - start)
            assert b'"rows"' in done.stdout
            kinds["default" if b"default" in done.stderr else "object"] += 1
        assert others.poll() is None and bench.query("select rtdw_seq() > 1 as loaded")[0]["loaded"]
    finally:
        os.killpg(others.pid, signal.SIGKILL)
        others.wait()
    seconds.sort()
    bench.report(
        f"{calls:,} calls with --guaranteed 200ms, during loads and sweeps",
        f"median {seconds[calls // 2] * 1000:.0f} ms, slowest {seconds[-1] * 1000:.0f} ms;"
        f" {kinds['object']:,} objects and {kinds['default']:,} defaults",
        "all in time",
        seconds[-1] <= _GUARANTEE,
    )


def bench_precompute(bench: Bench) -> None:
    """The peer's time is that of a sample, scaled up: the whole would take many minutes."""
    customers = bench.scaled(100_000)
    sample = min(customers, _SAMPLE)
    _prepare(bench, customers)
    each = shlex.join([sys.executable, "-c", _ONE_QUERY_EACH, _SQL, str(sample)])
    ours, peer = bench.measure(
        Job("rtdw", "rtdw-cache run", before="rm -rf warehouse/cache"),
        Job(f"DuckDB, one query for each (from {sample:,})", each, before="rm -rf each"),
    )
    assert f'"objects": {customers},' in bench.shell("rtdw-cache list")
    times = customers / sample
    peer = peer._replace(seconds=peer.seconds * times, cpu_seconds=peer.cpu_seconds * times)
    bench.compare(
        f"{customers:,} per-customer objects, from {customers * 10:,} orders", ours, peer, faster(20)
    )


def _prepare(bench: Bench, customers: int) -> None:
    rows = f"SELECT * REPLACE (id * 7919 % {customers} AS customer_id) FROM ({orders.select(customers * 10)})"
    bench.shell(orders.copy_line(rows, "orders.parquet", "parquet"))
    bench.shell(f"{orders.copy_line(rows)} | rtdw-load --table orders --key id --replace && rtdw-sweep")
    bench.shell(f"rtdw-cache add latest {shlex.quote(_SQL)}")

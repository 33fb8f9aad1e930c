"""Reading the change log as a stream."""

from benchmarks import orders
from benchmarks.harness import Bench, Job, within

_MEGABYTES = 500


def bench_inserts(bench: Bench) -> None:
    rows = bench.scaled(2_000_000)
    bench.shell(f"rtdw-load {orders.ndjson_file(bench, rows)} --key id")
    peer = f"FROM '{orders.parquet_file(bench, rows)}'"
    _compare(bench, f"Tail {rows:,} inserts", rows, peer)
    bench.shell("rtdw-sweep")
    _compare(bench, "The same, swept", rows, peer)


def bench_updates(bench: Bench) -> None:
    """The peer is handed each old row beside its new one; rtdw must find it."""
    inserts, updates = bench.scaled(1_600_000), bench.scaled(400_000)
    old, new = orders.select(inserts), orders.select(updates, step=4, version=1)
    bench.shell(f"{orders.copy_line(old)} | rtdw-load --table orders --key id --replace && rtdw-sweep")
    bench.shell(f"{orders.copy_line(new)} | rtdw-load --table orders")
    paired = f"""SELECT *, NULL AS _before FROM ({old})
        UNION ALL SELECT new.*, old FROM ({new}) AS new JOIN ({old}) AS old USING (id)"""
    bench.shell(orders.copy_line(paired, "changes.parquet", "parquet"))
    work = f"Tail {inserts:,} inserts and {updates:,} updates, with their old rows"
    _compare(bench, work, inserts + updates, "FROM 'changes.parquet'")
    bench.shell("rtdw-sweep")
    _compare(bench, "The same, swept", inserts + updates, "FROM 'changes.parquet'")


def bench_one_large_commit(bench: Bench) -> None:
    """Scattered keys, so that the sweep stores the rows in another order than the log's."""
    rows = bench.scaled(20_000_000)
    select = f"SELECT hash(range) >> 1 AS id, range AS number, 'note ' || range AS note FROM range({rows})"
    bench.shell(f"{orders.copy_line(select)} | rtdw-load --table notes --key id --replace")
    fresh, _, swept = bench.measure(
        *(Job("rtdw", line) for line in ("rtdw-tail | cksum", "rtdw-sweep", "rtdw-tail | cksum")), runs=1
    )
    assert fresh.output == swept.output
    bench.limit_memory(f"Tail one commit of {rows:,} rows", fresh, _MEGABYTES)
    bench.limit_memory("The same, swept", swept, _MEGABYTES)


def _compare(bench: Bench, work: str, rows: int, peer_rows: str) -> None:
    """The peer writes the same lines, stamps and all."""
    stamps = "'orders' AS _table, 'insert' AS _op, 1 AS _tx, '2027-01-02T09:00:00.250000Z' AS _ts"
    ours, peer = bench.measure(
        Job("rtdw", "rtdw-tail --rows-only | wc -l"),
        Job("DuckDB COPY to NDJSON", f"{orders.copy_line(f'SELECT {stamps}, * {peer_rows}')} | wc -l"),
    )
    assert int(ours.output) == rows <= int(peer.output)
    bench.compare(work, ours, peer, within(1.5))
    bench.limit_memory("Its memory", ours, _MEGABYTES)

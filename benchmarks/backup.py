"""Backing up."""

from benchmarks import orders
from benchmarks.harness import Bench, Job, within


def bench_incremental(bench: Bench) -> None:
    rows = bench.scaled(50_000_000)
    bench.shell(f"rtdw-load --table orders --key id {orders.parquet_file(bench, rows)} && rtdw-sweep")
    [first] = bench.measure(Job("the first", "rtdw-admin backup copy", "rm -rf copy"))
    whole = _size(bench, "copy")
    changes = orders.copy_line(orders.select(rows // 100, step=100, version=1))
    bench.shell(f"cp -al copy before && {changes} | rtdw-load --table orders && rtdw-sweep")
    afresh = "rm -rf copy && cp -al before copy && rm copy/catalog.db* && cp catalog.db copy"
    bench.shell("cp before/catalog.db .")
    [second] = bench.measure(Job("rtdw", "rtdw-admin backup copy", afresh))
    count = "select count(*), bit_xor(hash(orders)) from orders"
    assert bench.shell(f"rtdw-query -w copy '{count}'") == bench.shell(f"rtdw-query '{count}'")
    bench.compare(f"Back up {rows:,} rows after 1% of them change", second, first, within(0.1))
    share = _size(bench, "copy") / whole - 1
    bench.report("The bytes that it adds", f"{share:.1%} of {whole / 1e6:,.0f} MB", "under 10%", share < 0.1)


def _size(bench: Bench, folder: str) -> int:
    return sum(path.stat().st_size for path in (bench.folder / folder).rglob("*"))

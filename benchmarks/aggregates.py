"""Running aggregates, and answering from them. Each case also checks the answer against the detail's."""

import itertools
import shlex
from pathlib import Path

from benchmarks import orders
from benchmarks.harness import Bench, Job, faster, within

SMALL, LARGE, CHANGES = 10_000_000, 100_000_000, 100_000
SALES = """
    SELECT city, status, count(*) AS orders, sum(total) AS sales, avg(quantity) AS items,
        max(total) AS largest
    FROM orders GROUP BY city, status
"""
MONTHLY = shlex.quote("""
    SELECT date_trunc('month', ordered_at) AS month, city, count(*) AS orders, sum(total) AS sales
    FROM orders GROUP BY month, city ORDER BY month, city
""")


def bench_run(bench: Bench) -> None:
    changes = bench.scaled(CHANGES)
    versions = itertools.count(1)

    def job(rows: int) -> Job:
        folder = _warehouse(bench, rows)

        def change_recent_rows() -> None:
            """New values for the latest orders. The first time, half of them are new orders."""
            latest = _orders(rows - changes // 2, rows + changes // 2, next(versions))
            bench.shell(
                f"rtdw-sweep -w {folder}; {orders.copy_line(latest)} | rtdw-load -w {folder} --table orders"
            )

        return Job(f"the same on {rows:,} rows", f"rtdw-agg run -w {folder}", change_recent_rows)

    large, small = bench.measure(job(bench.scaled(LARGE)), job(bench.scaled(SMALL)))
    query = f"rtdw-query -w {_warehouse(bench, bench.scaled(LARGE))} {MONTHLY}"
    assert bench.shell(query) == bench.shell(f"{query} --detail")
    work = (
        f"rtdw-agg run, five levels, after {changes:,} changes to the latest of {bench.scaled(LARGE):,} rows"
    )
    bench.compare(work, large, small, within(1.3))


def bench_navigator(bench: Bench) -> None:
    rows = bench.scaled(LARGE)
    folder = _warehouse(bench, rows)
    query = f"rtdw-query -w {folder} {MONTHLY}"

    def compare(work: str) -> None:
        assert "agg.sales_1mo" in bench.shell(f"{query} --explain 2>&1 > /dev/null")
        ours, detail = bench.measure(Job("rtdw", query), Job("from the detail", f"{query} --detail"))
        assert ours.output == detail.output
        bench.compare(work, ours, detail, faster(5))

    compare(f"A monthly report on {rows:,} rows, by the navigator")
    latest = _orders(rows - 500, rows + 500, version=99)
    bench.shell(f"{orders.copy_line(latest)} | rtdw-load -w {folder} --table orders")
    compare("The same, with 1,000 changes since the last run")


def _orders(first: int, end: int, version: int = 0) -> str:
    """Without their notes, which no query here reads. One comes each second."""
    numbered = orders.select(end, version=version).replace("range(0,", f"range({first},")
    return f"SELECT * EXCLUDE (note) REPLACE (CAST(total AS DECIMAL(12,2)) AS total) FROM ({numbered})"


def _warehouse(bench: Bench, rows: int) -> Path:
    """Swept, and with its aggregate built. It is made once a run."""
    folder = bench.shared / f"aggregated-{rows}"
    if not folder.exists():
        for first in range(0, rows, SMALL):
            some = orders.copy_line(_orders(first, min(first + SMALL, rows)))
            bench.shell(
                f"{some} | rtdw-load -w {folder} --table orders --key id --type 'total=decimal(12,2)'"
            )
            bench.shell(f"rtdw-sweep -w {folder}")
        grains = "--time ordered_at --grain 15m,1h,1d,1w,1mo"
        bench.shell(f"rtdw-agg add sales {shlex.quote(SALES)} {grains} -w {folder}; rtdw-sweep -w {folder}")
    return folder

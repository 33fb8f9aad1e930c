"""Many selective subscriptions beside one. Delivery is set aside: every target is /dev/null."""

from benchmarks import orders
from benchmarks.harness import Bench, Job, within

_SUBSCRIPTIONS = 1_000


def bench_selective(bench: Bench) -> None:
    """Each subscription follows the larger orders of one customer."""
    rows = bench.scaled(2_000_000)
    bench.shell(f"rtdw-load {orders.ndjson_file(bench, rows)} --table orders --key id")
    found = bench.query(f"select distinct customer_id from orders order by 1 limit {_SUBSCRIPTIONS}")
    conditions = [f"customer_id = {row['customer_id']} and total > {n % 50}" for n, row in enumerate(found)]
    _write(bench, "many.toml", conditions, "/dev/null")
    _write(bench, "one.toml", conditions[:1], "/dev/null")
    afresh = "rm -rf copy && cp -a warehouse copy"
    many, one = bench.measure(
        Job("rtdw", "rtdw-dispatch many.toml -w copy", afresh),
        Job("one subscription", "rtdw-dispatch one.toml -w copy", afresh),
    )
    bench.compare(f"{len(conditions):,} selective subscriptions on {rows:,} changes", many, one, within(3))

    _write(bench, "many.toml", conditions, "got.ndjson")
    bench.shell(f"{afresh} && rtdw-dispatch many.toml -w copy")
    wanted = f"select count(*) as n from orders where {' or '.join(conditions[:200])}"
    last = found[:200][-1]["customer_id"]
    assert bench.query(wanted) == bench.query(
        f"select count(*) as n from 'got.ndjson' where customer_id <= {last}"
    )


def _write(bench: Bench, name: str, conditions: list[str], file: str) -> None:
    (bench.folder / name).write_text(
        "".join(
            f'[s{number}]\ntables = ["orders"]\nwhere = "{where}"\nfrom = "start"\nfile = "{file}"\n'
            for number, where in enumerate(conditions)
        )
    )

"""Standing queries: one over a stream, thousands at once, and the delay of a single change."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import IO, Any

from benchmarks import orders
from benchmarks.harness import HERE, Bench, Job, duckdb_line, faster, parse, within

# Pathway needs other versions of pyarrow and of much else than the other peers do.
PATHWAY_PYTHON = Path(os.environ.get("RTDW_PATHWAY", HERE.parent / ".venv-pathway")) / "bin" / "python"
BY_CITY = "select city, count(*) as orders, sum(total) as sales from orders group by city"
SHAPES = [
    "select id, total from orders where customer_id = {n}",
    "select count(*) as orders, sum(total) as sales from orders where customer_id = {n}",
    "select count(*) as orders from orders where product_id = {n} and status = 'returned'",
    "select status, sum(quantity) as items from orders where product_id = {n} group by status",
    "select max(total) as largest from orders where product_id = {n} and paid",
    "select id, city from orders where product_id = {n} and total > 99{digit}",
    "select avg(total) as mean from orders where city = '{city}' and customer_id = {n}",
    "select count(*) as orders from orders where id between {n}000 and {n}100",
    "select city, count(*) as n from orders where product_id = {n} group by city having n > 2{digit}",
    "select id, status from orders where customer_id in ({n}, 1{n:05})",
]


def bench_one_group_by(bench: Bench) -> None:
    rows = bench.scaled(2_000_000)
    file = orders.ndjson_file(bench, rows)
    watch = f"cat {file} | rtdw-watch --stdin '{BY_CITY}'"
    pathway = shlex.join(map(str, [PATHWAY_PYTHON, HERE / "peers" / "pathway_group.py", file, "out.ndjson"]))
    ours, keyed, peer = bench.measure(
        Job("rtdw", watch), Job("rtdw", f"{watch} --key id"), Job("Pathway", f"{pathway} && cat out.ndjson")
    )
    expected = _sales(parse(bench.shell(duckdb_line(BY_CITY.replace("from orders", f"from '{file}'")))))
    for timing in (ours, keyed, peer):
        assert _sales(parse(timing.output)) == expected, f"{timing.name} has another result"
    work = f"One standing GROUP BY over {rows:,} rows on stdin"
    bench.compare(work, ours, peer, faster(4))
    bench.limit_memory(work, ours, 500)
    bench.compare("The same, with a key", keyed, peer, faster(4))


def bench_many_queries(bench: Bench) -> None:
    rows, count = bench.scaled(2_000_000), 10_000
    file = orders.ndjson_file(bench, rows)
    queries = _write_queries(bench, count)
    many, one, start = bench.measure(
        Job("rtdw", f"cat {file} | rtdw-watch --stdin -q queries.sql > many.ndjson"),
        Job("one query", f"cat {file} | rtdw-watch --stdin '{BY_CITY}' > one.ndjson"),
        Job("rtdw", f"head -n 1000 {file} | rtdw-watch --stdin -q queries.sql > first.ndjson"),
    )
    sample = list(queries)[70:80]
    bench.shell(f'grep -E \'"_table":"({"|".join(sample)})"\' many.ndjson | rtdw-load')
    for name in sample:
        rounded = 'SELECT left(COLUMNS(*)::VARCHAR, 8) AS "\\0" FROM ({}) ORDER BY ALL'
        again = parse(
            bench.shell(duckdb_line(rounded.format(queries[name].replace("from orders", f"from '{file}'"))))
        )
        assert bench.query(rounded.format(f"FROM {name}")) == again, f"{name} has another result"
    bench.compare(f"{count:,} standing queries of ten shapes, over {rows:,} rows", many, one, within(3))
    bench.report(
        f"Start {count:,} queries, up to their first results", str(start), "within 5 s", start.seconds < 5
    )


def bench_delay(bench: Bench) -> None:
    """Each change is a new order that most shapes match. The clock stops at the step's last line."""
    rows, changes = bench.scaled(200_000), max(bench.scaled(500), 20)
    file = orders.ndjson_file(bench, rows)
    _write_queries(bench, 1_000)
    bench.shell(f"rtdw-load {file} --key id && rtdw-sweep")
    with file.open("rb") as lines:
        template = json.loads(lines.readline())
    news = [
        template | {"id": rows + n, "customer_id": n % 100, "product_id": n % 100} for n in range(changes)
    ]

    def report(way: str, delays: list[float]) -> None:
        p99 = quantiles(delays, n=100, method="inclusive")[-1]
        figure = f"median {median(delays):.0f} ms, p99 {p99:.0f} ms"
        bench.report(
            f"One change until its result, with 1,000 queries, {way}", figure, "p99 under 50 ms", p99 < 50
        )

    with _started(bench, "rtdw-watch --stdin --key id -q queries.sql -w none") as (feed, results):
        marks = (
            b'{"_op":"open","_source":"s","_after":null}\n',
            b'{"_op":"commit","_source":"s","_pos":"1"}\n',
        )
        feed.write(file.read_bytes().join(marks))
        feed.flush()
        _read_step(results)
        report("on stdin", [_delay(feed, row, results, marks[1]) for row in news])
    with ExitStack() as stack:
        feed, _ = stack.enter_context(_started(bench, "rtdw-load --table orders"))
        _, results = stack.enter_context(_started(bench, "rtdw-watch -f -q queries.sql"))
        _read_step(results)
        report("through rtdw-load and the warehouse", [_delay(feed, row, results) for row in news][1:])


def _write_queries(bench: Bench, count: int) -> dict[str, str]:
    queries = {
        f"q{n}_{place}": shape.format(n=n, digit=n % 10, city=("Oslo", "Rome", "Berlin")[n % 3])
        for n in range(count // len(SHAPES))
        for place, shape in enumerate(SHAPES)
    }
    (bench.folder / "queries.sql").write_text(
        "".join(f"-- name: {name}\n{sql};\n" for name, sql in queries.items())
    )
    return queries


def _sales(lines: list[dict[str, Any]]) -> dict[str, tuple[int, int]]:
    """The last figures of each city. Pathway marks an old row with a `diff` of -1."""
    rows = (line for line in lines if "city" in line and line.get("diff", 1) > 0)
    return {row["city"]: (row["orders"], round(row["sales"] * 100)) for row in rows}


@contextmanager
def _started(bench: Bench, line: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    with subprocess.Popen(
        shlex.split(line), cwd=bench.folder, env=bench.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdin and process.stdout
        try:
            yield process.stdin, process.stdout
        finally:
            process.terminate()


def _delay(feed: IO[bytes], row: dict[str, Any], results: IO[bytes], ending: bytes = b"") -> float:
    """In milliseconds, after a rest in which the last change is finished with."""
    time.sleep(0.05)
    start = time.perf_counter()
    feed.write(json.dumps(row).encode() + b"\n" + ending)
    feed.flush()
    _read_step(results)
    return (time.perf_counter() - start) * 1000


def _read_step(results: IO[bytes]) -> None:
    if not any(line.startswith(b'{"_op":"commit"') for line in results):
        raise RuntimeError("rtdw-watch has ended")

"""From a real PostgreSQL until queryable, beside the server's own clients writing to /dev/null."""

import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import numpy as np

from benchmarks import orders
from benchmarks.harness import Bench, Job, faster, within
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.postgres.position import Position
from tests.postgres_server import Database, programs, running_server

_ORDERS = """CREATE TABLE orders (
    id bigint PRIMARY KEY, customer_id bigint, product_id bigint, city text, status text,
    quantity bigint, total numeric(12,2), paid boolean, ordered_at timestamp, note text
)"""
_PGBENCH_CHANGES = 4  # in each of its transactions
_CHANGES_A_SECOND, _TRANSACTIONS_A_SECOND = 10_000, 500
_POLL_SECONDS = 0.002


def bench_backlog(bench: Bench) -> None:
    count = bench.scaled(10_000) * 100
    with _database() as db:
        db.execute(_ORDERS)
        _mark_start(bench, db)
        _fill(bench, db, count, table="staged")
        db.execute(
            "SET synchronous_commit = off",
            f"""DO $$ BEGIN FOR low IN 0..{count - 1} BY 100 LOOP
                INSERT INTO orders SELECT * FROM staged WHERE id BETWEEN low AND low + 99; COMMIT;
            END LOOP; END $$""",
        )
        _race(bench, db, f"A backlog of {count:,} changes in 100-row transactions")
        assert bench.query("SELECT count(*) AS n FROM orders") == [{"n": count}]


def bench_pgbench_backlog(bench: Bench) -> None:
    transactions = bench.scaled(250_000)
    with _database() as db:
        bench.shell(db.line("pgbench", "-i", "-q"))
        db.execute("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
        _mark_start(bench, db)
        traffic = db.line("pgbench", "-n", "-Mprepared", f"-t{transactions}")
        bench.shell(f"PGOPTIONS='-c synchronous_commit=off' {traffic}")
        _race(bench, db, f"A backlog of {transactions * _PGBENCH_CHANGES:,} changes by pgbench")
        assert bench.query("SELECT count(*) AS n FROM pgbench_history") == [{"n": transactions}]


def bench_snapshot(bench: Bench) -> None:
    count = bench.scaled(5_000_000)
    with _database() as db:
        db.execute(_ORDERS)
        _fill(bench, db, count)
        db.execute("VACUUM ANALYZE", "CHECKPOINT")
        ours, peer = bench.measure(
            Job("rtdw", _sync(db.url), before="rm -rf warehouse"),
            Job(r"psql \copy", db.line("psql", "-Xc", r"\copy orders to /dev/null")),
        )
        assert bench.query("SELECT count(*) AS n FROM orders") == [{"n": count}]
        bench.compare(f"A snapshot of {count:,} rows", ours, peer, within(3))


def bench_one_transaction(bench: Bench) -> None:
    count = bench.scaled(20_000_000)
    with _database() as db:
        db.execute("CREATE TABLE readings (id bigint PRIMARY KEY, value integer, note text)")
        bench.shell(_sync(db.url))
        db.execute(
            f"INSERT INTO readings SELECT n, n % 1000, 'note ' || n FROM generate_series(1, {count}) n"
        )
        [ours] = bench.measure(Job("rtdw", _sync(db.url)), runs=1)
        assert bench.query("SELECT count(*) AS n FROM readings") == [{"n": count}]
        bench.limit_memory(f"Capture and load one transaction of {count:,} rows", ours, 500)
        [sweep] = bench.measure(Job("rtdw", "rtdw-sweep"), runs=1)
        bench.limit_memory("Sweep it", sweep, 1000)


def bench_delay(bench: Bench) -> None:
    seconds = max(2, bench.scaled(20))
    with _database(track_commit_timestamp="on") as db:
        db.execute(_ORDERS, "CREATE SEQUENCE ids")
        bench.shell(_sync(db.url))
        with _started(bench, _sync(db.url, "-f")) as pipeline:
            time.sleep(2)
            ours = _warehouse_delays(bench, db, seconds)
            time.sleep(2)
            before = _cpu_seconds(pipeline.pid)
            time.sleep(seconds)
            idle = (_cpu_seconds(pipeline.pid) - before) / seconds
        peer = _recvlogical_delays(bench, db, seconds)
    work = f"Commit to queryable, at {_CHANGES_A_SECOND:,} changes a second"
    met = bool(np.percentile(ours, 99) < 0.05)
    bench.report(work, _percentiles(ours), "p99 under 50 ms", met, f"pg_recvlogical: {_percentiles(peer)}")
    bench.report("An idle pipeline", f"{idle:.2%} of a core", "under 1%", idle < 0.01)


@contextmanager
def _database(**settings: str) -> Iterator[Database]:
    with running_server(max_wal_size="8GB", shared_buffers="512MB", **settings) as server:
        yield server.database()


def _sync(url: str, flags: str = "") -> str:
    return f"rtdw-capture {shlex.quote(url)} {flags} | rtdw-load"


def _fill(bench: Bench, db: Database, count: int, table: str = "orders") -> None:
    # An unlogged table is not captured, and its filling adds nothing for the slots to read.
    db.execute(f"CREATE UNLOGGED TABLE IF NOT EXISTS {table} (LIKE orders INCLUDING ALL)")
    copy = db.line("psql", "-Xc", f"COPY {table} FROM STDIN (FORMAT csv, HEADER)")
    bench.shell(f"{orders.copy_line(orders.select(count), format_='csv')} | {copy}")


def _mark_start(bench: Bench, db: Database) -> None:
    """Take the snapshot, and keep copies of the warehouse and the slot, from which each run starts."""
    bench.shell(f"{_sync(db.url)}; cp -a warehouse start")
    db.execute(f"SELECT pg_copy_logical_replication_slot('{db.slots()[0]}', 'start')")


def _race(bench: Bench, db: Database, work: str) -> None:
    [slot] = set(db.slots()) - {"start"}
    publication = db.value("SELECT pubname FROM pg_publication")
    db.execute("VACUUM ANALYZE", "CHECKPOINT")
    end = db.value("SELECT pg_current_wal_flush_lsn()::text")

    def rewind_slot() -> None:
        while db.value("SELECT bool_or(active) FROM pg_replication_slots"):
            time.sleep(0.05)
        db.execute(
            f"SELECT pg_drop_replication_slot('{slot}')",
            f"SELECT pg_copy_logical_replication_slot('start', '{slot}')",
        )

    def rewind() -> None:
        rewind_slot()
        bench.shell("rm -rf warehouse; cp -a start warehouse")

    options = f"-o proto_version=1 -o publication_names={publication} --endpos {end} -F 0 -f /dev/null"
    for way, url, target in (("TCP", db.url, faster(2)), ("a Unix socket", db.socket_url, None)):
        receive = f"{programs() / 'pg_recvlogical'} -d {shlex.quote(url)} --start -S {slot} {options}"
        ours, peer = bench.measure(
            Job("rtdw", _sync(url), rewind), Job("pg_recvlogical", receive, rewind_slot)
        )
        bench.compare(f"{work}, over {way}", ours, peer, target)


@contextmanager
def _started(bench: Bench, line: str) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(
        ["bash", "-c", line],
        cwd=bench.folder,
        env=bench.env,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _traffic(bench: Bench, db: Database, seconds: int) -> str:
    (bench.folder / "traffic.sql").write_text(
        "INSERT INTO orders SELECT nextval('ids'), n, n, 'Oslo', 'placed', 2, 19.90, true, now(),"
        " 'Leave it at the office; reference 12345678'"
        f" FROM generate_series(1, {_CHANGES_A_SECOND // _TRANSACTIONS_A_SECOND}) n"
    )
    rate = f"-R{_TRANSACTIONS_A_SECOND}"
    return db.line("pgbench", "-n", "-c4", "-Mprepared", "-ftraffic.sql", rate, f"-T{seconds}")


def _warehouse_delays(bench: Bench, db: Database, seconds: int) -> np.ndarray:
    """From each commit until the warehouse's catalog, which every query reads, had it."""
    warehouse = Handshake(bench.folder / "warehouse", db.name)
    seen_at, newest = [], []

    def poll() -> None:
        time.sleep(_POLL_SECONDS)
        witness = Position.parse(warehouse.stored().position or "").witness
        newest.append(witness.microseconds / 1e6 if witness else 0)
        seen_at.append(time.time())

    with _started(bench, _traffic(bench, db, seconds) + "; sleep 1") as traffic:
        while traffic.poll() is None:
            poll()
    query = "SELECT DISTINCT extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 FROM orders"
    commits = np.array(db.rows(query)).ravel()
    # Concurrent commits may be logged in another order than their times, by microseconds.
    places = np.searchsorted(np.maximum.accumulate(newest), np.minimum(commits, max(newest)) - 1e-6)
    assert bench.query("SELECT count(*) AS n FROM orders") == [{"n": db.value("SELECT count(*) FROM orders")}]
    return np.array(seen_at)[places] - commits


def _recvlogical_delays(bench: Bench, db: Database, seconds: int) -> np.ndarray:
    db.execute("SELECT pg_create_logical_replication_slot('peer', 'test_decoding')")
    receive = f"{programs() / 'pg_recvlogical'} -d {db.url} --start -S peer -o include-timestamp -F 0 -f -"
    delays = []
    with _started(bench, f"{receive} & sleep 1; {_traffic(bench, db, seconds)} >/dev/null; kill $!") as peer:
        for line in peer.stdout or ():
            if commit := re.match(r"COMMIT \d+ \(at (.*)\)", line):
                delays.append(time.time() - datetime.fromisoformat(commit[1]).timestamp())
    return np.array(delays)


def _percentiles(delays: np.ndarray) -> str:
    return ", ".join(f"p{rank} {np.percentile(delays, rank) * 1000:.1f} ms" for rank in (50, 99))


def _cpu_seconds(shell: int) -> float:
    """What a shell's running children have used so far."""
    children = Path(f"/proc/{shell}/task/{shell}/children").read_text().split()
    fields = [Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split() for child in children]
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")

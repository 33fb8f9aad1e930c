"""Staging changes as flat files, against DuckDB writing the same rows as CSV from clean Parquet."""

import json
from pathlib import Path

from benchmarks import orders
from benchmarks.harness import Bench, Job, duckdb_line, parse, within

LAYOUT = """
encoding = "{encoding}"
header = [{{ text = "H" }}, {{ value = "cycle", width = 6 }}]
fields = [
    {{ column = "_op", width = 6 }},
    {{ column = "_seq", width = 10 }},
    {{ column = "_ts", width = 14, format = "%Y%m%d%H%M%S" }},
    {{ column = "id", width = 10 }},
    {{ column = "customer_id", width = 8 }},
    {{ column = "product_id", width = 6 }},
    {{ column = "city", width = 12 }},
    {{ column = "status", width = 10 }},
    {{ column = "quantity", width = 3 }},
    {{ column = "total", width = 9, decimals = 2 }},
    {{ column = "paid", width = 1, true = "Y", false = "N" }},
    {{ column = "ordered_at", width = 14, format = "%Y%m%d%H%M%S" }},
    {{ column = "note", width = 45 }},
]
trailer = [{{ text = "T" }}, {{ value = "rows", width = 9 }}, {{ sum = "total", width = 15 }}]
"""
RECORD_BYTES = 149
UPDATE_STEP = 9  # so that a tenth of the changes are updates


def bench_changes(bench: Bench) -> None:
    updates = bench.scaled(200_000)
    inserts = updates * UPDATE_STEP
    changes = inserts + updates
    for rows in (orders.select(inserts), orders.select(updates, UPDATE_STEP, version=1)):
        bench.shell(f"{orders.copy_line(rows, 'in.ndjson')} && rtdw-load in.ndjson --table orders --key id")
    bench.shell(
        "rtdw-query --format parquet \"select 'insert' as _op, _seq, _valid_from as _ts,"
        ' * exclude (_seq, _valid_from, _valid_to, _end_seq, _end_op) from history.orders" > changes.parquet'
    )
    for encoding in ("utf-8", "cp037"):
        (bench.folder / f"{encoding}.toml").write_text(LAYOUT.format(encoding=encoding))

    def stage(folder: str, options: str = "") -> Job:
        """Each run is a new feed, so it has all the changes to stage."""
        return Job("rtdw", f"rtdw-stage {folder} --cursor $RANDOM$RANDOM {options}", f"rm -rf {folder}")

    csv, fixed, ebcdic, net, duckdb = bench.measure(
        stage("csv"),
        stage("fixed", "--layout utf-8.toml"),
        stage("ebcdic", "--layout cp037.toml"),
        stage("net", "--mode net"),
        Job(
            "DuckDB COPY to CSV", duckdb_line("COPY (FROM 'changes.parquet') TO 'peer.csv'"), "rm -f peer.csv"
        ),
    )
    totals = "SELECT count(*) AS n, sum(round(total * 100))::BIGINT AS cents FROM '{}'"
    [expected] = parse(bench.shell(duckdb_line(totals.format("peer.csv"))))
    assert parse(bench.shell(duckdb_line(totals.format("csv/orders.000001.csv")))) == [expected]
    assert expected["n"] == changes
    for folder, encoding in (("fixed", "utf-8"), ("ebcdic", "cp037")):
        _check_fixed(bench.folder / folder / "orders.000001.dat", encoding, changes, expected["cents"])
    assert json.loads((bench.folder / "net" / "manifest.000001.json").read_text())["rows"] == inserts

    work = f"Stage {changes:,} changes as CSV, in order, with checksum and fsync"
    bench.compare(work, csv, duckdb, within(1.5))
    bench.compare("The same in fixed width, with control totals", fixed, duckdb, within(3))
    bench.compare("The same in EBCDIC", ebcdic, duckdb, within(3))
    bench.compare("Their net changes as CSV", net, duckdb)
    largest = max(csv, fixed, ebcdic, net, key=lambda each: each.megabytes)
    bench.limit_memory("The largest of these", largest, 500)


def _check_fixed(path: Path, encoding: str, rows: int, cents: int) -> None:
    assert path.stat().st_size == (rows + 2) * RECORD_BYTES
    with path.open("rb") as file:
        file.seek(-RECORD_BYTES, 2)
        assert file.read().decode(encoding).rstrip() == f"T{rows:09}{cents:015}"

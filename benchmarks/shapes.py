"""Loads of rows unlike the orders that rtdw was tuned on. They have no targets, and show its weak spots."""

from benchmarks import orders
from benchmarks.harness import Bench, Job, duckdb_line

_TO_PARQUET = "COPY (FROM 'rows.ndjson') TO 'peer' (FORMAT parquet{})"


def bench_wide(bench: Bench) -> None:
    kinds = (
        "hash(range, {0}) % 100000",
        "'v' || hash(range, {0}) % 1000",
        "nullif(hash(range, {0}) % 4, 0) / 8",
    )
    columns = ", ".join(f"{kinds[number % 3].format(number)} AS c{number}" for number in range(299))
    _load(bench, 30_000, "of 300 columns", f"range AS id, {columns}")


def bench_nested(bench: Bench) -> None:
    columns = """range AS id,
        {'agent': 'browser/' || range % 90, 'screen': {'width': 800 + range % 1200, 'touch': range % 3 = 0}}
            AS device,
        [{'product': hash(range, n) % 10000, 'quantity': n + 1} FOR n IN range(range % 5)] AS basket"""
    _load(bench, 500_000, "with nested objects and arrays", columns)


def bench_text_keys(bench: Bench) -> None:
    columns = """md5(range::VARCHAR) AS id, range AS number,
        'Größe "' || range % 50 || '": 在庫あり' || chr(10) || md5((-range)::VARCHAR) AS remark"""
    _load(bench, 1_000_000, "with random text keys, and escaped and non-ASCII text", columns)


def bench_many_tables(bench: Bench) -> None:
    columns = (
        "'t' || hash(range) % 100 AS _table, range AS id, range % 977 AS amount, md5(range::VARCHAR) AS note"
    )
    _load(bench, 500_000, "mixed among 100 tables", columns, [f"t{number}" for number in range(100)])


def _load(bench: Bench, count: int, shape: str, columns: str, tables: list[str] | None = None) -> None:
    rows = bench.scaled(count)
    bench.shell(orders.copy_line(f"SELECT {columns} FROM range({rows})", "rows.ndjson"))
    partitioned = ", PARTITION_BY _table" if tables else ""
    load, sweep, duckdb = bench.measure(
        Job("rtdw", "rtdw-load rows.ndjson --key id", before="rm -rf warehouse"),
        Job("rtdw", "rtdw-sweep"),
        Job("DuckDB COPY to Parquet", duckdb_line(_TO_PARQUET.format(partitioned)), before="rm -rf peer"),
    )
    ids = " UNION ALL ".join(f'SELECT id FROM "{table}"' for table in tables or ["rows"])
    assert bench.query(f"SELECT count(DISTINCT id) AS n FROM ({ids})") == [{"n": rows}]
    megabytes = (bench.folder / "rows.ndjson").stat().st_size / 1e6
    bench.compare(f"Load {rows:,} rows {shape}, {megabytes:,.0f} MB", load, duckdb)
    bench.report("Sweep them", str(sweep))

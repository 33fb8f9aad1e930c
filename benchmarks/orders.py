"""The rows that most benchmarks use: orders of ten columns, 215 bytes each as NDJSON."""

from pathlib import Path

from benchmarks.harness import Bench, duckdb_line

_CITIES = [
    "Amsterdam",
    "Berlin",
    "Dublin",
    "Helsinki",
    "Lisbon",
    "Madrid",
    "Oslo",
    "Prague",
    "Rome",
    "Vienna",
]
_STATUSES = ["placed", "packed", "shipped", "delivered", "returned"]


def select(count: int, step: int = 1, version: int = 0) -> str:
    """DuckDB SQL for the orders 0, step, 2 * step and so on. Another version has other values in them."""
    return f"""
        SELECT id,
            (h % 1000000)::BIGINT AS customer_id,
            ((h >> 8) % 10000)::BIGINT AS product_id,
            {_CITIES}[((h >> 16) % {len(_CITIES)})::INT + 1] AS city,
            {_STATUSES}[((h >> 24) % {len(_STATUSES)})::INT + 1] AS status,
            ((h >> 32) % 9 + 1)::BIGINT AS quantity,
            ((h >> 36) % 100000)::BIGINT / 100 AS total,
            h % 7 > 0 AS paid,
            TIMESTAMP '2026-01-01' + to_seconds(id) AS ordered_at,
            'Leave it at the office; reference ' || ((h >> 4) % 90000000 + 10000000) AS note
        FROM (
            SELECT range AS id, hash(range + {version} * 1000000007::BIGINT) AS h
            FROM range(0, {count * step}, {step})
        )
    """


def copy_line(sql: str, target: Path | str = "/dev/stdout", format_: str = "json") -> str:
    """The shell line that writes a query's rows to a file, or else down a pipe."""
    return duckdb_line(f"COPY ({sql}) TO '{target}' (FORMAT {format_}, USE_TMP_FILE false)")


def ndjson_file(bench: Bench, count: int) -> Path:
    return _shared_file(bench, count, "ndjson", "json")


def parquet_file(bench: Bench, count: int) -> Path:
    return _shared_file(bench, count, "parquet", "parquet")


def _shared_file(bench: Bench, count: int, suffix: str, format_: str) -> Path:
    path = bench.shared / str(count) / f"orders.{suffix}"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        bench.shell(copy_line(select(count), path, format_))
    return path

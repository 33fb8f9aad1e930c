"""Streaming a result to a file descriptor as NDJSON, CSV or Parquet."""

import csv
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from duckdb import DuckDBPyRelation
from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.sql import spelling
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream.shape import distinct_names


def write_ndjson(result: DuckDBPyRelation, descriptor: int) -> None:
    line = spelling.json_object(list(zip(headings(result), spelled(result, spelling.as_json), strict=True)))
    with _path_to(descriptor) as path:
        result.project(line).write_csv(path, header=False, quotechar="", escapechar="", use_tmp_file=False)


def write_csv(result: DuckDBPyRelation, descriptor: int, exact: bool = False) -> None:
    """Unless `exact`, text that looks like a formula is marked as text."""
    values = result.project(
        ", ".join(spelled(result, spelling.as_text if exact else spelling.for_spreadsheet))
    )
    with _path_to(descriptor, first=csv_header(result.columns, exact).encode()) as path:
        values.write_csv(path, header=False, use_tmp_file=False)


def write_parquet(result: DuckDBPyRelation, descriptor: int) -> None:
    named = zip(spelled(result, for_parquet), distinct_names(result.columns), strict=True)
    values = result.project(", ".join(f"{value} AS {identifier(name)}" for value, name in named))
    with _path_to(descriptor) as path:
        values.write_parquet(path, use_tmp_file=False)


def csv_header(columns: Iterable[str], exact: bool = False) -> str:
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(
        columns if exact else map(spelling.heading_for_spreadsheet, columns)
    )
    return header.getvalue()


def for_parquet(value: str, type_: DuckDBPyType) -> str:
    """DuckDB would write a 128-bit integer, as a sum is, as a double, and cut an interval to milliseconds."""
    cast = {"hugeint": "DECIMAL(38,0)", "uhugeint": "DECIMAL(38,0)", "interval": "VARCHAR"}.get(type_.id)
    return f"CAST({value} AS {cast})" if cast else value


def headings(result: DuckDBPyRelation) -> list[str]:
    """The column names, numbered if any repeat."""
    return (
        result.columns if len(set(result.columns)) == len(result.columns) else distinct_names(result.columns)
    )


def spelled(result: DuckDBPyRelation, spell: Callable[[str, DuckDBPyType], str]) -> list[str]:
    return [spell(f"(#{place})", type_) for place, type_ in enumerate(result.types, 1)]


@contextmanager
def _path_to(descriptor: int, first: bytes = b"") -> Iterator[str]:
    """A path for DuckDB to write. Were it to open /dev/stdout, it would empty a file opened with >>."""
    reading, writing = os.pipe()
    failures: list[OSError] = []

    def pump() -> None:
        try:
            with (
                os.fdopen(reading, "rb", buffering=0) as source,
                os.fdopen(descriptor, "wb", closefd=False) as target,
            ):
                target.write(first)
                shutil.copyfileobj(source, target)
        except OSError as error:
            failures.append(error)

    thread = threading.Thread(target=pump, daemon=True)
    thread.start()
    try:
        yield f"/dev/fd/{writing}"
    except Exception:
        os.close(writing)
        thread.join()
        if not failures:
            raise
    else:
        os.close(writing)
        thread.join()
    if failures:
        raise failures[0]

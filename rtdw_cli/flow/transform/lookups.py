"""The files and warehouse tables that rules join to, held in memory and read again when they change."""

import glob
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.flow.transform.rules import Rule
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal, read_parquet
from rtdw_cli.stream.values import CLOCK, SURE_DIGITS, ZONE

if TYPE_CHECKING:
    from rtdw_cli.warehouse.folder import Warehouse

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".ndjson", ".jsonl", ".json"), "json"),
    ".parquet": "parquet",
}
_SETTLING_SECONDS = 0.1
_WHOLE = r"-?(0|[1-9]\d*)"
_DAY = r"\d{4}-\d\d-\d\d"
# A CSV column has a type only if every value is spelled as one, so 00501 and NO stay text.
_CSV_TYPES = {
    "BIGINT": (_WHOLE, 20),
    "DOUBLE": (rf"{_WHOLE}(\.\d+)?", SURE_DIGITS + 1),
    "BOOLEAN": ("(?i:true|false)", 5),
    "DATE": (_DAY, 10),
    "TIMESTAMP": (f"{_DAY}([T ]{CLOCK})?", 40),
    "TIMESTAMPTZ": (f"{_DAY}[T ]{CLOCK}{ZONE}", 40),
}


class Lookups(ExitStack):
    def __init__(
        self, connection: Connection, rules: list[Rule], files: dict[str, Path], folder: Path
    ) -> None:
        super().__init__()
        self._connection = connection
        self._folder = folder
        self._warehouse: Warehouse | None = None
        self._files: dict[str, Path] = {}
        self.from_warehouse: dict[str, Rule] = {}  # by name in lower case, with a rule that reads it
        self._versions: dict[str, object] = {}
        self._seq: int | None = None
        named = {name.lower(): path for name, path in files.items()}
        for rule in rules:
            for name in rule.lookups:
                if name.lower() in named or _format(Path(name)):
                    self._files[name] = named.get(name.lower(), Path(name))
                else:
                    self.from_warehouse[name.lower()] = rule

    def refresh(self) -> bool:
        """Read whatever has changed, and say if anything had."""
        before = dict(self._versions)
        for name, path in self._files.items():
            if self._versions.get(name) != _version(path):
                self._read_file(name, path)
        if self.from_warehouse:
            self._read_warehouse()
        return self._versions != before

    def _read_file(self, name: str, path: Path) -> None:
        while (version := _version(path)) != self._versions.get(name):
            if 0 <= time.time() - path.stat().st_mtime < _SETTLING_SECONDS:  # it may still be being written
                time.sleep(_SETTLING_SECONDS)
                continue
            try:
                self._hold(name, self._select(path))
            except duckdb.Error as error:
                reason = str(error).partition("\n")[0]
                raise Failure(f"{path}: this lookup can't be read. {reason}") from None
            self._versions[name] = version

    def _select(self, path: Path) -> str:
        file = literal(glob.escape(str(path.absolute())))
        match _format(path):
            case "parquet":
                return f"FROM {read_parquet([path.absolute()])}"
            case "json":
                return f"FROM read_json({file}, sample_size = -1, hive_partitioning = false)"
            case "csv" if path.stat().st_size:
                options = (
                    "header = true, skip = 0, comment = '', all_varchar = true, hive_partitioning = false"
                )
                return self._typed(f"read_csv({file}, {options})")
            case "csv":
                raise Failure(f"{path}: this lookup is empty; it needs at least a header.")
        raise UsageError(f"{path}: a lookup's name must end in .csv, .tsv, .parquet or .ndjson.")

    def _typed(self, csv: str) -> str:
        names = [identifier(name) for name in self._connection.sql(f"FROM {csv}").columns]
        choices = (
            " ".join(
                f"WHEN bool_and(regexp_full_match({name}, '{pattern}') AND length({name}) <= {longest}"
                f" AND TRY_CAST({name} AS {type_}) IS NOT NULL) FILTER ({name} IS NOT NULL) THEN '{type_}'"
                for type_, (pattern, longest) in _CSV_TYPES.items()
            )
            for name in names
        )
        cases = ", ".join(f"CASE {choice} ELSE 'VARCHAR' END" for choice in choices)
        [found] = self._connection.execute(f"SELECT {cases} FROM {csv}").fetchall()
        typed = (f"{name}::{type_} AS {name}" for name, type_ in zip(names, found, strict=True))
        return f"SELECT {', '.join(typed)} FROM {csv}"

    def _read_warehouse(self) -> None:
        from rtdw_cli.warehouse.catalog import Catalog
        from rtdw_cli.warehouse.folder import Warehouse
        from rtdw_cli.warehouse.views import TableViews

        if not self._warehouse and Catalog.exists(self._folder):
            self._warehouse = self.enter_context(Warehouse.open(self._folder))
        if not self._warehouse:
            raise self._unknown(min(self.from_warehouse))
        catalog = self._warehouse.catalog
        if self._seq == (seq := catalog.seq):
            return
        self._seq = seq
        names = {label.lower(): name for name, label in catalog.labels().items()}
        for label in self.from_warehouse:
            table = catalog.table(names[label]) if label in names else None
            if not table:
                raise self._unknown(label)
            if self._versions.get(label) != (version := (table.last_seq, table.columns)):
                with self._warehouse.snapshot(lambda _, each: each.lower() == label) as snapshot:  # noqa: B023
                    self._hold(label, TableViews(self._connection, snapshot, table.name).image())
                self._versions[label] = version

    def _hold(self, name: str, select: str) -> None:
        table = identifier(name)
        self._connection.execute(f"CREATE OR REPLACE TABLE {table} AS {select}")
        schema, _, rest = name.partition(".")
        if schema and rest:
            self._connection.execute(
                f"CREATE SCHEMA IF NOT EXISTS {identifier(schema)};"
                f"CREATE OR REPLACE VIEW {identifier(schema)}.{identifier(rest)} AS FROM main.{table}"
            )

    def _unknown(self, name: str) -> UsageError:
        return self.from_warehouse[name].refusal(
            f"{name} is neither a lookup file nor a table of the warehouse at {self._folder}.",
            f"To join to a file: --lookup {name}=FILE",
        )


def _format(path: Path) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in (".gz", ".zst") else path
    return _FORMATS.get(inner.suffix.lower())


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns

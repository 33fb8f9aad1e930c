"""The files and warehouse tables that rules join to, held in memory and read again when they change."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.flow.transform.rules import Rule
from rtdw_cli.sql.casting import in_own_type
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, read_parquet
from rtdw_cli.stream import types
from rtdw_cli.stream.formats import SUFFIXES, original_path

if TYPE_CHECKING:
    from rtdw_cli.warehouse.folder import Warehouse

_SETTLING_SECONDS = 0.1
_STREAM = "rtdw.lookup"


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
                if name.lower() in named or _suffix(name) in SUFFIXES - {".log"}:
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
        if _suffix(str(path)) == ".parquet":
            return f"FROM {read_parquet([path.absolute()])}"
        from rtdw_cli.flow.transform.lookup_files import read_lookup

        values, columns = read_lookup(path)
        places = [f"c{place}" for place in range(values.num_columns)]  # names may differ only in case
        self._connection.register(_STREAM, values.rename_columns(places).__arrow_c_stream__())
        fields = (
            f"{f'{place}::VARCHAR' if columns[name] == types.UNKNOWN else in_own_type(place, columns[name])}"
            f" AS {identifier(name)}"
            for place, name in zip(places, values.column_names, strict=True)
        )
        return f"SELECT {', '.join(fields)} FROM {identifier(_STREAM)}"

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


def _suffix(name: str) -> str:
    return Path(original_path(name)).suffix.lower()


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns

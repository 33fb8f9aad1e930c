"""A DuckDB file with a table for each mart.

DuckDB lets no process write a file that another has open. So a copy of the file is changed, and takes its
place: readers are never in the way, and never locked out.
"""

import fcntl
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import duckdb

from rtdw_cli import durable
from rtdw_cli.errors import TryAgain
from rtdw_cli.faults import fault_point
from rtdw_cli.serving.marts.targets.target import LEDGER, Delivery, Mark, check_ours, check_outside, listed
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse

_COMMENT = "Made by rtdw-mart"  # which tells our table from a later one of its name


@dataclass(frozen=True)
class DuckDBFile:
    path: Path

    @property
    def address(self) -> str:
        return f"duckdb://{self.path}"

    def check(self, name: str, warehouse: Warehouse) -> None:
        check_outside(self.path, warehouse)
        with connect(warehouse.scratch / "spill") as connection:
            self._look(connection, [name], warehouse)

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        connection, warehouse = deliveries[0].mart.connection, deliveries[0].warehouse
        names = [each.name for each in deliveries]
        if self._look(connection, names, warehouse) == [each.mark for each in deliveries]:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with locks.exclusive(self.path.parent), ExitStack() as stack:
            if _log_of(self.path).exists():  # a writer was killed, and opening the file applies its log
                with self._attached(connection, self.path):
                    connection.execute("CHECKPOINT target")
            original = stack.enter_context(self.path.open("rb")) if self._exists else None
            draft = stack.enter_context(durable.replacing(self.path))
            _log_of(draft).unlink(missing_ok=True)
            if original:
                try:
                    fcntl.lockf(original, fcntl.LOCK_SH | fcntl.LOCK_NB)  # keeps DuckDB's writers out
                except OSError:
                    raise self._locked() from None
                draft.touch(0o600)
                fault_point("write", draft)
                with draft.open("wb") as copy:
                    shutil.copyfileobj(original, copy)
                durable.copy_access(self.path, draft)
            with self._attached(connection, draft):
                marks = [self._held(connection, name, warehouse) for name in names]
                for delivery, held in zip(deliveries, marks, strict=True):
                    if held != delivery.mark:
                        _write(delivery, held)
                fault_point("write", draft)
                connection.execute("CHECKPOINT target")
            if any(map(Delivery.must_wipe, deliveries, marks)):
                self._wipe_free_blocks(connection, draft)

    def _wipe_free_blocks(self, connection: Connection, draft: Path) -> None:
        """Only a new file has none."""
        with durable.replacing(draft) as fresh, self._attached(connection, draft, ", READ_ONLY"):
            _log_of(fresh).unlink(missing_ok=True)
            connection.execute(f"ATTACH {literal(str(fresh))} AS fresh (TYPE duckdb)")
            with _detaching(connection, "fresh"):
                durable.copy_access(draft, fresh)
                fault_point("write", fresh)
                connection.execute("COPY FROM DATABASE target TO fresh; CHECKPOINT fresh")

    @property
    def _exists(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def _look(self, connection: Connection, names: Sequence[str], warehouse: Warehouse) -> list[Mark | None]:
        if not self._exists:
            return []
        with self._attached(connection, self.path, ", READ_ONLY"):
            return [self._held(connection, name, warehouse) for name in names]

    def _held(self, connection: Connection, name: str, warehouse: Warehouse) -> Mark | None:
        comments = dict(
            connection.execute("""
                SELECT lower(table_name), comment
                FROM (
                    FROM duckdb_tables()
                    UNION ALL BY NAME SELECT *, view_name AS table_name FROM duckdb_views()
                )
                WHERE database_name = 'target' AND schema_name = 'main'
            """).fetchall()
        )
        if name.lower() not in comments:
            return None
        marks = []
        if LEDGER in comments and comments[name.lower()] == _COMMENT:
            query = f"SELECT {listed(Mark._fields)} FROM target.{LEDGER} WHERE name = {literal(name.lower())}"
            marks = [Mark(*row) for row in connection.execute(query).fetchall()]
        return check_ours(f"the table {name} in {self.path}", next(iter(marks), None), warehouse)

    @contextmanager
    def _attached(self, connection: Connection, path: Path, options: str = "") -> Iterator[None]:
        try:
            connection.execute(f"ATTACH {literal(str(path))} AS target (TYPE duckdb{options})")
        except duckdb.IOException as error:
            raise (self._locked() if "Could not set lock" in str(error) else error) from None
        with _detaching(connection, "target"):
            yield

    def _locked(self) -> TryAgain:
        return TryAgain(
            f"another program has {self.path} open for writing, so it is left as it was.",
            "Close it there, or open it read-only, and run this again.",
        )


@contextmanager
def _detaching(connection: Connection, name: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(duckdb.FatalException):  # after a failed write it refuses all, without the cause
            connection.execute(f"DETACH {name}")
        raise
    connection.execute(f"DETACH {name}")


def _write(delivery: Delivery, held: Mark | None) -> None:
    mart, since, name = delivery.mart, delivery.since(held), literal(delivery.name.lower())
    table = f"target.main.{identifier(delivery.name)}"
    if since is None:
        rows = f"CREATE OR REPLACE TABLE {table} AS FROM {mart.rows_in_order}"
    else:
        same = " AND ".join(f"old.{each} = touched.{each}" for each in map(identifier, mart.key))
        rows = f"""
            DELETE FROM {table} AS old USING {mart.touched_keys(since)} AS touched WHERE {same};
            INSERT INTO {table} BY NAME FROM {mart.upserts(since)}
        """
    seq, version, stamp = delivery.mark
    mart.connection.execute(f"""
        {rows};
        COMMENT ON TABLE {table} IS '{_COMMENT}';
        CREATE TABLE IF NOT EXISTS target.{LEDGER} (name TEXT, seq BIGINT, version BIGINT, stamp TEXT);
        DELETE FROM target.{LEDGER} WHERE name = {name};
        INSERT INTO target.{LEDGER} VALUES ({name}, {seq}, {version}, {literal(stamp)})
    """).fetchall()


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.wal")

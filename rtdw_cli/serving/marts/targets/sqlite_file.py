"""A SQLite file with a table for each mart, which changes in one transaction."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.errors import Failure, TryAgain
from rtdw_cli.faults import fault_point
from rtdw_cli.serving.marts.stored import Stored
from rtdw_cli.serving.marts.targets.target import LEDGER, Delivery, Mark, check_ours, check_outside, listed
from rtdw_cli.sql import spelling
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.folder import Warehouse

_COMMENT = "/* Made by rtdw-mart */"  # which tells our table from a later one of its name
_BUSY_SECONDS = 10
_BATCH_BYTES = 32 << 20
_BATCH_ROWS = 10_000
_CACHE_KB = 256_000  # for the key's index, whose pages are touched in no order
_EXACT_DIGITS = 15  # of a double, which is all that SQLite has for fractions
_WIDE_INTEGERS = ("ubigint", "hugeint", "uhugeint", "bignum")
_DECLARED = {
    "boolean": "BOOLEAN",
    "float": "REAL",
    "double": "REAL",
    "blob": "BLOB",
    "date": "DATE",
    "timestamp": "DATETIME",
    "timestamp with time zone": "DATETIME",
}


@dataclass(frozen=True)
class SQLiteFile:
    path: Path

    @property
    def address(self) -> str:
        return f"sqlite://{self.path}"

    def check(self, name: str, warehouse: Warehouse) -> None:
        check_outside(self.path, warehouse)
        if self.path.exists():
            with self._opened() as db:
                self._held(db, name, warehouse)

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not self.path.exists()
        with self._opened() as db:
            if is_new:
                db.execute("PRAGMA journal_mode = WAL")  # in which readers and a refresh never wait
            due = [each for each in deliveries if self._held(db, each.name, each.warehouse) != each.mark]
            if not due:
                return
            db.executescript(f"""
                PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA cache_size = -{_CACHE_KB};
                BEGIN IMMEDIATE;
                CREATE TABLE IF NOT EXISTS {LEDGER}
                    (name TEXT PRIMARY KEY, seq INTEGER, version INTEGER, stamp TEXT)
            """)
            marks = [self._held(db, each.name, each.warehouse) for each in due]
            for each, held in zip(due, marks, strict=True):
                _write(db, each, held)
                db.execute(f"REPLACE INTO {LEDGER} VALUES (?, ?, ?, ?)", [each.name.lower(), *each.mark])
            fault_point("commit", self.path)
            db.execute("COMMIT")
            if any(map(Delivery.must_wipe, due, marks)):
                db.execute(
                    "PRAGMA wal_checkpoint(TRUNCATE)"
                )  # closing does so only if no one else has it open

    def _held(self, db: sqlite3.Connection, name: str, warehouse: Warehouse) -> Mark | None:
        made = dict(db.execute("SELECT lower(name), sql FROM sqlite_master WHERE type != 'trigger'"))
        if name.lower() not in made:
            return None
        row = None
        if LEDGER in made and _COMMENT in made[name.lower()]:
            query = f"SELECT {listed(Mark._fields)} FROM {LEDGER} WHERE name = ?"
            row = db.execute(query, [name.lower()]).fetchone()
        return check_ours(f"the table {name} in {self.path}", row and Mark(*row), warehouse)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)) as db:
                yield db
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                raise TryAgain(f"another program has {self.path} locked, so it is left as it was.") from None
            raise Failure(f"{self.path}: {error}.") from None


def _write(db: sqlite3.Connection, delivery: Delivery, held: Mark | None) -> None:
    mart, since, table = delivery.mart, delivery.since(held), identifier(delivery.name)
    declared = {name: _declared(mart, name, type_) for name, type_ in mart.columns.items()}
    parts = [f"{identifier(name)} {type_}" for name, type_ in declared.items()]
    parts += [f"PRIMARY KEY ({listed(mart.key)})"] if mart.key else []
    create = f"CREATE TABLE {table} ({_COMMENT} {', '.join(parts)})"
    if not db.execute("SELECT 1 FROM sqlite_master WHERE sql = ?", [create]).fetchall():
        db.execute(f"DROP TABLE IF EXISTS {table}")
        db.execute(create)
        since = None
    if since is None:
        db.execute(f"DELETE FROM {table}")  # which keeps the indexes that users have added
    else:
        fields, places = _values(mart, declared, mart.key)
        delete = f"DELETE FROM {table} WHERE ({listed(mart.key)}) = ({places})"
        _pour(mart, f"SELECT {fields} FROM {mart.touched_keys(since)}", db, delete)
    fields, places = _values(mart, declared, list(declared))
    rows = mart.rows_in_order if since is None else mart.upserts(since)
    _pour(mart, f"SELECT {fields} FROM {rows}", db, f"INSERT INTO {table} VALUES ({places})")


def _declared(mart: Stored, name: str, type_: DuckDBPyType) -> str:
    """A column of numbers is text if SQLite would round any of them."""
    value = identifier(name)
    if type_.id == "decimal":
        digits, scale = (int(str(size)) for _, size in type_.children)
        too_long = f"abs({value}) >= 1e{_EXACT_DIGITS - scale}"
        is_cut = digits > _EXACT_DIGITS and _any(mart, f"{too_long} AND {_digits(value)} > {_EXACT_DIGITS}")
        return "TEXT" if is_cut else f"DECIMAL({digits},{scale})"
    if type_.id in _WIDE_INTEGERS:
        return "TEXT" if _any(mart, f"{value} NOT BETWEEN {-(2**63)} AND {2**63 - 1}") else "INTEGER"
    return _DECLARED.get(type_.id, "INTEGER" if spelling.is_number(type_) else "TEXT")


def _digits(value: str) -> str:
    """From the first that is not zero, to the point or the last that is not."""
    trimmed = rf"regexp_replace(abs({value})::VARCHAR, '(\.\d*?)0*$', '\1')"
    return f"length(ltrim(replace({trimmed}, '.', ''), '0'))"


def _any(mart: Stored, condition: str) -> bool:
    return bool(mart.connection.execute(f"SELECT 1 FROM {mart.rows} WHERE {condition} LIMIT 1").fetchall())


def _values(mart: Stored, declared: dict[str, str], names: Sequence[str]) -> tuple[str, str]:
    """The fields for DuckDB to select, and the places for SQLite to take them."""
    fields, places = [], []
    for name in names:
        value, kind = identifier(name), declared[name]
        places.append("?")
        if kind == "REAL":  # SQLite would make a NaN null
            fields += [f"if(isnan({value}), 'NaN', NULL)", value]
            places[-1] = "coalesce(?, ?)"
        elif kind.startswith("DECIMAL"):
            fields.append(f"{value}::VARCHAR::DOUBLE")
        elif kind in ("INTEGER", "BOOLEAN"):
            fields.append(f"{value}::BIGINT")
        else:
            fields.append(value if kind == "BLOB" else spelling.as_text(value, mart.columns[name]))
    return ", ".join(fields), ", ".join(places)


def _pour(mart: Stored, select: str, db: sqlite3.Connection, statement: str) -> None:
    result = mart.connection.execute(select)
    while rows := result.fetchmany(min(_BATCH_ROWS, mart.rows_in(_BATCH_BYTES))):
        db.executemany(statement, rows)

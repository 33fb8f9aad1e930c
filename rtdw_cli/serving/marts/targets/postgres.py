"""A PostgreSQL schema with a table for each mart.

A refresh deletes and copies in one transaction. Dropping the table would lose its views, grants and indexes.
Truncating it would block readers, and show it empty to those with an older snapshot.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import quote, unquote

from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.faults import fault_point
from rtdw_cli.serving.marts.targets.target import LEDGER, Delivery, Mark, check_ours, listed
from rtdw_cli.sources.postgres.server import Connection, Server, explained, value
from rtdw_cli.sql import spelling
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.warehouse.folder import Warehouse

_DEFAULT_SCHEMA = "mart"
_NAME_BYTES = 63
_SECRETS = ("password", "secret", "scram_")  # in the names of libpq's settings
_TYPES = {
    **dict.fromkeys(("tinyint", "utinyint", "smallint"), "smallint"),
    **dict.fromkeys(("usmallint", "integer"), "integer"),
    **dict.fromkeys(("uinteger", "bigint"), "bigint"),
    **dict.fromkeys(("ubigint", "hugeint", "uhugeint", "bignum"), "numeric"),
    **dict.fromkeys(("timestamp", "timestamp_s", "timestamp_ms"), "timestamp without time zone"),
    **dict.fromkeys(("list", "array", "struct", "map"), "json"),
    **{name: name for name in ("boolean", "date", "uuid", "interval")},
    **{name: name for name in ("timestamp with time zone", "time with time zone")},
    "time": "time without time zone",
    "float": "real",
    "double": "double precision",
    "blob": "bytea",
}


class PostgresSchema:
    def __init__(self, address: str) -> None:
        # As libpq has it, whatever comes before an @ and after no / is the user and the password.
        scheme, _, rest = address.partition("://")
        login, at, rest = rest.partition("@") if "@" in rest.partition("/")[0] else ("", "", rest)
        place, _, query = rest.partition("?")
        settings = {unquote(each.partition("=")[0]): each for each in query.split("&") if each}
        self._schema = unquote(settings.pop("schema", "").partition("=")[2]) or _DEFAULT_SCHEMA
        _check_length(self._schema)
        own = ["application_name=rtdw-mart", *settings.values()]
        try:
            self._server = Server(f"{scheme}://{login}{at}{place}?{'&'.join(own)}")
        except UsageError as error:
            raise UsageError("the target is not a valid PostgreSQL address.", error.remedy) from None
        shown = [each for key, each in settings.items() if not any(word in key for word in _SECRETS)]
        query = "&".join([f"schema={quote(self._schema, safe='')}", *shown])
        self.address = f"postgres://{login.partition(':')[0]}{at}{place}?{query}"

    def check(self, name: str, warehouse: Warehouse) -> None:
        with self._connected() as db:
            self._held(db, name, warehouse)

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        with self._connected() as db, db.transaction():
            db.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [self._table(LEDGER)])
            db.execute("SET LOCAL lock_timeout = '30s'")  # readers queue behind an ALTER TABLE that waits
            for delivery in deliveries:
                self._deliver(db, delivery)
            fault_point("commit")

    def _deliver(self, db: Connection, delivery: Delivery) -> None:
        ledger, table = self._table(LEDGER), self._table(delivery.name.lower())
        held = self._held(db, delivery.name, delivery.warehouse)
        if held == delivery.mark:
            return
        self._create_ledger(db)
        if held is None:
            db.execute(f"CREATE TABLE {table} ()")
        _write(db, table, delivery, delivery.since(held))
        name, (seq, version, stamp) = literal(delivery.name.lower()), delivery.mark
        db.execute(f"DELETE FROM {ledger} WHERE name = {name}")
        db.execute(f"INSERT INTO {ledger} VALUES ({name}, {seq}, {version}, '{stamp}', {literal(table)})")

    def _create_ledger(self, db: Connection) -> None:
        """IF NOT EXISTS would need the right to create them, even where they exist."""
        if not value(db, "SELECT to_regnamespace(%s)", identifier(self._schema)):
            db.execute(f"CREATE SCHEMA {identifier(self._schema)}")
        if not value(db, "SELECT to_regclass(%s)", self._table(LEDGER)):
            columns = "name text PRIMARY KEY, seq bigint, version bigint, stamp text, relation regclass"
            db.execute(f"CREATE TABLE {self._table(LEDGER)} ({columns})")

    def _held(self, db: Connection, name: str, warehouse: Warehouse) -> Mark | None:
        ledger, table = self._table(LEDGER), self._table(name.lower())
        if not value(db, "SELECT to_regclass(%s)", table):
            return None
        row = None
        if value(db, "SELECT to_regclass(%s)", ledger):
            query = (
                f"SELECT {listed(Mark._fields)} FROM {ledger} WHERE relation = to_regclass({literal(table)})"
            )
            row = db.execute(query).fetchone()
        return check_ours(f"the table {table}", Mark(*row) if row else None, warehouse)

    def _table(self, name: str) -> str:
        return f"{identifier(self._schema)}.{identifier(name)}"

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        try:
            with self._server.connect() as db, explained():
                db.execute("SET standard_conforming_strings = on")
                yield db
        except Failure as failure:
            if "password" in str(failure):
                failure.remedy = "No password is stored, so give it in PGPASSWORD or in ~/.pgpass."
            raise


def _write(db: Connection, table: str, delivery: Delivery, since: int | None) -> None:
    mart = delivery.mart
    cascading = "SELECT conrelid::regclass::text FROM pg_constraint WHERE confdeltype IN ('c', 'n', 'd')"
    if child := value(db, f"{cascading} AND confrelid = to_regclass(%s)", table):
        raise Failure(f"a refresh would change {child} too, by its foreign key.", "Drop that foreign key.")
    alterations = _alterations(db, table, delivery)
    if since is None or alterations:
        db.execute(f"DELETE FROM {table}")
        for alteration in alterations:
            db.execute(f"ALTER TABLE {table} {alteration}")
        _copy(db, table, delivery, list(mart.columns), mart.rows_in_order)
        db.execute(f"ANALYZE {table}")
        return
    key = listed(mart.key)
    db.execute(f"CREATE TEMP TABLE touched AS SELECT {key} FROM {table} LIMIT 0")
    _copy(db, "pg_temp.touched", delivery, mart.key, mart.touched_keys(since))
    db.execute(f"ANALYZE pg_temp.touched; DELETE FROM {table} WHERE ({key}) IN (TABLE pg_temp.touched)")
    db.execute("DROP TABLE pg_temp.touched")
    _copy(db, table, delivery, list(mart.columns), mart.upserts(since))


def _alterations(db: Connection, table: str, delivery: Delivery) -> list[str]:
    """What would give the emptied table the mart's columns and key."""
    wanted = {name: _type_of(type_) for name, type_ in delivery.mart.columns.items()}
    for name in wanted:
        _check_length(name)
    columns = (
        "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = to_regclass(%s)"
    )
    present = {
        row[0]: row[1] for row in db.execute(f"{columns} AND attnum > 0 AND NOT attisdropped", [table])
    }
    primary = db.execute(
        "SELECT conname, attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid"
        " AND attnum = ANY (conkey) WHERE conrelid = to_regclass(%s) AND contype = 'p'",
        [table],
    ).fetchall()
    key = delivery.mart.key
    has_new_key = {name for _, name in primary} != set(key)
    steps = []
    if has_new_key and primary:
        steps += [f"DROP CONSTRAINT {identifier(primary[0][0])}"]
        steps += [f"ALTER {identifier(name)} DROP NOT NULL" for _, name in primary]
    steps += [f"DROP {identifier(name)}" for name in present if name not in wanted]
    for name, type_ in wanted.items():
        if name not in present:
            steps.append(f"ADD {identifier(name)} {type_}")
        elif present[name] != type_:
            steps.append(f"ALTER {identifier(name)} TYPE {type_} USING NULL")
    return [*steps, f"ADD PRIMARY KEY ({listed(key)})"] if has_new_key and key else steps


def _copy(db: Connection, table: str, delivery: Delivery, names: Sequence[str], rows: str) -> None:
    mart, path = delivery.mart, delivery.warehouse.scratch / "rows.csv"
    fields = ", ".join(_spelled(identifier(name), mart.columns[name]) for name in names)
    options = "FORMAT csv, HEADER false, FORCE_QUOTE *"  # so only a null is bare
    fault_point("write", path)
    mart.connection.execute(
        f"COPY (SELECT {fields} FROM {rows}) TO {literal(str(path))} ({options})"
    ).fetchall()
    with path.open("rb") as file, db.cursor().copy(f"COPY {table} ({listed(names)}) FROM STDIN CSV") as copy:
        while data := file.read(1 << 20):
            copy.write(data)
    path.unlink()


def _type_of(type_: DuckDBPyType) -> str:
    """As format_type spells it."""
    if type_.id == "decimal":
        return f"numeric({','.join(str(size) for _, size in type_.children)})"
    return "json" if str(type_) == "JSON" else _TYPES.get(type_.id, "text")


def _spelled(column: str, type_: DuckDBPyType) -> str:
    if type_.id == "blob":
        return f"'\\x' || hex({column})"
    if type_.id == "date" or _type_of(type_).startswith("timestamp"):
        return f"regexp_replace({column}::VARCHAR, ' \\(BC\\)(.*)', '\\1 BC')"
    return spelling.as_text(column, type_)


def _check_length(name: str) -> None:
    if len(name.encode()) > _NAME_BYTES:
        raise UsageError(
            f"PostgreSQL would cut the name {name} to {_NAME_BYTES} bytes.", "Give a shorter one."
        )

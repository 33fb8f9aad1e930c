"""A snapshot's tables as users see them in SQL: `T`, `realtime.T`, `static.T` and `history.T`."""

import re
from collections.abc import Callable, Iterable, Sequence

from rtdw_cli.sql.casting import in_own_type
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse import past
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.records import BASE, DELTA, REALTIME, REJECT_COLUMNS, REJECTS, Frozen, StoredColumn
from rtdw_cli.warehouse.snapshot import Snapshot

PARTS = ("realtime", "static", "history")
RESERVED_SCHEMAS = (*PARTS, "main", "temp", "system", "memory", "information_schema", "pg_catalog")
HISTORY_STAMPS = {
    "_seq": "_seq",
    "_valid_from": "_ts",
    "_valid_to": "_end_ts",
    "_end_seq": "_end_seq",
    "_end_op": "_end_op",
}
_LISTINGS = ("show", "describe", "information_schema", "duckdb_", "pg_catalog", "sqlite_", "pragma", "query")


def mentioned_in(sql: str) -> Callable[[str, str], bool]:
    """A quick test that errs only towards yes, so that a query pays only for the tables that it may read."""
    text = sql.lower().replace('"', "").replace("'", "")
    lists_tables = any(word in text for word in _LISTINGS)
    return lambda name, label: (
        lists_tables or label.lower().replace('"', "").replace("'", "").split(".")[-1] in text
    )


def typed(column: StoredColumn, value: str | None = None) -> str:
    """A column's value in its own type, which may not be the stored one."""
    return in_own_type(value or column.alias, column.type)


def named_in(sql: str, label: str) -> bool:
    """Stricter than `mentioned_in`: the name is there as a word."""
    name = re.escape(label.lower().replace('"', "").split(".")[-1])
    return bool(re.search(rf"(?<!\w){name}(?!\w)", sql.lower().replace('""', "")))


def seen_at(point: Frozen) -> str:
    """The condition on versions that were current at a point."""
    began, ended = f"_seq <= {point.seq}", f"_end_seq <= {point.seq}"
    if point.time is not None:
        began += f" AND _ts <= make_timestamptz({point.time})"
        ended += f" AND _end_ts <= make_timestamptz({point.time})"
    return f"{began} AND ({ended}) IS NOT TRUE"


def has_aged(column: StoredColumn, value: str, cutoff: int) -> str:
    """The condition that a time is before one in microseconds. With no zone it is UTC; a day must be over."""
    time = f"CAST({value} AS TIMESTAMP) + INTERVAL 1 DAY" if column.type == "date" else value
    limit = f"make_timestamp{'tz' * (column.type == 'timestamptz')}({cutoff}::BIGINT)"
    return f"coalesce({time} {'<=' if column.type == 'date' else '<'} {limit}, false)"


class TableViews:
    """The SELECTs for one table."""

    def __init__(
        self, connection: Connection, snapshot: Snapshot, name: str, as_of: Frozen | None = None
    ) -> None:
        self.table = snapshot.tables[name]
        self.eras = Era.all(connection, self.table, snapshot.files(name))
        self._as_of = as_of
        then = as_of.seq if as_of else snapshot.seq
        known = [
            column for column in self.table.columns if column.added <= then < (column.dropped or then + 1)
        ]
        self.columns = known or self.table.live_columns

    def image(self) -> str:
        """The present, or the past if there is an `as_of`."""
        unchanged_from = self.table.last_seq if self.table.computed_at is None else self.table.computed_at
        if self._as_of is None or (self._as_of.time is None and self._as_of.seq >= unchanged_from):
            return self._select([self.eras[-1].present()], self.columns)
        past.check_reach(self.table, self._as_of)
        seen = seen_at(self._as_of)
        return self._select((f"{era.versions()} WHERE {seen}" for era in self.eras), self.columns)

    def static(self) -> str:
        """The table as the last sweep left it."""
        return self._select((era.only(era.of_kind(BASE, DELTA)).present() for era in self.eras), self.columns)

    def realtime(self) -> str:
        """The present rows that have changed since."""
        era = self.eras[-1]
        return self._select([era.only(era.of_kind(REALTIME)).present()], self.columns)

    def history(self) -> str:
        columns = self.columns + [column for column in self.table.columns if column not in self.columns]
        relations = [era.versions() for era in self.eras]
        if self._as_of:
            seq, time = self._as_of
            known = f"_seq <= {seq}" + (f" AND _ts <= make_timestamptz({time})" if time is not None else "")
            ended = known.replace("_seq", "_end_seq").replace("_ts", "_end_ts")
            ends = ", ".join(
                f"CASE WHEN {ended} THEN {name} END AS {name}" for name in ("_end_seq", "_end_ts", "_end_op")
            )
            relations = [
                f"(SELECT * REPLACE ({ends}) FROM {relation} WHERE {known})" for relation in relations
            ]
        return self._select(relations, columns, HISTORY_STAMPS)

    def _select(
        self, relations: Iterable[str], columns: Sequence[StoredColumn], stamps: dict[str, str] | None = None
    ) -> str:
        stamps = stamps or {}
        labels = distinct_names((column.label for column in columns), stamps)
        fields = [
            f"{typed(column)} AS {identifier(label)}" for column, label in zip(columns, labels, strict=True)
        ]
        fields += [f"{value} AS {label}" for label, value in stamps.items()]
        listed = ", ".join(fields) or "NULL AS no_columns_yet"
        return " UNION ALL ".join(f"SELECT {listed} FROM {relation}" for relation in relations)


def create_views(connection: Connection, snapshot: Snapshot, sql: str, as_of: Frozen | None = None) -> None:
    """Create the views that the SQL may read, and `rtdw_seq()`, the `_seq` that they are exact at."""
    text = sql.lower()
    # The partitions are where rows are now, which says nothing of the past.
    parts = [part for part in PARTS if part in text and (as_of is None or part == "history")]
    statements = [f"CREATE SCHEMA IF NOT EXISTS {part}" for part in parts]
    if "rtdw_seq" in text:
        statements.append(
            f"CREATE OR REPLACE MACRO rtdw_seq() AS {as_of.seq if as_of else snapshot.seq}::BIGINT"
        )
    for name, table in snapshot.tables.items():
        if as_of and not table.reaches(as_of) and not named_in(sql, table.label):
            continue  # it must not stop a query of other tables
        views = TableViews(connection, snapshot, name, as_of)
        label = identifier(table.label)
        selects = {"realtime": views.realtime, "static": views.static, "history": views.history}
        statements.append(f"CREATE OR REPLACE VIEW main.{label} AS {views.image()}")
        statements += [f"CREATE OR REPLACE VIEW {part}.{label} AS {selects[part]()}" for part in parts]
        schema, _, rest = table.label.partition(".")
        if schema and rest and schema.lower() not in RESERVED_SCHEMAS:
            statements.append(f"CREATE SCHEMA IF NOT EXISTS {identifier(schema)}")
            statements.append(
                f"CREATE OR REPLACE VIEW {identifier(schema)}.{identifier(rest)} AS FROM main.{label}"
            )
    if "rejects" in text and REJECTS not in snapshot.tables:
        empty = ", ".join(f"NULL::{type_} AS {name}" for name, type_ in REJECT_COLUMNS.items())
        statements.append(f"CREATE OR REPLACE VIEW rejects AS SELECT {empty} WHERE false")
    if statements:
        connection.execute(";\n".join(statements))

"""What a standing query reads, and the rows that are held in memory for it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import pyarrow as pa

from rtdw_cli.incremental.core.delta import compares_loosely
from rtdw_cli.incremental.core.state import same_keys
from rtdw_cli.sql.connection import Connection

_NUMBERS = count()
_TOLERATED_GAPS = 20_000


class Changes(NamedTuple):
    """Rows with a `_weight`. No two are equal, unless none has a weight below zero."""

    relation: str
    retracts: bool  # false if no weight is below zero
    pairs: str | None = None  # the same as `results.paired` would make of them, if that is at hand


@dataclass(eq=False)
class Source:
    """A stored table, a table of stdin, or a query's result. A change of columns makes a new one."""

    columns: dict[str, str]  # the types of those that some query needs
    key: tuple[str, ...]
    present: Callable[[], str]  # a relation, this step's changes included
    lineage: str | None  # the same whenever these rows are read again; None if they can't be
    depends_on_order: bool = False  # of the rows that were aggregated, as a sum of floats does
    has_log: bool = True  # if not, it tells only whether it has moved
    reads_clock: bool = False
    changes: Changes | None = None  # of this step
    has_moved: bool = False  # in this step, if only in its history


def new_name(purpose: str) -> str:
    return f"_watch_{purpose}_{next(_NUMBERS)}"


def store(connection: Connection, name: str, select: str) -> int:
    """Make a SELECT's rows a table, and count them."""
    return int(connection.execute(f"CREATE OR REPLACE TABLE {name} AS {select}").fetchall()[0][0])


def arrive(connection: Connection, table: pa.Table) -> str:
    """A name under which one statement can read the table, once."""
    connection.register("_watch_arrived", table.__arrow_c_stream__())  # a table would import pyarrow.dataset
    return "_watch_arrived"


def netted(relation: str, types: Iterable[object]) -> str:
    """The SELECT of weighted rows with the same ones added up, less those that cancel."""
    fields, kept = "* EXCLUDE (_weight)", "*"
    if any(compares_loosely(str(each)) for each in types):
        fields += ", list_value(UNPACK(CAST(COLUMNS(* EXCLUDE (_weight)) AS VARCHAR))) AS _watch_texts"
        kept = "* EXCLUDE (_watch_texts)"
    summed = f"SELECT {fields}, sum(_weight)::BIGINT AS _weight FROM {relation} GROUP BY ALL"
    return f"SELECT {kept} FROM ({summed}) WHERE _weight <> 0"


def store_netted(connection: Connection, name: str, relation: str, types: Iterable[str]) -> Changes | None:
    """Make weighted rows a table, unless they all cancel."""
    if not store(connection, name, netted(relation, types)):
        return None
    return Changes(name, connection.execute(f"SELECT min(_weight) < 0 FROM {name}").fetchall()[0][0])


def by_key(
    rows: str,
    log: str,
    columns: Sequence[str],
    key: Sequence[str],
    order: str = "_ord",
    deleted: str = "_deleted",
) -> list[str]:
    """The SELECTs of the weighted rows that a log of puts and deletes makes of a table's rows."""
    fields, keys = ", ".join(columns), ", ".join(key)
    latest = f"SELECT max({order}) FROM {log} GROUP BY {keys}"
    return [
        f"SELECT {fields}, -1 AS _weight FROM {rows} SEMI JOIN {log} USING ({keys})",
        f"SELECT {fields}, 1 FROM {log} WHERE NOT {deleted} AND {order} IN ({latest})",
    ]


class Held:
    """A table that is kept current. DuckDB moves it to disk if memory is short."""

    def __init__(self, connection: Connection, select: str) -> None:
        self.name = new_name("held")
        self._connection = connection
        self._gaps = 0
        self.count = store(connection, self.name, select)

    def apply(self, changes: Changes, columns: Sequence[str], key: Sequence[str]) -> None:
        if changes.retracts:
            gone = f"(FROM {changes.relation} WHERE _weight < 0) AS gone"
            if key:
                self.delete(
                    f"USING {gone} WHERE " + " AND ".join(f"held.{name} = gone.{name}" for name in key)
                )
            else:
                numbered = f"(SELECT *, row_number() OVER () AS _watch_number FROM {gone}) AS gone"
                same = same_keys(columns, "held", "gone")
                self.delete(f"""WHERE rowid IN (
                    SELECT held.rowid FROM {self.name} AS held JOIN {numbered} ON {same}
                    QUALIFY row_number() OVER (PARTITION BY _watch_number) <= -_weight
                )""")
        copies = "" if key else ", unnest(range(_weight)) AS _watch_copy"
        listed = ", ".join(columns)
        self.insert(
            f"SELECT {listed} FROM (SELECT {listed}{copies} FROM {changes.relation} WHERE _weight > 0)"
        )

    def insert(self, select: str) -> None:
        self.count += self._connection.execute(f"INSERT INTO {self.name} {select}").fetchall()[0][0]

    def delete(self, clauses: str) -> int:
        """The clauses call the table `held`."""
        deleted: int = self._connection.execute(f"DELETE FROM {self.name} AS held {clauses}").fetchall()[0][0]
        self.count -= deleted
        self._gaps += deleted
        if self._gaps > self.count + _TOLERATED_GAPS:  # DuckDB never reuses the room of a deleted row
            self.replace(f"FROM {self.name}")
        return deleted

    def replace(self, select: str) -> None:
        self.count, self._gaps = store(self._connection, self.name, select), 0

    def drop(self) -> None:
        self._connection.execute(f"DROP TABLE {self.name}")

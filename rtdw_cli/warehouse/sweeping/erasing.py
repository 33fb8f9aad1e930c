"""Finding every version of the rows that meet a condition, and taking them out of every file."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, union
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import CLOSED, StoredColumn, Table
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.sweeping.merging import Rewrite
from rtdw_cli.warehouse.sweeping.rewriting import delete_rows, rewrite_file, swap, with_erased
from rtdw_cli.warehouse.views import typed

# Given a table and a relation with its columns under their aliases, the part of the relation to erase.
Chooser = Callable[[Table, str], str]


class Count(NamedTuple):
    rows: int = 0  # in the present
    versions: int = 0


def meeting(condition: str) -> Chooser:
    """A user's condition. It may name dropped columns; a name means the column that had it then."""

    # SQL would take any number but 0 for true, and so `--where 7` for every row.
    own = f"(\n{condition}\n)"
    checked = f"if(typeof({own}) = 'BOOLEAN', {own}::BOOLEAN, error('it is not true or false'))"

    def choose(table: Table, rows: str) -> str:
        selects = []
        for first, end, columns in _namings(table):
            labels = distinct_names((column.label for column in columns), ["_version"])
            fields = ["_version"]
            for column, label in zip(columns, labels, strict=True):
                value = "NULL" if column.type == types.UNKNOWN else typed(column, f"_version.{column.alias}")
                fields.append(f"{value} AS {identifier(label)}")
            period = f"_seq >= {first}" + (f" AND _seq < {end}" if end else "")
            named = f"(SELECT {', '.join(fields)} FROM {rows} AS _version WHERE {period})"
            selects.append(f"SELECT _version.* FROM {named} AS {identifier(table.label)} WHERE {checked}")
        return union(selects)

    return choose


def _namings(table: Table) -> Iterator[tuple[int, int | None, list[StoredColumn]]]:
    """Spans of `_seq`, each with one column for every name. A new one starts where a name is used again."""
    by_name: dict[str, list[StoredColumn]] = {}
    for column in sorted(table.columns, key=lambda column: column.id):
        by_name.setdefault(column.label.lower(), []).append(column)
    starts = sorted({0, *(column.added for same in by_name.values() for column in same[1:])})
    for first, end in zip(starts, [*starts[1:], None], strict=True):
        latest = ([same[0], *(each for each in same if each.added <= first)][-1] for same in by_name.values())
        yield first, end, list(latest)


class Erasure:
    """The keys to erase from one table, in temporary tables of the connection."""

    def __init__(self, connection: Connection, snapshot: Snapshot, name: str, choose: Chooser | None) -> None:
        """Without `choose`, it has the keys of the connection's last one, and those they have changed to."""
        self.table = snapshot.tables[name]
        self.eras = Era.all(connection, self.table, snapshot.files(name))
        self._connection = connection
        for era in self.eras:
            versions = f"(SELECT {era.columns} FROM {era.versions()})"
            if choose is None:
                none = f"SELECT {era.keys} FROM {versions} LIMIT 0"
                connection.execute(f"CREATE TEMP TABLE IF NOT EXISTS {self.keys(era)} AS {none}")
                continue
            # The delete of a row that was never stored makes no version, but its values are in the log.
            strays = f"""(
                FROM {_whole(era).log()} ANTI JOIN {versions} USING ({era.keys}) WHERE _deleted
            )"""
            connection.execute(f"""
                CREATE OR REPLACE TEMP TABLE {self.keys(era)} AS
                SELECT {era.keys} FROM {choose(self.table, versions)}
                UNION SELECT {era.keys} FROM {choose(self.table, strays)}
            """)
        found = 0
        while found < (found := self._key_count()):
            for era in self.eras:
                self._follow_changed_keys(era)
            if len(self.eras) == 1:
                break
            for one, other in permutations(self.eras, 2):
                self._cross(one, other)

    def keys(self, era: Era) -> str:
        return f"erased_{self.table.id}_{era.number}"

    def versions(self, era: Era) -> str:
        return (
            f"(FROM {era.near(self._listed(era)).versions()} SEMI JOIN {self.keys(era)} USING ({era.keys}))"
        )

    def others(self, era: Era) -> str:
        """The versions that stay."""
        return f"(FROM {era.versions()} ANTI JOIN {self.keys(era)} USING ({era.keys}))"

    def count(self) -> Count:
        return Count(*self._one(f"SELECT count(*) - count(_end_seq), count(*) FROM {self._stamps()}"))

    def takes_all(self) -> bool:
        others = union(f"SELECT 1 FROM {self.others(era)}" for era in self.eras)
        return not self._one(f"SELECT EXISTS (FROM {others})")[0]

    def span(self, seq: int) -> tuple[int, int]:
        """From the `_seq` that brought the first of the rows, up to the one that ended the last."""
        first, end = self._one(f"SELECT min(_seq), max(coalesce(_end_seq, {seq + 1})) FROM {self._stamps()}")
        return first or 0, end or 0

    def delete(self, warehouse: Warehouse) -> int:
        """Under `no_load`: an ordinary delete of the present rows, for followers to see."""
        era = self.eras[-1]
        rows = f"(FROM {self.versions(era)} WHERE _end_seq IS NULL)"
        # Dated with the table's last change, or the source's next one would seem out of order.
        return delete_rows(warehouse, era, rows, self.table.last_ts or 0)

    def purge(self, warehouse: Warehouse, also: Callable[[], None], is_followed: bool = True) -> bool:
        """Under `no_sweep` and `no_load`, rewrite the files that have the keys. False: begin again."""
        rewrite, table = Rewrite(), self.table
        for era in self.eras:

            def kept(key: list[str], era: Era = era) -> str:
                same = " AND ".join(
                    f"erased.{name} = {value}" for name, value in zip(era.key, key, strict=True)
                )
                return f"NOT EXISTS (FROM {self.keys(era)} AS erased WHERE {same})"

            near = _whole(era).near(self._listed(era))
            for file in era.files if near.where != "false" else ():
                rows = f"{near.scan([file], file[0].kind)} SEMI JOIN {self.keys(era)} USING ({era.keys})"
                if self._one(f"SELECT EXISTS (FROM {rows})")[0]:
                    rewrite_file(warehouse, era, file, rewrite, kept)
        first, end = self.span(table.last_seq)
        if is_followed and first < end:
            table = with_erased(table, first, end)
        return not rewrite.removed or swap(warehouse, rewrite, table, also)

    def _follow_changed_keys(self, era: Era) -> None:
        """An update that changes the key, as every one in a bag does, is a delete just before an insert."""
        versions, key = era.versions(), f"struct_pack({', '.join(f'{name} := {name}' for name in era.key)})"
        if not any(segment.deletes or segment.kind == CLOSED for segment, _ in era.files):
            return
        self._connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE erased_links AS
            SELECT old, new FROM (SELECT {key} AS new, _ord FROM {versions})
            JOIN (SELECT {key} AS old, _end_ord + 1 AS _ord FROM {versions} WHERE _end_ord % 2 = 0)
            USING (_ord);
            CREATE OR REPLACE TEMP TABLE {self.keys(era)} AS
            WITH RECURSIVE reached AS (
                SELECT {key} AS one FROM {self.keys(era)}
                UNION SELECT new FROM reached
                JOIN (FROM erased_links UNION ALL SELECT new, old FROM erased_links) ON one = old
            )
            SELECT one.* FROM reached
        """)

    def _cross(self, one: Era, other: Era) -> None:
        """A row is the same before and after a change of the table's key if both keys agree."""
        if shared := ", ".join({*one.key, *other.key} - {"_row"}):
            self._connection.execute(f"""
                INSERT INTO {self.keys(other)} SELECT DISTINCT {other.keys}
                FROM (SELECT {other.columns} FROM {self.others(other)})
                SEMI JOIN {self.versions(one)} USING ({shared})
            """)

    def _listed(self, era: Era) -> str:
        """An era remembers what it has asked about a relation, so the text changes as the keys grow."""
        return f"(FROM {self.keys(era)} LIMIT {self._key_count()})"

    def _key_count(self) -> int:
        return sum(self._one(f"SELECT count(*) FROM {self.keys(era)}")[0] for era in self.eras)

    def _stamps(self) -> str:
        return union(f"SELECT _seq, _end_seq FROM {self.versions(era)}" for era in self.eras)

    def _one(self, query: str) -> tuple[int, ...]:
        [row] = self._connection.execute(query).fetchall()
        return row


def _whole(era: Era) -> Era:
    """With the rows of real-time files that a sweep has taken, which no reader sees but the disk has."""
    return replace(era, table=era.table._replace(swept_seq=-1))

"""A table of stdin as a source.

A stream's update or delete may carry only a key, so the rows are held: just the key and the columns that some
query reads. A bag's row is known by a hash of all its values instead.
"""

import zlib
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.errors import BadData
from rtdw_cli.incremental.core.state import same_keys
from rtdw_cli.incremental.watch.reading import Wanted
from rtdw_cli.incremental.watch.tables import Changes, Held, Source, arrive, netted, new_name, store
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import mask, whole
from rtdw_cli.stream.events import Rows
from rtdw_cli.stream.shape import Shape, distinct_names
from rtdw_cli.stream.table_reader import lists_name
from rtdw_cli.warehouse.era import converted
from rtdw_cli.warehouse.log_rows import log_rows
from rtdw_cli.warehouse.records import StoredColumn
from rtdw_cli.warehouse.views import typed

_HASH = "_hash"


class _Layout(NamedTuple):
    """The columns that are held, each under its alias, and the aliases of the key."""

    columns: tuple[StoredColumn, ...] = ()
    key: tuple[str, ...] = ()

    @property
    def fields(self) -> list[str]:
        return [column.alias for column in self.columns] + ([] if self.key else [_HASH])


class _Part(NamedTuple):
    layout: _Layout
    log: pa.Table | None = None  # None for a truncate


class PipedTable:
    def __init__(self, connection: Connection, name: str, wanted: Wanted) -> None:
        self.name = name
        self.wanted = wanted
        self.shape = Shape({})
        self.lost: set[str] = set()  # the labels of columns whose values have gone by
        self.horizons: set[str] | None = (
            None  # if rows have been forgotten: the windows that had done with them all
        )
        self._connection = connection
        self._passing: set[str] = set()  # the labels of those that are not kept now
        self._ids: dict[str, int] = {}
        self._hashed_as: dict[str, str] = {}
        self._trusts_hashes = True
        self._layout = self._next_layout = _Layout()
        self._waiting: list[_Part] = []
        self._whole = 0  # how many of those are of whole transactions
        self._held = Held(connection, f"SELECT NULL::UBIGINT AS {_HASH} WHERE false")
        self._changes, self._log = new_name("changes"), new_name("log")
        self.source: Source | None = None

    def declare(self, shape: Shape) -> None:
        self.shape = shape
        columns = [
            StoredColumn(self._ids.setdefault(name, len(self._ids)), name, label, column.type, True, False, 0)
            for (name, column), label in zip(
                shape.columns.items(), distinct_names(shape.columns, ["_weight"]), strict=True
            )
        ]
        kept = tuple(
            each
            for each in columns
            if each.name in shape.key or (each.label in self.wanted and each.label not in self.lost)
        )
        self._passing = {each.label for each in columns if each not in kept}
        key = tuple(f"c{self._ids[name]}" for name in shape.key if name in shape.columns)
        self._next_layout = _Layout(kept, key if len(key) == len(shape.key) else ())

    def want(self, wanted: Wanted) -> None:
        """Keep these columns too. None is given up, as an edited query may soon want it again."""
        self.wanted |= wanted
        self.declare(self.shape)

    def add(self, rows: Rows) -> None:
        if rows.shape is not self.shape:
            self.declare(rows.shape)
        self.lost |= self._passing
        layout = self._next_layout
        names = [column.name for column in layout.columns] if layout.key else rows.values.column_names
        blank = np.zeros(len(rows), np.int64)
        log = log_rows(
            rows, {name: f"c{self._ids[name]}" for name in names}, blank, 2 * rows.lines + 1, blank
        )
        if layout.key:
            log = log.drop_columns(["_seq", "_ts"])
        else:
            fields = [*layout.fields[:-1], f"{self._hash(rows.shape)} AS {_HASH}", "_ord", "_deleted"]
            select = f"SELECT {', '.join(fields)} FROM {arrive(self._connection, log)}"
            log = self._connection.sql(select).to_arrow_table()
        self._waiting.append(_Part(layout, log))

    def truncate(self) -> None:
        self._waiting.append(_Part(self._next_layout))

    def commit(self) -> None:
        """All that has been added is of whole transactions."""
        if self._next_layout != (self._waiting[-1].layout if self._waiting else self._layout) or not (
            self._waiting or self.source
        ):
            self._waiting.append(_Part(self._next_layout, pa.table({})))
        self._whole = len(self._waiting)

    def roll_back(self) -> bool:
        """Abandon the rest, and tell whether there was any."""
        had_more = len(self._waiting) > self._whole
        del self._waiting[self._whole :]
        return had_more

    def advance(self) -> None:
        """Take in the whole transactions."""
        parts, self._waiting, self._whole = self._waiting[: self._whole], self._waiting[self._whole :], 0
        if self.source is not None:
            self.source.changes, self.source.has_moved = None, bool(parts)
        if not parts:
            return
        last_truncate = max((place for place, part in enumerate(parts) if part.log is None), default=None)
        changes, is_new = None, self.source is None
        for number, (layout, alike_parts) in enumerate(
            groupby(parts[last_truncate:], lambda part: part.layout)
        ):
            clears = last_truncate is not None and number == 0
            if layout != self._layout:
                self._lay_out(layout, clears)
                is_new = True
            logs = [part.log for part in alike_parts if part.log]
            changes = self._settle(
                pa.concat_tables(logs, promote_options="default") if logs else None, clears
            )
        if is_new:
            columns = {column.label: column.type for column in self._layout.columns}
            labels = {column.alias: column.label for column in self._layout.columns}
            key = tuple(labels[alias] for alias in self._layout.key)
            self.source = Source(columns, key, lambda: self._labelled(self._held.name), "stdin")
        elif self.source is not None and changes is not None:
            self.source.changes = changes._replace(relation=self._labelled(changes.relation, "_weight"))

    def forget(self, horizons: set[str], condition: str) -> None:
        """Drop the rows that every window has left behind: those for which the condition is not true."""
        rows = self._labelled(self._held.name, "rowid AS _watch_place")
        if self._held.delete(
            f"WHERE rowid IN (SELECT _watch_place FROM {rows} WHERE ({condition}) IS NOT TRUE)"
        ):
            self.horizons = horizons if self.horizons is None else self.horizons & horizons

    def _labelled(self, relation: str, *extras: str) -> str:
        fields = [f"{typed(column)} AS {identifier(column.label)}" for column in self._layout.columns]
        return f"(SELECT {', '.join([*(fields or ['true AS _watch_row']), *extras])} FROM {relation})"

    def _hash(self, shape: Shape) -> str:
        """Of a row's values. It outlasts a new column, and a type that widens."""
        terms, hashed_as = ["0::UBIGINT"], {}
        for name, column in shape.columns.items():
            if column.type != types.UNKNOWN:
                alias = f"c{self._ids[name]}"
                value = f"epoch_us({alias})" if column.type in types.MOMENTS else alias
                hashed_as[name] = f"{value}::DOUBLE" if types.is_number(column.type) else value
                terms.append(
                    f"if({alias} IS NULL, 0, hash(xor(hash({hashed_as[name]}), {zlib.crc32(name.encode())})))"
                )
        self._trusts_hashes &= self._hashed_as.items() <= hashed_as.items()
        self._hashed_as = hashed_as
        while len(terms) > 1:  # in pairs, since DuckDB limits how deep an expression may be
            terms = [*terms[2:], f"xor({terms[0]}, {terms[1]})"]
        return terms[0]

    def _lay_out(self, layout: _Layout, clears: bool) -> None:
        if set(layout.key) != set(self._layout.key) and self._held.count and not clears:
            raise BadData(
                f"stdin: the key of {self.name} has changed, but its rows were not sent again.",
                "After a schema line with another key, send a truncate and then every row.",
            )
        before = {column.alias: types.stored_as(column.type) for column in self._layout.columns}
        fields = []
        for column in layout.columns:
            alias, wanted = column.alias, types.stored_as(column.type)
            value = (
                converted(alias, before[alias], wanted)
                if alias in before and not clears
                else f"NULL::{wanted}"
            )
            fields.append(f"{value} AS {alias}")
        if not layout.key:
            fields.append(f"NULL::UBIGINT AS {_HASH}" if self._layout.key else _HASH)
        self._held.replace(f"SELECT {', '.join(fields)} FROM {self._held.name} WHERE {not clears}")
        self._layout = layout

    def _settle(self, log: pa.Table | None, clears: bool) -> Changes | None:
        """Turn puts and deletes into weighted rows, and apply them."""
        fields, held = self._layout.fields, self._held.name
        before = f"(FROM {held} WHERE false)" if clears else held
        selects = [f"SELECT *, -1 AS _weight FROM {held}"] if clears and self._held.count else []
        if log is not None and not (self._layout.key or selects or mask(log["_deleted"]).any()):
            inserted = f"{self._stored_types('1 AS _weight')} FROM {arrive(self._connection, log)}"
            store(self._connection, self._changes, inserted)
            self._held.insert(f"SELECT {', '.join(fields)} FROM {self._changes}")
            return Changes(self._changes, False)
        if log is not None:
            self._store_log(log)
            if "_unchanged" in log.column_names:
                self._fill_unchanged(log, before)
            selects += self._by_key(before, log) if self._layout.key else [self._by_value(before)]
        if not selects or not store(self._connection, self._changes, " UNION ALL ".join(selects)):
            return None
        retracts = self._connection.execute(f"SELECT min(_weight) < 0 FROM {self._changes}").fetchall()[0][0]
        if retracts and not store(self._connection, self._changes, netted(self._changes)):
            return None
        changes = Changes(self._changes, retracts)
        self._held.apply(changes, fields, self._layout.key)
        return changes

    def _stored_types(self, *extras: str) -> str:
        fields = [
            f"{each.alias}::{types.stored_as(each.type)} AS {each.alias}" for each in self._layout.columns
        ]
        return f"SELECT {', '.join([*fields, *([] if self._layout.key else [_HASH]), *extras])}"

    def _store_log(self, log: pa.Table) -> None:
        extras = [name for name in ("_ord", "_deleted", "_unchanged") if name in log.column_names]
        store(
            self._connection, self._log, f"{self._stored_types(*extras)} FROM {arrive(self._connection, log)}"
        )

    def _by_key(self, before: str, log: pa.Table) -> list[str]:
        fields, keys = ", ".join(self._layout.fields), ", ".join(self._layout.key)
        latest = f" AND _ord IN (SELECT max(_ord) FROM {self._log} GROUP BY {keys})"
        if _rises(log[self._layout.key[0]]):
            latest = ""
        return [
            f"SELECT {fields}, -1 AS _weight FROM {before} SEMI JOIN {self._log} USING ({keys})",
            f"SELECT {fields}, 1 FROM {self._log} WHERE NOT _deleted{latest}",
        ]

    def _by_value(self, before: str) -> str:
        """Deleting a row that isn't there does nothing, so a row's count is a balance that stops at 0."""
        fields = self._layout.fields
        if not self._trusts_hashes:  # the columns have changed too much, so those that are held must do
            self._connection.execute(
                f"UPDATE {self._held.name} SET {_HASH} = 0; UPDATE {self._log} SET {_HASH} = 0"
            )
        listed = ", ".join(fields)
        return f"""(
            SELECT {listed}, (sum(step) FILTER (_ord >= 0) - least(0, min(balance)))::BIGINT AS _weight FROM (
                SELECT *, sum(step) OVER (PARTITION BY {listed} ORDER BY _ord) AS balance FROM (
                    SELECT {listed}, _ord, if(_deleted, -1, 1) AS step FROM {self._log}
                    UNION ALL SELECT {listed}, -1, 1 FROM {before} AS held
                    SEMI JOIN (FROM {self._log} WHERE _deleted) AS gone ON {same_keys(fields, "held", "gone")}
                )
            ) GROUP BY {listed} HAVING _weight <> 0
        )"""

    def _fill_unchanged(self, log: pa.Table, before: str) -> None:
        """Take each value that was not sent from the version before."""
        listed = set(pc.unique(pc.list_flatten(log["_unchanged"])).to_pylist())
        columns = [
            each
            for each in self._layout.columns
            if each.name in listed and each.alias not in self._layout.key
        ]
        if not columns:
            return
        keys = ", ".join(self._layout.key)
        versions = self._connection.sql(f"""
            SELECT *, lag(place, 1, -1) OVER (PARTITION BY {keys} ORDER BY place) AS previous FROM (
                SELECT *, row_number() OVER (ORDER BY _ord) - 1 AS place FROM (
                    FROM {self._log} UNION ALL BY NAME
                    SELECT *, -1 AS _ord, false AS _deleted FROM {before} SEMI JOIN {self._log} USING ({keys})
                )
            ) ORDER BY place
        """).to_arrow_table()
        ords, deleted = versions["_ord"].to_numpy(), mask(versions["_deleted"])
        previous = versions["previous"].to_numpy().copy()
        moved = np.flatnonzero(ords % 2 == 0) + 1  # these had another key, whose delete comes just before
        previous[moved] = previous[moved - 1]
        for column in columns:
            keeps = lists_name(whole(versions["_unchanged"]), column.name) & ~deleted
            if (keeps & ((previous < 0) | deleted[previous])).any():
                raise BadData(
                    f"stdin: a change leaves {self.name}.{column.name} as it was, but that row is not known.",
                    "Watch the table in a warehouse, which has every row.",
                )
            donor = np.where(keeps, previous, np.arange(len(ords)))
            while ((further := donor[donor]) != donor).any():
                donor = further
            place = versions.column_names.index(column.alias)
            versions = versions.set_column(place, column.alias, versions[column.alias].take(donor))
        self._store_log(versions.filter(ords >= 0))


def _rises(values: pa.ChunkedArray) -> bool:
    """Whether each is an integer above the last, as new keys mostly are. Then none repeats."""
    if not pa.types.is_integer(values.type):
        return False
    numbers = values.to_numpy()
    return bool((numbers[1:] > numbers[:-1]).all())

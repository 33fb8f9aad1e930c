"""A table of stdin as a source.

A stream's update or delete may carry only a key, so the rows are held: just the key and the columns that some
query reads. A bag's row is known by a hash of all its values instead.
"""

import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.errors import BadData
from rtdw_cli.incremental.core.state import same_keys
from rtdw_cli.incremental.watch.arrivals import HASH, Arrivals, Layout, Part
from rtdw_cli.incremental.watch.reading import Wanted
from rtdw_cli.incremental.watch.tables import (
    Changes,
    Held,
    Source,
    arrive,
    by_key,
    new_name,
    store,
    store_netted,
)
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, union
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import mask, whole
from rtdw_cli.stream.table_reader import lists_name
from rtdw_cli.warehouse.conversions import converted
from rtdw_cli.warehouse.loading.donors import NOWHERE, find_donors
from rtdw_cli.warehouse.views import typed


class PipedTable:
    def __init__(self, connection: Connection, name: str, wanted: Wanted) -> None:
        self.name = name
        self.arrivals = Arrivals(connection, wanted)
        self.source: Source | None = None
        # If rows have been forgotten: the windows that had left all of those behind.
        self.horizons: set[str] | None = None
        self._connection = connection
        self._layout = Layout()
        self._held = Held(connection, f"SELECT NULL::UBIGINT AS {HASH} WHERE false")
        self._highest_key = float("-inf")
        self._changes, self._log = new_name("changes"), new_name("log")

    def advance(self) -> None:
        """Take in the whole transactions."""
        changes, is_new = None, False
        for part in self.arrivals.take():
            is_new |= self.source is None or part.layout != self._layout
            if part.layout != self._layout:
                self._lay_out(part.layout, part.truncates)
            changes = self._settle(part)
        if is_new:
            columns = {column.label: column.type for column in self._layout.columns}
            labels = {column.alias: column.label for column in self._layout.columns}
            key = tuple(labels[alias] for alias in self._layout.key)
            self.source = Source(columns, key, lambda: self._labelled(self._held.name), "stdin")
        elif self.source is not None:
            self.source.changes = changes and changes._replace(
                relation=self._labelled(changes.relation, "_weight")
            )
            self.source.has_moved = changes is not None

    def forget(self, horizons: set[str], condition: str) -> None:
        """Drop the rows that every window has left behind: those for which the condition is not true."""
        rows = self._labelled(self._held.name, "rowid AS _watch_place")
        expired = f"SELECT _watch_place FROM {rows} WHERE ({condition}) IS NOT TRUE"
        if self._held.delete(f"WHERE rowid IN ({expired})"):
            self.horizons = horizons if self.horizons is None else self.horizons & horizons

    def _labelled(self, relation: str, *extras: str) -> str:
        fields = [f"{typed(column)} AS {identifier(column.label)}" for column in self._layout.columns]
        return f"(SELECT {', '.join([*(fields or ['true AS _watch_row']), *extras])} FROM {relation})"

    def _lay_out(self, layout: Layout, clears: bool) -> None:
        if set(layout.key) != set(self._layout.key) and self._held.count and not clears:
            raise BadData(
                f"stdin: the key of {self.name} has changed, but its rows were not sent again.",
                "After a schema line with another key, send a truncate and then every row.",
            )
        earlier_key = self._layout.key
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
            fields.append(f"NULL::UBIGINT AS {HASH}" if self._layout.key else HASH)
        self._held.replace(f"SELECT {', '.join(fields)} FROM {self._held.name} WHERE {not clears}")
        self._layout = layout
        if self._held.count and layout.key != earlier_key:
            self._highest_key = float("inf")

    def _settle(self, part: Part) -> Changes | None:
        """Turn puts and deletes into weighted rows, and apply them."""
        log, fields, held = part.log, self._layout.fields, self._held.name
        before = f"(FROM {held} WHERE false)" if part.truncates else held
        selects = [f"SELECT *, -1 AS _weight FROM {held}"] if part.truncates and self._held.count else []
        if log is not None and self._only_adds(log) and not selects:
            store(self._connection, self._changes, part.select(arrive(self._connection, log), "1 AS _weight"))
            self._held.insert(f"SELECT {', '.join(fields)} FROM {self._changes}")
            return Changes(self._changes, False)
        if log is not None:
            self._store_log(part)
            if "_unchanged" in log.column_names:
                self._fill_unchanged(log, before)
            key = self._layout.key
            selects += by_key(before, self._log, fields, key) if key else [self._by_value(before)]
        held_types = (types.stored_as(column.type) for column in self._layout.columns)
        changes = (
            store_netted(self._connection, self._changes, union(selects), held_types) if selects else None
        )
        if changes is not None:
            self._held.apply(changes, fields, self._layout.key)
        return changes

    def _only_adds(self, log: pa.Table) -> bool:
        """Whether its rows are surely all new, as they are when each key is above every earlier one."""
        adds = "_unchanged" not in log.column_names and not mask(log["_deleted"]).any()
        if not self._layout.key:
            return adds
        first = log[self._layout.key[0]]
        if not pa.types.is_integer(first.type):
            self._highest_key = float("inf")
            return False
        keys, highest = first.to_numpy(), self._highest_key
        self._highest_key = max(highest, int(keys.max()))
        return adds and int(keys[0]) > highest and bool((keys[1:] > keys[:-1]).all())

    def _store_log(self, part: Part) -> None:
        assert part.log is not None
        extras = [name for name in ("_ord", "_deleted", "_unchanged") if name in part.log.column_names]
        store(self._connection, self._log, part.select(arrive(self._connection, part.log), *extras))

    def _by_value(self, before: str) -> str:
        """Deleting a row that isn't there does nothing, so a row's count is a balance that stops at 0."""
        fields = self._layout.fields
        if (
            not self.arrivals.trusts_hashes
        ):  # the columns have changed too much, so those that are held must do
            self._connection.execute(
                f"UPDATE {self._held.name} SET {HASH} = 0; UPDATE {self._log} SET {HASH} = 0"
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
        previous = versions["previous"].to_numpy()
        for column in columns:
            keeps = lists_name(whole(versions["_unchanged"]), column.name) & ~deleted
            donor = find_donors(ords, deleted, previous, keeps)
            if (donor == NOWHERE).any():
                raise BadData(
                    f"stdin: a change leaves {self.name}.{column.name} as it was, but that row is not known.",
                    "Watch the table in a warehouse, which has every row.",
                )
            place = versions.column_names.index(column.alias)
            versions = versions.set_column(place, column.alias, versions[column.alias].take(donor))
        self._store_log(Part(self._layout, versions.filter(ords >= 0)))

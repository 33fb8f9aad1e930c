"""Every change of a table in a range of `_seq`, which the change log's lanes put in order with no sort."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from rtdw_cli.serving.stage.handover import handed_over
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import union
from rtdw_cli.stream.events import OPS
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.following.budget import Budget
from rtdw_cli.warehouse.following.lanes import Lane
from rtdw_cli.warehouse.following.traffic import shares
from rtdw_cli.warehouse.records import StoredColumn
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import typed

JOURNAL_OP = "_op"  # no user's column has this name; see journal.py


class EveryChange:
    """Its relations have `_op`, `_seq`, `_ts`, the columns by their aliases, and `_ord`."""

    def __init__(
        self,
        connection: Connection,
        budget: Budget,
        snapshot: Snapshot,
        name: str,
        columns: list[StoredColumn],
        span: tuple[int, int],
    ) -> None:
        self.columns = [column for column in columns if column.name != JOURNAL_OP]
        self._stored_op = next((column.alias for column in columns if column.name == JOURNAL_OP), None)
        self._aliases = [column.alias for column in columns]
        eras = eras_with(connection, snapshot, name, columns)
        self._lanes = [
            _with_bag_updates_split(Lane.of(era, *span, None, budget, has_before=False)) for era in eras
        ]

    def unordered(self) -> str:
        listed = ", ".join(["_seq", "_ts", *self._aliases, "_ord"])
        selects = []
        for lane in self._lanes:
            if not lane.has_old:
                selects.append(f"SELECT 'insert' AS _op, {listed} FROM {lane.new}")
                continue
            op = f"if(_ord IN (SELECT _ord FROM {lane.old}), 'update', 'insert')"
            selects += [
                f"SELECT {op} AS _op, {listed} FROM {lane.new}",
                f"SELECT 'delete', {listed} FROM {lane.old} WHERE _ord % 2 = 1",
            ]
        return self._typed(union(selects), "_op")

    @contextmanager
    def ordered(self, writer: Connection) -> Iterator[str]:
        """A relation that another connection can read, once."""
        with handed_over(self._chunks(), writer) as rows:
            yield (
                self._typed(rows, f"{list(OPS)}[_op + 1]")
                if rows
                else f"(FROM {self.unordered()} WHERE false)"
            )

    def _chunks(self) -> Iterator[pa.RecordBatch]:
        for lane in self._lanes:
            for chunk in lane.start(shares([lane.era], 0)[0], keeps_connection=True):
                yield chunk.select(["_op", "_seq", "_ts", *self._aliases, "_ord"])

    def _typed(self, rows: str, op: str) -> str:
        values = "".join(f", {typed(column)} AS {column.alias}" for column in self.columns)
        return f"(SELECT {self._stored_op or op} AS _op, _seq, _ts{values}, _ord FROM {rows})"


def eras_with(
    connection: Connection, snapshot: Snapshot, name: str, columns: list[StoredColumn]
) -> list[Era]:
    """Lanes and pools carry a table's live columns, and an old cycle's are not today's."""
    table = snapshot.tables[name]
    then = (each._replace(name=each.alias, dropped=None if each in columns else 1) for each in table.columns)
    return Era.all(connection, table._replace(columns=tuple(then)), snapshot.files(name))


def _with_bag_updates_split(lane: Lane) -> Lane:
    """With no key to find the old row by, an update must be that row's delete and an insert."""
    if not lane.era.is_bag:
        return lane
    return replace(lane, old=f"(SELECT * REPLACE (_ord - (_op = 'update')::INTEGER AS _ord) FROM {lane.old})")

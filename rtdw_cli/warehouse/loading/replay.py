"""Trying the lines in `rejects` again. Those that now fit move to their tables, in one commit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.stream.arrays import Mask, whole
from rtdw_cli.stream.events import Batch, Event, Rows
from rtdw_cli.stream.reader import Reader, ReadOptions
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.changes import ChangeLog
from rtdw_cli.warehouse.loading import rejects
from rtdw_cli.warehouse.loading.load import Loader
from rtdw_cli.warehouse.records import REJECTS
from rtdw_cli.warehouse.snapshot import Snapshot

_LINES_AT_ONCE = 50_000


@dataclass
class Replayed:
    loaded: int = 0
    outdated: int = 0  # their keys have changed since, and the later change stands
    left: int = 0
    first_reason: str | None = None


def replay(folder: Path, table: str | None, options: ReadOptions) -> Replayed:
    """`table` limits the replay to that table's lines, and takes those that named none."""
    with (
        Warehouse.open(folder) as warehouse,
        locks.exclusive(warehouse.folder / "realtime"),  # two replays would load each line twice
        warehouse.snapshot() as snapshot,
        connect(warehouse.scratch / "replay", "200MB") as connection,
    ):
        if REJECTS not in snapshot.tables:
            return Replayed()
        run = _Replay(connection, snapshot, options)
        loader = Loader(warehouse, on_reject=lambda reject: None)
        for name in run.tables(table):
            for lines in run.lines(name):
                loader.load(run.events(name or table, lines), at_once=True)
        loader.finish()
        return run.outcome


class _Replay:
    def __init__(self, connection: Connection, snapshot: Snapshot, options: ReadOptions) -> None:
        self.outcome = Replayed()
        self._connection = connection
        self._snapshot = snapshot
        self._options = replace(options, plain=True)
        self._readers: dict[str, Reader] = {}
        stored = snapshot.tables[REJECTS]
        [era] = Era.all(connection, stored, snapshot.files(REJECTS))
        fields = ", ".join(f"{column.alias} AS {column.name}" for column in stored.columns)
        self._kept = f"(SELECT {fields}, _seq, _ord FROM {era.present()})"

    def tables(self, only: str | None) -> list[str | None]:
        found = self._connection.execute(f"SELECT DISTINCT table_name FROM {self._kept} ORDER BY ALL")
        return [name for (name,) in found.fetchall() if only is None or name in (only, None)]

    def lines(self, table: str | None) -> Iterator[pa.RecordBatch]:
        name = "NULL" if table is None else literal(table)
        with self._connection.cursor() as cursor:
            query = f"FROM {self._kept} WHERE table_name IS NOT DISTINCT FROM {name} ORDER BY _ord"
            yield from cursor.sql(query).to_arrow_reader(_LINES_AT_ONCE)

    def events(self, table: str | None, kept: pa.RecordBatch) -> Iterator[Event]:
        self.outcome.left += len(kept)
        kept = kept.filter(kept["replayable"])
        if table is None or not len(kept):
            return
        stored = self._snapshot.tables.get(table)
        options = replace(self._options, known=lambda _: stored.shape if stored else None)
        reader = self._readers.setdefault(table, Reader(options))
        for event in reader.read([b"\n".join([*kept["bytes"].to_pylist(), b""])], "rejects", table):
            if not isinstance(event, Batch):
                continue
            for line, reject in event.rejects.items():
                place = kept["place"][line - 1].as_py()
                self.outcome.first_reason = self.outcome.first_reason or f"{place}: {reject.reason}"
            for rows in event.rows:
                rows = replace(rows, table=table)  # the line's own _table lacks any prefix
                origins = kept.take(rows.lines - 1)
                current = rows.where(~self._outdated(rows, origins))
                self.outcome.loaded += len(current)
                self.outcome.outdated += len(rows) - len(current)
                self.outcome.left -= len(rows)
                removals = rejects.removals(whole(origins["id"]).cast(pa.string()), rows.lines)
                yield Batch([current, removals] if len(current) else [removals])

    def _outdated(self, rows: Rows, origins: pa.RecordBatch) -> Mask:
        """The rows whose keys have had a change since they were rejected."""
        outdated = np.zeros(len(rows), np.bool_)
        stored = self._snapshot.tables.get(rows.table)
        if not stored or not rows.shape.key or set(stored.shape.key) != set(rows.shape.key):
            return outdated
        keys = {column.alias: rows.values[column.name] for column in stored.key_columns}
        places = {"place": np.arange(len(rows)), "_seq": origins["_seq"], "_ord": origins["_ord"]}
        same_key = " AND ".join(
            f"CAST(replayed.{column.alias} AS {type_}) = CAST(later.{identifier(column.label)} AS {type_})"
            for column in stored.key_columns
            for type_ in [rows.shape.columns[column.name].type]
        )
        since = min(origins["_seq"].to_pylist()) - 1
        later = ChangeLog(self._connection, self._snapshot, rows.table, may_have_gaps=True).weighted(
            since, self._snapshot.seq
        )
        self._connection.register("replayed", pa.table(keys | places))
        found = self._connection.sql(f"""
            SELECT place FROM replayed SEMI JOIN {later} AS later
            ON {same_key} AND (later._seq, later._ord) > (replayed._seq, replayed._ord)
        """)
        outdated[found.to_arrow_table()["place"].to_numpy()] = True
        return outdated

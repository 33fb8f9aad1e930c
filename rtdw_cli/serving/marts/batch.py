"""The marts of a run, committed together, so that no reader joins one's new rows to another's old ones."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rtdw_cli.serving.marts.definition import Mart
from rtdw_cli.serving.marts.storing import Draft, publish
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import BASE, Table
from rtdw_cli.warehouse.snapshot import Snapshot


class _Waiting(NamedTuple):
    mart: Mart
    draft: Draft | None
    is_afresh: bool


class Batch:
    def __init__(self, warehouse: Warehouse, seq: int) -> None:
        self.committed: list[Mart] = []  # in the order of their builds
        self._warehouse = warehouse
        self._seq = seq
        self._waiting: dict[str, _Waiting] = {}  # by table, in lower case

    def add(self, mart: Mart, draft: Draft | None = None, is_afresh: bool = False) -> None:
        self._waiting[mart.definition.table.lower()] = _Waiting(mart, draft, is_afresh)

    def has_any(self, labels: Collection[str]) -> bool:
        return any(label in labels for label in self._waiting)

    @contextmanager
    def snapshot(self, labels: Collection[str]) -> Iterator[Snapshot]:
        """These tables, as they will be after the commit."""
        with self._warehouse.snapshot(lambda _, label: label.lower() in labels) as snapshot:
            for label, (_, draft, _) in self._waiting.items():
                if draft and label in labels:
                    snapshot = laid_over(snapshot, draft, self._seq)
            yield snapshot

    def commit(self) -> None:
        """It takes one `_seq`, or none if no row has changed."""
        catalog = self._warehouse.catalog
        with catalog.transaction():
            version = catalog.seq + 1
            for mart, draft, is_afresh in self._waiting.values():
                if draft and mart.built:
                    table = _succeeding(catalog.table(draft.table.name), draft, self._seq, version)
                    table = table._replace(id=catalog.save_table(table))
                    publish(self._warehouse, draft._replace(table=table))
                    rebuilt = version if is_afresh else mart.built.rebuilt
                    built = replace(mart.built, version=version, at=time.time(), rebuilt=rebuilt)
                    mart = replace(mart, built=built)
                mart.save(catalog)
                self.committed.append(mart)
            if any(each.draft for each in self._waiting.values()):
                catalog.advance(1)
        self._waiting.clear()


def laid_over(snapshot: Snapshot, draft: Draft, seq: int) -> Snapshot:
    """The snapshot as if a draft that was computed at `seq` had been committed next."""
    name, before = draft.table.name, snapshot.tables.get(draft.table.name)
    version = max(snapshot.seq, before.last_seq if before else 0) + 1
    table = _succeeding(before, draft, seq, version)
    segment = draft._replace(table=table).segment._replace(id=-1 - len(snapshot.paths))  # no stored one's
    kept = [] if segment.kind == BASE else snapshot.segments[name]
    return snapshot._replace(
        tables=snapshot.tables | {name: table},
        segments=snapshot.segments | {name: [*kept, segment]},
        paths=snapshot.paths | {segment.id: Path(str(draft.written.contents))},
    )


def _succeeding(before: Table | None, draft: Draft, seq: int, version: int) -> Table:
    before, now = before or Table(draft.table.name), time.time_ns() // 1000
    return draft.table._replace(
        id=before.id,
        last_seq=version,
        last_ts=now,
        horizon=version,
        horizon_ts=now,
        computed_at=seq,
        changes=before.changes + max(draft.written.segment.rows, 1),  # by which its readers see any change
    )

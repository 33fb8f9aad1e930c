"""Publishing every table at one `_seq`: a commit to each Delta table that needs one, then the manifest.

How far each table has come is in its own log, so a run that was killed leaves nothing to repair.
"""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from deltalake.exceptions import CommitFailedError, DeltaError

from rtdw_cli.errors import Failure, TryAgain, UsageError, without_secrets
from rtdw_cli.progress import Report
from rtdw_cli.serving.publishing.columns import fields_of
from rtdw_cli.serving.publishing.manifest import (
    COMMAND,
    HISTORY,
    Column,
    Entry,
    Manifest,
    Version,
    folder_of,
    lineage_of,
    read_manifest,
    write_manifest,
)
from rtdw_cli.serving.publishing.rows import Rows
from rtdw_cli.serving.publishing.store import Store, aws_keys
from rtdw_cli.serving.publishing.table import LOG, Published, Record, digest
from rtdw_cli.serving.publishing.updating import Update
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.snapshot import Snapshot

_DECORATION = re.compile(r"\x1b\[\d+m|<\?xml.*?<Message>|</Message>.*", re.DOTALL)
_MEMORY = "750MB"  # for each of two
_ELSEWHERE = "Nothing was published. Choose another folder or prefix, or move that away."


class Outcome(NamedTuple):
    seq: int
    tables: int
    rows_written: int


def is_published(table: Table) -> bool:
    return table.is_loaded and bool(table.live_columns)


@contextmanager
def explained(store: Store) -> Iterator[None]:
    """The complaints of deltalake and of the store, as ours."""
    try:
        yield
    except CommitFailedError:
        raise TryAgain(f"another writer has committed to a table in {store.address} meanwhile.") from None
    except (DeltaError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        remedy = "See that the bucket exists, and check AWS_ENDPOINT_URL, AWS_REGION and the keys."
        reason = " ".join(_DECORATION.sub("", str(error)).split())
        raise Failure(
            f"{store.address}: {without_secrets(reason, aws_keys())}",
            remedy if "://" in store.address else None,
        ) from None


class Destination:
    def __init__(self, warehouse: Warehouse, store: Store) -> None:
        if Path(store.address).is_relative_to(warehouse.folder.resolve()):
            raise UsageError(f"{store.address} is in the warehouse.", "Publish to a folder of its own.")
        self._warehouse = warehouse
        self._catalog = warehouse.catalog
        self._store = store

    def publish(self, keep_hours: int, report: Report) -> Outcome | None:
        """None if another run is publishing there: runs from cron should not pile up behind it."""
        lock = self._warehouse.folder / f"publish-{digest([self._store.address])}.lock"
        lock.touch(0o600)
        with locks.exclusive(lock, wait=False) as alone, explained(self._store):
            if not alone:
                return None
            with self._warehouse.snapshot() as snapshot:
                return self._publish(snapshot, keep_hours, report)

    def _publish(self, snapshot: Snapshot, keep_hours: int, report: Report) -> Outcome:
        before = self._manifest()
        tables = list(filter(is_published, snapshot.tables.values()))
        targets = {
            (table.name, is_history): self._claim(folder_of(table.label, is_history))
            for table in tables
            for is_history in (False, True)
        }
        if before is None:  # this claims the place, and shows that it can be written
            write_manifest(self._store, Manifest(self._catalog.id, 0, self._catalog.stamp(0), {}))
        if Cursor.read(self._catalog, COMMAND, self._store.address).seq is None:
            self._move_cursor(0)  # from its first file on, the catalog must know of this copy
        versions: dict[tuple[str, bool], Version] = {}
        floors, written = {}, 0
        for update, record in self._updates(snapshot, tables, targets, before, report):
            rows, target = update.rows, update.published
            versions[rows.table.name, rows.is_history] = _version(rows, target, record)
            floors[target], written = record.floor, written + update.rows_written
        entries = {
            each.label: Entry(versions[each.name, False], versions[each.name, True], lineage_of(each))
            for each in tables
        }
        manifest = Manifest(self._catalog.id, snapshot.seq, self._catalog.stamp(snapshot.seq), entries)
        if manifest != before:
            write_manifest(self._store, manifest)
        for target, floor in floors.items():
            target.vacuum(keep_hours)
            if floor:
                target.forget(floor)
        self._retire({target.folder for target in floors}, manifest, keep_hours)
        self._move_cursor(snapshot.seq)
        return Outcome(snapshot.seq, len(tables), written)

    def _updates(
        self,
        snapshot: Snapshot,
        tables: list[Table],
        targets: dict[tuple[str, bool], Published],
        before: Manifest | None,
        report: Report,
    ) -> Iterator[tuple[Update, Record]]:
        """A table's present and history go side by side, since a few small files use only one core."""
        scratch = self._warehouse.scratch

        def prepare(connection: Connection, name: str, is_history: bool) -> Update:
            rows, target = Rows(connection, snapshot, name, is_history), targets[name, is_history]
            return Update(self._catalog, rows, target, snapshot.seq, self._level_at(before, target), scratch)

        with (
            connect(scratch / "spill", _MEMORY) as for_present,
            connect(scratch / "history-spill", _MEMORY) as for_history,
            TemporaryDirectory(dir=scratch) as ends,
            ThreadPoolExecutor(1) as helper,
        ):
            for done, table in enumerate(tables):
                report(table.label, done, len(tables))
                present, history = (
                    prepare(for_present, table.name, False),
                    prepare(for_history, table.name, True),
                )
                if history.is_behind:
                    history.rows.share_ends(present.rows, Path(ends))
                later = helper.submit(history.run)
                yield from [(present, present.run()), (history, later.result())]

    def _manifest(self) -> Manifest | None:
        address = self._store.address
        if LOG in self._store.names("") or LOG in self._store.names(HISTORY):
            raise Failure(f"{address}, or {HISTORY} in it, is itself a Delta table.", _ELSEWHERE)
        manifest = read_manifest(self._store)
        if manifest and manifest.warehouse != self._catalog.id:
            raise Failure(f"{address} has the tables of another warehouse.", _ELSEWHERE)
        return manifest

    def _claim(self, folder: str) -> Published:
        target = Published(self._store, folder, self._catalog.id)
        if not (target.is_free or target.is_ours):
            raise Failure(f"{self._store.address}/{folder} was not made by this warehouse.", _ELSEWHERE)
        return target

    def _level_at(self, manifest: Manifest | None, target: Published) -> int:
        if manifest is None or self._catalog.stamp(manifest.seq) != manifest.stamp:
            return 0
        listed = {
            (each.path, each.version)
            for entry in manifest.tables.values()
            for each in (entry.present, entry.history)
        }
        return manifest.seq if (target.folder, target.version) in listed else 0

    def _retire(self, current: set[str], manifest: Manifest, keep_hours: int) -> None:
        """Empty our tables that the warehouse no longer has, and remove them once their files have gone."""
        found = {*self._store.names(""), *(f"{HISTORY}/{name}" for name in self._store.names(HISTORY))}
        for folder in sorted(found - current - {HISTORY}):
            target = None
            with suppress(DeltaError, PermissionError):  # someone else's, which we need not be able to read
                target = Published(self._store, folder, self._catalog.id)
            if target and target.is_ours and (record := target.record()):
                if record.table_id:
                    target.commit(Record(manifest.seq, manifest.stamp, fields=record.fields), [], None)
                target.vacuum(keep_hours)
                target.remove_if_bare()

    def _move_cursor(self, seq: int) -> None:
        with self._catalog.transaction():
            cursor = Cursor.read(self._catalog, COMMAND, self._store.address)
            cursor.move(self._catalog, seq, {"target": f"Delta tables in {self._store.address}"})


def _version(rows: Rows, target: Published, record: Record) -> Version:
    held = {field.name: field.delta_type for field in record.fields}
    fields = fields_of(rows.table, rows.is_history, ())
    return Version(
        target.folder, target.version, [Column(each.name, each.type, held[each.name]) for each in fields]
    )

"""Publishing every table at one `_seq`: a commit to each Delta table that needs one, then the manifest.

How far each table has come is in its own log, so a run that was killed leaves nothing to repair.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from deltalake.exceptions import CommitFailedError, DeltaError

from rtdw_cli import __version__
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
from rtdw_cli.serving.publishing.running import run_updates
from rtdw_cli.serving.publishing.store import Store, aws_keys
from rtdw_cli.serving.publishing.table import LOG, Published, Record, digest
from rtdw_cli.serving.publishing.updating import Update
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.snapshot import Snapshot

_DECORATION = re.compile(r"\x1b\[\d+m|<\?xml.*?<Message>|</Message>.*", re.DOTALL)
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
        versions, updates = self._plan(tables, before, snapshot.seq)
        if before is None:  # this claims the place, and shows that it can be written
            write_manifest(self._store, Manifest(self._catalog.id, 0, self._catalog.stamp(0), {}))
        if Cursor.read(self._catalog, COMMAND, self._store.address).seq is None:
            self._move_cursor(0)  # from its first file on, the catalog must know of this copy
        run_updates(updates, snapshot, self._store, self._warehouse.scratch, report)
        versions |= {(each.table.name, each.is_history): _version(each) for each in updates}
        entries = {
            each.label: Entry(versions[each.name, False], versions[each.name, True], lineage_of(each))
            for each in tables
        }
        manifest = Manifest(self._catalog.id, snapshot.seq, self._catalog.stamp(snapshot.seq), entries)
        if manifest != before:
            write_manifest(self._store, manifest)
        for update in updates:
            update.published.vacuum(keep_hours)
            if update.record.floor:
                update.published.forget(update.record.floor)
        self._retire({version.path for version in versions.values()}, manifest, keep_hours)
        self._move_cursor(snapshot.seq)
        return Outcome(snapshot.seq, len(tables), sum(update.rows_written for update in updates))

    def _plan(
        self, tables: list[Table], before: Manifest | None, seq: int
    ) -> tuple[dict[tuple[str, bool], Version], list[Update]]:
        """The versions that stand, by table and whether they are its history; and the others' updates."""
        listed, listed_at = {}, 0
        if before and self._catalog.stamp(before.seq) == before.stamp:
            pairs = ((entry.present, entry.history) for entry in before.tables.values())
            listed, listed_at = {each.path: each for pair in pairs for each in pair}, before.seq
        standing, updates = {}, []
        for table, is_history in product(tables, (True, False)):
            target = Published(self._store, folder_of(table.label, is_history), self._catalog.id)
            version = listed.get(target.folder)
            if version and target.is_in_state(version.state, _source(table)):
                standing[table.name, is_history] = version
            elif target.is_free or target.is_ours:
                level_at = listed_at if version and version.version == target.version else 0
                updates.append(Update(self._catalog, table, is_history, target, seq, level_at))
            else:
                place = f"{self._store.address}/{target.folder}"
                raise Failure(f"{place} was not made by this warehouse.", _ELSEWHERE)
        return standing, updates

    def _manifest(self) -> Manifest | None:
        address = self._store.address
        if LOG in self._store.names("") or LOG in self._store.names(HISTORY):
            raise Failure(f"{address}, or {HISTORY} in it, is itself a Delta table.", _ELSEWHERE)
        manifest = read_manifest(self._store)
        if manifest and manifest.warehouse != self._catalog.id:
            raise Failure(f"{address} has the tables of another warehouse.", _ELSEWHERE)
        return manifest

    def _retire(self, current: set[str], manifest: Manifest, keep_hours: int) -> None:
        """Empty our tables that the warehouse no longer has, and remove them once their files have gone."""
        found = {*self._store.names(""), *(f"{HISTORY}/{name}" for name in self._store.names(HISTORY))}
        for folder in sorted(found - current - {HISTORY}):
            target = None
            with suppress(DeltaError, PermissionError):  # someone else's, which we need not be able to read
                opened = Published(self._store, folder, self._catalog.id)
                target = opened if opened.is_ours else None
            if target and (record := target.record()):
                if record.table_id:
                    target.commit(Record(manifest.seq, manifest.stamp, fields=record.fields), [], None)
                    target.sync()
                target.vacuum(keep_hours)
                target.remove_if_bare()

    def _move_cursor(self, seq: int) -> None:
        with self._catalog.transaction():
            cursor = Cursor.read(self._catalog, COMMAND, self._store.address)
            cursor.move(self._catalog, seq, {"target": f"Delta tables in {self._store.address}"})


def _version(update: Update) -> Version:
    table, target = update.table, update.published
    held = {field.name: field.delta_type for field in update.record.fields}
    columns = [
        Column(each.name, each.type, held[each.name]) for each in fields_of(table, update.is_history, ())
    ]
    # A run may be killed before it has removed what was erased, so the next must always look.
    state = "" if update.record.floor else target.state(_source(table))
    return Version(target.folder, target.version, columns, state)


def _source(table: Table) -> str:
    """All that the catalog says of a table, less what a sweep changes."""
    return repr((__version__, table._replace(swept_seq=0)))

"""Backups: a second warehouse folder, brought up to one `_seq` of the first.

Data files never change, so only new ones are copied. The catalog is replaced last, in one transaction, so
the copy is a whole warehouse at every moment.
"""

import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.durable import batches, sync, sync_all
from rtdw_cli.errors import Failure, TryAgain, UsageError
from rtdw_cli.faults import fault_point
from rtdw_cli.progress import Report, unreported
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.catalog import FILE, Catalog
from rtdw_cli.warehouse.folder import CHECK, PARTITIONS, Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.integrity import fault_in
from rtdw_cli.warehouse.records import BACKUP, HELD, Segment


class BackedUp(NamedTuple):
    seq: int
    files: int
    bytes: int


def is_backup(catalog: Catalog) -> bool:
    """Whether a backup was made to this folder. It may have been put to use since."""
    return _own_record(catalog) is not None


def is_unused_backup(catalog: Catalog) -> bool:
    record = _own_record(catalog)
    return bool(record and record["seq"] == catalog.seq)


def backups_of(catalog: Catalog) -> dict[Path, int]:
    """Their `_seq` by their folders, the latest first."""
    found = {Path(name): record["seq"] for name, record in catalog.entries(BACKUP).items()}
    found.pop(catalog.folder.resolve(), None)
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


def record_backup(catalog: Catalog, folder: Path, seq: int) -> None:
    catalog.put_entry(BACKUP, str(folder.resolve()), {"seq": seq, "at": time.time()})


def back_up(warehouse: Warehouse, folder: Path, report: Report = unreported) -> BackedUp:
    """From a backup, it is a restore: the copy is then no backup, but the warehouse."""
    folder, is_restore = folder.resolve(), is_unused_backup(warehouse.catalog)
    _check_place(warehouse.folder.resolve(), folder)
    with Warehouse.open(folder, create=True) as copy:
        # With this lock, nothing takes the new files for strays before the catalog names them.
        with locks.exclusive(folder / "pins", wait=False) as alone:
            if not alone:
                raise TryAgain(f"another backup is being written to {folder}.")
            _check_ancestry(warehouse.catalog, copy.catalog)
            done = _bring_up(copy, warehouse, is_restore, report)
        copy.collect_garbage()
    if warehouse.catalog.is_writable and not is_restore:
        record_backup(warehouse.catalog, folder, done.seq)
    return done


def _own_record(catalog: Catalog) -> dict[str, float] | None:
    record: dict[str, float] | None = catalog.entry(BACKUP, str(catalog.folder.resolve()))
    return record


def _check_place(original: Path, folder: Path) -> None:
    if folder.is_relative_to(original):
        raise UsageError(f"{folder} is in the warehouse itself.", "Name a folder on another disk.")
    ours = {*PARTITIONS, "pins", "scratch", "lost+found"}
    if folder.is_file():
        raise UsageError(f"{folder} is a file.", "Name a new folder, or an earlier backup.")
    if folder.exists() and not Catalog.exists(folder) and {path.name for path in folder.iterdir()} - ours:
        raise Failure(f"{folder} has other files in it.", "Name a new folder, or an earlier backup.")


def _check_ancestry(original: Catalog, copy: Catalog) -> None:
    """Only the warehouse's own past may be overwritten."""
    if not copy.seq or original.stamp(copy.seq) == copy.stamp(copy.seq):
        return
    what = "has commits that this warehouse lacks" if copy.id == original.id else "is another warehouse"
    remedy = "To restore, move it away first." if is_unused_backup(original) else "Back up to a new folder."
    raise Failure(f"{copy.folder} {what}, so it is left as it is.", remedy)


def _bring_up(copy: Warehouse, warehouse: Warehouse, is_restore: bool, report: Report) -> BackedUp:
    Catalog.create(copy.scratch / FILE)
    with locks.pinned(warehouse.folder / "pins"), closing(Catalog(copy.scratch)) as draft:
        warehouse.catalog.copy_to(draft)
        if faults := draft.faults():
            raise _not_copied(f"{FILE} is damaged ({faults[0]})")
        new = [each for each in draft.all_segments() if each.file and not _has(copy, each)]
        _copy_files(warehouse, copy, new, report)
        _prepare_for_restore(draft)
        if is_restore:
            draft.drop_entry(BACKUP, str(copy.folder))
        else:
            record_backup(draft, copy.folder, draft.seq)
        draft.copy_to(copy.catalog)
        return BackedUp(draft.seq, len(new), sum(segment.size for segment in new))


def _has(copy: Warehouse, segment: Segment) -> bool:
    path = copy.folder / str(segment.file)
    return path.exists() and path.stat().st_size == segment.size


def _copy_files(warehouse: Warehouse, copy: Warehouse, segments: list[Segment], report: Report) -> None:
    done, total = 0, sum(segment.size for segment in segments)
    for batch in batches(segments, lambda segment: segment.size):
        drafts = {}
        for segment in batch:
            report(str(segment.file), done, total)
            drafts[_draft_of(warehouse, copy, segment)] = str(segment.file)
            done += segment.size
        sync_all(drafts)
        for draft, file in drafts.items():
            copy.move_in(draft, file)
    for partition in PARTITIONS:
        sync(copy.folder / partition)


def _draft_of(warehouse: Warehouse, copy: Warehouse, segment: Segment) -> Path:
    original, draft = warehouse.folder / str(segment.file), copy.new_file()
    if original.exists():
        fault_point("write", draft)
        shutil.copyfile(original, draft)
    if fault := fault_in(draft, segment):  # a sound backup must never give way to a damaged one
        raise _not_copied(f"{original} {fault}")
    return draft


def _prepare_for_restore(catalog: Catalog) -> None:
    """By the time that anything runs on the copy, the original's followers will have moved on."""
    with catalog.transaction():
        for cursor in Cursor.all(catalog):
            cursor.mark_restored(catalog)
        for source in catalog.entries(HELD):
            catalog.drop_entry(HELD, source)


def _not_copied(why: str) -> Failure:
    return Failure(f"{why}, so the backup is left as it was.", CHECK)

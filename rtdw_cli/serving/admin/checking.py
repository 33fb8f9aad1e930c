"""Checking a warehouse: the catalog against every file, and the way back from whatever is damaged."""

import shlex
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.incremental.aggregates.definition import all_aggregates
from rtdw_cli.progress import Report, unreported
from rtdw_cli.serving.admin.backup import backups_of, is_unused_backup
from rtdw_cli.serving.admin.lines import LINE_TABLES
from rtdw_cli.serving.marts.definition import all_marts
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.catalog import FILE, Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.integrity import CHANGED, fault_in
from rtdw_cli.warehouse.records import CLOSED, Segment, Table

_READERS = 4


class Damage(NamedTuple):
    what: str
    way_back: str


class Checked(NamedTuple):
    seq: int
    segments: int
    bytes: int
    damage: list[Damage]


def check_warehouse(warehouse: Warehouse, report: Report = unreported) -> Checked:
    catalog = warehouse.catalog
    with locks.pinned(warehouse.folder / "pins"):
        with catalog.transaction(writing=False):
            if faults := catalog.faults():
                return Checked(0, 0, 0, [Damage(f"{FILE}: {faults[0]}.", _restore(None))])
            seq, segments = catalog.seq, catalog.all_segments()
            tables = {table.id: table for table in catalog.tables()}
            faulty = [
                (each, f"segment {each.id} in {FILE} {CHANGED}")
                for each in segments
                if not each.file and zlib.crc32(catalog.blob(each)) != each.checksum
            ]
        faulty += _faulty_files(warehouse.folder, [each for each in segments if each.file], report)
    damage = [_describe(catalog, tables[segment.table_id], segment, fault) for segment, fault in faulty]
    return Checked(seq, len(segments), sum(segment.size for segment in segments), damage)


def _faulty_files(folder: Path, segments: list[Segment], report: Report) -> Iterator[tuple[Segment, str]]:
    done, total = 0, sum(segment.size for segment in segments)
    with ThreadPoolExecutor(_READERS) as readers:
        faults = readers.map(lambda segment: fault_in(folder / str(segment.file), segment), segments)
        for segment, fault in zip(segments, faults, strict=True):
            report(str(segment.file), done := done + segment.size, total)
            if fault:
                yield segment, f"{segment.file} {fault}"


def _describe(catalog: Catalog, table: Table, segment: Segment, fault: str) -> Damage:
    held = "old versions" if segment.kind == CLOSED else "rows"
    span = f"_seq {segment.first_seq} to {segment.last_seq}"
    what = f"{fault}. It has {segment.rows:,} {held} of {table.label}, from {span}."
    return Damage(what, _way_back(catalog, table, segment))


def _way_back(catalog: Catalog, table: Table, segment: Segment) -> str:
    if is_unused_backup(catalog):
        remove = "Remove that file, and back" if segment.file else "Back"
        return f"This is a backup. {remove} up to this folder again."
    backups = backups_of(catalog)
    for backup in backups if segment.file else ():
        if not fault_in(spare := backup / str(segment.file), segment):
            copying = shlex.join(["cp", str(spare), str(catalog.folder / str(segment.file))])
            return f"A backup has it whole, so nothing is lost: {copying}"
    restoring = _restore(next(filter(Catalog.exists, backups), None))
    if not table.is_derived or table.name in LINE_TABLES:
        dropping = shlex.join(["rtdw-admin", "drop-table", table.label])
        return f"{restoring}\nOr give up this table: {dropping}; {_refill(table)}."
    name, loss = _definition_of(catalog, table)
    anew = f"{table.owner} drop {name}; then add it again"
    return (
        f"{restoring}\nOr give up {loss}: {anew}." if loss else f"It is computed, so nothing is lost: {anew}."
    )


def _refill(table: Table) -> str:
    if table.name in LINE_TABLES:
        return "its lines are lost"
    if table.owner:
        return "then rtdw-capture --resync brings back its rows, but not its history"
    return "then load it again, or capture its files with --resync"


def _definition_of(catalog: Catalog, table: Table) -> tuple[str, str | None]:
    """The aggregate or mart that a table belongs to, and what computing that anew would not bring back."""
    for aggregate in all_aggregates(catalog):
        if table.name in aggregate.tables:
            inputs = filter(None, (catalog.table(each.name) for each in aggregate.inputs.values()))
            return aggregate.name, "what expired rows added" if any(
                each.expiries for each in inputs
            ) else None
    for mart in all_marts(catalog).values():
        if mart.definition.table == table.name:
            return mart.name, "the keys that its model has issued" if mart.definition.model else None
    return table.label, None


def _restore(backup: Path | None) -> str:
    origin = shlex.quote(str(backup or "BACKUP"))
    return f"Restore a backup to a new folder, and resync its sources: rtdw-admin backup -w {origin} NEW"

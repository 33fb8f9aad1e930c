"""Unfinished transactions that are kept from one run to the next, so that a large snapshot can resume.

A hold is a `Pending` on disk: second names for its files, and a catalog entry that lists them. No table
has them, so no reader can see them. The source's next commit drops the entry, whether it resumed or not.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from rtdw_cli.durable import link, sync
from rtdw_cli.errors import TryAgain
from rtdw_cli.stream.events import Hold, Resume
from rtdw_cli.stream.shape import Shape
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.loading.pending import Part, Pending, PendingTable, Replacement
from rtdw_cli.warehouse.records import HELD


class _Part(msgspec.Struct, tag="part"):
    shape: Shape
    has_unchanged: bool
    rows: int
    deletes: int
    file: str | None


class _Replacement(msgspec.Struct, tag="replacement"):
    ord: int
    ts: int
    is_open: bool
    parts: list[_Part]


class _Table(msgspec.Struct):
    steps: list[_Part | _Replacement]
    source: str | None
    first_ts: int | None
    last_ts: int | None
    disordered: bool


class _Entry(msgspec.Struct):
    line: Hold
    files: list[str]
    tables: dict[str, _Table]
    first_ord: int | None
    next_ord: int
    kept_at: float | None = None


class Unfinished(NamedTuple):
    """What a source's hold has."""

    shapes: dict[str, Shape]  # by table
    rows: int
    kept_at: float | None  # in Unix seconds


def unfinished(catalog: Catalog, source: str) -> Unfinished | None:
    if not (entry := _stored(catalog, source)):
        return None
    parts = [
        (name, part)
        for name, table in entry.tables.items()
        for step in table.steps
        for part in ([step] if isinstance(step, _Part) else step.parts)
    ]
    shapes = {name: part.shape for name, part in parts}
    return Unfinished(shapes, sum(part.rows for _, part in parts), entry.kept_at)


def keep(warehouse: Warehouse, line: Hold, pending: Pending, check: Callable[[], None]) -> None:
    """Store one transaction's changes so far. `check` runs in the catalog's transaction, and may refuse."""
    pending.finish_parts()
    paths = [part.path for table in pending.tables.values() for part in table.parts if part.path]
    new = [path for path in paths if not (warehouse.folder / _held_name(path)).exists()]
    for path in new:
        sync(path)
    tables = {name: _describe(table) for name, table in pending.tables.items()}
    files = list(map(_held_name, paths))
    entry = _Entry(line, files, tables, pending.first_ord, pending.next_ord, time.time())
    with warehouse.catalog.transaction():
        check()
        for path in new:
            link(path, warehouse.folder / _held_name(path))
        sync(warehouse.folder / "realtime")
        warehouse.catalog.put_entry(HELD, line.source, msgspec.to_builtins(entry))


def restore(warehouse: Warehouse, line: Resume) -> Pending:
    """The changes that a hold kept, ready for the rest of their transaction."""
    entry = _stored(warehouse.catalog, line.source)
    if entry is None or entry.line.id != line.id:
        raise TryAgain(
            f"this stream resumes a snapshot of {line.source} from a point that the warehouse is not at.",
            "Another loader may have moved it on. Run capture and load again, with the same -w.",
        )
    if entry.line.via != line.via:
        raise _start_over(warehouse, line, "with other rules, or other options of rtdw-load")
    pending = Pending(warehouse.new_file)
    try:
        pending.tables = {name: _revive(warehouse, table) for name, table in entry.tables.items()}
    except FileNotFoundError:
        raise _start_over(warehouse, line, "in a file that is now missing") from None
    pending.first_ord, pending.next_ord, pending.is_resumed = entry.first_ord, entry.next_ord, True
    return pending


def _stored(catalog: Catalog, source: str) -> _Entry | None:
    stored = catalog.entry(HELD, source)
    return msgspec.convert(stored, _Entry) if stored else None


def _start_over(warehouse: Warehouse, line: Resume, how: str) -> TryAgain:
    warehouse.catalog.drop_entry(HELD, line.source)
    warehouse.collect_garbage()
    return TryAgain(
        f"the unfinished snapshot of {line.source} was begun {how}, so it is discarded.",
        "Run the same line again, to take it from the start.",
    )


def _held_name(path: Path) -> str:
    return f"realtime/0-{HELD}-{path.name}"


def _describe(table: PendingTable) -> _Table:
    def part(each: Part) -> _Part:
        file = each.path.name if each.path else None
        return _Part(each.shape, each.has_unchanged, each.rows, each.deletes, file)

    steps = [
        part(step)
        if isinstance(step, Part)
        else _Replacement(step.ord, step.ts, step.is_open, list(map(part, step.parts)))
        for step in table.steps
    ]
    return _Table(steps, table.source, table.first_ts, table.last_ts, table.disordered)


def _revive(warehouse: Warehouse, table: _Table) -> PendingTable:
    def part(each: _Part) -> Part:
        revived = Part(each.shape, each.has_unchanged)
        if each.file:
            revived.path = warehouse.scratch / each.file
            revived.path.unlink(missing_ok=True)
            link(warehouse.folder / _held_name(revived.path), revived.path)
            revived.rows, revived.deletes, revived.is_finished = each.rows, each.deletes, True
        return revived

    # With no `tx`, a replacement also takes in the source's changes between the runs.
    steps = [
        part(step)
        if isinstance(step, _Part)
        else Replacement(0, step.ord, step.ts, None, list(map(part, step.parts)), step.is_open, True)
        for step in table.steps
    ]
    return PendingTable(steps, table.source, table.first_ts, table.last_ts, table.disordered)

"""Drafting a cycle: its files, and the manifest that describes them."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from rtdw_cli.durable import write
from rtdw_cli.errors import Failure
from rtdw_cli.serving.stage.extracts import Extract, Extractor
from rtdw_cli.serving.stage.flat_file import Contents, FlatFile, Label
from rtdw_cli.serving.stage.ledger import Cycle, StagedFile
from rtdw_cli.serving.stage.outbox import Outbox, manifest_name
from rtdw_cli.serving.stage.settings import Settings
from rtdw_cli.serving.stage.small_tables import Ready, ready_tables
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.warehouse import past
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.query import explain
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import mentioned_in, named_in

# DuckDB spills, but it holds 2,048 rows at a time however large they are. So wide rows may need a second try.
MEMORY = "250MB"
_WRITING_MEMORY = "100MB"  # every change comes in order from a connection with its own budget
_MORE_MEMORY = (MEMORY, "350MB", "700MB", "2GB", "16GB")  # for one thread, which needs about half as much
_WRITERS = 2  # of small files at once


def draft(warehouse: Warehouse, outbox: Outbox, settings: Settings, cycle: Cycle) -> int:
    """Write the drafts, note their checksums in the cycle, and return how many rows they hold."""
    first = _WRITING_MEMORY if _only_writes(settings) else MEMORY
    # Two writers would buffer and spill to keep order; reading and the checksum use another core.
    usual = 1 if _only_writes(settings) and settings.format != "fixed" else 2
    for memory, threads in [(first, usual), *((more, 1) for more in _MORE_MEMORY)]:
        outbox.start_drafts()
        try:
            written = _write_files(warehouse, outbox, settings, cycle, memory, threads)
            break
        except duckdb.Error as error:
            if not isinstance(error, duckdb.OutOfMemoryException) or memory == _MORE_MEMORY[-1]:
                raise explain(warehouse, error) from error
    described = []
    for file, contents in zip(cycle.files, written, strict=True):
        file.sha256 = contents.sha256
        described.append(
            {"name": file.name, "table": file.table, "first_seq": file.after + 1, **contents._asdict()}
        )
    rows = sum(contents.rows for contents in written)
    manifest = {
        "cycle": cycle.number,
        "created": f"{cycle.created:%Y-%m-%dT%H:%M:%SZ}",
        "warehouse": warehouse.catalog.id,
        "mode": settings.mode,
        "format": settings.format,
        "encoding": settings.layout.encoding,
        "first_seq": cycle.after + 1,
        "last_seq": cycle.upto,
        "rows": rows,
        "files": described,
    }
    write(outbox.draft(manifest_name(cycle.number)), json.dumps(manifest, indent=2).encode() + b"\n")
    return rows


def _check_range(
    warehouse: Warehouse, snapshot: Snapshot, settings: Settings, file: StagedFile, name: str | None
) -> None:
    """Refuse a file of changes that would leave its consumer's copy wrong."""
    if settings.mode == "full" or (settings.mode == "net" and not file.after):
        return
    tables = [snapshot.tables[name]] if name else []
    if settings.query:
        from rtdw_cli.incremental.aggregates.reading import tables_behind

        tables = [table for table in snapshot.tables.values() if named_in(settings.query, table.label)]
        tables += filter(None, map(warehouse.catalog.table, tables_behind(warehouse, settings.query)))
    # A cycle that is issued again is meant to lack what has been erased since.
    check = past.check_horizon if file.sha256 else past.check_log
    for table in tables:
        check(table, file.after, "Stage one cycle with --mode full, and go on from there.")


def _only_writes(settings: Settings) -> bool:
    return settings.mode == "changes" and not settings.query


def _write_files(
    warehouse: Warehouse, outbox: Outbox, settings: Settings, cycle: Cycle, memory: str, threads: int
) -> list[Contents]:
    labels = {file.table for file in cycle.files}
    wanted = mentioned_in(settings.query) if settings.query else lambda name, label: label in labels
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(dir=warehouse.temporary)))
        connection = stack.enter_context(connect(scratch / "spill", memory, settings.tz))
        connection.execute(f"SET threads = {threads}")
        snapshot = stack.enter_context(warehouse.snapshot(wanted))
        now = int(cycle.created.timestamp()) * 1_000_000
        extractor = Extractor(warehouse, connection, snapshot, cycle.upto, now, scratch, stack)
        names = {table.label: name for name, table in snapshot.tables.items()}
        for file in cycle.files:
            _check_range(warehouse, snapshot, settings, file, names.get(file.table))
            if not settings.query and file.table not in names:
                raise Failure(f"cycle {cycle.number} has the table {file.table}, which is gone.")

        def write_file(file: StagedFile, extract: Extract, writer: Connection) -> Contents:
            label = Label(file.table, cycle.number, cycle.created, file.after + 1, cycle.upto)
            return FlatFile(writer, settings, extract, label).write(outbox.draft(file.name))

        if settings.query:
            [file] = cycle.files
            return [write_file(file, extractor.query(settings.query, settings.mode, file.after), connection)]
        files = {names[file.table]: file for file in cycle.files}
        written: dict[str, Contents] = {}
        if len(files) > 1:
            writers = stack.enter_context(connect(scratch / "small", memory, settings.tz))
            writers.execute("SET threads = 1")  # each file has one of ours

            def write_ready(ready: Ready) -> None:
                with writers.cursor() as writer:
                    written[ready.name] = write_file(files[ready.name], ready.extract(writer), writer)

            afters = {name: file.after for name, file in files.items()}
            _on_threads(write_ready, ready_tables(extractor, settings.mode, afters))
        return [
            written.get(name)
            or write_file(file, extractor.table(name, settings.mode, file.after), connection)
            for name, file in files.items()
        ]


def _on_threads(work: Callable[[Ready], None], groups: Iterator[list[Ready]]) -> None:
    """Each group is worked through while the next is made."""
    threads = ThreadPoolExecutor(_WRITERS)
    try:
        under_way: Iterable[None] = ()
        for group in chain(groups, [[]]):
            list(under_way)
            under_way = threads.map(work, group)
    finally:
        threads.shutdown(cancel_futures=True)

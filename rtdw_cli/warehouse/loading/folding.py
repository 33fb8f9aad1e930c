"""Folding small real-time segments together, so that many tiny commits read as fast as one."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse, Written
from rtdw_cli.warehouse.loading import parquet
from rtdw_cli.warehouse.loading.log_rows import rising_span
from rtdw_cli.warehouse.records import REALTIME, Segment, Table, read_layout
from rtdw_cli.warehouse.spans import log_bounds
from rtdw_cli.warehouse.tiers import crowded

_FAN_IN = 16
_SMALL_ROWS = _FAN_IN**3 * 4
_SMALL_BYTES = 1 << 20


class Folder:
    """Folds beside the loader, on a thread of its own, so that no commit waits for it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1)
        self._work: Future[None] | None = None
        self._commits: dict[str, int] = {}

    def committed(self, tables: list[Table]) -> None:
        for table in tables:
            self._commits[table.name] = self._commits.get(table.name, 0) + 1
        if self._work is None or self._work.done():
            self._start([name for name, count in self._commits.items() if count >= _FAN_IN])

    def finish(self) -> None:
        self._start(list(self._commits))
        self._start([])

    def _start(self, names: list[str]) -> None:
        if self._work is not None:
            self._work.result()
        for name in names:
            del self._commits[name]
        self._work = self._thread.submit(self._fold, names) if names else None

    def _fold(self, names: list[str]) -> None:
        with Warehouse(self._folder) as warehouse:
            if any([fold(warehouse, name) for name in names]):  # noqa: C419 (every table, not just up to the first)
                warehouse.collect_garbage()


def fold(warehouse: Warehouse, name: str) -> bool:
    """Fold one table as far as it goes, and tell whether any file was replaced."""
    catalog, replaced_files = warehouse.catalog, False
    while True:
        with locks.pinned(warehouse.folder / "pins"):
            with catalog.transaction(writing=False):
                table = catalog.table(name)
                inputs = _choose(catalog.segments(table.id)) if table else []
                sources = [
                    warehouse.folder / each.file if each.file else pa.BufferReader(warehouse.blob(each))
                    for each in inputs
                ]
            if not table or not inputs:
                return replaced_files
            warehouse.verify(inputs)
            try:
                rows = pa.concat_tables(map(_read, inputs, sources), promote_options="permissive")
            except OSError as error:
                if error.errno:
                    raise
                return replaced_files  # sound, but in an encoding that Arrow refuses; a sweep takes it
        layout = read_layout(inputs[0].layout)
        key = [layout[id_][0] for id_ in table.keys[inputs[0].era]]
        segment = inputs[0]._replace(
            rows=len(rows),
            deletes=sum(each.deletes for each in inputs),
            last_seq=max(each.last_seq for each in inputs),
            seq_shift=0,
            ord_shift=0,
            bounds=log_bounds(rising_span(rows, key), len(rows)),
            file=None,
        )
        sealed = warehouse.seal(Written(segment, parquet.to_bytes(rows, key)))
        with catalog.transaction():
            if catalog.has_segments(inputs):  # else a sweep or another loader came first
                catalog.remove_segments(inputs)
                warehouse.publish([sealed])
                replaced_files |= any(each.file for each in inputs)


def _choose(segments: list[Segment]) -> list[Segment]:
    alike: dict[tuple[int, str], list[Segment]] = {}
    for segment in segments:
        if segment.kind == REALTIME and segment.rows < _SMALL_ROWS and segment.size < _SMALL_BYTES:
            alike.setdefault((segment.era, segment.layout), []).append(segment)
    return next((tier[: 2 * _FAN_IN] for group in alike.values() for tier in crowded(group, _FAN_IN)), [])


def _read(segment: Segment, source: Path | pa.BufferReader) -> pa.Table:
    with pq.ParquetFile(source) as file:
        rows = file.read(use_threads=False)
    for name, shift in (("_seq", segment.seq_shift), ("_ord", segment.ord_shift)):
        rows = rows.set_column(rows.column_names.index(name), name, pc.add(rows[name], shift))
    return rows

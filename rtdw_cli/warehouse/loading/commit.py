"""One atomic commit: pending changes become segments, and the catalog names them all or none."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rtdw_cli.durable import write
from rtdw_cli.errors import Failure
from rtdw_cli.stream.events import Reject
from rtdw_cli.stream.shape import Shape
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse, Written
from rtdw_cli.warehouse.loading import evolution, rejects
from rtdw_cli.warehouse.loading.pending import Part, Pending, PendingTable, Replacement
from rtdw_cli.warehouse.records import DROPPED, REALTIME, REJECTS, Segment, StoredColumn, Table, write_layout
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.spans import log_bounds

if TYPE_CHECKING:
    from rtdw_cli.sql.connection import Connection
    from rtdw_cli.warehouse.era import Era, File

_SETTLING_MEMORY = "200MB"
_UNPLACED = 2**60  # the _seq that a commit goes by until it has its own: later than all others


class Committer:
    def __init__(self, warehouse: Warehouse) -> None:
        self.warehouse = warehouse
        self.settled_shapes: dict[str, tuple[Shape, Table]] = {}

    @cached_property
    def connection(self) -> "Connection":
        """Most loads never need DuckDB, nor the time to import it."""
        from rtdw_cli.sql.connection import connect

        pa.default_memory_pool().release_unused()
        connection = connect(self.warehouse.scratch / "spill", _SETTLING_MEMORY)
        return connection.execute(
            "SET preserve_insertion_order = false; SET threads = 1;"
            # A subplan that is used twice would be stored whole, where scanning it twice takes no memory.
            " SET disabled_optimizers = 'common_subplan'"
        )

    def commit(
        self,
        pending: Pending,
        seqs: int,
        also: Callable[[int], None] = lambda seq: None,
        on_strays: Callable[[list[Reject]], None] | None = None,
    ) -> list[Table]:
        """Commit under the next `seqs` numbers, and return the tables that changed.

        `also` runs in the catalog's transaction with the last of them, to store a position or refuse.
        With `on_strays`, a delete from a bag must match a row. If not, a database's commit is refused,
        and any other's keeps the delete in `rejects`.
        """
        catalog = self.warehouse.catalog
        may_reject = on_strays and any(
            part.deletes and not part.shape.key for table in pending.tables.values() for part in table.parts
        )
        names = [*pending.tables, *([REJECTS] if may_reject and REJECTS not in pending.tables else [])]
        with locks.by_name(self.warehouse.folder / "tables.lock", names), ExitStack() as stack:
            stack.callback(pending.discard)
            stored = {name: catalog.table(name) or Table(name) for name in names}
            shift = max((table.next_ord for table in stored.values()), default=0) - (pending.first_ord or 0)

            @cache
            def snapshot() -> Snapshot:
                return stack.enter_context(self.warehouse.snapshot(lambda name, _: name in stored))

            def keep(strays: list[Reject]) -> None:
                rows = rejects.as_rows(dict(enumerate(strays, pending.next_ord // 2)), pending.began)
                pending.add(rows, np.full(len(rows), max(seqs - 1, 0)), np.full(len(rows), pending.began))
                assert on_strays
                on_strays(strays)

            drafts = []
            for name in sorted(names, key=lambda name: name == REJECTS):  # the others may add to it
                if changes := pending.tables.get(name):
                    draft = _Draft(self, stored[name], changes, shift, snapshot, stack, on_strays and keep)
                    drafts += [draft] if draft.prepare() else []
            sealed = iter(self.warehouse.seal_all([each for draft in drafts for each in draft.written]))
            for draft in drafts:
                draft.written = list(islice(sealed, len(draft.written)))
            seqs = max(seqs, bool(drafts))  # a new shape is a change too
            with catalog.transaction():
                first = catalog.seq + 1
                also(first + seqs - 1)
                tables = [
                    draft.publish(first, first + seqs - 1, pending.next_ord + shift) for draft in drafts
                ]
                if seqs:
                    catalog.advance(seqs)
        return tables


class _Draft:
    """One table's share of a commit. Its segments count `_seq` from 0 until they are published."""

    def __init__(
        self,
        committer: Committer,
        table: Table,
        changes: PendingTable,
        shift: int,
        snapshot: Callable[[], Snapshot],
        stack: ExitStack,
        keep_strays: Callable[[list[Reject]], None] | None,
    ) -> None:
        self._keep_strays = keep_strays
        self._committer = committer
        self._warehouse = committer.warehouse
        self._stored = self._table = table
        self._changes = changes
        self._shift = shift
        self._snapshot = snapshot
        self._stack = stack
        self.written: list[Written] = []
        self._since_truncate: list[Written] | None = None  # they alone give the present rows
        self._resent: list[tuple[int, int]] = []  # spans of _seq that may bring back rows which have expired

    def prepare(self) -> bool:
        """Write the segments, and tell whether anything has changed."""
        owner, source = self._table.owner, self._changes.source
        if self._table.is_derived and source != owner:
            raise Failure(
                f"{owner} computes {self._table.name}, so it can't be loaded.", "Choose another name."
            )
        if owner and source and owner != source:
            raise Failure(
                f"the table {self._table.name} mirrors the source {owner}, so {source} can't write it too.",
                f"Give one of them its own tables: rtdw-load --prefix {source}_",
            )
        steps = self._changes.steps
        if (
            source
            and not self._table.id
            and self._warehouse.catalog.entry(DROPPED, self._table.name) == source
        ):
            # Only a whole copy brings a dropped table back. Its changes alone would make a part of it.
            steps = list(dropwhile(lambda step: not isinstance(step, Replacement), steps))
        for step in steps:
            if isinstance(step, Replacement):
                self._replace(step)
            else:
                self._evolve(step.shape, replaced=False)
                settled = self._settle(step, lambda: self._files)
                self.written += settled
                if self._since_truncate is not None:
                    self._since_truncate += settled
        return bool(self._table.keys) and (bool(self.written) or self._table != self._stored)

    def publish(self, first_seq: int, last_seq: int, next_ord: int) -> Table:
        table, changes = evolution.stamp(self._table, first_seq), self._changes
        times = [ts for ts in (table.last_ts, changes.last_ts) if ts is not None]
        table = table._replace(
            owner=table.owner or changes.source,
            last_seq=last_seq,
            next_ord=max(next_ord, table.next_ord),
            last_ts=max(times, default=None),
            disordered=table.disordered
            or changes.disordered
            or (len(times) == 2 and (changes.first_ts or 0) < times[0]),
            changes=table.changes + sum(segment.rows for segment, _ in self.written),
        )
        if table.expiries:
            resent = ((first_seq + first, first_seq + last) for first, last in self._resent)
            table = table._replace(resent=(*table.resent, *resent))
        table = table._replace(id=self._warehouse.catalog.save_table(table))
        self._warehouse.publish(
            Written(_placed(segment, first_seq)._replace(table_id=table.id), contents)
            for segment, contents in self.written
        )
        return table

    def _evolve(self, shape: Shape, replaced: bool) -> None:
        settled = self._committer.settled_shapes.get(self._table.name)
        if (
            not replaced
            and settled
            and settled[0] is shape
            and settled[1].columns == self._table.columns
            and settled[1].keys == self._table.keys
        ):
            return
        is_empty = not self._table.changes and not self.written
        self._table = evolution.evolve(self._table, shape, replaced, is_empty, self._fits)
        self._committer.settled_shapes[self._table.name] = shape, self._table

    def _fits(self, table: Table, column: StoredColumn, type_: str) -> bool:
        from rtdw_cli.warehouse.loading import settling

        return settling.fits(
            [self._era(self._files, number) for number in range(len(table.keys))], column, type_
        )

    def _settle(self, part: Part, earlier: "Callable[[], list[File]]") -> list[Written]:
        if not part.rows:
            return []
        ids = {column.name: column.id for column in self._table.live_columns}
        layout = write_layout(
            (ids[name], in_file, part.file_type(name)) for name, in_file in part.names.items() if name in ids
        )
        era_number = len(self._table.keys) - 1
        contents = part.finish(self._warehouse.new_file)
        segment = Segment(
            0,
            era_number,
            REALTIME,
            layout,
            part.rows,
            part.deletes,
            part.first_seq,
            part.last_seq,
            0,
            self._shift,
            log_bounds(part.span, part.rows),
        )
        written = Written(segment, contents)
        if not part.has_unchanged and (part.shape.key or not part.deletes):
            return [written]

        from rtdw_cli.warehouse.loading import settling

        era, file = self._era(earlier(), era_number), self._as_file(written)
        if part.has_unchanged:
            return self._write(
                era, [file], settling.fill_unchanged(era, file, required=self._changes.source is not None)
            )
        return self._match_deletes(era, part, file)

    def _match_deletes(self, era: "Era", part: Part, file: "File") -> list[Written]:
        from rtdw_cli.warehouse.loading import settling, strays

        def is_whole(written: list[Written]) -> bool:
            return sum(segment.deletes for segment, _ in written) == part.deletes

        written = self._write(era, [file], settling.match_bag_deletes(era, file))
        if not is_whole(written) and settling.has_many_spellings(era):
            written = self._write(era, [file], settling.match_bag_deletes(era, file, by_meaning=True))
        steps = self._changes.steps
        is_replaced = part in steps and any(isinstance(it, Replacement) for it in steps[steps.index(part) :])
        has_lost_rows = self._table.has_erased_rows or self._table.expiries  # which its source may delete yet
        if not is_whole(written):
            self._resent.append((part.first_seq, part.last_seq))
        if self._keep_strays and not (is_whole(written) or is_replaced or has_lost_rows):
            if self._changes.source:
                raise strays.refusal(self._table.name)
            for found in strays.as_rejects(era, file, self._as_files(written)):
                self._keep_strays(found)
        return written

    def _replace(self, step: Replacement) -> None:
        had_rows, old_era = bool(self._table.changes or self.written), len(self._table.keys) - 1
        contents: list[Written] = []
        self._resent.append((step.seq, step.seq))
        for part in step.parts:
            self._evolve(part.shape, replaced=True)
            contents += self._settle(part, partial(self._as_files, contents))
        earlier, self._since_truncate = self._since_truncate, list(contents)
        changes_nothing = earlier == [] and not contents
        if had_rows and not changes_nothing:
            from rtdw_cli.warehouse.loading import settling

            era = self._era(self._files if earlier is None else self._as_files(earlier), old_era)
            compared: list[File] = []
            if contents and not era.is_bag and all(segment.era == old_era for segment, _ in contents):
                compared, contents = self._as_files(contents), []
            stamps = step.seq + _UNPLACED, step.ord + self._shift, step.ts
            for changes in settling.differences(self._warehouse, era, compared, stamps):
                self.written += self._write(era, compared, changes)
        self.written += contents

    def _write(self, era: "Era", inputs: "list[File]", relation: str) -> list[Written]:
        from rtdw_cli.warehouse.writing import write_segment

        written = write_segment(self._warehouse, era.only([*era.files, *inputs]), REALTIME, relation)
        if not written:
            return []
        self._stack.callback(Path(str(written.contents)).unlink, missing_ok=True)
        return [Written(_placed(written.segment, -_UNPLACED), written.contents)]

    def _era(self, files: "list[File]", number: int) -> "Era":
        from rtdw_cli.warehouse.era import Era

        # A sweep may have finished since the table was read.
        table = self._table._replace(
            swept_seq=self._snapshot().tables.get(self._table.name, self._table).swept_seq
        )
        return Era(
            self._committer.connection, table, number, [file for file in files if file[0].era == number]
        )

    @property
    def _files(self) -> "list[File]":
        """All of the table so far: what is stored, and this commit's earlier steps."""
        return [*self._snapshot().files(self._table.name), *self._as_files(self.written)]

    def _as_files(self, written: list[Written]) -> "list[File]":
        return list(map(self._as_file, written))

    def _as_file(self, written: Written) -> "File":
        segment, contents = written
        if isinstance(contents, bytes):
            data, contents = contents, self._warehouse.new_file()
            write(contents, data)
            self._stack.callback(contents.unlink)
        return _placed(segment, _UNPLACED)._replace(size=contents.stat().st_size), contents


def _placed(segment: Segment, shift: int) -> Segment:
    return segment._replace(
        first_seq=segment.first_seq + shift,
        last_seq=segment.last_seq + shift,
        seq_shift=segment.seq_shift + shift,
    )

"""Bringing one Delta table level with the warehouse, by rewriting only the files that are out of date."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from deltalake.transaction import AddAction

from rtdw_cli.serving.publishing import spans
from rtdw_cli.serving.publishing.columns import fields_of
from rtdw_cli.serving.publishing.rows import BeyondDelta, Rows
from rtdw_cli.serving.publishing.spans import Span
from rtdw_cli.serving.publishing.table import Published, Record, digest
from rtdw_cli.stream import types
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.records import Table


class _Commit(NamedTuple):
    added: list[AddAction]
    removed: list[str] | None


class Update:
    """First `write` and then `commit`. Only making one reads the catalog, so any thread may do those."""

    def __init__(
        self, catalog: Catalog, table: Table, is_history: bool, published: Published, seq: int, level_at: int
    ) -> None:
        """`level_at` is a `_seq` at which the Delta table was found to need no commit, or 0."""
        self.table, self.is_history, self.published = table, is_history, published
        self._seq, self._stamp = seq, catalog.stamp(seq)
        self._old = old = published.record()
        self._is_same_history = old is not None and catalog.stamp(old.seq) == old.stamp
        self._after = max(old.seq, level_at) if old else 0
        self._commit: _Commit | None = None
        self.record: Record  # once written
        self.rows_written = 0

    @property
    def is_behind(self) -> bool:
        return self.table.last_seq > self._after

    def write(self, rows: Rows, scratch: Path) -> list[str]:
        """Send the new files. Gives all that must be synced before the commit, which rests on the last."""
        old = self._old
        held = old.fields if old else ()
        as_text = {each.source for each in held if each.type in types.MOMENTS and each.held == types.TEXT}
        while True:
            self.record = self._record(old, as_text)
            try:
                if old and self._can_build_on(old, self.record):
                    self._amend(rows, old, scratch)
                else:
                    self._commit = _Commit(self._send(rows, rows.pieces_since(0), (), scratch), None)
                break
            except BeyondDelta as error:
                as_text.update(error.sources)
        sent = [f"{self.published.folder}/{each.path}" for each in self._commit.added] if self._commit else []
        return [*sent, *self.published.newest_of_log()]

    def commit(self) -> list[str]:
        """Gives what must be synced before a manifest names this version."""
        if self._commit is None:
            return []
        self.published.commit(self.record, *self._commit)
        return self.published.newest_of_log()

    def _record(self, old: Record | None, as_text: Collection[str]) -> Record:
        table = self.table
        fields = fields_of(table, self.is_history, as_text)
        if old and set(old.fields) <= set(fields):  # Delta can add a column only at the end
            fields = [*old.fields, *(field for field in fields if field not in old.fields)]
        erasures = digest([repr(table.erased)]) if table.erased else ""
        expiries = digest([repr((table.horizon, table.horizon_ts, table.spared))]) if table.horizon else ""
        floor = old.floor if old else 0
        sources = {field.source for field in fields_of(table, True, ())}
        has_lost_column = old is not None and any(field.source not in sources for field in old.fields)
        if erasures != (old.erasures if old else "") or has_lost_column:
            floor = self.published.version + 1
        expiries = expiries if self.is_history else ""
        return Record(self._seq, self._stamp, table.id, table.next_ord, fields, erasures, expiries, floor)

    def _can_build_on(self, old: Record, new: Record) -> bool:
        table = self.table
        return (
            self._is_same_history
            and (old.table_id, old.erasures) == (new.table_id, new.erasures)
            and not (self.is_behind and table.has_gap(self._after))
            and new.fields[: len(old.fields)] == old.fields
            and self.published.has_first(old.fields, among=new.fields)
        )

    def _amend(self, rows: Rows, old: Record, scratch: Path) -> None:
        new = self.record
        if not self.is_behind and (old.fields, old.expiries) == (new.fields, new.expiries):
            self.record = old
            return
        files = self.published.spans()
        held = list(files)
        stale = rows.ended_in(held, self._after) | spans.crowded(held, rows.most_rows)
        if old.expiries != new.expiries:
            stale |= rows.thinned(held)
        added = self._send(rows, [*stale, *rows.pieces_since(old.next_ord)], set(held) - stale, scratch)
        self._commit = _Commit(added, [name for span in stale for name in files[span]])

    def _send(self, rows: Rows, pieces: list[Span], kept: Collection[Span], scratch: Path) -> list[AddAction]:
        added = []
        for part in rows.write(spans.cut(pieces, kept, rows.most_rows), self.record.fields, scratch):
            added.append(self.published.send(part))
            self.rows_written += part.span.rows
        return added

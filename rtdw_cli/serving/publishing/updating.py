"""Bringing one Delta table level with the warehouse, by rewriting only the files that are out of date."""

from collections.abc import Collection
from pathlib import Path

from rtdw_cli.serving.publishing import spans
from rtdw_cli.serving.publishing.columns import fields_of
from rtdw_cli.serving.publishing.rows import BeyondDelta, Rows
from rtdw_cli.serving.publishing.spans import Span
from rtdw_cli.serving.publishing.table import Published, Record, digest
from rtdw_cli.stream import types
from rtdw_cli.warehouse.catalog import Catalog


class Update:
    """Only making one reads the catalog, so it may be run on another thread."""

    def __init__(
        self, catalog: Catalog, rows: Rows, published: Published, seq: int, level_at: int, scratch: Path
    ) -> None:
        """`level_at` is a `_seq` at which the Delta table was found to need no commit, or 0."""
        self.rows, self.published = rows, published
        self._seq, self._stamp = seq, catalog.stamp(seq)
        self._old = old = published.record()
        self._is_same_history = old is not None and catalog.stamp(old.seq) == old.stamp
        self._after = max(old.seq, level_at) if old else 0
        self._scratch = scratch
        self.rows_written = 0

    @property
    def is_behind(self) -> bool:
        return self.rows.table.last_seq > self._after

    def run(self) -> Record:
        old = self._old
        held = old.fields if old else ()
        as_text = {each.source for each in held if each.type in types.MOMENTS and each.held == types.TEXT}
        while True:
            new = self._record(old, as_text)
            try:
                if old and self._can_build_on(old, new):
                    return self._amend(old, new)
                return self._write(new, [Span(0, new.next_ord, 0)], [], None)
            except BeyondDelta as error:
                as_text.update(error.sources)

    def _record(self, old: Record | None, as_text: Collection[str]) -> Record:
        table = self.rows.table
        fields = fields_of(table, self.rows.is_history, as_text)
        if old and set(old.fields) <= set(fields):  # Delta can add a column only at the end
            fields = [*old.fields, *(field for field in fields if field not in old.fields)]
        erasures = digest([repr(table.erased)]) if table.erased else ""
        expiries = digest([repr((table.horizon, table.horizon_ts, table.spared))]) if table.horizon else ""
        floor = old.floor if old else 0
        sources = {field.source for field in fields_of(table, True, ())}
        has_lost_column = old is not None and any(field.source not in sources for field in old.fields)
        if erasures != (old.erasures if old else "") or has_lost_column:
            floor = self.published.version + 1
        expiries = expiries if self.rows.is_history else ""
        return Record(self._seq, self._stamp, table.id, table.next_ord, fields, erasures, expiries, floor)

    def _can_build_on(self, old: Record, new: Record) -> bool:
        table = self.rows.table
        return (
            self._is_same_history
            and (old.table_id, old.erasures) == (new.table_id, new.erasures)
            and not (self.is_behind and table.has_gap(self._after))
            and new.fields[: len(old.fields)] == old.fields
            and self.published.has_first(old.fields, among=new.fields)
        )

    def _amend(self, old: Record, new: Record) -> Record:
        rows = self.rows
        if not self.is_behind and (old.fields, old.expiries) == (new.fields, new.expiries):
            return old
        files = self.published.spans()
        held = list(files)
        stale = rows.ended_in(held, self._after) | spans.crowded(held, rows.most_rows)
        if old.expiries != new.expiries:
            stale |= rows.thinned(held)
        fresh = Span(old.next_ord, new.next_ord, 0)
        wanted = spans.runs([*held, fresh], {*stale, fresh})
        removed = [name for span in stale for name in files[span]]
        return self._write(new, wanted, set(held) - stale, removed)

    def _write(
        self, record: Record, wanted: list[Span], kept: Collection[Span], removed: list[str] | None
    ) -> Record:
        rows, added = self.rows, []
        for part in rows.write(
            spans.cut(rows.pieces(wanted), kept, rows.most_rows), record.fields, self._scratch
        ):
            added.append(self.published.send(part))
            self.rows_written += part.span.rows
        self.published.commit(record, added, removed)
        return record

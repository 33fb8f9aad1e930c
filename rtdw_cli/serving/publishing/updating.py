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
    def __init__(self, catalog: Catalog, rows: Rows, published: Published, scratch: Path) -> None:
        self._catalog = catalog
        self._rows = rows
        self._published = published
        self._scratch = scratch
        self.rows_written = 0

    def run(self, seq: int, level_at: int) -> Record:
        """`level_at` is a `_seq` at which the Delta table was found to need no commit, or 0."""
        old = self._published.record()
        held = old.fields if old else ()
        as_text = {each.source for each in held if each.type in types.MOMENTS and each.held == types.TEXT}
        while True:
            new = self._record(seq, old, as_text)
            try:
                if old and self._can_build_on(old, new, after := max(old.seq, level_at)):
                    return self._amend(old, new, after)
                return self._write(new, [Span(0, new.next_ord, 0)], [], None)
            except BeyondDelta as error:
                as_text.update(error.sources)

    def _record(self, seq: int, old: Record | None, as_text: Collection[str]) -> Record:
        table = self._rows.table
        fields = fields_of(table, self._rows.is_history, as_text)
        if old and set(old.fields) <= set(fields):  # Delta can add a column only at the end
            fields = [*old.fields, *(field for field in fields if field not in old.fields)]
        erasures = digest([repr(table.erased)]) if table.erased else ""
        expiries = digest([repr((table.horizon, table.horizon_ts, table.spared))]) if table.horizon else ""
        floor = old.floor if old else 0
        sources = {field.source for field in fields_of(table, True, ())}
        has_lost_column = old is not None and any(field.source not in sources for field in old.fields)
        if erasures != (old.erasures if old else "") or has_lost_column:
            floor = self._published.version + 1
        stamp = self._catalog.stamp(seq)
        expiries = expiries if self._rows.is_history else ""
        return Record(seq, stamp, table.id, table.next_ord, fields, erasures, expiries, floor)

    def _can_build_on(self, old: Record, new: Record, after: int) -> bool:
        table = self._rows.table
        return (
            self._catalog.stamp(old.seq) == old.stamp
            and (old.table_id, old.erasures) == (new.table_id, new.erasures)
            and not (table.last_seq > after and table.has_gap(after))
            and new.fields[: len(old.fields)] == old.fields
            and self._published.has_first(old.fields, among=new.fields)
        )

    def _amend(self, old: Record, new: Record, after: int) -> Record:
        rows = self._rows
        if rows.table.last_seq <= after and (old.fields, old.expiries) == (new.fields, new.expiries):
            return old
        files = self._published.spans()
        held = list(files)
        stale = rows.ended_in(held, after) | spans.crowded(held, rows.most_rows)
        if old.expiries != new.expiries:
            stale |= rows.thinned(held)
        fresh = Span(old.next_ord, new.next_ord, 0)
        wanted = spans.runs([*held, fresh], {*stale, fresh})
        removed = [name for span in stale for name in files[span]]
        return self._write(new, wanted, set(held) - stale, removed)

    def _write(
        self, record: Record, wanted: list[Span], kept: Collection[Span], removed: list[str] | None
    ) -> Record:
        rows, added = self._rows, []
        for part in rows.write(
            spans.cut(rows.pieces(wanted), kept, rows.most_rows), record.fields, self._scratch
        ):
            added.append(self._published.send(part))
            self.rows_written += part.span.rows
        self._published.commit(record, added, removed)
        return record

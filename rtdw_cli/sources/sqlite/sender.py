"""Tables and stretches of the log, written as the stream's rows."""

import sqlite3
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rtdw_cli.errors import Failure
from rtdw_cli.progress import Report
from rtdw_cli.sources.holding import within_copied
from rtdw_cli.sources.pacing import Pace
from rtdw_cli.sources.sqlite import changelog
from rtdw_cli.sources.sqlite.changelog import CONFLICT, KINDS, LOG
from rtdw_cli.sources.sqlite.copied import are_copied, copied_up_to, select_rest
from rtdw_cli.sources.sqlite.database import quote
from rtdw_cli.sources.sqlite.fetching import CHUNK_BYTES, Chunk, despite_bad_text
from rtdw_cli.sources.sqlite.mirror import Mirror
from rtdw_cli.sources.sqlite.packing import Columns, read_columns
from rtdw_cli.stream.arrays import INSTANT, Indices, Mask, groups
from rtdw_cli.stream.blocks import block_bytes
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE, Batch, Rows, Schema, Truncate
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer

Views = Callable[[], AbstractContextManager[sqlite3.Connection]]

_LONGEST_SPAN = 20_000  # entries read under one lock, unless they are of many tables


class Stamp(NamedTuple):
    """The `_tx` and `_ts` of all rows up to a commit. Triggers can't tell where transactions end."""

    tx: int
    microseconds: int


class _Entries(NamedTuple):
    """A table's entries of one kind."""

    mirror: Mirror
    what: int
    ids: Indices
    columns: Columns
    are_copied: list[Mask]  # for each image, while the table's snapshot is unfinished


class Sender:
    def __init__(
        self, writer: Writer, report: Report, max_rate: int | None, hold: Callable[[], None]
    ) -> None:
        self._writer, self._report, self._hold = writer, report, hold
        self._pace = Pace(max_rate, writer.pause)
        self._declared: dict[str, Schema] = {}

    def snapshot(self, view: sqlite3.Connection, mirror: Mirror, stamp: Stamp) -> None:
        """Send a table or its rest, starting over if a late value changes how earlier ones are spelled."""
        [(total,)] = view.execute(f"SELECT count(*) FROM {quote(mirror.table.name)}")
        if mirror.needs_snapshot:
            mirror.reset()
            mirror.in_step = mirror.needs_snapshot = False
        while not despite_bad_text(view, partial(self._copy, view, mirror, stamp, total)):
            pass
        mirror.copied = None
        self._report(mirror.table.name, total, total)

    def hold_if_due(self) -> None:
        if self._pace.calls_for_hold():
            self._hold()

    def changes(
        self, views: Views, mirrors: Iterable[Mirror], after: int, last: int, evicted: Indices, stamp: Stamp
    ) -> None:
        """Send the log's entries. They never change, so each span can be read in a view of its own."""
        by_number = {mirror.number: mirror for mirror in mirrors}
        start, span, room = after, _LONGEST_SPAN, CHUNK_BYTES
        while start < last and any(mirror.in_step for mirror in by_number.values()):
            stop = min(start + span, last)
            with views() as view:
                if changelog.first_id(view) > start + 1:
                    raise Failure("another capture has pruned the changes that this one was about to send.")
                read = partial(_read_span, view, by_number, start, stop, evicted, 2 * room)
                found = despite_bad_text(view, read)
            if found is None:
                span = max(1, (stop - start) // 4)
                continue
            self._send_entries(found, stamp)
            room = block_bytes(sum(len(entries.columns.cells) for entries in found), CHUNK_BYTES)
            if sum(entries.columns.size for entries in found) < room // 2:
                span *= 2
            span = min(span, _LONGEST_SPAN * room // CHUNK_BYTES)
            start = stop
            if last - after > _LONGEST_SPAN:
                self._report("changes", start - after, last - after)

    def _copy(self, view: sqlite3.Connection, mirror: Mirror, stamp: Stamp, total: int) -> bool:
        name, done, identity = mirror.table.name, 0, mirror.table.identity
        has_begun = mirror.in_step and mirror.copied is not None
        names = list(dict.fromkeys([*mirror.columns, *identity]))
        with closing(select_rest(view, mirror.table, names, mirror.copied if has_begun else None)) as cursor:
            while len(chunk := Chunk(cursor)) or not has_begun:
                cells = dict(zip(names, chunk.columns(), strict=True))
                values = mirror.convert([cells[column] for column in mirror.columns])
                if has_begun and not mirror.in_step:
                    return False
                mirror.in_step = True
                self._declare(mirror, again=not has_begun)
                if not has_begun:
                    self._writer.control(Truncate(name, stamp.tx, instant(stamp.microseconds)))
                    has_begun, mirror.copied = True, None
                for piece in self._pace.pieces(len(chunk), chunk.size):
                    lines = np.arange(piece.start, piece.stop)
                    self._writer.rows(_rows(mirror, values[piece], INSERT, lines, stamp))
                    done += len(lines)
                    self._report(name, done, total)
                    last = [cells[column].values[piece.stop - 1] for column in identity]
                    if (copied := copied_up_to(view, last)) is not None:
                        mirror.copied = copied
                        self.hold_if_due()
        return True

    def _send_entries(self, found: list[_Entries], stamp: Stamp) -> None:
        schemas = [entries.mirror.schema() for entries in found]
        rows = [_changed_rows(entries, stamp) for entries in found]
        if schemas != [entries.mirror.schema() for entries in found]:  # spell them all in the final types
            rows = [_changed_rows(entries, stamp) for entries in found]
        for entries in found:
            if entries.mirror.in_step:
                self._declare(entries.mirror)
        self._writer.batch(
            Batch(
                [part for each, entries in zip(rows, found, strict=True) for part in _wanted(entries, each)]
            )
        )

    def _declare(self, mirror: Mirror, again: bool = False) -> None:
        schema = mirror.schema()
        if again or self._declared.get(mirror.table.name) != schema:
            self._declared[mirror.table.name] = schema
            self._writer.control(schema)


def _wanted(entries: _Entries, rows: Rows) -> list[Rows]:
    if not entries.mirror.in_step:
        return []
    masks = entries.are_copied
    return within_copied(rows, masks[0], masks[-1]) if masks else [rows]


def _read_span(
    view: sqlite3.Connection, mirrors: dict[int, Mirror], start: int, stop: int, evicted: Indices, budget: int
) -> list[_Entries] | None:
    """The entries after `start` up to `stop`, or None if they are too large to hold at once."""
    [listed] = view.execute(
        f"SELECT group_concat(id), group_concat(kind) FROM {LOG} WHERE id > ? AND id <= ?", [start, stop]
    )
    ids, kinds = (np.fromstring(text or "", np.int64, sep=",") for text in listed)
    found: list[_Entries] = []
    for kind, places in groups(kinds).items():
        number, what = divmod(kind, KINDS)
        own = ids[places]
        if what == CONFLICT:
            own = evicted[np.searchsorted(evicted, own[0]) : np.searchsorted(evicted, own[-1], "right")]
            own = np.intersect1d(own, ids[places], assume_unique=True)
        if not (mirror := mirrors.get(number)) or not mirror.in_step or not len(own):
            continue
        images, classes = "ab" if what == UPDATE else "a", mirror.usual_classes()
        expected = {f"{image}{slot}": class_ for image in images for slot, class_ in classes.items()}
        if what == CONFLICT or len(own) * 8 < own[-1] - own[0]:  # few enough to look up one by one
            where = f"id IN ({','.join(map(str, own.tolist()))})"
        else:
            where = f"id BETWEEN {own[0]} AND {own[-1]} AND kind = {kind}"
        columns = read_columns(view, expected, f"FROM {LOG} WHERE {where}", len(own), budget)
        if columns is None or (not budget and found):
            return None
        budget = max(budget - columns.size, 0)
        copied = mirror.copied
        masks = [] if copied is None else [are_copied(view, mirror.table, copied, it, where) for it in images]
        found.append(_Entries(mirror, what, own, columns, masks))
    return found


def _changed_rows(entries: _Entries, stamp: Stamp) -> Rows:
    mirror, what, ids, (columns, _), _ = entries
    values = mirror.convert(columns[: len(mirror.columns)])
    before = mirror.convert(columns[len(mirror.columns) :]) if what == UPDATE else None
    return _rows(mirror, values, DELETE if what == CONFLICT else what, ids, stamp, before)


def _rows(
    mirror: Mirror, values: pa.Table, op: int, lines: Indices, stamp: Stamp, before: pa.Table | None = None
) -> Rows:
    count = len(lines)
    return Rows(
        mirror.table.name,
        mirror.shape(),
        values,
        np.full(count, op),
        lines,
        tx=pa.repeat(pa.scalar(stamp.tx), count),
        ts=pa.repeat(pa.scalar(stamp.microseconds, INSTANT), count),
        before=None if before is None else before.to_struct_array().combine_chunks(),
    )

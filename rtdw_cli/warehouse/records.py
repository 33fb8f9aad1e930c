"""What the catalog keeps. docs/warehouse.md describes the format."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from rtdw_cli.stream.shape import Column, Reference, Shape, distinct_names

# The kinds of segment. The first two are the log: changes, in no order but that of their `_ord`.
REALTIME = "realtime"
DELTA = "delta"  # swept, but not yet merged into the base
BASE = "base"  # one version a key, in files whose key ranges are disjoint
CLOSED = "closed"  # versions that have ended

# Names that no user's column may have in a file. DuckDB's scans supply `file_index`.
BOOKKEEPING = (
    *("_seq", "_ord", "_ts", "_deleted", "_row", "_unchanged"),
    *("_end_seq", "_end_ord", "_end_ts", "_end_op", "file_index"),
)
BACKUP = "backup"  # the kind of entry that has a backup's _seq and time, by its folder
HELD = "held"  # the kind of entry that has a source's unfinished snapshot
DROPPED = "dropped"  # the kind of entry for a table that was dropped, though its source still has it
REJECTS = "rtdw.rejects"  # read as `rejects`
REJECT_COLUMNS = {
    "id": "uuid",
    "table_name": "varchar",
    "place": "varchar",
    "reason": "varchar",
    "line": "varchar",
    "bytes": "blob",
    "replayable": "boolean",
    "rejected_at": "timestamptz",
}


class StoredColumn(NamedTuple):
    id: int
    name: str  # in the stream
    label: str  # in SQL, which can't tell `Id` from `id`
    type: str
    declared: bool
    past_double: bool
    added: int  # at this _seq
    dropped: int | None = None
    via: str | None = None  # its last type before it became text, which older values pass through

    @property
    def alias(self) -> str:
        """Its name in our own SQL."""
        return f"c{self.id}"

    @property
    def in_stream(self) -> Column:
        return Column(self.type, self.declared, self.past_double)


class Table(NamedTuple):
    name: str
    label: str = ""
    id: int = 0
    swept_seq: int = 0  # the static partition has every change up to here
    last_seq: int = 0
    columns: tuple[StoredColumn, ...] = ()  # the dropped ones too, for history
    # Column ids, for each era. A new key starts an era, and every row of the last one is deleted.
    keys: tuple[tuple[int, ...], ...] = ()
    references: tuple[Reference, ...] = ()
    owner: str | None = None  # the database that it mirrors
    next_ord: int = 0
    last_ts: int | None = None  # the highest, in microseconds
    disordered: bool = False  # some _ts has been lower than an earlier one
    changes: int = 0  # ever stored
    # Spans of _seq, from one up to before another, at which the table had rows that are now erased.
    erased: tuple[tuple[int, int], ...] = ()
    horizon: int = 0  # versions that ended up to this _seq may have expired
    horizon_ts: int | None = None  # the latest end of those, in microseconds
    spared: tuple["Frozen", ...] = ()  # the points before the horizon that are still whole
    # Each _seq whose deletes are of rows that grew too old, and which aggregates therefore pass over.
    expiries: tuple[int, ...] = ()
    expired_before: int | None = None  # those rows' times were below this, in microseconds
    expired_by: int | None = None  # the id of the column that had them
    expired_key: tuple[int, int] | None = None  # if the key is one integer: its id, and their highest value
    resent: tuple[tuple[int, int], ...] = ()  # first and last _seq of commits since that may repeat them
    ignored: tuple[str, ...] = ()  # columns that were dropped here, though the source still sends them
    former_names: tuple[str, ...] = ()
    # Of a mart: the _seq that its rows were computed at. It keeps no history, so its horizon is its last_seq.
    # Its files have no stamps, and its base is one file, in its own order and without bounds.
    computed_at: int | None = None

    @property
    def is_derived(self) -> bool:
        """Whether one of our commands computes it from other tables. Its owner is then that command."""
        return (self.owner or "").startswith("rtdw-")

    @property
    def is_loaded(self) -> bool:
        """Neither derived nor rejects. A follower that names no tables takes these."""
        return not self.is_derived and self.name != REJECTS

    @property
    def has_erased_rows(self) -> bool:
        return any(first < end for first, end in self.erased)

    @property
    def live_columns(self) -> list[StoredColumn]:
        return [column for column in self.columns if column.dropped is None]

    @property
    def key_columns(self) -> list[StoredColumn]:
        return [self.column(id_) for id_ in self.keys[-1]] if self.keys else []

    @property
    def shape(self) -> Shape:
        columns = {column.name: column.in_stream for column in self.live_columns}
        return Shape(columns, tuple(column.name for column in self.key_columns), self.references)

    def column(self, id_: int) -> StoredColumn:
        return next(column for column in self.columns if column.id == id_)

    def has_gap(self, after: int) -> bool:
        """Whether the changes after a `_seq` fall short of bringing a copy that was made then up to date."""
        return after < self.horizon or self.was_erased_at(after)

    def was_erased_at(self, seq: int) -> bool:
        """Whether a copy that was made at a `_seq` may have rows whose deletes are erased from the log."""
        return any(first <= seq < end for first, end in self.erased)

    def reaches(self, point: "Frozen") -> bool:
        """Whether no version that the table had at a point has expired."""
        is_late = point.time is None or self.horizon_ts is None or point.time >= self.horizon_ts
        first = self.horizon if self.computed_at is None else self.computed_at
        return (point.seq >= first and is_late) or point in self.spared


class Segment(NamedTuple):
    """An immutable piece of Parquet: a file or, if small and real-time, a blob in the catalog."""

    table_id: int
    era: int
    kind: str
    layout: str  # see `layout_of`
    rows: int
    deletes: int
    first_seq: int  # of the changes in it, ends of versions included
    last_seq: int
    # A loader writes before it knows its place, so these are added to `_seq` and `_ord` when read.
    seq_shift: int = 0
    ord_shift: int = 0
    bounds: str | None = None  # its lowest and highest key, as JSON lists of text; see spans.py for the log's
    size: int = 0
    checksum: int = 0  # CRC-32
    file: str | None = None
    id: int = 0


class SourceRecord(NamedTuple):
    name: str
    position: str | None = None
    state: dict[str, Any] = {}  # noqa: RUF012 (never changed in place)
    token: str | None = None  # of the latest open line
    gauges: dict[str, float] = {}  # noqa: RUF012
    source_ts: str | None = None  # of the latest commit line
    stored_at: float | None = None  # when that was stored, in Unix seconds
    last_ts: int | None = None  # the highest of its rows, in microseconds
    prefix: str = ""  # that its tables are loaded under


class Frozen(NamedTuple):
    """A named point in the past: what was known at `seq`, and of that, what was true at `time`."""

    seq: int
    time: int | None = None  # in microseconds


def layout_of(columns: Iterable[tuple[StoredColumn, str]]) -> tuple[str, list[str]]:
    """For columns and their types in a file: the segment's layout, and their names in the file."""
    pairs = list(columns)
    names = distinct_names((column.label for column, _ in pairs), BOOKKEEPING)
    return write_layout(
        (column.id, name, type_) for (column, type_), name in zip(pairs, names, strict=True)
    ), names


def write_layout(entries: Iterable[tuple[int, str, str]]) -> str:
    return json.dumps(list(entries), separators=(",", ":"))


@lru_cache(1024)
def read_layout(layout: str) -> Mapping[int, tuple[str, str]]:
    """By column id, its name and type in the file."""
    return {id_: (name, type_) for id_, name, type_ in json.loads(layout)}

"""The stream in memory: control lines one by one, and rows by the batch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.stream.arrays import Indices, Mask
from rtdw_cli.stream.shape import Reference, Shape

OPS = ("insert", "update", "delete")
INSERT, UPDATE, DELETE = range(3)


class Control(msgspec.Struct, tag_field="_op", omit_defaults=True, gc=False):
    """A line that is not a row."""


class Open(Control, tag="open"):
    """Starts a source's stream. Sent again, it abandons the rows since the last commit."""

    source: str = msgspec.field(name="_source")
    after: str | None = msgspec.field(name="_after")
    # Where capture looks for its position, so that a loader can tell if that is somewhere else.
    warehouse: str | None = msgspec.field(name="_warehouse", default=None)
    warehouse_id: str | None = msgspec.field(name="_warehouse_id", default=None)
    # The loader stores this at once, which tells capture that it is being loaded and not just looked at.
    token: str | None = msgspec.field(name="_token", default=None)
    # Not a database: bad lines go to rejects, and other sources may write the same tables.
    files: bool = msgspec.field(name="_files", default=False)
    # It begins by replacing each table that it writes, so it may follow any stored position.
    afresh: bool = msgspec.field(name="_afresh", default=False)
    # Its capture runs until it is stopped, so the end of this stream is not the source's present.
    follows: bool = msgspec.field(name="_follows", default=False)
    # The hold that its first transaction builds on, so that a loader can tell if the resume line is lost.
    resumes: str | None = msgspec.field(name="_resumes", default=None)


class Commit(Control, tag="commit"):
    source: str = msgspec.field(name="_source")
    position: str = msgspec.field(name="_pos")
    ts: str | None = msgspec.field(name="_ts", default=None)
    # What else capture needs in order to resume. It is stored with the position, until another comes.
    state: dict[str, Any] | None = msgspec.field(name="_state", default=None)
    # Measurements of the source, for monitoring.
    gauges: dict[str, float] | None = msgspec.field(name="_gauges", default=None)


class Hold(Control, tag="hold"):
    """Asks the loader to keep the rows since the last commit, unseen, for a later stream to resume."""

    source: str = msgspec.field(name="_source")
    id: str = msgspec.field(name="_id")
    position: str = msgspec.field(name="_pos")
    state: dict[str, Any] = msgspec.field(name="_state", default={})
    # Each step that reshapes rows adds its mark, so that the two parts of a snapshot are made alike.
    via: tuple[str, ...] = msgspec.field(name="_via", default=())


class Resume(Control, tag="resume"):
    """Begins a transaction with the rows that a hold kept."""

    source: str = msgspec.field(name="_source")
    id: str = msgspec.field(name="_id")
    via: tuple[str, ...] = msgspec.field(name="_via", default=())


def marked(line: Hold | Resume, mark: str) -> Hold | Resume:
    return msgspec.structs.replace(line, via=(*line.via, mark))


class ForeignKey(msgspec.Struct, omit_defaults=True):
    columns: tuple[str, ...]
    table: str
    to: tuple[str, ...] = ()


class Schema(Control, tag="schema"):
    table: str | None = msgspec.field(name="_table", default=None)
    key: tuple[str, ...] | None = None  # None leaves it as it is; () is a bag
    columns: dict[str, str] = {}
    references: tuple[ForeignKey, ...] | None = None

    @property
    def foreign_keys(self) -> tuple[Reference, ...]:
        return tuple(Reference(each.columns, each.table, each.to) for each in self.references or ())


class Truncate(Control, tag="truncate"):
    table: str | None = msgspec.field(name="_table", default=None)
    tx: int | str | None = msgspec.field(name="_tx", default=None)
    ts: str | None = msgspec.field(name="_ts", default=None)


class Reject(Control, tag="reject"):
    """A line that doesn't fit. As a line itself, it carries the bad one down the pipe."""

    place: str
    reason: str
    line: bytes
    table: str | None = msgspec.field(name="_table", default=None)
    flag: str | None = None  # the option of rtdw-load that would let the line in
    replayable: bool = False  # the line is one that a loader may take as it is, with no step in between
    set_aside: bool = False  # no table's copy lacks a change for it, so even a database's stream goes on


@dataclass(frozen=True)
class Rows:
    """Changes to one table. Every array has an entry for each."""

    table: str
    shape: Shape
    values: pa.Table
    ops: Indices  # into OPS
    lines: Indices  # rising; they order the rows among all else in their batch
    tx: pa.Array | None = None
    ts: pa.Array | None = None
    before: pa.StructArray | None = None  # null where there is no old row; it may have only some columns
    unchanged: pa.ListArray | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, keep: Mask) -> "Rows":
        if keep.all():
            return self
        mask = pa.array(keep)
        return self._narrowed(keep, lambda array: array.filter(mask))

    def within(self, span: slice) -> "Rows":
        """With no copy, so it keeps all the rows in memory."""
        return self if len(self.lines[span]) == len(self) else self._narrowed(span, lambda array: array[span])

    def _narrowed(self, keep: Mask | slice, narrow: Callable[[Any], Any]) -> "Rows":
        optional = {name: getattr(self, name) for name in ("values", "tx", "ts", "before", "unchanged")}
        # A table with no columns has no length either.
        kept = {name: narrow(array) for name, array in optional.items() if array is not None and len(array)}
        return replace(self, ops=self.ops[keep], lines=self.lines[keep], **kept)


@dataclass(frozen=True)
class Batch:
    """A run of rows, commits and bad lines, in the order of their line numbers."""

    rows: list[Rows] = field(default_factory=list)
    commits: list[Commit] = field(default_factory=list)
    commit_lines: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    rejects: dict[int, Reject] = field(default_factory=dict)
    continues: bool = False  # of plain input: more of its transaction follows, so it must not be stored alone

    def split(self, line: int) -> tuple["Batch", "Batch"]:
        """What comes before a line, and what comes from it on."""
        count = int(np.searchsorted(self.commit_lines, line))
        cuts = [(rows, int(rows.lines.searchsorted(line))) for rows in self.rows]
        head = Batch(
            [rows.within(slice(cut)) for rows, cut in cuts if cut],
            self.commits[:count],
            self.commit_lines[:count],
            {number: reject for number, reject in self.rejects.items() if number < line},
        )
        tail = Batch(
            [rows.within(slice(cut, None)) for rows, cut in cuts if cut < len(rows)],
            self.commits[count:],
            self.commit_lines[count:],
            {number: reject for number, reject in self.rejects.items() if number >= line},
        )
        return head, tail


@dataclass(frozen=True)
class Declared:
    """A schema line as the reader took it, with the shape that the table has from here on."""

    table: str
    shape: Shape


class Pause:
    """Nothing more has arrived yet: the moment to pass on what has."""


Event = Open | Declared | Truncate | Hold | Resume | Batch | Pause

"""The changes that a subscription has yet to get: a little in memory, and the rest in scratch files."""

import threading
from collections import deque
from collections.abc import Callable
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.faults import fault_point
from rtdw_cli.serving.dispatch.subscriptions import Subscription
from rtdw_cli.serving.dispatch.targets import Message
from rtdw_cli.stream.arrays import Indices, joined_bytes, whole
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.stream.spelling import Piece, concatenate

_MOST_BYTES = 64 << 20  # past this the log itself is the queue, and is read again later
_UNPACKED_AT_ONCE = 256


class Position(NamedTuple):
    """Of a change: its `_seq`, and how many of that transaction's came before it, for this subscription."""

    seq: int
    number: int = 0


class _Change(NamedTuple):
    seq: int
    number: int
    mark: str
    line: str


class Backlog:
    """The reader adds and the courier takes, each on its own thread."""

    def __init__(
        self, subscription: Subscription, start: Position, memory: int, new_file: Callable[[], Path]
    ) -> None:
        self._subscription = subscription
        self._memory = memory
        self._new_file = new_file
        self._lock = threading.Lock()
        self._parcels: deque[tuple[pa.Table | Path, int]] = deque()  # with their sizes
        self._head: pa.Table | None = None  # the parcel that has been opened
        self._next: deque[_Change] = deque()  # taken from it, for targets that get a few at a time
        self._last = start  # of the message that is out
        self._size = self._in_memory = 0
        self._counted = Position(0)
        self._delivered = start
        self.end = start  # all before this has been added

    @property
    def position(self) -> Position:
        """All before this has been delivered."""
        with self._lock:
            return self.end if self.is_empty else self._delivered

    @property
    def is_empty(self) -> bool:
        return not self._next and self._head is None and not self._parcels

    @property
    def is_full(self) -> bool:
        return self._size > _MOST_BYTES

    @property
    def has_room(self) -> bool:
        return self._size < _MOST_BYTES // 2

    def rewind(self) -> None:
        """The log is about to be read from the start of a transaction, at or before `end`."""
        self._counted = Position(0)

    def add(self, seqs: Indices, marks: pa.Array, lines: pa.Array) -> None:
        """`marks` tell each `_seq` from the same number in another warehouse."""
        numbers = np.arange(len(seqs)) - np.searchsorted(seqs, seqs)
        numbers[seqs == self._counted.seq] += self._counted.number
        self._counted = Position(int(seqs[-1]), int(numbers[-1]) + 1)
        known = np.count_nonzero((seqs < self.end.seq) | (seqs == self.end.seq) & (numbers < self.end.number))
        if known == len(seqs):
            return
        parcel = pa.table({"seq": seqs, "number": numbers, "mark": marks, "line": lines})[known:]
        size = parcel.nbytes
        stored = self._spilled(parcel) if self._in_memory + size > self._memory else parcel
        with self._lock:
            if self.is_empty:
                self._delivered = self.end
            self._parcels.append((stored, size))
            self._size += size
            self._in_memory += size * (stored is parcel)
            self.end = self._counted

    def reach(self, seq: int) -> None:
        """All changes up to this `_seq` have been added."""
        self.end = max(self.end, Position(seq + 1))

    def peek(self) -> Message | None:
        """The next message. It never spans transactions, so that every run cuts the same ones."""
        with self._lock:
            return self._bulk() if self._subscription.is_bulk else self._few(self._subscription.batch)

    def done(self, message: Message) -> None:
        with self._lock:
            if self._subscription.is_bulk:
                self._head = None
            while self._next and self._next[0][:2] <= self._last:
                self._next.popleft()
            self._delivered = Position(self._last.seq, self._last.number + 1)

    def discard(self) -> None:
        with self._lock:
            for stored, _ in self._parcels:
                if isinstance(stored, Path):
                    stored.unlink()
            self._parcels.clear()

    def _bulk(self) -> Message | None:
        if (rows := self._opened()) is None:
            return None
        seqs, numbers = whole(rows["seq"]), whole(rows["number"])
        self._last = Position(seqs[-1].as_py(), numbers[-1].as_py())
        place = ["-", seqs.cast(pa.string()), "-", numbers.cast(pa.string())]
        keys = concatenate([self._subscription.selection, whole(rows["mark"]), *place])
        return Message(keys[0].as_py(), joined_bytes(with_keys(whole(rows["line"]), keys)).to_pybytes())

    def _few(self, batch: int) -> Message | None:
        while len(self._next) < batch and (rows := self._opened()) is not None:
            some, rest = rows[:_UNPACKED_AT_ONCE], rows[_UNPACKED_AT_ONCE:]
            self._next += map(_Change, *(column.to_pylist() for column in some.columns))
            self._head = rest if len(rest) else None
        if not self._next:
            return None
        seq, number, mark, _ = self._next[0]
        changes = list(takewhile(lambda change: change.seq == seq, islice(self._next, batch)))
        if len(changes) < batch and self.end.seq == seq:
            return None  # more of its transaction may come
        self._last = Position(seq, changes[-1].number)
        key = f"{self._subscription.selection}{mark}-{seq}-{number}" + f"x{len(changes)}" * (batch > 1)
        return Message(key, "".join(change.line for change in changes).encode())

    def _opened(self) -> pa.Table | None:
        if self._head is not None or not self._parcels:
            return self._head
        stored, size = self._parcels[0]
        if isinstance(stored, Path):
            parcel = pa.ipc.open_stream(stored.read_bytes()).read_all()
            stored.unlink()
        else:
            parcel = stored
            self._in_memory -= size
        self._head = parcel
        self._parcels.popleft()
        self._size -= size
        return parcel

    def _spilled(self, parcel: pa.Table) -> Path:
        path = self._new_file()
        fault_point("write", path)
        with pa.ipc.new_stream(str(path), parcel.schema) as writer:
            writer.write(parcel)
        return path


def with_keys(lines: pa.Array, keys: Piece) -> pa.Array:
    """A file has no headers, so each line carries its idempotency key."""
    suspects = lines.filter(pc.match_substring_regex(lines, '_delivery":'))  # far quicker than from a quote
    if pc.any(pc.match_substring(suspects, '"_delivery":')).as_py():  # rows that an earlier dispatch wrote
        lines = pa.array(map(_making_way, lines.to_pylist()), pa.string())
    unclosed = pc.binary_slice(lines.view(pa.binary()), 0, -len("}\n")).view(pa.string())
    return concatenate([unclosed, ',"_delivery":"', keys, '"}\n'])


def _making_way(line: str) -> str:
    members = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    names = distinct_names(members, ["_delivery"]) if "_delivery" in members else members
    spelled = (new if old == "_delivery" else old for old, new in zip(members, names, strict=True))
    return msgspec.json.encode(dict(zip(spelled, members.values(), strict=True))).decode() + "\n"

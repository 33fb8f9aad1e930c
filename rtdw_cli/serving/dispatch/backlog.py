"""The changes that a subscription has yet to get: a little in memory, and the rest in scratch files."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.faults import fault_point
from rtdw_cli.serving.dispatch.subscriptions import Subscription
from rtdw_cli.serving.dispatch.targets import Message
from rtdw_cli.stream.arrays import Indices, joined_bytes, whole
from rtdw_cli.stream.spelling import Piece, concatenate

_MOST_BYTES = 64 << 20  # past this the log itself is the queue, and is read again later


class Position(NamedTuple):
    """Of a change: its `_seq`, and how many of that transaction's came before it, for this subscription."""

    seq: int
    number: int = 0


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
        self._head: pa.Table | None = None
        self._size = self._in_memory = self._taken = 0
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
        return self._head is None and not self._parcels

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
            if self._head is None and not self._extend():
                return None
            assert self._head is not None
            if self._subscription.is_bulk:
                return self._bulk(self._head)
            batch, seq = self._subscription.batch, self._head["seq"][0].as_py()
            while len(self._head) < batch and self._head["seq"][-1].as_py() == seq:
                if not self._extend():
                    if self.end.seq == seq:
                        return None  # more of its transaction may come
                    break
            self._taken = int(np.searchsorted(self._head["seq"][:batch].to_numpy(), seq, "right"))
            rows = self._head[: self._taken]
        key = concatenate(self._keys(rows[:1]))[0].as_py() + (f"x{len(rows)}" if batch > 1 else "")
        return Message(key, joined_bytes(whole(rows["line"])).to_pybytes())

    def done(self, message: Message) -> None:
        with self._lock:
            assert self._head is not None
            last, rest = self._head[self._taken - 1 : self._taken], self._head[self._taken :]
            self._head = rest if len(rest) else None
            self._delivered = Position(last["seq"][0].as_py(), last["number"][0].as_py() + 1)

    def discard(self) -> None:
        with self._lock:
            for stored, _ in self._parcels:
                if isinstance(stored, Path):
                    stored.unlink()
            self._parcels.clear()

    def _bulk(self, rows: pa.Table) -> Message:
        self._taken, keys = len(rows), concatenate(self._keys(rows))
        lines = with_keys(whole(rows["line"]), keys)
        return Message(keys[0].as_py(), joined_bytes(lines).to_pybytes())

    def _keys(self, rows: pa.Table) -> list[Piece]:
        seqs, numbers = (whole(rows[name]).cast(pa.string()) for name in ("seq", "number"))
        return [self._subscription.selection, whole(rows["mark"]), "-", seqs, "-", numbers]

    def _extend(self) -> bool:
        if not self._parcels:
            return False
        stored, size = self._parcels[0]
        if isinstance(stored, Path):
            parcel = pa.ipc.open_stream(stored.read_bytes()).read_all()
            stored.unlink()
        else:
            parcel = stored
            self._in_memory -= size
        self._head = parcel if self._head is None else pa.concat_tables([self._head, parcel])
        self._parcels.popleft()
        self._size -= size
        return True

    def _spilled(self, parcel: pa.Table) -> Path:
        path = self._new_file()
        fault_point("write", path)
        with pa.ipc.new_stream(str(path), parcel.schema) as writer:
            writer.write(parcel)
        return path


def with_keys(lines: pa.Array, keys: Piece) -> pa.Array:
    """A file has no headers, so each line carries its idempotency key."""
    unclosed = pc.binary_slice(lines.view(pa.binary()), 0, -len("}\n")).view(pa.string())
    return concatenate([unclosed, ',"_delivery":"', keys, '"}\n'])

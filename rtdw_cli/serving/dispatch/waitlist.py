"""For a subscription with `after`: the rows that meet its condition, and since when."""

import hashlib
import heapq
import threading
import time
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from rtdw_cli.serving.dispatch.backlog import Position, with_keys
from rtdw_cli.serving.dispatch.departures import has_ended
from rtdw_cli.serving.dispatch.subscriptions import Subscription
from rtdw_cli.serving.dispatch.targets import Message
from rtdw_cli.stream.events import Rows
from rtdw_cli.stream.writer import row_lines

_STAMPS = ("_op", "_tx", "_ts", "_before")


class Wait(NamedTuple):
    since: int  # in microseconds
    delivery: str  # the idempotency key
    table_name: str
    line: str  # the row as it is now, with all its columns so that rtdw-admin erase can tell whose it is


class Waitlist:
    """The reader tells of changes and the courier takes what is due, each on its own thread."""

    is_full = False
    has_room = True

    def __init__(self, subscription: Subscription, start: Position, waits: dict[str, Wait]) -> None:
        self.end = start
        self._is_current = False
        self._subscription = subscription
        self._lock = threading.Lock()
        self._waits = waits  # by a digest of the row's key
        self._by_time = sorted((wait.since, wait.delivery) for wait in waits.values())
        self._entered: list[tuple[int, str]] = []  # since the reader was last level with the log
        self._unsaved: dict[str, Wait | None] = {}
        self._ids: dict[str, str] = {wait.delivery: id_ for id_, wait in waits.items()}

    @property
    def position(self) -> Position:
        return self.end

    @property
    def is_empty(self) -> bool:
        """Whether nothing is due."""
        return self._due() is None

    def take(self, rows: Rows, marks: list[str]) -> None:
        assert rows.ts is not None
        times = rows.ts.view(pa.int64()).to_pylist()
        with self._lock:
            for line, ts, mark in zip(row_lines(rows).to_pylist(), times, marks, strict=True):
                change = msgspec.json.decode(line)
                if change["_tx"] >= self.end.seq:
                    self._apply(change, rows.shape.key, line, ts, mark)

    def clear(self, table: str) -> None:
        with self._lock:
            for id_ in [id_ for id_, wait in self._waits.items() if wait.table_name == table]:
                self._remove(id_)

    def reach(self, seq: int) -> None:
        self.end = max(self.end, Position(seq + 1))

    def settle(self, is_current: bool) -> None:
        """No row is due until it is known, from all that has been stored, that it has not been cleared."""
        with self._lock:
            self._is_current = is_current
            while is_current and self._entered:
                if self._is_waiting(*(entry := self._entered.pop())):
                    heapq.heappush(self._by_time, entry)

    def unsaved(self) -> dict[str, Wait | None]:
        """What has changed since the last call. None is a row that no longer waits."""
        with self._lock:
            changed, self._unsaved = self._unsaved, {}
        return changed

    def peek(self) -> Message | None:
        if (wait := self._due()) is None:
            return None
        line = wait.line + "\n"
        if self._subscription.is_bulk:
            line = with_keys(pa.array([line]), wait.delivery)[0].as_py()
        return Message(wait.delivery, line.encode())

    def done(self, message: Message) -> None:
        with self._lock:
            if message.key in self._ids:
                self._remove(self._ids[message.key])

    def _due(self) -> Wait | None:
        with self._lock:
            while self._by_time and not self._is_waiting(*self._by_time[0]):
                heapq.heappop(self._by_time)
            if not self._by_time or not self._is_current:
                return None
            wait = self._waits[self._ids[self._by_time[0][1]]]
        return wait if wait.since / 1e6 + self._subscription.after <= time.time() else None

    def _is_waiting(self, since: int, delivery: str) -> bool:
        """A row that leaves and enters again in one transaction has the same key, but may be due later."""
        return delivery in self._ids and self._waits[self._ids[delivery]].since == since

    def _apply(self, change: dict[str, Any], key: tuple[str, ...], line: str, ts: int, mark: str) -> None:
        table, op = change["_table"], change["_op"]
        id_ = _identity(table, change, key)
        wait = self._remove(_identity(table, change.get("_before", change), key))
        if has_ended(change):  # whatever the condition says of it
            return
        if op == "insert" and wait is None:
            delivery = f"{self._subscription.selection}{mark}-{change['_tx']}-{id_[:12]}"
            wait = Wait(ts, delivery, table, "")
            self._entered.append((ts, delivery))
        if wait and op != "delete":
            self._remove(id_)
            self._waits[id_] = self._unsaved[id_] = wait._replace(line=_as_insert(line))
            self._ids[wait.delivery] = id_

    def _remove(self, id_: str) -> Wait | None:
        if wait := self._waits.pop(id_, None):
            self._unsaved[id_] = None
            del self._ids[wait.delivery]
        return wait


def _identity(table: str, row: dict[str, Any], key: tuple[str, ...]) -> str:
    """A row without a key is known by its values, but for nulls, which a new column would add."""
    names = key or sorted(name for name in row if name not in (*_STAMPS, "_table") and row[name] is not None)
    values = [table, *((name, str(row[name])) for name in names)]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _as_insert(line: str) -> str:
    members = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    members.pop("_before", None)
    return msgspec.json.encode(members | {"_op": "insert"}).decode()

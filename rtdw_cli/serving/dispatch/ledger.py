"""How far each subscription has come: its cursor, and the rows that must be stored in the same commit."""

import fcntl
import hashlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.dispatch.backlog import Position
from rtdw_cli.serving.dispatch.subscriptions import Subscription, read_tables
from rtdw_cli.serving.dispatch.tables import WAITING, OwnTable, Record, all_tables
from rtdw_cli.serving.dispatch.targets import StreamTarget
from rtdw_cli.serving.dispatch.waitlist import Wait
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor

COMMAND = "dispatch"

_GATHERING_SECONDS = 0.05


class Trouble(NamedTuple):
    """With the message that is next."""

    failures: int = 0
    error: str | None = None
    not_before: float = 0  # in Unix seconds, if the target has asked for a pause


class Progress(NamedTuple):
    position: Position
    trouble: Trouble = Trouble()


class Ledger:
    """For any thread. Whoever comes to `save` first stores what all have noted, in one transaction."""

    def __init__(self, warehouse: Warehouse) -> None:
        """The warehouse must be opened for this alone."""
        self._warehouse = warehouse
        self._catalog = warehouse.catalog
        self._cursors = Cursor.of(self._catalog, COMMAND)
        self.erasures = erasures(self._catalog)
        self._noted: dict[Subscription, Progress] = {}
        self._saved: dict[Subscription, Progress] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._saved_at = 0.0

    def knows(self, subscription: Subscription) -> bool:
        return subscription.name in self._cursors

    def begin(self, subscriptions: list[Subscription], resync: bool) -> list[Progress]:
        """Where each goes on from. A new one's cursor is stored at once, so that it misses nothing."""
        present, names_in, tables = self._catalog.seq, cache(_names_in), all_tables(self._catalog)
        found = []
        for each in subscriptions:
            cursor = self._cursors.get(each.name)
            if cursor is None or cursor.seq is None:
                if (each.start or 0) > present:
                    raise UsageError(f"[{each.name}] from: the warehouse is only at _seq {present}.")
                kept = max((table.horizon for table in tables.values() if each.wants(table)), default=0)
                start = present if each.start is None else each.start
                is_stream = isinstance(each.target, StreamTarget)  # which gets the tables as they were then
                found.append(Progress(Position((start if is_stream else max(start, kept)) + 1)))
                continue
            if not resync:
                cursor.refuse_if_restored("To go on from there: --resync")
            state = cursor.state
            if isinstance(each.target, StreamTarget):
                each.target.is_resyncing |= state.get("is_resyncing", False)
            if state["file"] != str(each.file) and each.name in names_in(state["file"]):
                raise UsageError(
                    f"the subscription {each.name} is also in {state['file']}, and they would clash.",
                    "Rename one, or take it out of the other file.",
                )
            if (state["selection"], state["erasures"]) != (each.selection, self.erasures):
                # Its count of the transaction's changes no longer says which they were.
                found.append(Progress(Position(cursor.seq + 1)))
                continue
            is_same_target = state["target"] == each.target.shown
            trouble = Trouble(*map(state.get, Trouble._fields)) if is_same_target else Trouble()
            found.append(Progress(Position(cursor.seq + 1, state["sent"]), trouble))
            if is_same_target and state["file"] == str(each.file) and not resync:
                self._saved[each] = found[-1]
        self._noted = dict(zip(subscriptions, found, strict=True))
        self.save()
        return found

    def waits(self, subscriptions: list[Subscription]) -> defaultdict[str, dict[str, Wait]]:
        """By subscription. Rows that met a condition which has since been edited are forgotten."""
        selections = {each.name: each.selection for each in subscriptions}
        waits: defaultdict[str, dict[str, Wait]] = defaultdict(dict)
        outdated = []
        for row in WAITING.read(self._warehouse, "since"):
            if row["delivery"].startswith(selections.get(row["subscription"], "")):
                waits[row["subscription"]][row["id"]] = Wait(*(row[name] for name in Wait._fields))
            else:
                outdated.append({name: row[name] for name in WAITING.key})
        if outdated:
            WAITING.write(self._warehouse, [], outdated)
        return waits

    def note(self, subscription: Subscription, progress: Progress) -> None:
        self._noted[subscription] = progress

    def save(self, may_wait: bool = False) -> None:
        """With `may_wait`, it is left to a later call if one was made just now."""
        if may_wait and (self._lock.locked() or time.monotonic() - self._saved_at < _GATHERING_SECONDS):
            return
        with self._lock:
            noted = [self._noted.popitem() for _ in range(len(self._noted))]
            moves = {each: to for each, to in reversed(noted) if self._saved.get(each) != to}
            if moves and not self._is_closed:
                with self._catalog.transaction():
                    self._move(moves)
                self._saved_at = time.monotonic()

    def save_with(
        self,
        subscription: Subscription,
        progress: Progress,
        table: OwnTable,
        added: Sequence[Record],
        removed: Sequence[Record] = (),
    ) -> None:
        with self._lock:
            if not self._is_closed:
                table.write(self._warehouse, added, removed, lambda seq: self._move({subscription: progress}))
                self._noted.pop(subscription, None)

    def close(self) -> None:
        """A courier that is still at work will store nothing more."""
        with self._lock:
            self._is_closed = True

    def _move(self, moves: dict[Subscription, Progress]) -> None:
        for each, (position, trouble) in moves.items():
            state = {"file": str(each.file), "target": each.target.shown, "selection": each.selection}
            progress = {"sent": position.number, "erasures": self.erasures, **trouble._asdict()}
            if isinstance(each.target, StreamTarget):  # a resync that fails is owed until it succeeds
                progress["is_resyncing"] = each.target.is_resyncing
            cursor = self._cursors.get(each.name) or Cursor(COMMAND, each.name)
            self._cursors[each.name] = cursor.move(self._catalog, position.seq - 1, state | progress)
        self._saved |= moves


def erasures(catalog: Catalog) -> str:
    """Changes whenever rows are erased from the log, which renumbers those of their transactions."""
    erased = [(table.id, table.erased) for table in all_tables(catalog).values() if table.erased]
    return hashlib.sha256(repr(erased).encode()).hexdigest()[:8] if erased else ""


@contextmanager
def claimed(folder: Path, names: Sequence[str]) -> Iterator[set[str]]:
    """Those of the names that no other process has claimed. Each is a byte of one file."""
    descriptor = os.open(folder / "dispatch.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        ours = set()
        for name in names:
            with suppress(BlockingIOError, PermissionError):
                offset = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                ours.add(name)
        yield ours
    finally:
        os.close(descriptor)


def _names_in(file: str) -> set[str]:
    try:
        return set(read_tables(Path(file)))
    except (OSError, Failure):
        return set()

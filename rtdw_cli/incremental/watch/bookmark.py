"""A cursor for standing queries: the moment whose results their reader has.

The results themselves are not stored. A restart computes them as they were then, and goes on from there.
"""

import time
from typing import NamedTuple

from rtdw_cli.durable import sync_stdout
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.following.cursors import Cursor

_COMMAND = "watch"
_IDLE_SECONDS = 1
_QUERIES = "watched"  # a kind of catalog entry; the list is long and seldom changes, so it is kept apart


class Moment(NamedTuple):
    seq: int
    clock: int  # in microseconds
    position: str | None  # of the last commit line


class Bookmark:
    def __init__(self, catalog: Catalog, name: str) -> None:
        self.source = f"watch-{catalog.id[:8]}-{name}"
        self._catalog = catalog
        self._cursor = Cursor.read(catalog, _COMMAND, name)
        self._queries = catalog.entry(_QUERIES, name) or {"identities": {}, "bags": []}
        self.identities: dict[str, str] = dict(self._queries["identities"])
        self.bags = set(self._queries["bags"])

    @property
    def moment(self) -> Moment | None:
        """None if it isn't known what the reader has."""
        seq, state = self._cursor.seq, self._cursor.state
        if seq is None or state["is_sending"] or self._cursor.is_restored:
            return None
        loaded = self._catalog.source(self.source).position  # if the results come back to this warehouse
        return Moment(seq, state["clock"], state["position"]) if loaded in (None, state["position"]) else None

    def lags(self, seq: int) -> bool:
        """Whether it is time to move past commits that changed no result."""
        return seq != self._cursor.seq and time.time() - (self._cursor.moved_at or 0) > _IDLE_SECONDS

    def start_sending(self) -> None:
        """If the process dies from here until `move`, the reader may have the step or not."""
        with self._catalog.transaction():
            self._cursor = self._cursor.move(self._catalog, self._cursor.seq or 0, {"is_sending": True})

    def move(self, moment: Moment, identities: dict[str, str], bags: set[str]) -> None:
        sync_stdout()
        state = {"is_sending": False, "clock": moment.clock, "position": moment.position}
        queries = {"identities": dict(identities), "bags": sorted(bags)}
        with self._catalog.transaction():
            if queries != self._queries:
                self._catalog.put_entry(_QUERIES, self._cursor.name, queries)
            moved = self._cursor.move(self._catalog, moment.seq, state)
        self._cursor, self._queries = moved, queries

    def drop(self) -> None:
        with self._catalog.transaction():
            Cursor.find(self._catalog, _COMMAND, self._cursor.name).drop(self._catalog)
            self._catalog.drop_entry(_QUERIES, self._cursor.name)

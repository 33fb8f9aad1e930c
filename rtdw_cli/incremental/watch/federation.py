"""One process's share of a file of queries. A query belongs to a partition, by its name.

Each partition's results are a source of their own in the stream. So when one moves, a loader's
compare-and-swap refuses anything further from the process that had it.
"""

import secrets
import zlib
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from rtdw_cli.incremental.watch.groups import Group
from rtdw_cli.incremental.watch.results import Sink
from rtdw_cli.sources.kafka.membership import Membership
from rtdw_cli.sources.source import Warn
from rtdw_cli.stream.events import Rows
from rtdw_cli.stream.shape import Shape


class Share:
    """A `Sink` that passes on only the results that are this process's to send."""

    def __init__(self, address: str, new_sink: Callable[[], Sink], warn: Warn) -> None:
        """Each new sink must write nothing before its `commit`."""
        self._membership = Membership(address, "rtdw-watch", warn)
        self._new_sink = new_sink
        self._terms: dict[int, int] = {}
        self._sinks: dict[int, Sink] = {}
        self._unsent: set[int] = set()
        self._gained: set[int] = set()
        self._token = secrets.token_hex(4)  # two processes must never have one position

    def close(self) -> None:
        self._membership.close()

    def has_changed(self) -> bool:
        earlier, self._terms = self._terms, self._membership.held()
        gained = {partition for partition, term in self._terms.items() if earlier.get(partition) != term}
        self._sinks = {partition: sink for partition, sink in self._sinks.items() if partition in self._terms}
        for partition in gained:
            self._sinks[partition] = self._new_sink()
            self._sinks[partition].begin(f"{self._membership.name}-{partition}", None)
        self._gained |= gained
        return earlier != self._terms

    def needed(self, groups: list[Group]) -> dict[str, str]:
        """Its own queries, and those that they read. `groups` has each after those that it reads."""
        needed: dict[str, str] = {}
        read: set[str] = set()
        for group in reversed(groups):
            own = {
                name: sql
                for name, sql in group.queries.items()
                if self._partition(name) in self._sinks or name.lower() in read
            }
            needed |= own
            read |= group.upstream if own else set()
        return needed

    def take_gained(self, names: Iterable[str]) -> set[str]:
        """Those that have become its own since the last call, and so are to be sent whole."""
        gained, self._gained = self._gained, set()
        return {name for name in names if self._partition(name) in gained}

    def begin(self, source: str, after: str | None) -> None:
        """Each partition begins when it is gained."""

    def declare(self, names: list[str], shape: Shape, afresh: bool) -> None:
        partitions = np.array([self._partition(name) for name in names])
        for partition, sink in self._sinks_of(partitions):
            sink.declare([names[place] for place in np.flatnonzero(partitions == partition)], shape, afresh)

    def rows(self, names: pa.Array, rows: Rows) -> None:
        coded = names.dictionary_encode()
        of_names = np.array([self._partition(name) for name in coded.dictionary.to_pylist()])
        partitions = of_names[coded.indices.to_numpy()]
        for partition, sink in self._sinks_of(of_names):
            sink.rows(names.filter(partitions == partition), rows.where(partitions == partition))

    def remove(self, name: str) -> None:
        for _, sink in self._sinks_of([self._partition(name)]):
            sink.remove(name)

    def commit(self, position: str) -> None:
        for partition in sorted(self._unsent):
            self._sinks[partition].commit(f"{position}.{self._token}")
        self._unsent.clear()

    def _sinks_of(self, partitions: Iterable[int]) -> list[tuple[int, Sink]]:
        held = self._sinks.keys() & set(map(int, partitions))
        self._unsent |= held
        return [(partition, self._sinks[partition]) for partition in sorted(held)]

    def _partition(self, name: str) -> int:
        return zlib.crc32(name.lower().encode()) % self._membership.count

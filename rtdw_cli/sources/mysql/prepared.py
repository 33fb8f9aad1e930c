"""XA transactions. Their rows are logged when they are prepared, and count only once they commit."""

from rtdw_cli.sources.mysql import binlog
from rtdw_cli.sources.mysql.binlog import Events
from rtdw_cli.sources.mysql.block import Block

_HELD_BYTES = 64 << 20


class Prepared:
    """Holds their events in memory. One that it can't vouch for is made up for by a snapshot."""

    def __init__(self) -> None:
        self.name = b""  # of the one that is being logged
        self._is_logging = False
        self._runs: list[Events] | None = None
        self._held: dict[bytes, list[Events]] = {}

    def begin(self) -> None:
        self._is_logging, self._runs = True, []

    def hold(self, events: Events) -> bool:
        """Keep the events, if they belong to such a transaction."""
        kept = events[events.find(binlog.TABLE_MAP, *binlog.OPS)] if self._is_logging else None
        if kept and self._runs is not None:
            first = kept.starts[0]
            copy = Block(kept.block.data[first : kept.ends[-1]])
            self._runs.append(Events(copy, kept.starts - first, kept.ends - first, kept.file))
            sizes = [len(run.block.data) for runs in (self._runs, *self._held.values()) for run in runs]
            if sum(sizes) > _HELD_BYTES:
                self.spoil()
        return self._is_logging

    def spoil(self) -> None:
        """The events of the one that is being logged are not the whole story."""
        self._runs = None

    def end(self) -> None:
        if self._runs is not None:
            self._held[self.name] = self._runs
        self._is_logging, self._runs = False, None

    def take(self, name: bytes) -> list[Events] | None:
        """A transaction's events; None if it was prepared before this run began, or was spoiled."""
        return self._held.pop(name, None)

"""How a warehouse has moved between one status and the next."""

from collections import defaultdict, deque

from rtdw_cli.serving.status import Status

_KEPT = 200  # readings: more than a screen is wide


class Rates:
    """Recent readings, oldest first."""

    def __init__(self) -> None:
        self.commits: deque[float] = deque(maxlen=_KEPT)  # a second
        self.changes: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT))  # a second, by table
        self.lags: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT))  # by source
        self._previous: Status | None = None

    @property
    def latest(self) -> dict[str, float]:
        return {name: readings[-1] for name, readings in self.changes.items() if readings}

    def add(self, status: Status) -> None:
        previous, self._previous = self._previous, status
        for source in status.sources:
            self.lags[source.name].append(source.lag_seconds or 0)
        if previous and (seconds := status.at - previous.at) > 0:
            self.commits.append((status.warehouse.seq - previous.warehouse.seq) / seconds)
            before = {table.name: table.changes for table in previous.tables}
            for table in status.tables:
                self.changes[table.name].append(max(table.changes - before.get(table.name, 0), 0) / seconds)

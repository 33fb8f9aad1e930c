"""How fast a snapshot goes, and when it has gone far enough for the loader to keep what there is."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from rtdw_cli.progress import Report
from rtdw_cli.stream.writer import Writer

Table = TypeVar("Table")

_FIRST_HOLD_ROWS = 100_000
_LONGEST_STRETCH = 20  # times the first
_ROW_BYTES = 100  # wider rows count as several
_LEAST_ROW_BYTES = 32  # on a server's disk
_PIECES_A_SECOND = 10


class _Pause(Protocol):
    def __call__(self, seconds: float, wake_on: Sequence[int] = ()) -> None: ...


class Pace:
    """Of one snapshot, across its tables."""

    def __init__(self, max_rate: int | None, pause: Callable[[float], None]) -> None:
        self._max_rate, self._pause = max_rate, pause
        self._first_stretch = min(max_rate or _FIRST_HOLD_ROWS, _FIRST_HOLD_ROWS)
        self._sent = 0
        self._hold_at = self._first_stretch
        self._piece_at = time.monotonic()

    def is_large(self, table_bytes: int) -> bool:
        """Whether a table may be long enough for a hold, and so is worth reading in key order."""
        return table_bytes >= self._first_stretch * _LEAST_ROW_BYTES

    def pieces(self, rows: int, size: int = 0) -> Iterator[slice]:
        """A block of rows, of `size` bytes, in pieces that each come no sooner than the rate allows."""
        step = max(self._max_rate // _PIECES_A_SECOND if self._max_rate else rows, 1)
        for start in range(0, rows, step):
            count = min(step, rows - start)
            self.wait(count)
            self._sent += max(count, size * count // rows // _ROW_BYTES)
            yield slice(start, start + count)

    def wait(self, rows: int) -> None:
        """Until the rate allows for so many more. Time lost to a slow server or reader earns no burst."""
        if self._max_rate:
            self._piece_at = max(self._piece_at + rows / self._max_rate, time.monotonic())
            self._pause(max(self._piece_at - time.monotonic(), 0))

    def calls_for_hold(self) -> bool:
        """True once a stretch. Each hold ends a file in the warehouse, so the stretches grow."""
        if self._sent < self._hold_at:
            return False
        first = self._first_stretch
        self._hold_at = self._sent + min(max(self._sent // 4, first), _LONGEST_STRETCH * first)
        return True


class Copying(NamedTuple, Generic[Table]):
    """Where a snapshot's rows go, and who hears of them."""

    writer: Writer
    pause: _Pause
    report: Report
    pace: Pace
    hold: Callable[[Table], None]  # given the table that is under way, with what it has `copied`

"""One run's stream, which outlasts connections: what is committed on it, and what the loader has stored."""

import os
import stat
import time
from collections.abc import Sequence

import numpy as np

from rtdw_cli.errors import Failure
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.holding import Holder
from rtdw_cli.sources.postgres.position import Position, State
from rtdw_cli.sources.source import CaptureOptions, pause
from rtdw_cli.stream.events import Batch, Commit
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer

_LOADER_SECONDS = 3  # from the open line, for a loader to start and show itself
_POLL_SECONDS = 0.005


def stored_progress(handshake: Handshake) -> tuple[str | None, State | None]:
    stored = handshake.stored()
    if stored.position is None:
        return None, None
    try:
        return stored.position, State.decode(stored.state)
    except ValueError:
        raise Failure(
            f"the warehouse has a source named {handshake.source} that is not a PostgreSQL database.",
            "If it was polled, give --poll. Else give this one a name of its own: --name NAME",
        ) from None


class Output:
    def __init__(self, writer: Writer, handshake: Handshake, options: CaptureOptions) -> None:
        self.writer = writer
        self.handshake = handshake
        self.position, self.state = stored_progress(handshake)
        self.holder = Holder(writer, handshake, options, "postgres")
        self.commits = 0
        self._opened_at = 0.0
        self._is_loaded = False

    def open(self) -> None:
        self.writer.control(self.handshake.open_line(self.position))
        self._opened_at = self._opened_at or time.monotonic()

    def commit(
        self,
        position: Position,
        state: State,
        microseconds: int | None,
        gauges: dict[str, float] | None = None,
        within: tuple[Batch, int] | None = None,
    ) -> None:
        """Write a commit line: by itself, or `within` a batch at a line."""
        changed = None if state == self.state else state.encode()
        ts = None if microseconds is None else instant(microseconds)
        line = Commit(self.handshake.source, str(position), ts, changed, gauges)
        if within:
            self.writer.batch(Batch(within[0].rows, [line], np.array([within[1]]), within[0].rejects))
        else:
            self.writer.control(line)
        self.position, self.state = line.position, state
        self.commits += 1
        self.holder.committed()

    def pause(self, seconds: float, wake_on: Sequence[int] = ()) -> None:
        pause(self.writer, seconds, wake_on)

    def is_loaded(self) -> bool:
        self._is_loaded = self._is_loaded or self.handshake.is_loaded()
        return self._is_loaded

    def await_loader(self) -> bool:
        """Whether a loader is reading, once it has had time to start."""
        mode = os.fstat(self.writer.descriptor).st_mode
        may_come = (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)) and not self.handshake.is_look
        deadline = self._opened_at + _LOADER_SECONDS if may_come else 0
        while not self.is_loaded() and time.monotonic() < deadline:
            self.pause(_POLL_SECONDS)
        return self.is_loaded()

    def await_storing(self, seconds: float) -> None:
        """Give the loader a moment to store the last commit."""
        deadline = time.monotonic() + seconds
        while (
            self.is_loaded()
            and self.handshake.stored().position != self.position
            and time.monotonic() < deadline
        ):
            self.pause(_POLL_SECONDS)

    def stored_lsn(self) -> int:
        if self.handshake.held():  # then the stored position may be another slot's, or another server's
            return 0
        position = self.handshake.stored().position
        return Position.parse(position).lsn if position else 0

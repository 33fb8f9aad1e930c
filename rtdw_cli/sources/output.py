"""The stream of a run that reads a server's log, which outlasts its connections."""

import os
import stat
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import msgspec
import numpy as np

from rtdw_cli.errors import Failure
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.holding import Holder
from rtdw_cli.sources.source import CaptureOptions
from rtdw_cli.stream.events import Batch, Commit, Hold
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer

State = TypeVar("State", bound=msgspec.Struct)

_LOADER_SECONDS = 3  # from the open line, for a loader to start and show itself
_POLL_SECONDS = 0.005
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.1, 5.0


def stored_progress(
    handshake: Handshake, kind: type[State], what: str, is_ours: Callable[[State], bool] = lambda state: True
) -> tuple[str | None, State | None]:
    """The stored position and state, which must be those of `what` is being captured."""
    stored = handshake.stored()
    if stored.position is None:
        return None, None
    try:
        if is_ours(state := msgspec.convert(stored.state, kind, str_keys=True)):
            return stored.position, state
    except ValueError:
        pass
    raise Failure(
        f"the warehouse has a source named {handshake.source} that is not {what}.",
        "If it was polled, give --poll. Else give this one a name of its own: --name NAME",
    )


class Output(Generic[State]):
    """What has been committed on the stream, and what the loader has stored."""

    def __init__(
        self,
        writer: Writer,
        handshake: Handshake,
        options: CaptureOptions,
        kind: str,
        progress: tuple[str | None, State | None],
    ) -> None:
        self.writer, self.handshake, self._options = writer, handshake, options
        self.position, self.state = progress
        self.holder = Holder(writer, handshake, options, kind)
        self.commits = self._opens = 0
        self._opened_at = 0.0
        self._is_loaded = False

    def keep_connected(
        self, run: Callable[[], None], lost: type[Failure], busy: tuple[type[Failure], ...] = ()
    ) -> None:
        """Call `run`. A follower whose stream has begun calls it again when it raises `lost` or `busy`."""
        seconds = _FIRST_RETRY_SECONDS
        while True:
            opens = self._opens
            try:
                return run()
            except (lost, *busy) as error:
                if not (self._options.follow and self._opens):
                    raise
                if self._opens > opens:
                    seconds = _FIRST_RETRY_SECONDS
                    self._options.warn(f"{error} Connecting again.")
            self.pause(seconds)
            seconds = min(2 * seconds, _LAST_RETRY_SECONDS)

    def open(self, held: Hold | None = None) -> None:
        self.holder.open(self.position, held)
        self._opens += 1
        self._opened_at = self._opened_at or time.monotonic()

    def hold(self, position: object, state: State) -> None:
        self.holder.hold(str(position), msgspec.to_builtins(state, str_keys=True))

    def commit(
        self,
        position: object,
        state: State,
        microseconds: int | None,
        gauges: dict[str, float] | None = None,
        within: tuple[Batch, int] | None = None,
    ) -> None:
        """Write a commit line: by itself, or `within` a batch at a line."""
        changed = None if state == self.state else msgspec.to_builtins(state, str_keys=True)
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
        self.writer.pause(seconds, wake_on)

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
        while self.is_loaded() and (asked_at := time.monotonic()) < deadline:
            if self.handshake.stored().position == self.position:
                return
            # The state of many tables is slow to read, and the loader needs the processor.
            self.pause(max(_POLL_SECONDS, 4 * (time.monotonic() - asked_at)))

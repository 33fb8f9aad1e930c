"""One run's stream, which outlasts connections: what has been committed on it."""

from collections.abc import Sequence

import msgspec

from rtdw_cli.errors import Failure
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.holding import Holder
from rtdw_cli.sources.mysql.position import Position, State
from rtdw_cli.sources.source import CaptureOptions, pause
from rtdw_cli.stream.events import Commit
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer


def stored_progress(handshake: Handshake, database: str) -> tuple[str | None, State | None]:
    stored = handshake.stored()
    if stored.position is None:
        return None, None
    try:
        if (state := msgspec.convert(stored.state, State)).database == database:
            return stored.position, state
    except ValueError:
        pass
    raise Failure(
        f"the warehouse has a source named {handshake.source} that is not the MySQL database {database}.",
        "If it was polled, give --poll. Else give this one a name of its own: --name NAME",
    )


class Output:
    def __init__(self, writer: Writer, handshake: Handshake, database: str, options: CaptureOptions) -> None:
        self.writer, self._handshake = writer, handshake
        self.position, self.state = stored_progress(handshake, database)
        self.holder = Holder(writer, handshake, options, f"mysql {database}")
        self.commits = 0
        self.opens = 0

    def open(self) -> None:
        self.writer.control(self._handshake.open_line(self.position))
        self.opens += 1

    def commit(
        self, position: Position, state: State, microseconds: int, gauges: dict[str, float] | None = None
    ) -> None:
        changed = None if state == self.state else msgspec.to_builtins(state)
        ts = instant(microseconds)
        self.writer.control(Commit(self._handshake.source, str(position), ts, changed, gauges))
        self.position, self.state = str(position), state
        self.commits += 1
        self.holder.committed()

    def pause(self, seconds: float, wake_on: Sequence[int] = ()) -> None:
        pause(self.writer, seconds, wake_on)

"""The control lines of a capture from Kafka."""

import time

import msgspec

from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.kafka.position import Marks, spell
from rtdw_cli.stream.events import Commit
from rtdw_cli.stream.spelling import instant
from rtdw_cli.stream.writer import Writer


class Output:
    def __init__(self, writer: Writer, handshake: Handshake, marks: Marks) -> None:
        self.writer, self.marks = writer, marks
        self._handshake = handshake
        self._position = handshake.stored().position
        self._committed = dict(marks)

    @property
    def has_moved(self) -> bool:
        return self.marks != self._committed

    def open(self) -> None:
        """Sent again, it has the loader drop what has come since the last commit."""
        # As files: a bad message goes to rejects, and one topic's rows may be on many clocks.
        self.writer.control(self._handshake.open_line(self._position, files=True))

    def commit(self, state: msgspec.Struct | None = None, ts: str | None = None) -> None:
        self._position, self._committed = spell(self.marks), dict(self.marks)
        ts = ts or instant(time.time_ns() // 1000)
        self.writer.control(Commit(self._handshake.source, self._position, ts, msgspec.to_builtins(state)))

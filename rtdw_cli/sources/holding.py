"""A source's side of holds: asking the loader to keep part of a snapshot, and taking it up again."""

import secrets
import time
from typing import Any

from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.source import pause
from rtdw_cli.stream.events import Hold, Resume
from rtdw_cli.stream.writer import Writer

_STORING_SECONDS = 5
_POLL_SECONDS = 0.02


class Holder:
    def __init__(self, writer: Writer, handshake: Handshake, resync: tuple[str, ...] | None) -> None:
        self._writer, self._handshake = writer, handshake
        self._resync = None if resync is None else list(resync)
        held = handshake.held()
        # A --resync goes on with the snapshot that it began itself, and with no other.
        self._id = held.id if held and self._resync in (None, held.state.get("resync")) else None

    def hold(self, position: str, state: dict[str, Any]) -> None:
        self._id = secrets.token_hex(8)
        self._writer.control(
            Hold(self._handshake.source, self._id, position, state | {"resync": self._resync})
        )

    def held(self) -> Hold | None:
        """The hold to go on from. After a lost connection, it may still be on its way down the pipe."""
        deadline = time.monotonic() + _STORING_SECONDS
        while self._id and time.monotonic() < deadline:
            if (held := self._handshake.held()) and held.id == self._id:
                return held
            pause(self._writer, _POLL_SECONDS)
        return None

    def resume(self, held: Hold) -> None:
        self._resync = held.state.get("resync")
        self._writer.control(Resume(held.source, held.id))

    def abandon(self) -> None:
        self._id = None

    def committed(self) -> None:
        self._id = self._resync = None

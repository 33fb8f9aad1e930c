"""A source's side of holds: asking the loader to keep part of a snapshot, and taking it up again."""

import secrets
import time
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.source import CaptureOptions
from rtdw_cli.stream.arrays import Mask
from rtdw_cli.stream.events import DELETE, INSERT, Hold, Resume, Rows
from rtdw_cli.stream.writer import Writer

DISCARDED = "the snapshot that was cut off can't be resumed, so it is discarded."

_STORING_SECONDS = 5
_POLL_SECONDS = 0.02


class Holder:
    def __init__(self, writer: Writer, handshake: Handshake, options: CaptureOptions, kind: str) -> None:
        """Only a run with the same selection, from the same `kind` of database, may resume a hold."""
        self._writer, self._handshake = writer, handshake
        self._scope = f"{kind} {options.selection!r}"
        self._resync = None if options.resync is None else list(options.resync)
        self._id: str | None = None
        held = handshake.held()
        # A --resync goes on with the snapshot that it began itself, and with no other.
        if held and held.state.get("scope") == self._scope and self._resync in (None, held.state["resync"]):
            self._id = held.id

    def hold(self, position: str, state: dict[str, Any]) -> None:
        """Ask the loader, if one is reading, to keep what has been sent since the last commit."""
        if self._handshake.is_loaded():
            self._id = secrets.token_hex(8)
            state = state | {"scope": self._scope, "resync": self._resync}
            self._writer.control(Hold(self._handshake.source, self._id, position, state))

    def held(self) -> Hold | None:
        """The hold to go on from. After a lost connection, it may still be on its way down the pipe."""
        deadline = time.monotonic() + _STORING_SECONDS
        while self._id and time.monotonic() < deadline:
            if (held := self._handshake.held()) and held.id == self._id:
                return held
            self._writer.pause(_POLL_SECONDS)
        return None

    def open(self, after: str | None, held: Hold | None = None) -> None:
        """Begin the stream, with the rows that a hold has kept or else with none."""
        line = self._handshake.open_line(after)
        self._writer.control(msgspec.structs.replace(line, resumes=held.id if held else None))
        if held:
            self._resync = held.state.get("resync")
            self._writer.control(Resume(held.source, held.id))

    def abandon(self) -> None:
        self._id = None

    def committed(self) -> None:
        self._id = self._resync = None


def within_copied(rows: Rows, is_inside: Mask, was_inside: Mask) -> list[Rows]:
    """Changes as they affect the keys that an unfinished snapshot has passed. Its rest brings the others.

    The masks are of each change's new key and its old one. One that crosses over is an insert or a delete.
    """
    found = []
    if (leaves := was_inside & ~is_inside).any():
        gone = rows.where(leaves)
        old, ops = pa.Table.from_struct_array(gone.before), np.full(len(gone), DELETE)
        found.append(replace(gone, values=old, ops=ops, before=None, unchanged=None))
    if (enters := is_inside & ~was_inside).any():
        before = pc.if_else(enters, None, rows.before)
        rows = replace(rows, ops=np.where(enters, INSERT, rows.ops), before=before)
    return [*found, rows.where(is_inside)] if is_inside.any() else found

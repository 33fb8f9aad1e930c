"""The merged stream.

A large snapshot goes ahead of its commit, up to each hold, so that the loader saves it unseen. A loader has
one transaction under way at a time. To let another source through, an open line sets the snapshot aside,
and a resume line later takes it up again, just as if its pipeline had been cut.
"""

import time

import msgspec
import pyarrow as pa

from rtdw_cli.flow.order.groups import Group
from rtdw_cli.flow.order.parents import Stored
from rtdw_cli.stream.arrays import joined_bytes
from rtdw_cli.stream.events import Control, Open, Resume
from rtdw_cli.stream.writer import Writer

_WRITE_BYTES = 1 << 20
_STORING_SECONDS = 10
_POLL_SECONDS = 0.005


class Outlet:
    def __init__(self, stored: Stored) -> None:
        self._stored, self._writer, self._unwritten = stored, Writer(), bytearray()
        self.pause = self._writer.pause
        self.positions: dict[str, str | None] = {}  # that the output has reached
        self._opens: dict[str, Open] = {}
        self._is_in_files = False  # as the latest open line says
        self._under_way: Group | None = None

    def open(self, line: Open, text: bytes) -> None:
        self._set_aside()
        self._opens[line.source], self.positions[line.source] = line, line.after
        self._is_in_files = line.files
        self._write(text)

    def hold(self, group: Group) -> None:
        stage = group.offered
        assert stage
        self._send(group, stage.hold.source, stage.pieces)
        self._control(stage.hold)
        self._under_way, group.passed, group.offered = group, stage, None

    def commit(self, group: Group, position: str) -> None:
        self._send(group, group.source, len(group.pieces))
        self._write(group.line)
        self._under_way, self.positions[group.source] = None, position
        if group.size > _WRITE_BYTES:
            self.flush()

    def takes_as_it_is(self, source: str) -> bool:
        """Whether a transaction of the source needs no line of ours before it."""
        return self._under_way is None and self._opens[source].files == self._is_in_files

    def commit_many(self, transactions: pa.StringArray, positions: dict[str, str]) -> None:
        self._write(memoryview(joined_bytes(transactions)))
        self.positions.update(positions)

    def flush(self) -> None:
        data, self._unwritten = self._unwritten, bytearray()
        self._writer.write(data)

    def _send(self, group: Group, source: str, stop: int) -> None:
        """Write the pieces up to `stop` that the loader lacks."""
        if group is not self._under_way:
            self._set_aside()
            if group.passed:
                self._reopen(source, group.passed.hold.id)
                self._control(Resume(source, group.passed.hold.id, group.passed.hold.via))
            # The latest open line tells a reader whether the lines that follow are a database's or a file's.
            elif group.pieces and (self._opens[source].files != self._is_in_files or not group.is_holdable):
                self._reopen(source, group.resumes)
        for piece in group.pieces[group.passed.pieces if group.passed else 0 : stop]:
            self._write(memoryview(piece.block.data)[piece.start : piece.stop])

    def _set_aside(self) -> None:
        group, self._under_way = self._under_way, None
        if not (group and group.passed):
            return
        hold = group.passed.hold
        self.flush()
        deadline = time.monotonic() + _STORING_SECONDS
        while self._stored.hold_id(hold.source) != hold.id:
            if time.monotonic() > deadline:  # no loader keeps it, so all of it must go with its commit
                group.passed, group.is_holdable = None, False
                break
            time.sleep(_POLL_SECONDS)
        self._reopen(hold.source, None)

    def _reopen(self, source: str, resumes: str | None) -> None:
        own, after = self._opens[source], self.positions[source]
        afresh, self._is_in_files = own.afresh and after == own.after, own.files
        self._control(msgspec.structs.replace(own, after=after, afresh=afresh, resumes=resumes))

    def _control(self, line: Control) -> None:
        self._write(msgspec.json.encode(line) + b"\n")

    def _write(self, data: bytes | memoryview) -> None:
        if len(self._unwritten) + len(data) > _WRITE_BYTES:
            self.flush()
            self._writer.write(data)
        else:
            self._unwritten += data

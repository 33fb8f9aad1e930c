"""A slot's log: messages in, acknowledgements out, and the position that they add up to."""

import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psycopg

from rtdw_cli.sources.postgres.copying import BLOCK_BYTES, Copy, Pause
from rtdw_cli.sources.postgres.pgoutput import BEGIN, COMMIT, KEEPALIVE, Messages
from rtdw_cli.sources.postgres.position import POSTGRES_EPOCH, Position, spell_lsn
from rtdw_cli.sources.postgres.server import Connection, Disconnected, Server
from rtdw_cli.sources.postgres.slots import InUse, released_slot

# The server sends each message in a packet of its own, and wakes a reader for each. One that naps lets the
# kernel join them, which halves the server's work. A Unix socket buffers too little for a long nap.
_TCP_NAP_SECONDS = 0.01
_UNIX_NAP_SECONDS = 0.0003
_GATHER_SECONDS = 0.2
_BEHIND_MICROSECONDS = 100_000
_PACE_SECONDS = 0.005  # between blocks when caught up; each has a fixed cost here and in the loader


class Log:
    def __init__(self, link: Connection, slot: str, publication: str, start: Position, pause: Pause) -> None:
        command = f"START_REPLICATION SLOT {slot} LOGICAL {spell_lsn(start.lsn)}"
        try:
            self._copy = Copy(link, f"{command} (proto_version '1', publication_names '{publication}')")
        except psycopg.errors.ObjectInUse:
            raise InUse(slot) from None
        self._link, self._pause = link, pause
        self._nap = _UNIX_NAP_SECONDS if link.info.host.startswith(("/", "@")) else _TCP_NAP_SECONDS
        self._unread = Messages.parse(bytearray(), [])
        self.is_behind = False
        self._read_at = 0.0
        self.position = start
        self.in_transaction = False

    def read(self, seconds: float, upto: int | None = None) -> Messages:
        """The next messages, or none after a wait. They stop before a commit at or past `upto`."""
        messages = self._unread if len(self._unread) else self._receive(seconds)
        stop = len(messages)
        marks = messages.find(BEGIN, KEEPALIVE)
        is_begin = messages.kinds[marks] == BEGIN
        if upto is not None and len(later := marks[is_begin & (messages.lsns(marks) >= upto)]):
            stop = int(later[0])
        taken, self._unread = messages[:stop], messages[stop:]
        self._advance(taken)
        if upto is not None and len(self._unread):
            self.position = self.position._replace(lsn=max(self.position.lsn, upto))
        return taken

    def has_reached(self, lsn: int) -> bool:
        return self.position.lsn >= lsn and not self.in_transaction

    def release(self, lsn: int) -> None:
        """Let the server forget the log before a place, and ask how far it has read."""
        self._report(lsn, lsn, ask=True)

    def ask(self) -> None:
        """Have the server say how far it has read, which it doesn't while other databases keep it busy."""
        self._report(0, 0, ask=True)

    def _receive(self, seconds: float) -> Messages:
        copy = self._copy
        time.sleep(max(0.0, self._read_at + _PACE_SECONDS - time.monotonic()))
        deadline = time.monotonic() + seconds
        while not copy.gather() and not copy.is_over and (left := deadline - time.monotonic()) > 0:
            self._pause(left, [copy.socket])
        deadline = time.monotonic() + _GATHER_SECONDS
        while self.is_behind and 0 < len(copy.data) < BLOCK_BYTES and time.monotonic() < deadline:
            time.sleep(self._nap)
            if not copy.gather():
                break
        if copy.is_over and not copy.sizes:
            raise Disconnected("lost the connection to PostgreSQL: the server is shutting down.")
        self._read_at = time.monotonic()
        return Messages.parse(*copy.take())

    def _advance(self, messages: Messages) -> None:
        edges = messages.find(BEGIN, COMMIT)
        if len(edges):
            self.in_transaction = bool(messages.kinds[edges[-1]] == BEGIN)
            commits = edges[messages.kinds[edges] == COMMIT]
            if len(commits):
                self.position = Position(*messages.commit(int(commits[-1])))
                self.is_behind = self._lag(messages, int(commits[-1])) > _BEHIND_MICROSECONDS
        elif self.in_transaction:
            self.is_behind = True
        keepalives = messages.find(KEEPALIVE)
        if len(keepalives):
            if not self.in_transaction:
                lsn = int(messages.lsns(keepalives[-1:])[0])
                self.position = self.position._replace(lsn=max(self.position.lsn, lsn))
            if messages.wants_reply(keepalives):
                # A server that is shutting down waits for this. With no flushed place, it releases nothing.
                self._report(int(messages.lsns(keepalives[-1:])[0]), 0, ask=False)

    def _lag(self, messages: Messages, commit: int) -> int:
        """From a commit to its sending, both by the server's clock."""
        sent = int(messages.block.longs(np.array([messages.starts[commit] - 8]))[0]) + POSTGRES_EPOCH
        return sent - messages.commit(commit)[1].microseconds

    def _report(self, received: int, flushed: int, ask: bool) -> None:
        if not self._copy.is_over:
            now = time.time_ns() // 1000 - POSTGRES_EPOCH
            self._link.pgconn.put_copy_data(
                struct.pack(">cqqqq?", b"r", received, flushed, flushed, now, ask)
            )
            self._link.pgconn.flush()


@contextmanager
def open_log(
    server: Server, db: Connection, slot: str, publication: str, start: Position, pause: Pause
) -> Iterator[Log]:
    """The log of a lasting slot, on a connection of its own."""
    with server.connect(replication=True) as link:
        released_slot(db, slot)
        yield Log(link, slot, publication, start, pause)

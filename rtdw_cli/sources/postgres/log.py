"""A slot's log: messages in, acknowledgements out, and the position that they add up to."""

import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from rtdw_cli.sources.postgres.backlog import Backlog
from rtdw_cli.sources.postgres.copying import BLOCK_BYTES, Copy, Pause
from rtdw_cli.sources.postgres.pgoutput import BEGIN, COMMIT, KEEPALIVE, Messages
from rtdw_cli.sources.postgres.position import POSTGRES_EPOCH, Position, spell_lsn
from rtdw_cli.sources.postgres.server import Connection, Disconnected, Server
from rtdw_cli.sources.postgres.slots import InUse, advance_slot, released_slot

# The server sends each message in a packet of its own, and wakes a reader for each. One that naps lets the
# kernel join them, which halves the server's work. A Unix socket buffers too little for a long nap.
_TCP_NAP_SECONDS = 0.01
_UNIX_NAP_SECONDS = 0.0003
_GATHER_SECONDS = 0.2
_BEHIND_MICROSECONDS = 100_000
_PACE_SECONDS = 0.005  # between blocks when caught up; each has a fixed cost here and in the loader


class Log:
    """Replication from a position. Given a backlog, it reads that first, and starts at its end."""

    def __init__(
        self,
        link: Connection,
        slot: str,
        publication: str,
        start: Position,
        pause: Pause,
        backlog: Backlog | None = None,
    ) -> None:
        self._link, self._slot, self._publication, self._pause = link, slot, publication, pause
        self._nap = _UNIX_NAP_SECONDS if link.info.host.startswith(("/", "@")) else _TCP_NAP_SECONDS
        self._unread = Messages.empty()
        self._read_at = 0.0
        self.backlog = backlog
        self.position = start
        self.in_transaction = False
        self.is_behind = True
        self._copy = None if backlog else self._start()

    def read(self, seconds: float, upto: int | None = None) -> Messages:
        """The next messages, or none after a wait. They stop before a commit at or past `upto`."""
        messages = self._unread if len(self._unread) else self._receive(seconds)
        messages, self._unread = (messages, messages[:0]) if upto is None else messages.cut(upto)
        self._advance(messages)
        if upto is not None and len(self._unread):
            self._pass(upto)
        return messages

    def has_reached(self, lsn: int) -> bool:
        return self.position.lsn >= lsn and not self.in_transaction

    def release(self, lsn: int) -> None:
        """Let the server forget the log before a place, and ask how far it has read."""
        if self._copy:
            self._report(lsn, lsn, ask=True)
        else:
            advance_slot(self._link, self._slot, lsn)

    def ask(self) -> None:
        """Have the server say how far it has read, which it doesn't while other databases keep it busy."""
        self._report(0, 0, ask=True)

    def _start(self) -> Copy:
        copy = Copy(
            self._link,
            f"START_REPLICATION SLOT {self._slot} LOGICAL {spell_lsn(self.position.lsn)}"
            f" (proto_version '1', messages 'true', publication_names '{self._publication}')",
        )
        try:
            while not copy.gather() and not copy.has_begun:
                self._pause(1, [copy.socket])
        except psycopg.errors.ObjectInUse:
            raise InUse(self._slot) from None
        return copy

    def _receive(self, seconds: float) -> Messages:
        if self.backlog:
            if (messages := self.backlog.receive(seconds)) is not None:
                return messages
            self._pass(self.backlog.end)
            self.backlog = None
            return Messages.empty()
        copy = self._copy = self._copy or self._start()
        time.sleep(max(0.0, self._read_at + _PACE_SECONDS - time.monotonic()))
        deadline = time.monotonic() + seconds
        while not (copy.gather() or copy.sizes or copy.is_over) and (left := deadline - time.monotonic()) > 0:
            self._pause(left, [copy.socket])
        deadline = time.monotonic() + _GATHER_SECONDS
        while self.is_behind and 0 < len(copy.data) < BLOCK_BYTES and time.monotonic() < deadline:
            time.sleep(self._nap)
            if not copy.gather():
                break
        if copy.is_over and not copy.sizes:
            raise Disconnected("lost the connection to PostgreSQL: the server is shutting down.")
        self._read_at = time.monotonic()
        return Messages.from_replication(*copy.take())

    def _advance(self, messages: Messages) -> None:
        edges = messages.find(BEGIN, COMMIT)
        if len(edges):
            self.in_transaction = bool(messages.kinds[edges[-1]] == BEGIN)
            commits = edges[messages.kinds[edges] == COMMIT]
            if len(commits):
                self.position = Position(*messages.commit(int(commits[-1])))
                self.is_behind = bool(self.backlog) or messages.lag(int(commits[-1])) > _BEHIND_MICROSECONDS
        elif self.in_transaction:
            self.is_behind = True
        if len(keepalives := messages.find(KEEPALIVE)):
            read = int(messages.lsns(keepalives)[-1])
            if not self.in_transaction:
                self._pass(read)
                self.is_behind &= bool(keepalives[-1] < len(messages) - 1)
            if messages.wants_reply(keepalives):
                # A server that is shutting down waits for this. With no flushed place, it releases nothing.
                self._report(read, 0, ask=False)

    def _pass(self, lsn: int) -> None:
        """Move on to a place before which there is no further commit."""
        self.position = self.position._replace(lsn=max(self.position.lsn, lsn))

    def _report(self, received: int, flushed: int, ask: bool) -> None:
        if self._copy and not self._copy.is_over:
            now = time.time_ns() // 1000 - POSTGRES_EPOCH
            self._link.pgconn.put_copy_data(
                struct.pack(">cqqqq?", b"r", received, flushed, flushed, now, ask)
            )
            self._link.pgconn.flush()


@contextmanager
def open_log(
    server: Server,
    db: Connection,
    slot: str,
    publication: str,
    start: Position,
    pause: Pause,
    backlog: Backlog | None = None,
) -> Iterator[Log]:
    """The log of a lasting slot, on a connection of its own."""
    with server.connect(replication=True) as link:
        released_slot(db, slot)
        yield Log(link, slot, publication, start, pause, backlog)

"""The log as transactions: where they end, and the position that the last whole one leaves."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rtdw_cli.sources.mysql import binlog
from rtdw_cli.sources.mysql.binlog import Events
from rtdw_cli.sources.mysql.dump import Dump
from rtdw_cli.sources.mysql.gtids import Gtids, parse_gtids
from rtdw_cli.sources.mysql.packets import Pause
from rtdw_cli.sources.mysql.position import Place, Position
from rtdw_cli.sources.mysql.server import Connection
from rtdw_cli.stream.arrays import Mask

_STANDALONE = 1  # a flag of MariaDB's GTID event: the transaction is one statement, with no commit


class Run(NamedTuple):
    """Events. If a transaction ends among them, the first `whole` bring the log to its `position`."""

    events: Events
    whole: int


class Log:
    def __init__(self, link: Connection, position: Position, pause: Pause) -> None:
        self.position = position
        self.microseconds = 0  # when the last whole transaction committed
        self._in_transaction = False
        self._gtids = parse_gtids(position.gtids, link.is_mariadb)  # with that of an unfinished transaction
        self._dump = Dump(link, self._gtids if self._gtids and position.gtids else position.place, pause)
        self._runs: Iterator[Events] = iter(())
        self._held: Events | None = None
        self._created = 0  # of the file that is being read; 0 until the server has begun to send
        self._begun_at = self._begun_rank = 0  # of the last transaction to begin
        self._is_open = False  # a BEGIN has come, so that a statement does not end the transaction
        self._offset = 0
        self._has_wrapped = False  # offsets have 32 bits, and one transaction may take a file past that

    @property
    def is_at_rest(self) -> bool:
        """Whether `position` covers all that has been read."""
        return not self._in_transaction and not self._has_wrapped

    def await_start(self) -> None:
        """Wait until the server has agreed to send the log. No change comes before a file's format."""
        while not self._created:
            self.read(1)

    def has_reached(self, place: Place) -> bool:
        return self.position.place.rank >= place.rank

    def has_passed(self, place: Place) -> bool:
        """Whether a later transaction has been read. The server sends one a moment before queries see it."""
        return self._begun_rank > place.rank

    def read(self, seconds: float, upto: Place | None = None) -> Run | None:
        """The next events, if any come soon. It stops at `upto`, which must lie between transactions."""
        events = self._held or next(self._runs, None)
        if events is None:
            self._runs = self._dump.read(seconds)
            if (events := next(self._runs, None)) is None:
                return None
        self._held = None
        if upto and events.file == upto.file:
            later = np.flatnonzero(events.are(*binlog.BEGINS) & (events.offsets() > upto.offset))
            if len(later):
                events, self._held = events[: later[0]], events[later[0] :]
                whole = self._pass(events)
                self._move(upto)
                return Run(events, whole)
        return Run(events, self._pass(events))

    def _pass(self, events: Events) -> int:
        if not len(events) or events.kinds[0] == binlog.ROTATE:
            return 0
        if events.kinds[0] == binlog.FORMAT:
            self._created = int(events.block.little(events.starts, 4)[0])
            self._offset, self._has_wrapped = 0, False
        offsets = events.offsets()
        is_inside = self._inside(events)
        self._in_transaction = bool(is_inside[-1])
        logged = offsets[(offsets > 0) & ~events.are(binlog.HEARTBEAT, binlog.MARIADB_GTID_LIST)]
        self._has_wrapped |= bool((np.diff(logged, prepend=self._offset) < -(2**31)).any())
        self._offset = int(logged[-1]) if len(logged) else self._offset
        for index in events.find(binlog.HEARTBEAT).tolist():
            offsets[index] *= events.body(index) == events.file.encode()
        rests = np.flatnonzero(~is_inside & (offsets > 0))
        whole = int(rests[-1]) + 1 if len(rests) and not self._has_wrapped else 0
        self._note_begins(events[:whole])
        if whole:
            self.microseconds = self._begun_at
            self.position = self.position._replace(gtids=None if self._gtids is None else str(self._gtids))
            self._move(Place(events.file, int(offsets[whole - 1])))
        self._note_begins(events[whole:])
        return whole

    def _move(self, place: Place) -> None:
        # Asked by ids, the server starts at the top of a file and skips what they cover.
        if place.rank > self.position.place.rank:
            self.position = self.position._replace(place=place, created=self._created)

    def _inside(self, events: Events) -> Mask:
        """For each event, whether a transaction is unfinished after it."""
        begins, opens = events.are(*binlog.BEGINS), events.say(b"BEGIN")
        closes = events.are(binlog.XID, binlog.XA_PREPARE, binlog.FORMAT) | events.say(b"COMMIT")
        flagged = events.find(binlog.MARIADB_GTID)
        opens[flagged] = events.block.bytes[events.starts[flagged] + binlog.HEADER + 12] & _STANDALONE == 0
        statements = np.flatnonzero(events.are(binlog.QUERY) & ~opens & ~closes)
        for index in statements.tolist():
            text = events.query(index)[1]
            opens[index], closes[index] = text.startswith(b"XA START"), text == b"ROLLBACK"
        is_open = _latest(opens, closes | begins, self._is_open)
        closes[statements] |= ~is_open[statements]
        self._is_open = bool(is_open[-1])
        return _latest(begins | opens, closes, self._in_transaction)

    def _note_begins(self, events: Events) -> None:
        if not len(begins := events[events.find(*binlog.BEGINS)]):
            return
        self._begun_at = int(begins[-1:].times()[0])
        self._begun_rank = Place(events.file, int(begins[-1:].offsets()[0])).rank
        gtids: Gtids | None = None
        if self._gtids is not None and begins.are(binlog.GTID, binlog.MARIADB_GTID).all():
            gtids = self._gtids.plus(begins.block, begins.starts, begins.starts + binlog.HEADER)
        self._gtids = gtids


def _latest(on: Mask, off: Mask, before: bool) -> Mask:
    """A switch's state after each step. A step that does both turns it on."""
    last = np.maximum.accumulate(np.where(on | off, np.arange(len(on)), -1))
    return np.where(last < 0, before, on[last])

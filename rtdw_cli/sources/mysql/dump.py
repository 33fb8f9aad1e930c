"""Asking the server for its log, as a replica does."""

import secrets
import struct
import time
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pymysql
from pymysql.constants import COMMAND

from rtdw_cli.errors import Failure
from rtdw_cli.sources.mysql import binlog
from rtdw_cli.sources.mysql.binlog import Events
from rtdw_cli.sources.mysql.checksums import CHECKSUM_BYTES, verify
from rtdw_cli.sources.mysql.gtids import Gtids, MysqlGtids
from rtdw_cli.sources.mysql.packets import BLOCK_BYTES, Answer, Packets, Pause, end_marks
from rtdw_cli.sources.mysql.position import Place
from rtdw_cli.sources.mysql.server import Connection, Disconnected, code_of, reason_of
from rtdw_cli.stream.blocks import block_bytes

FIRST_OFFSET = 4
_HEARTBEAT_NANOSECONDS = 500_000_000
_SILENCE_SECONDS = 30
_DUMP_BY_GTID = 0x1E
_UNREADABLE_LOG = 1236
# A replica that names a checksum gets events as they are, and the one before the first format without any.
_SETTINGS = f"""
    SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', @mariadb_slave_capability = 4,
        @master_heartbeat_period = {_HEARTBEAT_NANOSECONDS},
        @source_heartbeat_period = {_HEARTBEAT_NANOSECONDS}
"""


class Gap(Failure):
    """The server's log does not go on from the stored position."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the server's binary log does not go on from the warehouse's position: {reason}.",
            "To take a new snapshot, and keep only the difference, run again with --resync.",
        )


class Dump:
    """The log from a place on, or else all that some ids leave out."""

    def __init__(self, link: Connection, start: Place | Gtids, pause: Pause) -> None:
        replica = 2**31 + secrets.randbelow(2**31)  # the server hangs up on another replica with this number
        link.rows(_SETTINGS)
        command: int = COMMAND.COM_BINLOG_DUMP
        if isinstance(start, Place):
            request = struct.pack("<IHI", start.offset, 0, replica) + start.file.encode()
        elif isinstance(start, MysqlGtids):
            ids, command = start.encode(), _DUMP_BY_GTID
            request = struct.pack("<HIIQI", 4, replica, 0, FIRST_OFFSET, len(ids)) + ids
        else:
            link.rows(f"SET @slave_connect_state = '{start}', @slave_gtid_strict_mode = 1")
            request = struct.pack("<IHI", FIRST_OFFSET, 0, replica)
        self._answer = Answer(link, command, request, pause)
        self._file, self._checksum = "", 0
        self._silent = 0.0  # seconds spent waiting since the last byte

    def read(self, seconds: float) -> Iterator[Events]:
        """What has arrived, in runs. An event that names a file or gives its format is a run by itself."""
        block, starts, ends = self._packets(seconds)
        events = Events(block, starts + 1, ends)
        tables = len(np.unique(events[events.find(binlog.TABLE_MAP)].table_ids()))
        self._answer.block_bytes = block_bytes(tables, BLOCK_BYTES)  # sparingly, as the log is so dense
        special = events.find(binlog.ROTATE, binlog.FORMAT).tolist()
        for start, stop in pairwise(sorted({0, len(events), *special, *(each + 1 for each in special)})):
            run = events[start:stop]
            if run.kinds[0] == binlog.FORMAT:
                self._checksum = CHECKSUM_BYTES if run.body(0)[-1 - CHECKSUM_BYTES] else 0
            run = Events(block, run.starts, run.ends - self._checksum, self._file)
            if run.kinds[0] == binlog.ROTATE:
                self._file = run.body(0)[8:].decode()
            elif self._checksum and run.kinds[0] != binlog.FORMAT:
                verify(run)
            yield from binlog.inflated(run)

    def _packets(self, seconds: float) -> Packets:
        started, buffered = time.monotonic(), self._answer.buffered
        try:
            packets = self._answer.read(seconds)
        except pymysql.Error as error:
            if code_of(error) == _UNREADABLE_LOG:
                raise Gap(reason_of(error)) from None
            raise
        is_silent = not len(packets.starts) and self._answer.buffered == buffered
        self._silent = self._silent + min(time.monotonic() - started, seconds) if is_silent else 0
        if self._silent > _SILENCE_SECONDS:
            raise Disconnected(f"MySQL has sent nothing for {_SILENCE_SECONDS} seconds.")
        if len(end_marks(packets)):
            raise Disconnected("lost the connection to MySQL: it is shutting down.")
        return packets


def creation_time(link: Connection, file: str, pause: Pause) -> int:
    """When a file of the log was begun. The connection is of no use afterwards."""
    dump = Dump(link, Place(file, FIRST_OFFSET), pause)
    while True:
        for events in dump.read(1):
            if events.kinds[0] == binlog.FORMAT:
                return int(events.block.little(events.starts, 4)[0])

"""The answer to a command, read by the block. The driver would make an object of every packet and value."""

import ssl
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pymysql

from rtdw_cli.sources.mysql.block import Block
from rtdw_cli.sources.mysql.server import Connection
from rtdw_cli.stream.arrays import Indices

Pause = Callable[[float, Sequence[int]], None]  # sleeps, or less if a descriptor gets data

BLOCK_BYTES = 4 << 20
_HEADER = 4
_FULL = 0xFFFFFF  # a packet of this size goes on in the next
_END, _ERROR = 0xFE, 0xFF
_LONGEST_END = 8
_FLOOD_BYTES = 32 << 10  # with so much at hand, more is on its way and is worth a moment's wait
_FLOOD_SECONDS = 0.004
_CONNECTION_LOST = 2013


class Packets(NamedTuple):
    block: Block
    starts: Indices
    ends: Indices


class Answer:
    """It has the connection to itself, until the last packet has been read."""

    def __init__(self, db: Connection, command: int, argument: bytes, pause: Pause) -> None:
        link: Any = db.link
        link._execute_command(command, argument)
        self._socket = link._sock
        self._pause = pause
        self.block_bytes = BLOCK_BYTES
        self._data = bytearray()
        self._needed = _HEADER  # the bytes that the first packet takes, as far as is known
        self._error: pymysql.Error | None = None

    def read(self, seconds: float) -> Packets:
        """The whole packets that have arrived, after waiting up to so long. An error is raised after them."""
        if self._error:
            raise self._error
        patience = self._socket.gettimeout()
        self._socket.setblocking(False)
        try:
            if not self._receive():
                self._pause(seconds, [self._socket.fileno()])
                self._receive()
            while not self._is_full() and len(self._data) > _FLOOD_BYTES:
                self._pause(_FLOOD_SECONDS, [self._socket.fileno()])
                if not self._receive():
                    break
        finally:
            self._socket.settimeout(patience)
        packets = self._split()
        if len(packets.starts) and packets.block.bytes[packets.starts[-1]] == _ERROR:
            report = bytes(packets.block.data[packets.starts[-1] : packets.ends[-1]])
            self._error = pymysql.OperationalError(
                int.from_bytes(report[1:3], "little"), report[9:].decode(errors="replace")
            )
            return Packets(packets.block, packets.starts[:-1], packets.ends[:-1])
        return packets

    @property
    def buffered(self) -> int:
        return len(self._data)

    def _is_full(self) -> bool:
        return len(self._data) >= max(self.block_bytes, self._needed)

    def _receive(self) -> bool:
        before = len(self._data)
        try:
            while not self._error and not self._is_full():
                if chunk := self._socket.recv(1 << 18):
                    self._data += chunk
                else:
                    self._error = pymysql.OperationalError(_CONNECTION_LOST, "the server closed it")
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError as error:
            self._error = pymysql.OperationalError(_CONNECTION_LOST, error.strerror)
        return len(self._data) > before

    def _split(self) -> Packets:
        data, edges = self._data, [0]
        place, last = 0, len(data) - _HEADER
        header, append = struct.Struct("<I").unpack_from, edges.append
        while place <= last:
            size = header(data, place)[0] & _FULL
            place += size + _HEADER
            if size == _FULL:
                place = self._join(edges[-1])
                last = len(data) - _HEADER
            append(place)
        self._needed = edges.pop() - edges[-1] if place > len(data) else _HEADER
        bounds = np.fromiter(edges, np.int64, len(edges))
        if len(edges) == 1:
            data = bytearray()
        else:
            self._data = data[edges[-1] :]
        return Packets(Block(data), bounds[:-1] + _HEADER, bounds[1:])

    def _join(self, start: int) -> int:
        """Make one packet of a long one's parts, if all are here. Returns the least that its end can be."""
        data, headers = self._data, [start]
        while True:
            size = int.from_bytes(data[headers[-1] : headers[-1] + 3], "little")
            end = headers[-1] + _HEADER + size
            if end > len(data):
                return end
            if size < _FULL:
                break
            headers.append(end)
        for place in reversed(headers[1:]):
            del data[place : place + _HEADER]
        return end - _HEADER * (len(headers) - 1)


def end_marks(packets: Packets) -> Indices:
    is_short = packets.ends - packets.starts <= _LONGEST_END
    return np.flatnonzero(is_short & (packets.block.bytes[packets.starts] == _END))

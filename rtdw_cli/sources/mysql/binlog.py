"""The events of the binary log, a run at a time."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rtdw_cli.sources.mysql.block import Block
from rtdw_cli.sources.mysql.packets import BLOCK_BYTES
from rtdw_cli.stream.arrays import Indices, Mask
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE

QUERY, ROTATE, FORMAT, XID, LOAD_QUERY, TABLE_MAP, INCIDENT, HEARTBEAT = 2, 4, 15, 16, 18, 19, 26, 27
GTID, ANONYMOUS_GTID, XA_PREPARE, PARTIAL_UPDATE, PAYLOAD, TAGGED_GTID = 33, 34, 38, 39, 40, 42
MARIADB_GTID, MARIADB_GTID_LIST = 162, 163
BEGINS = (GTID, ANONYMOUS_GTID, TAGGED_GTID, MARIADB_GTID)
# Each kind of row event has two versions, and the later one has a field of extra data.
OPS = {23: INSERT, 24: UPDATE, 25: DELETE, 30: INSERT, 31: UPDATE, 32: DELETE, PARTIAL_UPDATE: UPDATE}
FIRST_WITH_EXTRA = 30
# What MariaDB's compressed events are, once inflated.
_PLAIN = {165: QUERY, 166: 23, 167: 24, 168: 25, 169: 30, 170: 31, 171: 32}
COMPRESSED = (PAYLOAD, *_PLAIN)
HEADER = 19
# Kinds that are newer than this code. One is MariaDB 12.3's fragment of a row event.
_UNKNOWN = (*range(TAGGED_GTID + 1, 160), *range(max(_PLAIN) + 1, 256))
_FLAGS_AT, _IGNORABLE = 17, 0x80
_QUERY_HEADER, _LOAD_QUERY_HEADER = 13, 26
_COMPRESSION_FIELD, _ZSTD = 2, 0
_MICROSECONDS_AT = 42  # in the body of MySQL's GTID event


class Events:
    """A run of events of one file. `ends` leave out the checksums."""

    def __init__(self, block: Block, starts: Indices, ends: Indices, file: str = "") -> None:
        self.block, self.starts, self.ends, self.file = block, starts, ends, file
        self.kinds = block.bytes[starts + 4]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, part: slice | Indices) -> "Events":
        return Events(self.block, self.starts[part], self.ends[part], self.file)

    def are(self, *kinds: int) -> Mask:
        table = np.zeros(256, np.bool_)
        table[list(kinds)] = True
        return table[self.kinds]

    def find(self, *kinds: int) -> Indices:
        return np.flatnonzero(self.are(*kinds))

    def hide_changes(self) -> Mask:
        """Which may stand for rows that can't be read: the server's admission of a gap, or a new kind."""
        is_needed: Mask = self.block.bytes[self.starts + _FLAGS_AT] & _IGNORABLE == 0
        return self.are(INCIDENT) | (self.are(*_UNKNOWN) & is_needed)

    def say(self, statement: bytes) -> Mask:
        """Which are a query of just this word, of up to seven letters."""
        tail = b"\0" + statement
        matches: Mask = self.block.little(self.ends - len(tail), len(tail)) == int.from_bytes(tail, "little")
        return matches & self.are(QUERY)

    def body(self, index: int) -> bytes:
        return bytes(self.block.data[self.starts[index] + HEADER : self.ends[index]])

    def offsets(self) -> Indices:
        """Where each ends in its file; 0 for one that the server made up."""
        return self.block.little(self.starts + 13, 4)

    def table_ids(self) -> Indices:
        return self.block.little(self.starts + HEADER, 6)

    def times(self) -> Indices:
        """Of GTID events, when the transaction committed, in microseconds."""
        places = self.starts + HEADER + _MICROSECONDS_AT
        is_exact = self.are(GTID, ANONYMOUS_GTID) & (places + 7 <= self.ends)
        exact = self.block.little(np.minimum(places, self.ends), 7) & (2**55 - 1)
        return np.where(is_exact, exact, self.block.little(self.starts, 4) * 1_000_000)

    def query(self, index: int) -> tuple[str, bytes]:
        """A statement's default database, and its text."""
        body = self.body(index)
        start = _statement_start(
            body, _LOAD_QUERY_HEADER if self.kinds[index] == LOAD_QUERY else _QUERY_HEADER
        )
        return body[start - 1 - body[8] : start - 1].decode(errors="replace"), body[start:]


def packed_integer(data: bytes, place: int) -> tuple[int, int]:
    """An integer of the protocol's varying size, and where it ends."""
    if (size := {0xFC: 2, 0xFD: 3, 0xFE: 8}.get(data[place])) is None:
        return data[place], place + 1
    return int.from_bytes(data[place + 1 : place + 1 + size], "little"), place + 1 + size


def inflate_value(packed: bytes) -> bytes:
    """What MariaDB has compressed, after a byte of flags and the length."""
    return zlib.decompress(packed[1 + (packed[0] & 7) :], -15 if packed[0] & 8 else 15)


def inflated(events: Events) -> Iterator[Events]:
    """The same events, with those that the compressed ones hold in their place."""
    if not events.are(*COMPRESSED).any():
        yield events
        return
    data, edges = bytearray(), [0]
    for start, end in zip(events.starts.tolist(), events.ends.tolist(), strict=True):
        for event in _inflate(bytes(events.block.data[start:end])):
            if len(data) > BLOCK_BYTES:
                yield _run(data, edges, events.file)
                data, edges = bytearray(), [0]
            data += event
            edges.append(len(data))
    yield _run(data, edges, events.file)


def _run(data: bytearray, edges: list[int], file: str) -> Events:
    return Events(Block(data), np.array(edges[:-1]), np.array(edges[1:]), file)


def _inflate(event: bytes) -> Iterator[bytes]:
    kind, body = event[4], event[HEADER:]
    if kind == PAYLOAD:
        yield from _payload(event[:HEADER], body)
    elif plain := _PLAIN.get(kind):
        start = _statement_start(body, _QUERY_HEADER) if plain == QUERY else _rows_start(body, plain)
        yield event[:4] + bytes([plain]) + event[5:HEADER] + body[:start] + inflate_value(body[start:])
    else:
        yield event


def _payload(header: bytes, body: bytes) -> Iterator[bytes]:
    """The events of a transaction that MySQL has compressed whole. Each is given the payload's offset."""
    fields, place = {}, 0
    while field := body[place]:
        size, place = packed_integer(body, place + 1)
        fields[field], place = packed_integer(body, place)[0], place + size
    stream = pa.BufferReader(body[place + 1 :])
    if fields[_COMPRESSION_FIELD] == _ZSTD:
        stream = pa.CompressedInputStream(stream, "zstd")
    while inner := stream.read(HEADER):
        (size,) = struct.unpack_from("<I", inner, 9)
        yield inner[:13] + header[13:17] + inner[17:] + stream.read(size - HEADER)


def _statement_start(body: bytes, fixed: int) -> int:
    return fixed + int.from_bytes(body[11:13], "little") + body[8] + 1


def _rows_start(body: bytes, kind: int) -> int:
    extra = int.from_bytes(body[8:10], "little") if kind >= FIRST_WITH_EXTRA else 0
    width, place = packed_integer(body, 8 + extra)
    return place + (width + 7) // 8 * (2 if OPS[kind] == UPDATE else 1)

"""The messages of pgoutput's protocol 1, decoded a whole block and a whole column at a time."""

import struct
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rtdw_cli.sources.postgres.position import POSTGRES_EPOCH, Witness
from rtdw_cli.stream.arrays import Indices, Mask, joined_bytes, strings

BEGIN, COMMIT, RELATION, TRUNCATE, INSERT, UPDATE, DELETE, MESSAGE = b"BCRTIUDM"
KEEPALIVE = ord("k")
_KNOWN_KINDS = np.isin(np.arange(256), list(b"BCRTIUDMYOk"))  # with Type and Origin, which need no action
_CELL_KINDS = np.isin(np.arange(256), list(b"ntu"))
_LENGTH = 4  # the bytes between a text's kind and itself
_LOG_HEADER = 25  # "w", two LSNs and the time of sending
_COPY_SIGNATURE, _COPY_HEADER, _COPY_ROW_HEADER, _COPY_TRAILER = b"PGCOPY", 19, 6, b"\xff\xff"
_PADDING = bytes(8)  # lets an integer be read at every byte, as if each value had a length


class Layout(NamedTuple):
    """A logged column, as a Relation message has it."""

    name: str
    type_oid: int
    modifier: int


class Message(NamedTuple):
    """What was given to pg_logical_emit_message."""

    is_transactional: bool
    prefix: bytes
    content: bytes


class Block:
    """A buffer that can be read at many places at once."""

    def __init__(self, data: bytearray, sizes: list[int] | Indices) -> None:
        size = len(data)
        lengths = np.fromiter(sizes, np.int64, len(sizes))
        self.ends = np.cumsum(lengths)  # of the messages
        self.starts = self.ends - lengths
        data += _PADDING
        self.data = data
        self.bytes = np.frombuffer(data, np.uint8)
        self._words = np.ndarray(size + 1, ">u4", data, strides=1)
        self._longs = np.ndarray(size + 1, ">i8", data, strides=1)

    def words(self, places: Indices) -> Indices:
        return np.asarray(self._words[places], np.int64)

    def longs(self, places: Indices) -> Indices:
        return np.asarray(self._longs[places], np.int64)


class Messages:
    """A run of messages. `starts` has the place of each one's kind, which its fields follow."""

    def __init__(self, block: Block, starts: Indices) -> None:
        self.block = block
        self.starts = starts
        self.kinds = block.bytes[starts]

    @classmethod
    def empty(cls) -> "Messages":
        return cls.from_replication(bytearray(), [])

    @classmethod
    def from_replication(cls, data: bytearray, sizes: list[int]) -> "Messages":
        block = Block(data, sizes)
        return cls(block, block.starts + _LOG_HEADER * (block.bytes[block.starts] != KEEPALIVE))

    @classmethod
    def from_query(cls, data: bytearray, sizes: list[int]) -> "Messages":
        """From the rows of a binary COPY, with a message in each."""
        block = Block(data, sizes)
        starts = block.starts
        if data.startswith(_COPY_SIGNATURE):
            starts[0] = _COPY_HEADER
        if sizes and data[starts[-1] : block.ends[-1]] == _COPY_TRAILER:
            starts = starts[:-1]
        return cls(block, starts + _COPY_ROW_HEADER)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, part: slice) -> "Messages":
        return Messages(self.block, self.starts[part])

    def rearranged(self, order: Indices) -> "Messages":
        """With some of them copied to a new block in another order. Only those can then be read."""
        edges = np.concatenate([[0], self.block.ends])
        chosen = np.searchsorted(self.block.ends, self.starts[order], "right")
        copies = strings(self.block.bytes, edges).take(chosen)
        block = Block(bytearray(joined_bytes(copies)), np.diff(edges)[chosen])
        starts = np.zeros(len(self), np.int64)
        starts[order] = block.starts + self.starts[order] - edges[chosen]
        return Messages(block, starts)

    def check_kinds(self) -> None:
        if not _KNOWN_KINDS[self.kinds].all():
            raise ValueError("a message is of an unknown kind")

    def find(self, *kinds: int) -> Indices:
        return np.flatnonzero(np.logical_or.reduce([self.kinds == kind for kind in kinds]))

    def cut(self, lsn: int) -> tuple["Messages", "Messages"]:
        """What comes before the first transaction that commits at or past a place, and the rest."""
        begins = self.find(BEGIN)
        later = begins[self.lsns(begins) >= lsn]
        stop = int(later[0]) if len(later) else len(self)
        return self[:stop], self[stop:]

    def lsns(self, found: Indices) -> Indices:
        """Of a Begin, where its commit record starts. Of a keepalive, how far the server has read."""
        return self.block.longs(self.starts[found] + 1)

    def times(self, begins: Indices) -> Indices:
        return self.block.longs(self.starts[begins] + 9) + POSTGRES_EPOCH

    def xids(self, begins: Indices) -> Indices:
        return self.block.words(self.starts[begins] + 17)

    def oids(self, changes: Indices) -> Indices:
        return self.block.words(self.starts[changes] + 1)

    def count_columns(self) -> int:
        """How many the tables of its changes have between them."""
        changes = self.find(INSERT, UPDATE, DELETE)
        _, firsts = np.unique(self.oids(changes), return_index=True)
        counts = self.starts[changes[firsts]] + 6  # past the kind, the oid and the first tuple's tag
        return int(256 * self.block.bytes[counts].sum() + self.block.bytes[counts + 1].sum())

    def wants_reply(self, keepalives: Indices) -> bool:
        return bool(self.block.bytes[self.starts[keepalives] + 17].any())

    def commit(self, index: int) -> tuple[int, Witness]:
        """Where a commit's record ends, and the commit itself."""
        start, end, time = struct.unpack_from(">qqq", self.block.data, self.starts[index] + 2)
        return end, Witness(start, time + POSTGRES_EPOCH)

    def lag(self, commit: int) -> int:
        """Microseconds from a commit until replication sent it, both by the server's clock."""
        (sent,) = struct.unpack_from(">q", self.block.data, self.starts[commit] - 8)
        return int(sent) + POSTGRES_EPOCH - self.commit(commit)[1].microseconds

    def truncated(self, index: int) -> tuple[int, ...]:
        (count,) = struct.unpack_from(">I", self.block.data, self.starts[index] + 1)
        return struct.unpack_from(f">{count}I", self.block.data, self.starts[index] + 6)

    def message(self, index: int) -> Message:
        data, place = self.block.data, int(self.starts[index])
        end = data.index(0, place + 10)  # of the prefix, which follows the flags and a place in the log
        (size,) = struct.unpack_from(">I", data, end + 1)
        prefix, content = bytes(data[place + 10 : end]), bytes(data[end + 5 : end + 5 + size])
        return Message(bool(data[place + 1] & 1), prefix, content)

    def relation(self, index: int) -> tuple[int, list[Layout]]:
        data, place = self.block.data, int(self.starts[index])
        (oid,) = struct.unpack_from(">I", data, place + 1)
        place = data.index(0, data.index(0, place + 5) + 1) + 2  # past the schema, the name and the identity
        (count,) = struct.unpack_from(">H", data, place)
        place += 2
        layout = []
        for _ in range(count):
            end = data.index(0, place + 1)
            layout.append(Layout(data[place + 1 : end].decode(), *struct.unpack_from(">Ii", data, end + 1)))
            place = end + 9
        return oid, layout


class Tuples:
    """Rows of one table. An array of places steps over all of them together, a column at a time."""

    def __init__(self, block: Block, tags: Indices, width: int) -> None:
        self._block = block
        # Where each column's cells begin, and last where the rows end.
        edges = self._edges = np.empty((width + 1, len(tags)), np.int64)
        places = edges[0] = tags + 3  # past the tag and the count of columns
        self._kinds = np.empty((width, len(tags)), np.uint8)
        for column in range(width):
            kinds = self._kinds[column] = block.bytes[places]
            after = places + 1
            places = edges[column + 1] = after + (block.words(after) + _LENGTH) * (kinds == ord("t"))
        self.ends = places
        # The texts are cut from the block unchecked. Only an old row has more of its message after it.
        left = block.ends[np.searchsorted(block.ends, tags, "right")] - places
        is_followed = (left > 0) & (block.bytes[tags] != ord("N")) & (block.bytes[places] == ord("N"))
        if not (
            ((left == 0) | is_followed).all()
            and (block.words(tags + 1) >> 16 == width).all()
            and _CELL_KINDS.take(self._kinds).all()
        ):
            raise ValueError("a row does not fit its message")

    def texts(self, columns: dict[str, int]) -> dict[str, pa.StringArray]:
        """Some columns' values; null also where they are unchanged."""
        if not columns:
            return {}
        width, count = self._kinds.shape
        # The block, seen as strings that alternate between a value and the gap up to the next.
        offsets = np.empty((count, width, 2), np.int64)
        offsets[..., 1] = self._edges[1:].T
        offsets[..., 0] = np.minimum(self._edges[:-1] + 1 + _LENGTH, self._edges[1:]).T
        chosen = np.fromiter(columns.values(), np.int64)
        cells = 2 * (chosen[:, np.newaxis] + width * np.arange(count)).ravel()
        is_null = (self._kinds[chosen] != ord("t")).ravel()
        values = strings(self._block.bytes, offsets.ravel()).take(pa.array(cells, mask=is_null))
        return {name: values.slice(turn * count, count) for turn, name in enumerate(columns)}

    def unchanged(self, columns: dict[str, int]) -> dict[str, Mask]:
        """For those that have any, where an update left a large value as it was, and the log left it out."""
        is_unchanged = self._kinds == ord("u")
        has_any = is_unchanged.any(axis=1).tolist()
        return {name: is_unchanged[column] for name, column in columns.items() if has_any[column]}

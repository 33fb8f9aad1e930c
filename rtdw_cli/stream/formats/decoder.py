"""What every format does: cut its input into blocks of whole records, and turn those into events."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import msgspec
import pyarrow as pa

from rtdw_cli.stream.arrays import count_line_ends
from rtdw_cli.stream.blocks import Input, Named, whole_records
from rtdw_cli.stream.events import Event, Rows
from rtdw_cli.stream.formats import FormatOptions, decoder_for
from rtdw_cli.stream.reader import Reader

_JSON = msgspec.json.Decoder(msgspec.Raw)


class Block(NamedTuple):
    data: bytes
    line: int  # the number of its first
    is_ended: bool = True  # the input's last block may stop in the middle of a record

    @property
    def text(self) -> bytes:
        return self.data.removeprefix(codecs.BOM_UTF8) if self.line == 1 else self.data


@dataclass
class Origin:
    """One input, and how to read it."""

    source: Input | Named
    table: str | None  # for rows that name none
    reader: Reader  # knows the tables' columns, from one input to the next
    options: FormatOptions
    # What a decoder must remember to go on from the middle of this input, as JSON. Capture stores it.
    memo: dict[str, Any] = field(default_factory=dict)
    # The key's columns, where they travel beside a block's line of this index, as in a Kafka message's key.
    key_beside: Callable[[int], Sequence[str] | None] = lambda index: None

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def file(self) -> Input:
        assert isinstance(self.source, Input)
        return self.source


@dataclass(frozen=True)
class SpelledRows(Rows):
    """Rows with their lines, in which undeclared values are spelled as they came.

    Capture sends these lines, so that the loader infers from them just what it would from the file.
    """

    text: pa.StringArray | None = None


class Decoder(ABC):
    """Reads one input. As it stands, it suits any format that has one JSON value a line.

    The loader calls `events` once, with all the blocks. Capture calls it for each block, on a new decoder
    whenever the file has grown, so whatever must outlast a block belongs in `origin.memo`.
    """

    is_sequential: ClassVar[bool] = True  # if not, `events` ignores its blocks and reads the whole file
    is_document: ClassVar[bool] = False  # it is read all or nothing, and is not written bit by bit
    is_feed: ClassVar[bool] = False  # it mirrors a database, so each delete is of a row that was there
    records_can_grow: ClassVar[bool] = False  # half a record may look like a whole one
    unfinished: ClassVar[str] = "a quote is still open"  # why a record of several lines has no end yet

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    @abstractmethod
    def events(self, blocks: Iterable[Block]) -> Iterator[Event]:
        """A `Declared` goes before rows that need it. Line numbers are those of the input."""

    def records_end(self, data: bytes) -> int:
        """Where the last whole record ends, in data that begins with a record.

        Capture may commit after any block, so a format that has transactions counts each as one record.
        """
        return data.rfind(b"\n") + 1

    def count_lines(self, data: bytes) -> int:
        return count_line_ends(data)

    def looks_whole(self, last: Block) -> bool:
        """Whether a record that no line end follows may be taken, in a file that might still grow."""
        try:
            _JSON.decode(last.text)
        except (ValueError, RecursionError):
            return b"}\r{" in last.data  # no LF will come, so let it be rejected with the cause
        return True

    def retractions(self, last: Block) -> Iterator[Event]:
        """Take back a record that looked whole and was not. Only for `records_can_grow`."""
        return iter(())

    def blocks(self, chunks: Iterable[bytes], line: int = 1) -> Iterator[Block]:
        for data, is_ended in whole_records(chunks, self.origin.name, self.records_end, self.unfinished):
            yield Block(data, line, is_ended)
            line += self.count_lines(data)


def open_decoder(origin: Origin) -> tuple[Decoder, Iterator[Block]]:
    """The decoder that suits an input, and all of its blocks."""
    chunks = origin.file.chunks(origin.options.encoding)
    head = next(chunks, b"")
    decoder = decoder_for(origin.name, head, origin.options)(origin)
    return decoder, decoder.blocks(chain([head], chunks))

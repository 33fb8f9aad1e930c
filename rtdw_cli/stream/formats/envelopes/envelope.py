"""What all envelopes share: whole transactions in, the stream's events out."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.errors import BadData
from rtdw_cli.stream.ahead import Ahead
from rtdw_cli.stream.arrays import Indices, Mask, groups, matching, places_of, strings
from rtdw_cli.stream.events import Batch, Event, Pause, Reject, Rows, Schema
from rtdw_cli.stream.formats.decoder import Block, Origin
from rtdw_cli.stream.formats.envelopes.changes import NO_ROW, Changes, Coded, instants
from rtdw_cli.stream.formats.envelopes.translation import PLACES_PER_MESSAGE, Translation, Unusable
from rtdw_cli.stream.formats.ndjson import Ndjson
from rtdw_cli.stream.lines import decode_lines
from rtdw_cli.stream.spelling import instant

M = TypeVar("M")

_INDENTED = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{[ \t]*[\r\n]")
_VALUES = msgspec.json.Decoder(msgspec.Raw)


class _Parsed(NamedTuple):
    block: Block
    lines: pa.StringArray
    messages: Any  # as `gather` leaves them
    places: Indices  # of the messages among the lines
    bad: dict[int, str]


class Envelope(Ndjson, Generic[M]):
    """A feed of messages of type M: one a line, or indented over many."""

    is_feed = True
    unfinished = "a transaction has not ended"
    parser: ClassVar["msgspec.json.Decoder[Any]"]
    # Text that is in each line that may open, or close, a transaction. None if the feed marks none.
    marks: ClassVar[tuple[bytes, bytes] | None] = None
    placeholders: ClassVar[tuple[bytes, ...]] = ()  # what stands for a value that an update left alone

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._schemas: dict[str, Schema] = {}
        self._next_line = 1  # among the translated ones
        self._scanning = ThreadPoolExecutor(1)  # its thread ends with this object

    def gather(self, messages: list[M]) -> Any:
        """What `translate_all` needs of them. It runs on another thread, so it can use no earlier block."""
        return messages

    @abstractmethod
    def translate_all(self, messages: Any, places: Indices, into: Translation) -> None:
        """Changes of rows go by the column. The few other messages are for `translate_each`."""

    @abstractmethod
    def translate(self, message: M, place: int, into: Translation) -> None:
        """One that changes no row. Raises `Unusable` for a message that must not be lost."""

    def translate_each(
        self, messages: Sequence[M] | Mapping[int, M], places: Indices, where: Mask, into: Translation
    ) -> None:
        for index in np.flatnonzero(where).tolist():
            message, place = messages[index], int(places[index])
            try:
                self.translate(message, place, into)
            except Unusable as error:
                into.reject(place, str(error))
            except (ValueError, OverflowError) as error:
                into.reject(place, f"this message is malformed ({error})")

    def runs(
        self,
        changes: Changes,
        addresses: Coded[tuple[Any, ...]],
        layouts: Indices | None,
        into: Translation,
    ) -> Iterator[tuple[str, Indices]]:
        """Each table's changes, cut wherever their layout changes. An address is a table, then its home."""
        for code, indices in groups(np.where(changes.ops == NO_ROW, NO_ROW, addresses.codes)).items():
            if code == NO_ROW:
                continue
            name, *home = addresses.values[code]
            try:
                table = self.table_name(name, *home)
            except Unusable as error:
                into.reject_all(changes.places[indices], str(error))
                continue
            steps = np.zeros(0) if layouts is None else np.diff(layouts[indices])
            for run in np.split(indices, np.flatnonzero(steps) + 1):
                yield table, run

    def is_in_transaction(self, message: M) -> bool | None:
        """Whether a transaction is open after the message; None if it doesn't say."""
        return None

    def table_name(self, name: str | None, *within: str | None) -> str:
        """`within` is the table's database or schema. Namesakes from two of them must not be mixed."""
        name, home = name or self.origin.table, ".".join(filter(None, within))
        if not name:
            raise Unusable("this message names no table, and there is no --table")
        first = self.origin.memo.setdefault("homes", {}).setdefault(name, home) or ""
        if first != home:
            raise Unusable(f"both {first} and {home} have a table {name}; load each with its own --prefix")
        return name

    def records_end(self, data: bytes) -> int:
        if _INDENTED.match(data):
            brace = max(data.rfind(b"\n}\n"), data.rfind(b"\n}\r\n"))
            return data.index(b"\n", brace + 1) + 1 if brace >= 0 else 0
        end = super().records_end(data)
        start = self._open_transaction(data, end)
        return end if start is None else start

    def looks_whole(self, last: Block) -> bool:
        final = last if _INDENTED.match(last.data) else Block(last.text.rstrip().rpartition(b"\n")[2], 0)
        return super().looks_whole(final) and self._open_transaction(last.text, len(last.text)) is None

    def events(self, blocks: Iterable[Block]) -> Iterator[Event]:
        ahead = Ahead(blocks, self._parse)
        previous: Iterator[Event] = iter(())  # one block is scanned while the next is translated
        try:
            for parsed in ahead:
                started = self._start(parsed)
                due, previous = previous, iter(())
                yield from due
                previous = started
                if ahead.is_dry or self.origin.reader.options.relayed:
                    yield from previous
                    yield Pause()
        except BadData:
            yield from previous
            raise
        yield from previous

    def _start(self, parsed: _Parsed) -> Iterator[Event]:
        block, reader = parsed.block, self.origin.reader
        if not block.is_ended and self._open_transaction(block.text, len(block.text)) is not None:
            raise BadData(
                f"{self.origin.name}:{block.line}: the input ends inside this transaction, "
                "which was not stored.",
                "Send it again with its end.",
            )
        translation = Translation(parsed.lines, self._schemas, self.placeholders, reader.options.relayed)
        for place, reason in parsed.bad.items():
            translation.reject(place * PLACES_PER_MESSAGE, reason)
        if len(parsed.places):
            self.translate_all(parsed.messages, parsed.places * PLACES_PER_MESSAGE, translation)
        text, origins, times = translation.finish()
        if not text:
            return iter(())
        first, self._next_line = self._next_line, self._next_line + len(origins)
        if reader.options.relayed:
            read = super().events([Block(text, first)])
        else:
            read = reader.read_block(text, self.origin.name, first, self._scanning)
        return self._placed(read, first, origins + block.line, times)

    def _placed(self, read: Iterator[Event], first: int, origins: Indices, times: Indices) -> Iterator[Event]:
        """All of a block's events or, on an error, none: a transaction may span them."""
        events = [event for event in read if not isinstance(event, Pause)]
        for number, event in enumerate(events, 1):
            if isinstance(event, Batch):
                rejects = {
                    line: _restored(
                        reject, f"{self.origin.name}:{origins[line - first]}", times[line - first]
                    )
                    for line, reject in event.rejects.items()
                }
                timed = [_timed(rows, times[rows.lines - first]) for rows in event.rows]
                event = replace(event, rows=timed, rejects=rejects, continues=number < len(events))
            yield event

    def _parse(self, block: Block) -> _Parsed:
        text = _one_a_line(block.text) if _INDENTED.match(block.text) else block.text
        text += b"" if text.endswith(b"\n") else b"\n"
        offsets = np.concatenate([[0], places_of(b"\n", text) + 1])
        lines = strings(text, offsets)
        is_message = np.arange(len(lines)) + block.line > (self.origin.options.skip or 0)
        odd = np.flatnonzero(np.frombuffer(text, np.uint8)[offsets[:-1]] != ord("{"))
        # A null is what a Kafka tombstone prints as.
        is_message[odd[matching(lines.view(pa.binary()).take(odd), r"\s*(?:null\s*)?")]] = False
        places = np.flatnonzero(is_message)
        if not len(places):
            return _Parsed(block, lines, [], places, {})
        messages, bad = decode_lines(lines if is_message.all() else lines.take(places), self.parser)
        reasons = {int(places[index]): reason for index, reason in bad.items()}
        return _Parsed(
            block, lines, messages and self.gather(messages), np.delete(places, list(bad)), reasons
        )

    def _open_transaction(self, data: bytes, end: int) -> int | None:
        """Where the transaction begins that is still open at `end`."""
        if self.marks is None or data.rfind(self.marks[0]) < 0:  # a third of the time of `in`
            return None
        opening, closing = self.marks
        closed = end
        while (found := data.rfind(closing, 0, closed)) >= 0:
            closed, stop, is_open = self._line_at(data, found)
            if is_open is False:
                break
        else:
            stop = 0
        while (found := data.find(opening, stop, end)) >= 0:
            start, stop, is_open = self._line_at(data, found)
            if is_open:
                return start
        return None

    def _line_at(self, data: bytes, offset: int) -> tuple[int, int, bool | None]:
        start, stop = data.rfind(b"\n", 0, offset) + 1, data.find(b"\n", offset) + 1 or len(data)
        try:
            message = self.parser.decode(Block(data[start:stop], 1).text)
        except (ValueError, RecursionError):
            return start, stop, None
        return start, stop, self.is_in_transaction(message)


def _timed(rows: Rows, times: Indices) -> Rows:
    return replace(rows, ts=instants(times)) if times.any() else rows


def _restored(reject: Reject, place: str, time: int) -> Reject:
    """A translated line's reject, with its message's place and time."""
    line = b'{"_ts":"%s",%s' % (instant(int(time)).encode(), reject.line[1:]) if time else reject.line
    return msgspec.structs.replace(reject, place=place, line=line)


def _one_a_line(indented: bytes) -> bytes:
    """If it is not JSON, it stays as it is, and its lines are rejected."""
    try:
        values = _VALUES.decode_lines(indented)
    except (ValueError, RecursionError):
        return indented
    return b"\n".join(bytes(value).translate(None, b"\r\n") for value in values)

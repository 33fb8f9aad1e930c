"""Topics of plain JSON or of another tool's envelopes, read as files are."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import msgspec
from confluent_kafka import Message

from rtdw_cli.errors import BadData, Failure
from rtdw_cli.sources.files.inferred import Inferred
from rtdw_cli.sources.files.relay import Relay
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.kafka.log import Runs
from rtdw_cli.sources.kafka.messages import as_lines
from rtdw_cli.sources.kafka.output import Output
from rtdw_cli.sources.kafka.position import Mark, Partition, place_of
from rtdw_cli.sources.kafka.published import OPEN
from rtdw_cli.sources.source import CaptureOptions
from rtdw_cli.stream.arrays import count_line_ends
from rtdw_cli.stream.blocks import MAX_LINE_BYTES, Named
from rtdw_cli.stream.events import Batch, Event
from rtdw_cli.stream.formats import decoder_for
from rtdw_cli.stream.formats.decoder import Block, Decoder, Origin
from rtdw_cli.stream.types import TEXT


class PlainState(Inferred, tag="plain"):
    memos: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)  # the decoders', by topic


@dataclass
class _Lines:
    messages: list[Message] = field(default_factory=list)
    text: bytes = b""  # a line for each


class Plain:
    def __init__(
        self, state: PlainState, output: Output, handshake: Handshake, options: CaptureOptions
    ) -> None:
        self._state, self._output, self._handshake, self._files = state, output, handshake, options.files
        self._relay = Relay(output.writer, options.selection)
        self._reader = state.reader(options.files, handshake)
        self._decoders: dict[str, Decoder] = {}  # by topic
        self._waiting: dict[Partition, _Lines] = {}  # of transactions that have not ended
        self._block: list[Message] = []  # those being decoded

    def send(self, runs: Runs) -> None:
        """A topic's partitions are decoded together, since a small block costs almost as much as a large."""
        for topic, partitions in groupby(sorted(runs), attrgetter("topic")):
            decoder = self._decoders.get(topic) or self._open(topic)
            wholes = [self._take_whole(each, runs[each], decoder) for each in partitions]
            self._block = list(chain.from_iterable(each.messages for each in wholes))
            if self._block:
                block = Block(b"".join(each.text for each in wholes), 1)
                self._refuse_other_kinds(block)
                self._relay.send(list(_placed(decoder.events([block]), topic, self._block)))

    def may_pass(self, partition: Partition) -> bool:
        return partition not in self._waiting

    def settle(self, is_due: bool) -> None:
        if self._output.has_moved:
            self._state.note([self._reader], self._relay)
            self._output.commit(self._state)
        elif is_due:
            self._output.commit()

    def check_caught_up(self) -> None:
        """Any message is a place to begin."""

    def finish(self) -> None:
        self.settle(is_due=True)
        self._relay.report_rejects()

    def _take_whole(self, partition: Partition, messages: list[Message], decoder: Decoder) -> _Lines:
        """The messages up to the end of the last transaction. The others wait."""
        earlier = self._waiting.pop(partition, _Lines())
        messages, text = earlier.messages + messages, earlier.text + as_lines(messages, self._delete_line)
        end = decoder.records_end(text)
        count = len(messages) - count_line_ends(text[end:])
        if len(text) - end > MAX_LINE_BYTES:
            raise BadData(
                f"{place_of(messages[count])}: this transaction is over the limit of "
                f"{MAX_LINE_BYTES >> 20} MB, or its end is in another partition."
            )
        if end < len(text):
            self._waiting[partition] = _Lines(messages[count:], text[end:])
        if count:
            self._output.marks[partition] = Mark.of(messages[count - 1])
        return _Lines(messages[:count], text[:end])

    def _refuse_other_kinds(self, block: Block) -> None:
        """Once a source has had rows, a message that is not JSON is only a reject."""
        if block.data.startswith(b"\0") and not (self._reader.tables or self._state.columns):
            raise BadData(
                f"{place_of(self._block[0])}: this is a schema registry's binary framing, not JSON.",
                "Have the producer write plain JSON, as Kafka Connect's JsonConverter does.",
            )
        if self._files.formats.format is None and OPEN in block.data:
            for message in (each for each in self._block if (each.value() or b"").startswith(OPEN)):
                raise Failure(
                    f"{place_of(message)}: rtdw-dispatch's stream begins here, among other messages.",
                    "Give it a topic of its own, and capture that by itself.\n"
                    "To take each message as a row, without its types or transactions: --format ndjson",
                )

    def _delete_line(self, tombstone: Message) -> bytes:
        """A message with no value deletes its key. Envelopes have said so already, in the message before."""
        files = self._files
        if not files.key or tombstone.key() is None or files.formats.format not in (None, "json", "ndjson"):
            return b""
        text = (tombstone.key() or b"").decode(errors="replace")
        try:
            key = msgspec.json.decode(text)
        except ValueError:
            key = text
        if not isinstance(key, dict):
            name = files.table or str(tombstone.topic())
            table = self._reader.tables.get(name)
            known = table.shape.columns if table else self._handshake.stored_columns(name)
            is_text = files.key[0] in known and known[files.key[0]].type == TEXT
            key = {files.key[0]: text if is_text and not isinstance(key, str) else key}
        return msgspec.json.encode(key | {"_op": "delete"})

    def _open(self, topic: str) -> Decoder:
        files, memo = self._files, self._state.memos.setdefault(topic, {})
        origin = Origin(Named(topic), files.table or topic, self._reader, files.formats, memo)
        if not files.key:
            origin.key_beside = lambda index: _key_columns(self._block[index])
        self._decoders[topic] = decoder_for("", b"{}", files.formats)(origin)
        return self._decoders[topic]


def _key_columns(message: Message) -> tuple[str, ...] | None:
    """Debezium's message key is the row's key, with or without its schema."""
    with suppress(ValueError):
        key = msgspec.json.decode(message.key() or b"", type=dict[str, Any])
        key = key["payload"] if key.keys() == {"schema", "payload"} else key
        return tuple(name for name in key or () if not name.startswith("__dbz__")) or None
    return None


def _placed(events: Iterable[Event], topic: str, messages: list[Message]) -> Iterator[Event]:
    """Rejects name their offsets, which have gaps where line numbers have none."""
    for event in events:
        for line, reject in event.rejects.items() if isinstance(event, Batch) else ():
            name, _, number = reject.place.rpartition(":")
            if name == topic:
                place = place_of(messages[int(number) - 1])
                event.rejects[line] = msgspec.structs.replace(reject, place=place)  # type: ignore[union-attr]
        yield event

"""Topics of plain JSON or of another tool's envelopes, read as files are."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from confluent_kafka import Message

from rtdw_cli.errors import BadData
from rtdw_cli.sources.files.inferred import Inferred
from rtdw_cli.sources.files.relay import Relay
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.kafka.messages import as_lines
from rtdw_cli.sources.kafka.output import Output
from rtdw_cli.sources.kafka.position import Mark, Partition
from rtdw_cli.sources.source import CaptureOptions
from rtdw_cli.stream.arrays import count_line_ends
from rtdw_cli.stream.blocks import MAX_LINE_BYTES, Named
from rtdw_cli.stream.events import Batch, Event
from rtdw_cli.stream.formats import decoder_for
from rtdw_cli.stream.formats.decoder import Block, Decoder, Origin
from rtdw_cli.stream.reader import Reader
from rtdw_cli.stream.types import TEXT


class PlainState(Inferred, tag="plain"):
    memos: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)  # the decoders', by partition


@dataclass
class _Lane:
    decoder: Decoder
    waiting: list[Message] = field(default_factory=list)  # of a transaction that has not ended
    lines: bytes = b""


class Plain:
    def __init__(
        self, state: PlainState, output: Output, handshake: Handshake, options: CaptureOptions
    ) -> None:
        self._state, self._output, self._handshake, self._files = state, output, handshake, options.files
        self._relay = Relay(output.writer, options.selection)
        self._readers: dict[str, Reader] = {}  # by topic, since each may have its own key
        self._lanes: dict[Partition, _Lane] = {}

    def send(self, partition: Partition, messages: list[Message]) -> None:
        lane = self._lanes.get(partition) or self._open(partition, messages[0])
        lane.lines += as_lines(partition, messages, self._delete_line)
        lane.waiting += messages
        if end := lane.decoder.records_end(lane.lines):
            count = len(lane.waiting) - count_line_ends(lane.lines[end:])
            taken, lane.waiting = lane.waiting[:count], lane.waiting[count:]
            block, lane.lines = Block(lane.lines[:end], 1), lane.lines[end:]
            self._relay.send(list(_placed(lane.decoder.events([block]), partition, taken)))
            self._output.marks[partition] = Mark.of(taken[-1])
        if len(lane.lines) > MAX_LINE_BYTES:
            raise BadData(
                f"{partition}:{lane.waiting[0].offset()}: this transaction is over the limit of "
                f"{MAX_LINE_BYTES >> 20} MB, or its end is in another partition."
            )

    def may_pass(self, partition: Partition) -> bool:
        return not (partition in self._lanes and self._lanes[partition].waiting)

    def settle(self, is_due: bool) -> None:
        if self._output.has_moved:
            self._state.note(self._readers.values(), self._relay)
            self._output.commit(self._state)
        elif is_due:
            self._output.commit()

    def check_caught_up(self) -> None:
        """Any message is a place to begin."""

    def finish(self) -> None:
        self.settle(is_due=True)
        self._relay.report_rejects()

    def _delete_line(self, tombstone: Message) -> bytes:
        """A message with no value deletes its key. Envelopes have said so already, in the message before."""
        files = self._files
        if not files.key or files.formats.format not in (None, "json", "ndjson"):
            return b""
        text = (tombstone.key() or b"").decode(errors="replace")
        try:
            key = msgspec.json.decode(text)
        except ValueError:
            key = text
        if not isinstance(key, dict):
            topic = str(tombstone.topic())
            table = self._readers[topic].tables.get(files.table or topic)
            known = table.shape.columns if table else self._handshake.stored_columns(files.table or topic)
            is_text = files.key[0] in known and known[files.key[0]].type == TEXT
            key = {files.key[0]: text if is_text and not isinstance(key, str) else key}
        return msgspec.json.encode(key | {"_op": "delete"})

    def _open(self, partition: Partition, first: Message) -> _Lane:
        files, topic = self._files, partition.topic
        if topic not in self._readers:
            key = files.key or (_key_columns(first) if files.formats.format == "debezium" else None)
            self._readers[topic] = self._state.reader(replace(files, key=key), self._handshake)
        memo = self._state.memos.setdefault(str(partition), {})
        origin = Origin(
            Named(str(partition)), files.table or topic, self._readers[topic], files.formats, memo
        )
        lane = self._lanes[partition] = _Lane(decoder_for("", b"{}", files.formats)(origin))
        return lane


def _key_columns(message: Message) -> tuple[str, ...] | None:
    """Debezium's message key is the row's key, with or without its schema."""
    with suppress(ValueError):
        key = msgspec.json.decode(message.key() or b"", type=dict[str, Any])
        key = key["payload"] if key.keys() == {"schema", "payload"} else key
        return tuple(name for name in key or () if not name.startswith("__dbz__")) or None
    return None


def _placed(events: Iterable[Event], partition: Partition, messages: list[Message]) -> Iterator[Event]:
    """Rejects name their offsets, which have gaps where line numbers have none."""
    for event in events:
        for line, reject in event.rejects.items() if isinstance(event, Batch) else ():
            name, _, number = reject.place.rpartition(":")
            if name == str(partition):
                place = f"{partition}:{messages[int(number) - 1].offset()}"
                event.rejects[line] = msgspec.structs.replace(reject, place=place)  # type: ignore[union-attr]
        yield event

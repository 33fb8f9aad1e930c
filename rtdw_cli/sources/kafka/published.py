"""A topic that `rtdw-dispatch` writes: the stream itself, one line a message.

Each of the publisher's sessions begins with an `open` line, and may have been cut off anywhere. Its commits
count `_seq`, by which repeats are dropped and gaps are found.
"""

import re
from bisect import bisect_right

import msgspec
import numpy as np
from confluent_kafka import Message

from rtdw_cli.errors import BadData, Failure
from rtdw_cli.sources.kafka.log import Runs
from rtdw_cli.sources.kafka.messages import as_lines
from rtdw_cli.sources.kafka.output import Output
from rtdw_cli.sources.kafka.position import Mark, Partition, place_of
from rtdw_cli.sources.selection import Selection
from rtdw_cli.stream.arrays import joined_bytes
from rtdw_cli.stream.events import Open, Reject, Schema, Truncate
from rtdw_cli.stream.routing import Routed, route

OPEN = b'{"_op":"open","_source":"dispatch-'
_LATER = re.compile(
    rb'\{"_op":"commit","_source":"dispatch-|\{"_table":"(?:[^"\\]|\\.)*","_op":"\w+","_tx":\d'
)
_FOREIGN = "this message is not of the publisher's stream"


def is_published(messages: list[Message], is_whole: bool) -> bool:
    """By the first that is not a schema or truncate line, which plain input may have too."""
    values = (message.value() or b"" for message in messages)
    telling = (value for value in values if not value.startswith((b'{"_op":"schema"', b'{"_op":"truncate"')))
    first = next(telling, b"")
    return first.startswith(OPEN) or (not is_whole and bool(_LATER.match(first)))


class PublishedState(msgspec.Struct, tag="published"):
    publisher: str | None = None
    seq: int = 0
    schemas: dict[str, Schema] = {}


class Published:
    def __init__(self, state: PublishedState, output: Output, selection: Selection, is_adrift: bool) -> None:
        """`is_adrift`: messages may be missing between the state and the next, so a new session is needed."""
        self._state, self._output, self._selection, self._is_adrift = state, output, selection, is_adrift
        self._schemas = dict(state.schemas)
        self._owes_schemas = True
        self._publisher = None if is_adrift else state.publisher  # None while the messages can't be used
        self._why_not = "the start of this stream has left the topic, so its tables would be partial"
        self._repeats_upto = state.seq
        self._has_lines = False  # since the last commit
        self._is_at_commit = True
        self._strays = self._rejected = 0  # since the last commit, and up to it

    def send(self, runs: Runs) -> None:
        for partition, messages in runs.items():
            self._send(partition, messages)

    def may_pass(self, partition: Partition) -> bool:
        return bool(self._publisher) and self._is_at_commit

    def settle(self, is_due: bool) -> None:
        """While adrift, a stored mark would let the next run go on as though nothing were missing."""
        if not (self._has_lines or self._is_adrift) and (is_due or self._output.has_moved):
            self._output.commit()

    def check_caught_up(self) -> None:
        if not self._publisher:
            self._abandon()
            raise Failure(
                f"{self._why_not}.",
                "Have the publisher send its tables whole: rtdw-dispatch --resync\n"
                "Or take the messages as plain rows: --format ndjson",
            )

    def finish(self) -> None:
        self._abandon()
        self.settle(is_due=True)
        if self._rejected:
            raise BadData(
                f"messages that are not of the publisher's stream, sent as rejects: {self._rejected:,}."
            )

    def _send(self, partition: Partition, messages: list[Message]) -> None:
        routed = route(as_lines(messages))
        if partition.number:
            raise Failure(
                f"{partition} has messages, but rtdw publishes only to partition 0.",
                "Give the publisher a topic of its own. To take each message as a row: --format ndjson",
            )
        opens = sorted(place for place, line in routed.controls.items() if isinstance(line, Open))
        for start, stop in zip([-1, *opens], [*opens, len(messages)], strict=True):
            if isinstance(line := routed.controls.get(start), Open):
                self._begin(line)
            if self._publisher and start + 1 < stop:
                self._send_session(partition, messages, routed, range(start + 1, stop))

    def _begin(self, line: Open) -> None:
        self._abandon()
        self._schemas = dict(self._state.schemas)  # without those of a transaction that was cut off
        state, after = self._state, int(line.after or 0)
        self._owes_schemas = self._is_at_commit = False
        is_first = state.publisher is None and not self._is_adrift
        if line.afresh or is_first or (self._is_adrift and not after):
            self._publisher, self._repeats_upto = line.source, -1
            for table in () if line.afresh else state.schemas:  # all their history is about to come again
                self._output.writer.control(Truncate(table))
                self._has_lines = True
        elif line.source == state.publisher and after <= state.seq:
            self._publisher, self._repeats_upto = line.source, state.seq
        else:
            self._publisher = None
            if state.publisher:
                self._why_not = (
                    f"{state.publisher} was loaded up to _seq {state.seq}, "
                    f"but the topic goes on with {line.source} after _seq {after}"
                )

    def _send_session(
        self, partition: Partition, messages: list[Message], routed: Routed, span: range
    ) -> None:
        first, last = np.searchsorted(routed.commit_lines, [span.start, span.stop])
        commits, places = routed.commits[first:last], routed.commit_lines[first:last].tolist()
        start = span.start
        if repeats := bisect_right(commits, self._repeats_upto, key=lambda commit: int(commit.position)):
            self._note_schemas(routed, range(start, start := places[repeats - 1] + 1))
            self._abandon()
            self._owes_schemas = True
        if repeats < len(commits):  # one commit stands for all that have come together
            self._write(messages, routed, range(start, start := places[-1] + 1))
            self._state = PublishedState(self._publisher, int(commits[-1].position), dict(self._schemas))
            self._output.marks[partition] = Mark.of(messages[places[-1]])
            self._output.commit(self._state, commits[-1].ts)
            self._has_lines = self._is_adrift = False
            self._strays, self._rejected = 0, self._rejected + self._strays
        self._is_at_commit = start == span.stop and repeats < len(commits)
        self._write(messages, routed, range(start, span.stop))

    def _write(self, messages: list[Message], routed: Routed, span: range) -> None:
        if not span:
            return
        writer = self._output.writer
        for schema in self._schemas.values() if self._owes_schemas else ():
            writer.control(schema)
        self._owes_schemas, self._has_lines = False, True
        self._note_schemas(routed, span)
        is_wanted = np.zeros(len(messages), np.bool_)
        for table, places in routed.rows.items():
            is_wanted[places] = table is not None and self._selection.has_table(table)
        for place, line in routed.controls.items():
            is_wanted[place] = isinstance(line, Schema | Truncate) and self._wants(routed, place)
        for place in filter(span.__contains__, [*routed.bad, *map(int, routed.rows.get(None, []))]):
            message = messages[place]
            writer.control(Reject(place_of(message), _FOREIGN, message.value() or b""))
            self._strays += 1
        if len(places := span.start + np.flatnonzero(is_wanted[span.start : span.stop])):
            writer.write(joined_bytes(routed.pick(places)))

    def _wants(self, routed: Routed, place: int) -> bool:
        return self._selection.has_table(getattr(routed.controls[place], "table", None) or "")

    def _note_schemas(self, routed: Routed, span: range) -> None:
        for place in sorted(filter(span.__contains__, routed.controls)):
            if isinstance(line := routed.controls[place], Schema) and self._wants(routed, place):
                self._schemas[line.table or ""] = line

    def _abandon(self) -> None:
        if self._has_lines:
            self._output.open()
        self._has_lines, self._strays = False, 0

"""Kafka's topics as a source. The offsets are stored in the warehouse's commit, and nowhere else."""

import time
from contextlib import closing
from typing import Protocol

import msgspec
from confluent_kafka import Message

from rtdw_cli.errors import Failure, TryAgain, UsageError
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.kafka.cluster import Cluster
from rtdw_cli.sources.kafka.log import Log
from rtdw_cli.sources.kafka.output import Output
from rtdw_cli.sources.kafka.plain import Plain, PlainState
from rtdw_cli.sources.kafka.position import Mark, Partition, parse
from rtdw_cli.sources.kafka.published import Published, PublishedState, is_published
from rtdw_cli.sources.source import CaptureOptions, Problem, pause
from rtdw_cli.stream.formats import FormatOptions
from rtdw_cli.stream.writer import Writer

_POLL_SECONDS = 0.1
_HEARTBEAT_SECONDS = 2


class _Reading(Protocol):
    """What a kind of topic does with its messages. It moves the output's marks past those that are whole."""

    def send(self, partition: Partition, messages: list[Message]) -> None: ...

    def may_pass(self, partition: Partition) -> bool:
        """Whether every message that it has had of a partition is done with."""

    def settle(self, is_due: bool) -> None:
        """Commit what is whole; if `is_due`, even nothing."""

    def check_caught_up(self) -> None: ...

    def finish(self) -> None: ...


class KafkaSource:
    def __init__(self, address: str, options: CaptureOptions) -> None:
        formats = options.files.formats
        if formats != FormatOptions(formats.format) or formats.format in ("csv", "tsv", "parquet"):
            raise UsageError("Kafka's messages must be JSON in UTF-8, so the options of CSV don't apply.")
        if options.resync or options.selection.columns or options.install_triggers or options.max_rate:
            raise UsageError(
                "--columns, --install-triggers, --max-rate and a TABLE after --resync are for databases.",
                "To drop a topic's columns: rtdw-transform",
            )
        self._cluster, self._options = Cluster(address), options
        name = options.name or f"kafka:{','.join(sorted(self._cluster.topics))}"
        self._handshake = Handshake(options.warehouse, name, options.follow, options.after)
        stored = self._handshake.stored()
        self._marks = parse(stored.position, self._handshake.source)
        self._state: PlainState | PublishedState | None = (
            msgspec.convert(stored.state, PlainState | PublishedState) if stored.state else None
        )
        self._reading: _Reading | None = None

    def capture(self, writer: Writer) -> None:
        with closing(self._cluster.consumer()) as consumer, self._cluster.explained(consumer):
            log = Log(self._cluster, consumer, self._marks)
            for partition, failure in log.broken():
                if self._options.resync is None:
                    raise failure
                del self._marks[partition]
                if isinstance(self._state, PublishedState):
                    self._state.publisher = None
            log.assign_new()
            output = Output(writer, self._handshake, self._marks)
            output.open()
            self._read(log, output)

    def check(self) -> list[Problem]:
        try:
            with closing(self._cluster.consumer()) as consumer, self._cluster.explained(consumer):
                failures = [failure for _, failure in Log(self._cluster, consumer, self._marks).broken()]
        except Failure as failure:
            failures = [failure]
        return [Problem(str(failure), failure.remedy) for failure in failures]

    def drop(self) -> None:
        """Capture keeps nothing in Kafka."""

    def _read(self, log: Log, output: Output) -> None:
        heard_at = beat_at = time.monotonic()
        while self._options.follow or not log.is_caught_up:
            runs, now = log.read(_POLL_SECONDS), time.monotonic()
            for partition, messages in runs:
                self._reading = self._reading or self._choose(log, output, partition, messages)
                self._reading.send(partition, messages)
            for partition, end in log.reached.items():
                if not self._reading or self._reading.may_pass(partition):
                    self._marks[partition] = self._marks.get(partition, Mark(0))._replace(next=end)
            if runs or log.reached:
                heard_at = now
            elif not self._options.follow and now - heard_at > self._cluster.patience:
                raise TryAgain(f"{self._cluster} has sent nothing for {self._cluster.patience:g} seconds.")
            pause(output.writer, 0)
            is_due = self._options.follow and now - beat_at > _HEARTBEAT_SECONDS
            if is_due:
                is_due, beat_at = self._is_reachable(log) and log.is_caught_up, time.monotonic()
            if self._reading:
                self._reading.settle(is_due)
                if log.is_caught_up:
                    self._reading.check_caught_up()
            elif is_due or (log.is_caught_up and not self._options.follow):
                output.commit()
        if self._reading:
            self._reading.finish()

    def _is_reachable(self, log: Log) -> bool:
        """The client reconnects by itself. Until it has, no heartbeat may say that all is well."""
        was_cut_off = log.is_cut_off
        if not log.look_again(_HEARTBEAT_SECONDS) and not was_cut_off:
            self._options.warn(f"{self._cluster} does not answer; waiting for it.")
        return not log.is_cut_off

    def _choose(self, log: Log, output: Output, partition: Partition, messages: list[Message]) -> _Reading:
        state, options = self._state, self._options
        if state is None and options.files.formats.format is None and is_published(messages):
            state = PublishedState()
        if not isinstance(state, PublishedState):
            return Plain(state or PlainState(), output, self._handshake, options)
        if len(self._cluster.topics) > 1 or options.files != type(options.files)():
            raise UsageError(
                f"{partition.topic} has rtdw's own stream, with its tables, keys and types.",
                "Capture it by itself, with no --format, --table, --key or --type.",
            )
        return Published(state, output, options.selection, log.has_start(partition))

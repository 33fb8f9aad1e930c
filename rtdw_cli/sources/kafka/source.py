"""Kafka's topics as a source. The offsets are stored in the warehouse's commit, and nowhere else."""

import time
from contextlib import closing
from typing import Protocol

import msgspec
from confluent_kafka import KafkaException

from rtdw_cli.errors import Failure, TryAgain, UsageError
from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.kafka.cluster import Cluster
from rtdw_cli.sources.kafka.log import Log, Runs
from rtdw_cli.sources.kafka.output import Output
from rtdw_cli.sources.kafka.plain import Plain, PlainState
from rtdw_cli.sources.kafka.position import Partition, parse
from rtdw_cli.sources.kafka.published import Published, PublishedState, is_published
from rtdw_cli.sources.source import CaptureOptions, Problem
from rtdw_cli.stream.formats import FormatOptions
from rtdw_cli.stream.writer import Writer

_POLL_SECONDS = 0.1
_HEARTBEAT_SECONDS = 2


class _Reading(Protocol):
    """What a kind of topic does with its messages. It moves the output's marks past those that are whole."""

    def send(self, runs: Runs) -> None: ...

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
        self._is_cut_off = False

    def capture(self, writer: Writer) -> None:
        with closing(self._cluster.consumer()) as consumer, self._cluster.explained(consumer):
            log = Log(self._cluster, consumer, self._marks)
            output = Output(writer, self._handshake, self._marks)
            for partition, failure in (broken := log.broken()).items():
                if self._options.resync is None:
                    raise failure
                self._marks.pop(partition, None)
            log.assign_new()
            if self._state is not None:
                self._reading = self._read_as(self._state, output, is_adrift=bool(broken))
            output.open()
            self._read(log, output)

    def check(self) -> list[Problem]:
        try:
            with closing(self._cluster.consumer()) as consumer, self._cluster.explained(consumer):
                failures = list(Log(self._cluster, consumer, self._marks).broken().values())
        except Failure as failure:
            failures = [failure]
        return [Problem(str(failure), failure.remedy) for failure in failures]

    def drop(self) -> None:
        """Capture keeps nothing in Kafka."""

    def _read(self, log: Log, output: Output) -> None:
        heard_at = beat_at = time.monotonic()
        while self._options.follow or not log.is_caught_up:
            runs, now = log.read(_POLL_SECONDS), time.monotonic()
            if runs:
                self._reading = self._reading or self._recognize(log, output, runs)
                self._reading.send(runs)
            for partition, end in log.reached.items():
                if not self._reading or self._reading.may_pass(partition):
                    self._marks[partition] = self._marks[partition]._replace(next=end)
            if runs or log.reached:
                heard_at = now
            elif not self._options.follow and now - heard_at > self._cluster.patience:
                raise TryAgain(f"{self._cluster} has sent nothing for {self._cluster.patience:g} seconds.")
            output.writer.pause(0)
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
        try:
            log.assign_new(_HEARTBEAT_SECONDS)
        except KafkaException:
            if not self._is_cut_off:
                self._options.warn(f"{self._cluster.why_silent()}; waiting for it.")
            self._is_cut_off = True
        else:
            self._is_cut_off = False
        return not self._is_cut_off

    def _recognize(self, log: Log, output: Output, runs: Runs) -> _Reading:
        partition = min(runs)
        is_whole = log.has_start(partition)
        is_ours = self._options.files.formats.format is None and is_published(runs[partition], is_whole)
        return self._read_as(PublishedState() if is_ours else PlainState(), output, is_adrift=not is_whole)

    def _read_as(self, state: PlainState | PublishedState, output: Output, is_adrift: bool) -> _Reading:
        options = self._options
        if isinstance(state, PlainState):
            return Plain(state, output, self._handshake, options)
        if len(self._cluster.topics) > 1 or options.files != type(options.files)():
            raise UsageError(
                f"{self._cluster} has rtdw's own stream, with its tables, keys and types.",
                "Capture its topic by itself, with no --format, --table, --key or --type.",
            )
        return Published(state, output, options.selection, is_adrift)

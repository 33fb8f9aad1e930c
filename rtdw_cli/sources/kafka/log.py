"""Reading partitions from their marks, and refusing to go on where the log is not the one that was read."""

from collections.abc import Collection, Iterator
from itertools import compress, groupby
from operator import not_

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from rtdw_cli.errors import Failure
from rtdw_cli.sources.kafka.cluster import Cluster, is_about_group
from rtdw_cli.sources.kafka.position import Mark, Marks, Partition

Runs = dict[Partition, list[Message]]

_MOST_MESSAGES = 20_000
_BATCH_BYTES = 4 << 20
_GATHER_SECONDS = 0.005
_ASTRAY = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE, KafkaError._LOG_TRUNCATION)
_RESYNC = (
    "To go on from the oldest message that is there, even if it was loaded before: rtdw-capture --resync"
)


class Log:
    def __init__(self, cluster: Cluster, consumer: Consumer, marks: Marks) -> None:
        self._cluster, self._consumer, self._marks = cluster, consumer, marks
        self._assigned: set[Partition] = set()
        self._ends: dict[Partition, int] = {}  # of the partitions that are behind, when they were assigned
        self._count = 100
        self.reached: dict[Partition, int] = {}  # the ends of partitions that the last `read` came to

    @property
    def is_caught_up(self) -> bool:
        return not self._ends

    def broken(self) -> dict[Partition, Failure]:
        """The partitions that no longer go on from their marks."""
        present = self._partitions()
        lows, highs = self._offsets(present, OFFSET_BEGINNING), self._offsets(present, OFFSET_END)
        marks = {each: mark for each, mark in self._marks.items() if each.topic in self._cluster.topics}
        known = {each.topic for each in marks}
        marks = {each: Mark(0) for each in present if each.topic in known} | marks  # with those added since
        replaced = {each for each, mark in marks.items() if mark.next > highs.get(each, 0)}
        comparable = {
            each: mark
            for each, mark in marks.items()
            if mark.digest and each not in replaced and mark.last >= lows[each]
        }
        replaced.update(self._differing(comparable))
        return {
            each: Failure(
                f"{each} is not what was read up to {mark.next}: was the topic made anew, or cut back?"
                if each in replaced
                else f"Kafka has dropped messages of {each} that were never loaded.",
                _RESYNC,
            )
            for each, mark in sorted(marks.items())
            if each in replaced or lows.get(each, 0) > mark.next
        }

    def assign_new(self, seconds: float | None = None) -> None:
        """Take on the partitions that have appeared."""
        if new := self._partitions(seconds) - self._assigned:
            lows, highs = self._offsets(new, OFFSET_BEGINNING), self._offsets(new, OFFSET_END)
            for each in new:  # marked at once, so that a later run notices what has left before it was read
                self._marks.setdefault(each, Mark(lows[each]))
            self._consumer.incremental_assign([TopicPartition(*each, self._marks[each].next) for each in new])
            self._assigned |= new
            self._ends |= highs

    def has_start(self, partition: Partition) -> bool:
        return self._offsets([partition], OFFSET_BEGINNING)[partition] == 0

    def read(self, seconds: float) -> Runs:
        """What has arrived. It waits only for the first message."""
        self.reached = {}
        if (first := self._consumer.poll(seconds)) is None:
            return {}
        messages = [first, *self._consumer.consume(self._count, _GATHER_SECONDS)]
        if any(errors := list(map(Message.error, messages))):
            for message in compress(messages, errors):
                self._note(message)
            messages = list(compress(messages, map(not_, errors)))
        if messages:  # so that a batch of large messages is no larger than one of small ones
            sample = messages[:: len(messages) // 16 + 1]
            size = sum(map(len, sample)) // len(sample) + 1
            self._count = min(_BATCH_BYTES // size + 1, _MOST_MESSAGES, 4 * self._count)
        runs: Runs = {}
        for topic, of_topic in groupby(messages, Message.topic):
            for number, run in groupby(of_topic, Message.partition):
                runs.setdefault(Partition(str(topic), number or 0), []).extend(run)
        for partition, taken in runs.items():
            end = (taken[-1].offset() or 0) + 1
            if self.reached.get(partition, end) < end:  # these came after it had run dry
                del self.reached[partition]
            if end >= self._ends.get(partition, 0):
                self._ends.pop(partition, None)
        for partition in self.reached:
            self._ends.pop(partition, None)
        return runs

    def _note(self, event: Message) -> None:
        error, partition = event.error(), Partition.of(event)
        assert error is not None
        if error.code() == KafkaError._PARTITION_EOF:
            self.reached[partition] = event.offset() or 0
        elif error.code() in _ASTRAY:
            raise Failure(
                f"{partition} lacks the next message to load: it has expired, or the log was cut back.",
                _RESYNC,
            )
        elif not is_about_group(error):
            raise KafkaException(error)

    def _partitions(self, seconds: float | None = None) -> set[Partition]:
        return {
            Partition(topic, number)
            for topic in self._cluster.topics
            for number in self._cluster.partitions(self._consumer, topic, seconds)
        }

    def _offsets(self, partitions: Collection[Partition], end: int) -> dict[Partition, int]:
        """In one request a broker. `OFFSET_END` stops short of any transaction that is open."""
        asked = [TopicPartition(*each, end) for each in partitions]
        found = self._consumer.offsets_for_times(asked, self._cluster.patience)
        for each in found:
            if each.error or each.offset < 0:
                raise KafkaException(each.error or KafkaError(KafkaError.OFFSET_NOT_AVAILABLE))
        return {Partition(each.topic, each.partition): each.offset for each in found}

    def _differing(self, marks: Marks) -> Iterator[Partition]:
        """Those whose last message is now another. One that compaction has removed can't be compared."""
        left = dict(marks)
        self._consumer.incremental_assign([TopicPartition(*each, mark.last) for each, mark in left.items()])
        while left:
            if (message := self._consumer.poll(self._cluster.patience)) is None:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            if message.error():
                self._note(message)
            if mark := left.pop(partition := Partition.of(message), None):
                self._consumer.incremental_unassign([TopicPartition(*partition)])
                if (
                    not message.error()
                    and message.offset() == mark.last
                    and Mark.of(message).digest != mark.digest
                ):
                    yield partition

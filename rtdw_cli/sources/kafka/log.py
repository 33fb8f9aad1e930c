"""Reading partitions from their marks, and refusing to go on where the log is not the one that was read."""

from collections.abc import Iterator
from itertools import groupby

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from rtdw_cli.errors import Failure, TryAgain
from rtdw_cli.sources.kafka.cluster import Cluster
from rtdw_cli.sources.kafka.position import Mark, Marks, Partition

_MOST_MESSAGES = 20_000
_BATCH_BYTES = 4 << 20
_GATHER_SECONDS = 0.005
_RESYNC = "To go on from the oldest message that is there: rtdw-capture --resync"


class Log:
    def __init__(self, cluster: Cluster, consumer: Consumer, marks: Marks) -> None:
        self._cluster, self._consumer, self._marks = cluster, consumer, marks
        self._assigned: set[Partition] = set()
        self._ends: dict[Partition, int] = {}  # of the partitions that are behind, when they were assigned
        self._count = 100
        self.is_cut_off = False
        self.reached: dict[Partition, int] = {}  # the ends of partitions that the last `read` came to

    @property
    def is_caught_up(self) -> bool:
        return not self._ends

    def broken(self) -> Iterator[tuple[Partition, Failure]]:
        """The partitions that no longer go on from their marks."""
        present = set(self._partitions())
        for partition, mark in list(self._marks.items()):
            if partition.topic not in self._cluster.topics:
                continue
            low, high = self._watermarks(partition) if partition in present else (0, 0)
            if low > mark.next:
                yield partition, _expired(partition)
            elif mark.next > high or (mark.digest and mark.last >= low and self._differs(partition, mark)):
                yield (
                    partition,
                    Failure(
                        f"{partition} is not what was read up to {mark.next}: was the topic made anew?",
                        _RESYNC,
                    ),
                )

    def assign_new(self, seconds: float | None = None) -> None:
        """Take on the partitions that have appeared."""
        starts = []
        for partition in set(self._partitions(seconds)) - self._assigned:
            _, high = self._watermarks(partition)
            mark = self._marks.get(partition)
            starts.append(TopicPartition(*partition, mark.next if mark else OFFSET_BEGINNING))
            self._ends[partition] = high
        if starts:
            self._consumer.incremental_assign(starts)
            self._assigned |= {Partition(start.topic, start.partition) for start in starts}

    def look_again(self, seconds: float) -> bool:
        """Look for new partitions, and tell whether the cluster answered."""
        try:
            with self._cluster.explained(None):
                self.assign_new(seconds)
            self.is_cut_off = False
        except TryAgain:
            self.is_cut_off = True
        return not self.is_cut_off

    def has_start(self, partition: Partition) -> bool:
        return self._watermarks(partition)[0] == 0

    def read(self, seconds: float) -> list[tuple[Partition, list[Message]]]:
        """What has arrived, in runs of one partition. It waits only for the first message."""
        self.reached = {}
        if (first := self._consumer.poll(seconds)) is None:
            return []
        messages = [first, *self._consumer.consume(self._count, _GATHER_SECONDS)]
        if any(map(Message.error, messages)):
            messages = [message for message in messages if self._is_data(message)]
        if messages:  # so that a batch of large messages is no larger than one of small ones
            sample = messages[:: len(messages) // 16 + 1]
            size = sum(map(len, sample)) // len(sample) + 1
            self._count = min(_BATCH_BYTES // size + 1, _MOST_MESSAGES, 4 * self._count)
        runs: dict[Partition, list[Message]] = {}
        for topic, of_topic in groupby(messages, Message.topic):
            for number, run in groupby(of_topic, Message.partition):
                runs.setdefault(Partition(str(topic), number or 0), []).extend(run)
        for partition, taken in runs.items():
            if (taken[-1].offset() or 0) + 1 >= self._ends.get(partition, 0):
                self._ends.pop(partition, None)
        return list(runs.items())

    def _is_data(self, message: Message) -> bool:
        if (error := message.error()) is None:
            return True
        partition = Partition(str(message.topic()), message.partition() or 0)
        if error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE):
            raise _expired(partition)
        if error.code() != KafkaError._PARTITION_EOF:
            raise KafkaException(error)
        self._ends.pop(partition, None)
        self.reached[partition] = message.offset() or 0
        return False

    def _partitions(self, seconds: float | None = None) -> Iterator[Partition]:
        for topic in self._cluster.topics:
            for number in self._cluster.partitions(self._consumer, topic, seconds):
                yield Partition(topic, number)

    def _watermarks(self, partition: Partition) -> tuple[int, int]:
        return self._consumer.get_watermark_offsets(TopicPartition(*partition), self._cluster.patience)

    def _differs(self, partition: Partition, mark: Mark) -> bool:
        """A message that compaction has removed can't be compared."""
        self._consumer.assign([TopicPartition(*partition, mark.last)])
        message = self._consumer.poll(self._cluster.patience)
        self._consumer.unassign()
        if message is None:
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        return (
            self._is_data(message)
            and message.offset() == mark.last
            and Mark.of(message).digest != mark.digest
        )


def _expired(partition: Partition) -> Failure:
    return Failure(f"Kafka has dropped messages of {partition} that were never loaded.", _RESYNC)

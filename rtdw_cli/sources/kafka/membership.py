"""A place in a consumer group, which shares out a topic's partitions among whoever is alive."""

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from rtdw_cli.errors import TryAgain, UsageError
from rtdw_cli.sources.kafka.cluster import Cluster
from rtdw_cli.sources.source import Warn

# Under Kafka's newer protocol the brokers choose these, and the client refuses them.
_CLASSIC = {
    "partition.assignment.strategy": "cooperative-sticky",
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 1_000,
}
_LONGEST_STEP = {
    "max.poll.interval.ms": 86_400_000
}  # by default, a member that computes for 5 minutes is out
# The client would try again for ever, with no partitions.
_REFUSALS = (
    *(KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED),
    *(KafkaError.INVALID_SESSION_TIMEOUT, KafkaError.INCONSISTENT_GROUP_PROTOCOL),
    *(KafkaError.INVALID_GROUP_ID, KafkaError.GROUP_MAX_SIZE_REACHED),
)


class Membership:
    """The topic's messages are never read."""

    def __init__(self, address: str, prefix: str, warn: Warn) -> None:
        self._warn = warn
        self._cluster = cluster = Cluster(address)
        if len(cluster.topics) > 1:
            raise UsageError("a group has one topic.")
        self.name = str(cluster.setting("group.id") or f"{prefix}-{cluster.topics[0]}")
        usual = {} if cluster.setting("group.protocol") == "consumer" else _CLASSIC
        usual = usual | _LONGEST_STEP | {"group.id": self.name}
        self._consumer = cluster.consumer(usual, **{"auto.offset.reset": "latest"})
        self.count = self._count()
        self._turns = 0
        self._terms: dict[int, int] = {}
        self._consumer.subscribe(
            cluster.topics, on_assign=self._gain, on_revoke=self._give_up, on_lost=self._lose
        )

    def held(self) -> dict[int, int]:
        """The partitions that are ours now, each with a number that changes if it has been another's."""
        turns = self._turns
        with self._cluster.explained(self._consumer):
            for message in self._consumer.consume(100, 0):
                if (error := message.error()) and (error.fatal() or error.code() in _REFUSALS):
                    raise KafkaException(error)
        if self._turns != turns and self._count() != self.count:
            raise TryAgain(f"{self._cluster} has more partitions than it had.", "Start every member again.")
        return dict(self._terms)

    def close(self) -> None:
        """Leaving hands the partitions on at once, where dying takes a session's time-out."""
        self._consumer.close()

    def _count(self) -> int:
        with self._cluster.explained(self._consumer):
            return len(self._cluster.partitions(self._consumer, self._cluster.topics[0]))

    def _gain(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._turns += 1
        self._terms |= {each.partition: self._turns for each in partitions}

    def _lose(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._warn(f"{self._cluster}: this process has lost its place in the group; waiting for another.")
        self._give_up(consumer, partitions)

    def _give_up(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        for each in partitions:
            self._terms.pop(each.partition, None)

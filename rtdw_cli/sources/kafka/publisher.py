"""Writing a stream to partition 0 of a topic, and finding how far an earlier writer came."""

from contextlib import closing

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from rtdw_cli.errors import Failure
from rtdw_cli.sources.kafka.cluster import Cluster
from rtdw_cli.stream.blocks import MAX_LINE_BYTES
from rtdw_cli.stream.events import Commit

_COMMIT = b'{"_op":"commit",'
_FIRST_LOOK = 16  # messages from the end


class Publisher:
    """Each `send` is a transaction of Kafka's, unless the setting `transactional.id` is empty."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster, [self._topic] = cluster, cluster.topics
        self._is_transactional = cluster.setting("transactional.id") != ""
        self._error: KafkaError | None = None
        usual = {
            "transactional.id": f"rtdw-{name}",
            "compression.type": "zstd",
            "message.max.bytes": MAX_LINE_BYTES,  # the broker's limit is the one that counts
            "queue.buffering.max.messages": 0,
            "delivery.report.only.error": True,
            "on_delivery": self._note,
        }
        self._producer = cluster.producer(usual)
        with cluster.explained(self._producer):
            cluster.partitions(self._producer, self._topic)
            if self._is_transactional:
                self._producer.init_transactions(cluster.patience)

    def send(self, messages: list[bytes]) -> None:
        """Return once the brokers have them all."""
        producer, topic, patience = self._producer, self._topic, self._cluster.patience
        with self._cluster.explained(producer):
            if self._is_transactional:
                producer.begin_transaction()
            for message in messages:
                producer.produce(topic, message, None, 0)
            if producer.flush(patience):
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            if self._error and self._error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
                raise Failure(
                    f"{self._cluster} refuses a row of {max(map(len, messages)):,} bytes as too large.",
                    "Raise the topic's max.message.bytes, or leave the column out.",
                )
            if self._error:
                raise KafkaException(self._error)
            if self._is_transactional:
                producer.commit_transaction(patience)

    def abandon(self) -> None:
        self._producer.purge(blocking=False)

    def last_commit(self) -> Commit | None:
        """It is near the end, unless a large transaction was cut off; so each look reaches further back."""
        with closing(self._cluster.consumer()) as consumer, self._cluster.explained(consumer):
            low, stop = consumer.get_watermark_offsets(TopicPartition(self._topic, 0), self._cluster.patience)
            reach = _FIRST_LOOK
            while stop > low:
                start = max(low, stop - reach)
                if line := self._last_commit_in(consumer, start, stop):
                    return msgspec.json.decode(line, type=Commit)
                stop, reach = start, reach * 8
        return None

    def _last_commit_in(self, consumer: Consumer, start: int, stop: int) -> bytes | None:
        consumer.assign([TopicPartition(self._topic, 0, start)])
        found = None
        while (message := consumer.poll(self._cluster.patience)) is not None:
            if (error := message.error()) and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            if error or (message.offset() or 0) >= stop:
                return found
            if (value := message.value()) and value.startswith(_COMMIT):
                found = value
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    def _note(self, error: KafkaError | None, message: Message) -> None:
        self._error = self._error or error

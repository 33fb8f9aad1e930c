"""Writing a stream to partition 0 of a topic, and finding how far an earlier writer came."""

import time
from contextlib import closing, suppress
from typing import NoReturn

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from rtdw_cli.errors import Failure
from rtdw_cli.faults import fault_point
from rtdw_cli.sources.kafka.cluster import Cluster, is_about_group
from rtdw_cli.stream.blocks import MAX_LINE_BYTES
from rtdw_cli.stream.events import Commit

_COMMIT = b'{"_op":"commit",'
_EFFECTS = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT, KafkaError._STATE, KafkaError._FATAL)
# Or the messages after one that is refused, or times out, would be written with their commit line.
_GAPLESS = {"enable.gapless.guarantee": True, "message.timeout.ms": 0}
_REPORTS_SECONDS = 2  # for the reports of failed messages, which may trail the failure
_FIRST_LOOK = 16  # messages from the end


def _error_in(raised: BaseException) -> KafkaError:
    """After a fatal error the client goes on calling back, and each call wraps it in a SystemError."""
    while not isinstance(raised, KafkaException):
        if raised.__cause__ is None:
            raise raised
        raised = raised.__cause__
    error: KafkaError = raised.args[0]
    return error


class Publisher:
    """Each `send` is a transaction of Kafka's, unless the setting `transactional.id` is empty."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster, [self._topic] = cluster, cluster.topics
        self._is_transactional = cluster.setting("transactional.id") != ""
        errors: list[KafkaError] = []
        self._errors = errors
        usual = {
            "transactional.id": f"rtdw-{name}",
            "compression.type": "zstd",
            "message.max.bytes": MAX_LINE_BYTES,  # the broker's limit is the one that counts
            "queue.buffering.max.messages": 0,
        }
        fixed = {
            "enable.idempotence": True,
            "delivery.report.only.error": True,
            # Not a method: the collector can't see this reference, so the producer would never be freed.
            "on_delivery": lambda error, message: errors.append(error),
        }
        self._producer = cluster.producer(usual, fixed | ({} if self._is_transactional else _GAPLESS))
        with cluster.explained(self._producer):
            cluster.partitions(self._producer, self._topic)
            if self._is_transactional:
                self._producer.init_transactions(cluster.patience)

    def send(self, messages: list[bytes]) -> None:
        """Return once the brokers have them all."""
        producer, patience = self._producer, self._cluster.patience
        with self._cluster.explained(producer):
            if self._is_transactional:
                producer.begin_transaction()
            try:
                fault_point("write", partly=lambda: self._produce(messages[: len(messages) // 2]))
                self._produce(messages)
            except (KafkaException, SystemError) as raised:
                self._errors.append(_error_in(raised))
            if self._errors:
                self._raise_cause(max(map(len, messages)))
            if self._is_transactional:
                fault_point("commit")
                producer.commit_transaction(patience)
            fault_point("committed")

    def has_ever_been_written(self) -> bool:
        with closing(self._cluster.consumer()) as consumer, self._cluster.explained(consumer):
            return self._ends(consumer)[1] > 0

    def abandon(self) -> None:
        self._producer.purge(blocking=False)

    def last_commit(self) -> Commit | None:
        """It is near the end, unless a large transaction was cut off; so each look reaches further back."""
        with closing(self._cluster.consumer()) as consumer, self._cluster.explained(consumer):
            low, stop = self._ends(consumer)
            reach = _FIRST_LOOK
            while stop > low:
                start = max(low, stop - reach)
                if line := self._last_commit_in(consumer, start, stop):
                    return msgspec.json.decode(line, type=Commit)
                stop, reach = start, reach * 8
        return None

    def _produce(self, messages: list[bytes]) -> None:
        for message in messages:
            self._producer.produce(self._topic, message, None, 0)
        if self._producer.flush(self._cluster.patience):
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    def _last_commit_in(self, consumer: Consumer, start: int, stop: int) -> bytes | None:
        consumer.assign([TopicPartition(self._topic, 0, start)])
        found = None
        while (message := consumer.poll(self._cluster.patience)) is not None:
            if (error := message.error()) and is_about_group(error):
                continue
            if error and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            if error or (message.offset() or 0) >= stop:
                return found
            if (value := message.value()) and value.startswith(_COMMIT):
                found = value
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    def _ends(self, consumer: Consumer) -> tuple[int, int]:
        return consumer.get_watermark_offsets(TopicPartition(self._topic, 0), self._cluster.patience)

    def _raise_cause(self, longest: int) -> NoReturn:
        """Once one thing fails, the client drops the other messages and refuses more, without saying why."""
        deadline = time.monotonic() + _REPORTS_SECONDS
        while len(self._producer) and time.monotonic() < deadline:
            with suppress(KafkaException, SystemError):
                self._producer.poll(0.01)
        if any(error.code() == KafkaError.MSG_SIZE_TOO_LARGE for error in self._errors):
            raise Failure(
                f"{self._cluster} refuses messages as too large; the longest row has {longest:,} bytes.",
                "Raise the topic's max.message.bytes above that and batch.size, or leave the column out.",
            )
        causes = [error for error in self._errors if error.code() not in _EFFECTS]
        if not causes and self._is_transactional:
            self._producer.commit_transaction(self._cluster.patience)  # which it refuses, with the cause
        raise KafkaException((causes or self._errors)[0])

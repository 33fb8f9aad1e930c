"""librdkafka's mock broker, or the real one at $RTDW_TEST_KAFKA, which must create topics on demand."""

import os
import shlex
import subprocess
import sys
import uuid

from confluent_kafka import Consumer, Producer, TopicPartition

_MOCK = """
from confluent_kafka import Producer
producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
print(*producer.list_topics().brokers.values(), flush=True)
input()
"""


def start_mock(rtdw):
    """A mock broker in a process of its own, which a test can pause."""
    line = shlex.join(["exec", sys.executable, "-c", _MOCK])
    process = rtdw.start(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return process, Broker(process.stdout.readline().partition("/")[0])


class Broker:
    def __init__(self, servers=None, **settings):
        real = servers or os.environ.get("RTDW_TEST_KAFKA")
        where = {"bootstrap.servers": real} if real else {"test.mock.num.brokers": 1}
        self._producer = Producer(where | {"log_level": 0} | settings)  # the mock lives as long as this
        self.is_mock = not real
        first = next(iter(self._producer.list_topics(timeout=30).brokers.values()))
        self.servers = real or f"{first.host}:{first.port}"

    def new_topic(self, stem="topic"):
        name = f"{stem}_{uuid.uuid4().hex[:8]}"
        self.partitions(name)
        return name

    def partitions(self, topic):
        return len(self._producer.list_topics(topic, timeout=30).topics[topic].partitions)

    def url(self, *topics):
        return f"kafka://{self.servers}/{','.join(topics)}"

    def send(self, topic, values, partition=0, key=None):
        partition %= max(self.partitions(topic), 1)
        for value in values:
            self._producer.produce(topic, value, key, partition)
        assert self._producer.flush(30) == 0

    def messages(self, topic, partition=0):
        settings = {"bootstrap.servers": self.servers, "group.id": "test", "enable.partition.eof": True}
        consumer = Consumer(settings | {"log_level": 0, "fetch.wait.max.ms": 10, "enable.auto.commit": False})
        consumer.assign([TopicPartition(topic, partition, -2)])
        values = []
        while not (message := consumer.poll(30)).error():
            values.append(message.value())
        consumer.close()
        return values

"""librdkafka's mock broker, or the real one at $RTDW_TEST_KAFKA, which must create topics on demand."""

import ctypes
import os
import uuid

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition, cimpl

REQUESTS = {"Produce": 0, "Fetch": 1, "ListOffsets": 2, "FindCoordinator": 10, "JoinGroup": 11}
REQUESTS |= {"InitProducerId": 22, "AddPartitionsToTxn": 24, "EndTxn": 26}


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

    def spread(self, topic, values):
        """One to each partition."""
        for partition, value in enumerate(values):
            self._producer.produce(topic, value, None, partition)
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


class FaultyBroker(Broker):
    """A mock that can be told to fail, by librdkafka's own test interface, which Python's client lacks."""

    def __init__(self):
        self._library = library = ctypes.CDLL(cimpl.__file__)
        library.rd_kafka_conf_new.restype = ctypes.c_void_p
        library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        settings, no_text = ctypes.c_void_p(library.rd_kafka_conf_new()), (None, ctypes.c_size_t(0))
        library.rd_kafka_conf_set(settings, b"log_level", b"0", *no_text)
        self._owner = ctypes.c_void_p(library.rd_kafka_new(0, settings, *no_text))
        self._cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self._owner, 1))
        super().__init__(self._mock("cluster_bootstraps").decode())

    def close(self):
        self._mock("cluster_destroy")
        self._library.rd_kafka_destroy(self._owner)

    def create(self, topic, partitions):
        self._mock("topic_create", topic.encode(), partitions, 1)

    def fail(self, request, *errors):
        """The next requests of this kind get these errors, and no earlier ones are left."""
        codes = (ctypes.c_int * len(errors))(*(getattr(KafkaError, name) for name in errors))
        self._mock("clear_request_errors", REQUESTS[request])
        self._mock("push_request_errors_array", REQUESTS[request], ctypes.c_size_t(len(errors)), codes)

    def set_up(self, is_up):
        self._mock("broker_set_up" if is_up else "broker_set_down", 1)

    def _mock(self, function, *arguments):
        return getattr(self._library, f"rd_kafka_mock_{function}")(self._cluster, *arguments)

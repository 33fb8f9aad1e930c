"""kafka_loop.py SERVERS TOPICS COUNT [tuned]: only consume so many messages."""

import sys

from confluent_kafka import Consumer, TopicPartition

servers, topics, count, *tuned = sys.argv[1:]
settings = {"fetch.queue.backoff.ms": 5, "fetch.wait.max.ms": 100} if tuned else {}
consumer = Consumer(
    {"bootstrap.servers": servers, "group.id": "peer", "enable.auto.commit": False, **settings}
)
consumer.assign(
    [
        TopicPartition(topic, partition, 0)
        for topic in topics.split(",")
        for partition in consumer.list_topics(topic).topics[topic].partitions
    ]
)
left = int(count)
while left:
    if tuned:
        left -= len(consumer.consume(min(left, 20_000), 0.01))
    elif consumer.poll(1) is not None:
        left -= 1
consumer.close()

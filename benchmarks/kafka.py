"""From Kafka into the warehouse, on librdkafka's mock broker, which runs in this process."""

import shlex
import sys
from itertools import product

from confluent_kafka import Producer

from benchmarks import orders
from benchmarks.harness import HERE, Bench, Job, within

TOPICS = [f"orders{number}" for number in range(4)]  # the mock keeps only 5 MB of each partition


def bench_backlog(bench: Bench) -> None:
    count = bench.scaled(1_000_000)
    settings = {"compression.type": "zstd", "linger.ms": 1000, "queue.buffering.max.messages": 0}
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0, **settings})
    [broker] = producer.list_topics().brokers.values()
    places = list(product(TOPICS, producer.list_topics(TOPICS[0]).topics[TOPICS[0]].partitions))
    for number, line in enumerate(orders.ndjson_file(bench, count).read_bytes().splitlines()):
        topic, partition = places[number % len(places)]
        producer.produce(topic, line, partition=partition)
    producer.flush()
    servers, topics = f"{broker.host}:{broker.port}", ",".join(TOPICS)
    loop = shlex.join([sys.executable, str(HERE / "peers" / "kafka_loop.py"), servers, topics, str(count)])
    ours, bare, tuned = bench.measure(
        Job(
            "rtdw", f"rtdw-capture kafka://{servers}/{topics} --table orders | rtdw-load", "rm -rf warehouse"
        ),
        Job("a bare poll loop", loop),
        Job("a loop of batches, with rtdw's fetch settings", f"{loop} tuned"),
    )
    assert bench.query("select count(distinct id) as n from orders") == [{"n": count}]
    bench.compare(f"{count:,} JSON messages, until queryable", ours, bare, within(2))
    bench.compare("The same", ours, tuned)

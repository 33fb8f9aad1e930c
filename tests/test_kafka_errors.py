"""What real brokers answer when things go wrong, from a mock that is told to."""

import json
import time
from contextlib import closing
from pathlib import Path

import pytest

from rtdw_cli.errors import Failure, TryAgain
from rtdw_cli.sources.kafka.cluster import Cluster
from rtdw_cli.sources.kafka.publisher import Publisher
from tests.kafka_broker import FaultyBroker
from tests.toolkit import eventually


@pytest.fixture
def broker():
    with closing(FaultyBroker()) as made:
        yield made


def clients():
    return [path.read_text() for path in Path("/proc/self/task").glob("*/comm")].count("rdk:main\n")


@pytest.mark.parametrize(
    ("request_", "error", "told"),
    [
        ("Produce", "UNKNOWN_PRODUCER_ID", None),
        ("Produce", "OUT_OF_ORDER_SEQUENCE_NUMBER", None),
        ("AddPartitionsToTxn", "INVALID_PRODUCER_ID_MAPPING", None),
        ("EndTxn", "INVALID_PRODUCER_ID_MAPPING", None),
        ("Produce", "MSG_SIZE_TOO_LARGE", "max.message.bytes"),
        ("Produce", "INVALID_RECORD", "compact"),
        ("Produce", "INVALID_PRODUCER_EPOCH", "Run just one"),
        ("EndTxn", "PRODUCER_FENCED", "Run just one"),
        ("AddPartitionsToTxn", "TOPIC_AUTHORIZATION_FAILED", "give this user the topic"),
        ("InitProducerId", "TRANSACTIONAL_ID_AUTHORIZATION_FAILED", "Set transactional.id"),
    ],
)
def test_a_publisher_tries_again_or_says_why_not(broker, request_, error, told):
    cluster = Cluster(broker.url(broker.new_topic()))
    broker.fail(request_, error)
    with pytest.raises(Failure) as raised:
        Publisher(cluster, "feed").send([b"{}"] * 3)
    assert isinstance(raised.value, TryAgain) == (told is None), raised.value
    assert told is None or told in (raised.value.remedy or ""), raised.value


def test_a_publisher_that_is_replaced_leaves_no_client_behind(broker):
    cluster, before = Cluster(broker.url(broker.new_topic())), clients()
    Publisher(cluster, "feed").abandon()
    assert clients() <= before


def test_without_transactions_nothing_is_written_past_a_refused_row(rtdw, broker):
    topic = broker.new_topic()
    address = f"{broker.url(topic)}?batch.num.messages=1&max.in.flight=1&transactional.id="
    (rtdw.folder / "out.toml").write_text(f'[feed]\nkafka = "{address}"\n')
    rtdw.load([{"_table": "t", "n": n} for n in range(3)])
    broker.fail("Produce", *["NO_ERROR"] * 3, "MSG_SIZE_TOO_LARGE")
    assert "max.message.bytes" in rtdw.run("dispatch", "out.toml", status=1).stderr
    assert not any(b"commit" in message for message in broker.messages(topic))
    rtdw.shell(f"rtdw-dispatch out.toml && rtdw-capture {broker.url(topic)} -w copy | rtdw-load -w copy")
    assert rtdw.rows("from t order by n", "-w", "copy") == [(0,), (1,), (2,)]


def test_capture_needs_no_group_and_takes_hundreds_of_partitions(rtdw, broker):
    broker.create("wide", 300)
    line = f"rtdw-capture {broker.url('wide')} | rtdw-load"
    broker.fail("FindCoordinator", *["GROUP_AUTHORIZATION_FAILED"] * 1000)
    broker.fail("Fetch", "NOT_LEADER_FOR_PARTITION")
    for start in (0, 300):
        broker.spread("wide", [json.dumps({"n": n}) for n in range(start, start + 300)])
        rtdw.shell(line)
    assert rtdw.value("select list(n order by n) from wide") == list(range(600))
    broker.fail("Fetch", "OFFSET_OUT_OF_RANGE")
    assert "--resync" in rtdw.shell(line, status=1).stderr
    watch = rtdw.run("watch", "-f", "from wide", "--share", broker.url("wide"), status=1)
    assert "Set group.id" in watch.stderr


def test_followers_outlast_a_broker_that_goes_away(rtdw, broker):
    url = broker.url(broker.new_topic())
    (rtdw.folder / "out.toml").write_text(f'[feed]\nkafka = "{url}"\ntimeout = "2s"\n')
    rtdw.load([{"_table": "t", "n": 1}])
    rtdw.load([], "-w", "copy")
    rtdw.start("rtdw-dispatch out.toml -f 2> sender")
    rtdw.start(f"rtdw-capture {url} -f -w copy 2> reader | tee stream | rtdw-load -w copy")
    group = f"{broker.url(broker.new_topic())}?session.timeout.ms=3000&heartbeat.interval.ms=200"
    rtdw.start(f"rtdw-watch -f 'from t' --share '{group}' > results 2> watcher")

    def text(name):
        return (rtdw.folder / name).read_text() if (rtdw.folder / name).exists() else ""

    eventually(lambda: '"n":1' in text("stream") and '"n":1' in text("results"))
    broker.set_up(False)
    eventually(lambda: "lost its place" in text("watcher"))
    rtdw.load([{"_table": "t", "n": 2}])
    eventually(lambda: "does not answer" in text("reader"))
    at_warning = text("stream")
    time.sleep(4.5)
    assert text("stream") == at_warning, "no heartbeat says that all is well"
    eventually(lambda: "kafka://" in text("sender"))
    broker.set_up(True)
    eventually(
        lambda: text("stream").partition('"n":2')[2].count("commit") > 2 and '"n":2' in text("results")
    )
    assert rtdw.rows("from t order by n", "-w", "copy") == [(1,), (2,)]

"""Capture from Kafka, and publishing to it."""

import json
import random
import socket
import subprocess
import time

import pytest

from tests.kafka_broker import Broker
from tests.toolkit import eventually


@pytest.fixture(scope="module")
def broker():
    return Broker()


def encoded(rows):
    return [json.dumps(row) for row in rows]


def test_plain_json_comes_once_from_every_partition(rtdw, broker):
    topic = broker.new_topic()
    line = f"rtdw-capture {broker.url(topic)} --table clicks | rtdw-load"
    rtdw.shell(line)
    for partition in range(3):
        broker.send(topic, encoded({"n": partition * 100 + n} for n in range(100)), partition)
    broker.send(topic, [json.dumps({"n": 300, "page": "a\nb"}, indent=2), "not json", None, '{"n":301}'])
    bad = rtdw.shell(line, status=65).stderr
    [place] = {f"{topic}/0:{offset}" for offset in (101, 301)} & {rtdw.value("select place from rejects")}
    assert place in bad
    follower = rtdw.start(line.replace(" |", " -f |"))
    broker.send(topic, ['{"n":302}'], 1)
    eventually(lambda: rtdw.value("select max(n) from clicks") == 302)
    rtdw.stop(follower)
    rtdw.shell(line)
    assert rtdw.rows("select list(n order by n), max(page) from clicks") == [(list(range(303)), "a\nb")]


def test_a_tombstone_deletes_its_key(rtdw, broker):
    topic = broker.new_topic()
    broker.send(topic, encoded({"code": code} for code in ("7", "a", "b", "c")))
    line = f"rtdw-capture {broker.url(topic)} --table codes --key code | rtdw-load"
    rtdw.shell(line)
    for key in ("7", '"a"', '{"code":"b"}'):
        broker.send(topic, [None], key=key)
    rtdw.shell(line)
    assert rtdw.rows("from codes") == [("c",)]


def test_debezium_topics_take_their_keys_from_the_messages(rtdw, broker):
    shared = broker.new_topic()
    topics = {"orders": shared, "users": shared, "log": broker.new_topic()}

    def change(table, op, key, before=None, after=None):
        message = {"op": op, "before": before, "after": after, "source": {"db": "shop", "table": table}}
        broker.send(topics[table], [json.dumps(message), *[None] * (op == "d")], key=key and json.dumps(key))

    change("users", "t", None)
    for id_ in (1, 2):
        change("log", "c", None, after={"id": 1})
        change("orders", "c", {"schema": {}, "payload": {"id": id_}}, after={"id": id_, "total": 5})
        change("users", "c", {"name": f"u{id_}"}, after={"name": f"u{id_}", "city": "Oslo"})
    change("orders", "d", {"id": 1}, before={"id": 1, "total": None})
    change("users", "u", {"name": "u2"}, after={"name": "u2", "city": "Rome"})
    rtdw.shell(f"rtdw-capture {broker.url(*topics.values())} --format debezium | rtdw-load")
    assert rtdw.rows("from orders") == [(2, 5)]
    assert rtdw.rows("from log") == [(1,), (1,)]
    assert rtdw.rows("from users order by 1") == [("u1", "Oslo"), ("u2", "Rome")]


def test_an_envelopes_transaction_waits_for_its_end(rtdw, broker):
    topic = broker.new_topic()
    row = {"database": "shop", "table": "t", "type": "insert", "ts": 1}
    line = f"rtdw-capture {broker.url(topic)} --format maxwell | rtdw-load"
    broker.send(topic, encoded([row | {"xid": 1, "commit": True, "data": {"n": 1}}]))
    broker.send(topic, encoded([row | {"xid": 2, "xoffset": 0, "data": {"n": 2}}]))
    rtdw.shell(line)
    assert rtdw.rows("from t") == [(1,)]
    broker.send(topic, encoded([row | {"xid": 2, "commit": True, "data": {"n": 3}}]))
    rtdw.shell(line)
    assert rtdw.rows("from t order by n") == [(1,), (2,), (3,)]


def test_a_topic_that_is_not_the_one_that_was_read_stops_capture(rtdw, broker):
    if not broker.is_mock:
        pytest.skip("only the mock broker drops messages at once")
    other, chance = Broker(), random.Random(1)
    broker.send("same", encoded({"n": n} for n in range(5)))
    other.send("same", encoded({"n": n} for n in range(10, 20)))
    rtdw.shell(f"rtdw-capture {broker.url('same')} | rtdw-load")
    assert "made anew" in rtdw.shell(f"rtdw-capture {other.url('same')} | rtdw-load", status=1).stderr
    rtdw.shell(f"rtdw-capture {other.url('same')} --resync | rtdw-load")
    assert rtdw.value("select count(*) from same") == 15
    for _ in range(16):
        other.send("same", encoded([{"pad": chance.randbytes(250_000).hex()}]))
    assert "never loaded" in rtdw.run("capture", other.url("same"), "--check", status=1).stderr


def test_settings_pass_through_and_secrets_do_not(rtdw, broker):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        address = f"kafka://me:hunter2@127.0.0.1:{listener.getsockname()[1]}/t"
        (rtdw.folder / "kafka.conf").write_text(
            "# ours\nsecurity.protocol = SASL_SSL\nsasl.mechanism=PLAIN\n"
        )
        line = f"RTDW_KAFKA_CONFIG=kafka.conf rtdw-capture '{address}?rtdw.timeout.seconds=1' 2> said"
        capture = rtdw.start(line)
        with listener.accept()[0] as connection:
            assert connection.recv(2) == b"\x16\x03"  # TLS begins
        assert capture.wait() == 75
    said = [(rtdw.folder / "said").read_text()]
    for wrong, why in [
        ("", "security.protocol"),
        ("?security.protocol=SSL&no.such=1", "no.such"),
        ("?security.protocol=SSL&stats_cb=1", "stats_cb"),
        ("?security.protocol=SSL&rtdw.timeout.seconds=-1", "above 0"),
        ("/x/y", "is kafka://"),
    ]:
        said.append(rtdw.run("capture", address + wrong, status=2).stderr)
        assert why in said[-1]
    assert "hunter2" not in "".join(said)
    assert (
        "has no topic" in rtdw.run("capture", broker.url("absent_topic"), status=1).stderr
        or not broker.is_mock
    )


def session(after, *seqs, ends=True, source="dispatch-a-feed", **extra):
    lines = [
        {"_op": "open", "_source": source, "_after": after, "_files": True, **extra},
        {"_op": "schema", "_table": "t", "columns": {"n": "bigint", "paid": "decimal(9,2)"}},
        *([{"_op": "truncate", "_table": "t"}] if extra else []),
    ]
    for seq in seqs:
        lines += [{"_table": "t", "_op": "insert", "_tx": seq, "n": seq, "paid": "1.50"}] * 2
        lines.append({"_op": "commit", "_source": source, "_pos": str(seq)})
    return [json.dumps(line, separators=(",", ":")) for line in (lines if ends else lines[:-2])]


def test_repeats_and_unfinished_transactions_are_dropped_and_gaps_refused(rtdw, broker):
    topic = broker.new_topic()
    line = (
        f"rtdw-capture {broker.url(topic)} | rtdw-transform 'select n, paid * 2 as paid from t' | rtdw-load"
    )
    counts = "select n, count(*), sum(paid) from t group by n order by n"
    broker.send(topic, session(None, 1, ends=False) + session(None, 1, 2, 3, ends=False))
    rtdw.shell(line)
    assert rtdw.rows(counts) == [(1, 2, 6), (2, 2, 6)]
    broker.send(topic, [*session(None, 3)[-2:], *session("1", 2, 3, 4), *session("2", 3, 4, 5, ends=False)])
    rtdw.shell(line)
    assert rtdw.rows(counts) == [(n, 2, 6) for n in (1, 2, 3, 4)]
    broker.send(topic, session("6", 7))
    assert "loaded up to _seq 4" in rtdw.shell(line, status=1).stderr
    broker.send(topic, [*session(None, 2, _afresh=True), '{"stray":1}', *session("2", 3)[2:]])
    rtdw.shell(line, status=65)
    assert rtdw.rows(counts) == [(2, 2, 6), (3, 2, 6)]
    assert rtdw.value("select count(*) from rejects") == 1


def test_through_kafka_is_exactly_once_whichever_side_is_killed(rtdw, broker):
    topic, chance = broker.new_topic(), random.Random(3)
    (rtdw.folder / "out.toml").write_text(f'[feed]\nkafka = "{broker.url(topic)}"\n')
    sides = ["rtdw-dispatch out.toml", f"rtdw-capture {broker.url(topic)} -w copy {{}} | rtdw-load -w copy"]
    following = [f"{sides[0]} -f", sides[1].format("-f")]
    running, position = [None, None], None
    for step in range(1, 9):
        lines = [{"_op": "open", "_source": "bank", "_after": position}]
        lines.append({"_op": "schema", "_table": "accounts", "key": ["id"]})
        for tx in range(5):
            for _ in range(300):
                amount = chance.randrange(1000)
                lines += [
                    {"_table": table, "_tx": tx, "amount": sign * amount}
                    for table, sign in (("a", 1), ("b", -1))
                ]
            lines.append({"_table": "accounts", "_tx": tx, "id": chance.randrange(9), "step": step})
            lines.append({"_op": "commit", "_source": "bank", "_pos": (position := f"{step}.{tx}")})
        rtdw.load(lines)
        running = [process or rtdw.start(line) for process, line in zip(running, following, strict=True)]
        time.sleep(chance.uniform(0.2, 0.9))
        rtdw.stop(running[step % 2])
        running[step % 2] = None
    for process in filter(None, running):
        rtdw.stop(process)
    rtdw.shell(f"{sides[0]} && {sides[1].format('')}")
    contents = "select count(*), sum(amount), (select list(accounts order by id) from accounts) from a"
    assert rtdw.rows(contents, "-w", "copy") == rtdw.rows(contents)
    torn = "select _seq from (from history.a union all from history.b) group by 1 having sum(amount) <> 0"
    assert rtdw.rows(torn, "-w", "copy") == []
    commits = [
        int(line["_pos"]) for line in map(json.loads, broker.messages(topic)) if line["_op"] == "commit"
    ]
    assert commits == sorted(set(commits))


def test_a_restored_publisher_stops_and_its_resync_levels_the_reader(rtdw, broker):
    topic = broker.new_topic()
    (rtdw.folder / "out.toml").write_text(f'[feed]\nkafka = "{broker.url(topic)}"\n')
    copying = f"rtdw-capture {broker.url(topic)} -w copy | rtdw-load -w copy"
    rtdw.load([{"_table": "t", "n": 1}])
    rtdw.shell("rtdw-dispatch out.toml && rtdw-admin backup saved")
    rtdw.load([{"_table": "t", "n": 2}])
    rtdw.shell(f"rtdw-dispatch out.toml && {copying} && rm -r warehouse && mv saved warehouse")
    rtdw.load([{"_table": "t", "n": 3}])
    assert "--resync" in rtdw.run("dispatch", "out.toml", status=1).stderr
    rtdw.run("dispatch", "out.toml", "--resync")
    rtdw.load([{"_table": "t", "n": 4}])
    rtdw.shell(f"rtdw-dispatch out.toml && {copying}")
    assert rtdw.rows("from t order by n", "-w", "copy") == [(1,), (3,), (4,)]
    assert topic in rtdw.run("admin", "erase", "t", "--where", "n = 4", "--dry-run").stdout

    # A new topic gets the whole stream, and not only what follows the cursor.
    other = broker.new_topic()
    rtdw.load([{"_table": "t", "n": 5}])
    rtdw.shell(f"sed -i s/{topic}/{other}/ out.toml && rtdw-dispatch out.toml")
    rtdw.shell(f"rtdw-capture {broker.url(other)} -w new | rtdw-load -w new")
    assert rtdw.rows("from t order by n", "-w", "new") == [(1,), (3,), (4,), (5,)]


def test_messages_that_follow_a_partitions_end_move_its_position(rtdw):
    broker = Broker(**{"compression.type": "zstd"})
    topic, wide = broker.new_topic(), {"pad": "x" * 12_000}
    broker.send(topic, encoded([wide] * 150))
    capture = rtdw.start(f"exec rtdw-capture {broker.url(topic)} -f", stdout=subprocess.PIPE)
    while b"pad" not in capture.stdout.readline():
        pass
    for count in (400, 0):  # capture waits for us, while its client queues the end and then more
        time.sleep(0.5)
        broker.send(topic, encoded([wide] * count))
    rows = 1
    for line in map(json.loads, capture.stdout):
        rows += "pad" in line
        if line["_op"] == "commit":
            assert f"{topic}/0:{rows}:" in line["_pos"]
            if rows == 550:
                break


def test_a_topics_kind_is_not_mistaken(rtdw, broker):
    topic = broker.new_topic()
    line = f"rtdw-status --position k | rtdw-capture {broker.url(topic)} --after - -w none | rtdw-load"
    rtdw.load([])
    broker.send(topic, ['{"_table":"t","_op":"insert","_tx":1,"n":0}'])
    rtdw.shell(line)
    broker.send(topic, [b"\0\0\0\0\1{}", '{"n":1}\n{"n":2}'], 1)
    rtdw.shell(line, status=65)
    broker.send(topic, session(None, 1))
    assert "topic of its own" in rtdw.shell(line, status=1).stderr
    assert rtdw.rows("select n, (select count(*) from rejects) from t") == [(0, 2)]
    framed = broker.new_topic()
    broker.send(framed, [b"\0\0\0\0\1{}"])
    assert "registry" in rtdw.run("capture", broker.url(framed), status=65).stderr


def test_a_resync_waits_for_a_session_that_it_can_trust(rtdw):
    old, new = Broker(), Broker()
    if not old.is_mock:
        pytest.skip("it needs two clusters")
    old.send("feed", session(None, 1, 2))
    new.partitions("feed")
    rtdw.shell(f"rtdw-capture {old.url('feed')} | rtdw-load")
    line = f"rtdw-capture {new.url('feed')} {{}} | rtdw-load".format
    rtdw.shell(line("--resync"), status=1)
    new.send("feed", session("4", 5)[2:])  # the middle of a session
    rtdw.shell(line(""), status=1)
    new.send("feed", session("5", 6))
    assert "loaded up to _seq 2" in rtdw.shell(line("--resync"), status=1).stderr
    new.send("feed", session("1", 2, 3))
    rtdw.shell(line("--resync"))
    assert rtdw.rows("select n, count(*) from t group by n order by n") == [(1, 2), (2, 2), (3, 2)]

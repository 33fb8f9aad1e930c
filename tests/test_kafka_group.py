"""Standing queries that several processes share."""

import json
import random
import signal
from collections import Counter

from tests.kafka_broker import Broker
from tests.toolkit import eventually

QUERIES = {
    f"over{n}": f"select city, count(*) as n from orders where total > {n} group by city" for n in range(12)
}
QUERIES |= {"bag": "select city, total from orders where total > 9", "both": "select sum(n) as n from over1"}
QUERIES |= {"again": "select city, n + 1 as n from over2"}


def test_results_equal_one_processs_as_members_come_and_go(rtdw):
    broker, chance = Broker(), random.Random(5)
    group = broker.url(broker.new_topic()) + "?session.timeout.ms=4000&heartbeat.interval.ms=200"
    (rtdw.folder / "q.sql").write_text("".join(f"-- name: {name}\n{sql};\n" for name, sql in QUERIES.items()))
    everything = " union all ".join(f"select '{name}', t::text from \"{name}\" t" for name in QUERIES)

    def start(name):
        (rtdw.folder / name).touch()
        return rtdw.start(
            f"rtdw-watch -f -q q.sql --share '{group}' 2> {name}.said | tee {name} | rtdw-load -w shared"
        )

    def sent_by(name):
        lines = (rtdw.folder / name).read_text().split("\n")[:-1]
        return {line["_table"] for line in map(json.loads, lines) if line["_op"] == "truncate"}

    def change_and_compare():
        rows = [
            {"id": chance.randrange(40), "city": chance.choice("abc"), "total": chance.randrange(15)}
            for _ in range(30)
        ]
        rtdw.load(rows, "--table", "orders", "--key", "id")
        rtdw.shell("rtdw-watch -q q.sql | rtdw-load -w alone")
        expected = Counter(rtdw.rows(everything, "-w", "alone"))
        eventually(lambda: Counter(rtdw.rows(everything, "-w", "shared")) == expected)

    rtdw.load([{"id": 0, "city": "a", "total": 20}], "--table", "orders", "--key", "id")
    first = start("first")
    eventually(lambda: sent_by("first") == set(QUERIES))
    second = start("second")
    eventually(lambda: sent_by("second"))
    eventually(lambda: rtdw.run("query", everything, "-w", "shared", status=None).returncode == 0)
    change_and_compare()
    assert sent_by("second") < set(QUERIES)
    assert first.poll() is None and second.poll() is None

    rtdw.stop(first, signal.SIGKILL)
    eventually(lambda: sent_by("second") == set(QUERIES))
    change_and_compare()

    edited = (rtdw.folder / "q.sql").read_text().replace("total > 2 ", "total > 12 ")
    (rtdw.folder / "q.sql").write_text(f"{edited}-- name: wrong\nselect no_such from orders;\n")
    eventually(lambda: "no_such" in (rtdw.folder / "second.said").read_text())
    (rtdw.folder / "q.sql").write_text(edited)
    change_and_compare()

"""Debezium's events into the warehouse."""

from benchmarks import orders
from benchmarks.harness import Bench, Job, faster, parse

_SOURCE = """{
    version: '3.0.0.Final', connector: 'postgresql', name: 'shop', ts_ms: 1798761600000 + id,
    snapshot: 'false', db: 'shop', schema: 'public', "table": 'orders',
    txId: 700 + id // 10, lsn: 34078720 + 200 * id, xmin: NULL
}"""


def bench_debezium(bench: Bench) -> None:
    """Four inserts to each update, without schemas, which is the form that jq is fastest on."""
    inserts, updates = bench.scaled(800_000), bench.scaled(200_000)
    old, new = orders.select(inserts), orders.select(updates, step=4, version=1)
    changes = f"""SELECT id, NULL AS before, old AS after, 'c' AS op FROM ({old}) AS old
        UNION ALL SELECT id, old, new, 'u' FROM ({new}) AS new JOIN ({old}) AS old USING (id)"""
    events = f"""SELECT before, after, {_SOURCE} AS source, op, 1798761600300 + id AS ts_ms,
        NULL AS transaction FROM ({changes}) ORDER BY op, id"""
    bench.shell(orders.copy_line(events, "events.json"))
    ours, peer = bench.measure(
        Job("rtdw", "rtdw-load events.json --format debezium --key id", before="rm -rf warehouse"),
        Job("jq, only unwrapping", "jq -c '.after // .before' events.json | wc -l"),
    )
    [stored] = parse(bench.shell("rtdw-query 'SELECT count(*) AS versions FROM history.orders'"))
    assert stored["versions"] == int(peer.output)
    bench.compare(f"{inserts + updates:,} Debezium events, until queryable", ours, peer, faster(5))
    bench.limit_memory("Memory for those events", ours, 500)

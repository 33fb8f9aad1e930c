"""Publishing changes as Delta tables, against deltalake's MERGE, which keeps only the present."""

from benchmarks import orders
from benchmarks.harness import Bench, Job, duckdb_line, faster, parse, peer_script

TOTALS = "SELECT count(*) AS n, sum(hash(id, city, total, note) % 1000000)::BIGINT AS digest FROM {}"


def bench_recent_changes(bench: Bench) -> None:
    from deltalake import DeltaTable

    def totals(folder: str) -> dict[str, int]:
        files = DeltaTable(bench.folder / folder).file_uris()
        return parse(bench.shell(duckdb_line(TOTALS.format(f"read_parquet({files})"))))[0]

    changes = bench.scaled(100_000)
    rows = changes * 100
    bench.shell(f"{orders.copy_line(orders.select(rows))} | rtdw-load --table orders --key id && rtdw-sweep")
    bench.shell(peer_script("delta_table", "create", "delta.base", orders.parquet_file(bench, rows)))
    [first] = bench.measure(Job("rtdw", "rtdw-sweep --publish lake", "rm -rf lake"), runs=1)
    bench.report(f"First publication of {rows:,} rows, present and history", str(first))
    bench.shell("mv warehouse warehouse.base && mv lake lake.base")
    afresh = "rm -rf {0} && cp -a {0}.base {0}".format
    for step, target in ((2, faster(3)), (10, None)):
        recent = changes * step
        changed = f"FROM ({orders.select(rows // step, step, version=1)}) WHERE id >= {rows - recent}"
        bench.shell(orders.copy_line(changed, "changes.ndjson"))
        loaded = f"{afresh('warehouse')} && {afresh('lake')} && rtdw-load changes.ndjson --table orders"
        ours, peer = bench.measure(
            Job("rtdw", "rtdw-sweep --publish lake", f"{loaded} && rtdw-sweep"),
            Job(
                "deltalake MERGE",
                peer_script("delta_table", "merge", "delta", "changes.ndjson"),
                afresh("delta"),
            ),
        )
        assert int(peer.output) == changes
        assert totals("lake/orders") == totals("delta")
        assert totals("lake/history/orders")["n"] == rows + changes
        work = (
            f"Publish {changes:,} swept changes to the newest {recent:,} of those rows, present and history"
        )
        bench.compare(work, ours, peer, target)

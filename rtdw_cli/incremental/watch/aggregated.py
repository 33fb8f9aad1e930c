"""`agg.NAME` as a source. Reading it includes the changes since its last run, so it moves with its detail."""

from functools import partial

from rtdw_cli.incremental.aggregates.definition import KIND, from_entry
from rtdw_cli.incremental.aggregates.reading import TO_DATE
from rtdw_cli.incremental.watch.reading import Wanted
from rtdw_cli.incremental.watch.tables import Source
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.catalog import Catalog


def aggregate_sources(
    catalog: Catalog, wanted: dict[str, Wanted], earlier: dict[str, Source], after: int
) -> dict[str, Source]:
    """Those that are wanted. They have no change log, so their readers are recomputed."""
    sources = {}
    for entry in catalog.entries(KIND).values():
        aggregate = from_entry(entry)
        tables = [catalog.table(each.name) for each in aggregate.inputs.values()]
        lineage = repr((aggregate.definition, [table and table.shape.types for table in tables]))
        has_gap = any(table and table.has_gap(after) for table in tables)
        for level in aggregate.levels:
            plain = level.result_table.lower()
            for name in wanted.keys() & {plain, plain + TO_DATE}:
                source = earlier.get(name)
                if source is None or source.lineage != lineage or has_gap:
                    source = Source({}, (), partial(identifier, name), lineage, has_log=False)
                source.reads_clock = level.grain is not None and (name != plain or "is_open" in wanted[name])
                source.has_moved = any(table is None or table.last_seq > after for table in tables)
                sources[name] = source
    return sources

"""Removing what the cache holds of a table."""

from collections.abc import Collection

from rtdw_cli.serving.cache.definition import KIND, Cached, all_cached
from rtdw_cli.serving.cache.freshness import state_of
from rtdw_cli.serving.cache.readying import held
from rtdw_cli.serving.cache.store import Store
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse


def queries_reading(catalog: Catalog, tables: Collection[str]) -> list[Cached]:
    """Those that read one of the tables, itself or through an aggregate, or did before it was dropped."""
    return [
        cached
        for cached in all_cached(catalog)
        if state_of(catalog, cached.plan.reads, cached.definition.tz).tables.union(cached.plan.tables)
        & {*tables}
    ]


def remove_objects_reading(warehouse: Warehouse, tables: Collection[str]) -> int:
    """Remove every object that reads one of the tables, and tell how many.

    Call it once the rows are gone: it waits for computations that may have seen them. Definitions stay.
    """
    catalog, removed = warehouse.catalog, 0
    for cached in queries_reading(catalog, tables):
        with held(warehouse, cached.name, alone=True):
            if entry := catalog.entry(KIND, cached.name.lower()):
                store = Store(catalog, Cached.from_entry(entry))
                removed += store.usage()[0] if store.is_set_up else 0
                store.set_up()  # with a new index, since its file names are values too
    return removed

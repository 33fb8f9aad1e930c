"""Taking hold of a query's store: shared to add objects, or alone to clear it or change its plan."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from rtdw_cli.errors import Failure
from rtdw_cli.serving.cache.definition import KIND, Cached, Definition, find
from rtdw_cli.serving.cache.freshness import state_of
from rtdw_cli.serving.cache.shelf import private_path
from rtdw_cli.serving.cache.store import Store
from rtdw_cli.warehouse.folder import Warehouse


@contextmanager
def held(warehouse: Warehouse, name: str, alone: bool) -> Iterator[None]:
    path = private_path(warehouse.folder, name, "lock")
    path.parent.mkdir(0o700, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def ready(warehouse: Warehouse, name: str) -> Iterator[Store]:
    """The store, set up, and with a plan that fits the columns which its tables have now."""
    catalog = warehouse.catalog
    name = find(catalog, name).name
    while True:
        with held(warehouse, name, alone=False):
            store = Store(catalog, find(catalog, name))
            if store.is_set_up and _fits(warehouse, store.cached):
                yield store
                return
        with held(warehouse, name, alone=True):
            store = Store(catalog, find(catalog, name))
            if not _fits(warehouse, store.cached):
                _replan(warehouse, store)
            elif not store.is_set_up:
                store.set_up()


def install(warehouse: Warehouse, definition: Definition, old: Store | None) -> Cached:
    """Plan a definition and put it in another's place. Hold its name alone."""
    from rtdw_cli.serving.cache.planning import planned

    cached = planned(warehouse, definition)
    store = Store(warehouse.catalog, cached)
    store.claim()
    cached = cached._replace(folds_case=store.folds_case())
    if (
        old
        and old.is_set_up
        and (old.cached.definition, old.cached.plan.types) == (definition, cached.plan.types)
    ):
        cached = cached._replace(mark=old.cached.mark)  # its objects are stale, but still of some use
    elif old and old.folder != store.folder:
        old.remove()
    with warehouse.catalog.transaction():
        warehouse.catalog.put_entry(KIND, definition.name.lower(), cached.entry)
    store = Store(warehouse.catalog, cached)
    if store.is_set_up:
        store.write_definition()
    else:
        store.set_up()
    return cached


def _replan(warehouse: Warehouse, store: Store) -> None:
    try:
        install(warehouse, store.cached.definition, store)
    except Failure:
        store.set_up()  # a table or a column is gone, and must not live on in the objects
        raise


def _fits(warehouse: Warehouse, cached: Cached) -> bool:
    return state_of(warehouse.catalog, cached.plan.reads, cached.definition.tz).shapes == cached.plan.shapes

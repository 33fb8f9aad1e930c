"""Adding, precomputing, listing and dropping cached queries."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.cache.definition import KIND, Cached, Definition, all_cached, find
from rtdw_cli.serving.cache.freshness import is_current, state_of
from rtdw_cli.serving.cache.readying import held, install, ready
from rtdw_cli.serving.cache.store import Fresh, Store
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse

_BATCH_OBJECTS = 20_000
_BATCH_ROWS = 200_000


class Outcome(NamedTuple):
    written: int = 0
    unchanged: int = 0
    removed: int = 0
    is_full: bool = False  # some values found no room


class Listed(NamedTuple):
    name: str
    parameters: dict[str, str]
    format: str
    objects: int
    bytes: int
    seq: int | None  # of the last run
    current: bool
    folder: str
    sql: str


def add(warehouse: Warehouse, definitions: Sequence[Definition], replace: bool) -> list[Cached]:
    """Of several, none is stored unless the SQL of all is in order."""
    from rtdw_cli.serving.cache.planning import planned

    stored = [cached.definition for cached in all_cached(warehouse.catalog)]
    for definition in definitions if len(definitions) > 1 else ():
        try:
            if definition not in stored:
                planned(warehouse, definition)
        except Failure as error:
            raise type(error)(f"{definition.name}: {error}", error.remedy) from None
    return [_add(warehouse, definition, replace) for definition in definitions]


def _add(warehouse: Warehouse, definition: Definition, replace: bool) -> Cached:
    with held(warehouse, definition.name, alone=True):
        entry = warehouse.catalog.entry(KIND, definition.name.lower())
        old = Store(warehouse.catalog, Cached.from_entry(entry)) if entry else None
        if old and old.cached.definition == definition:
            return old.cached
        if old and not replace:
            raise UsageError(f"{old.cached.name} has another definition.", "To change it, add --replace.")
        return install(warehouse, definition, old)


def drop(warehouse: Warehouse, name: str) -> None:
    catalog = warehouse.catalog
    with held(warehouse, name, alone=True):
        Store(catalog, find(catalog, name)).remove()
        with catalog.transaction():
            catalog.drop_entry(KIND, name.lower())


def run_all(
    warehouse: Warehouse,
    chosen: Sequence[str],
    rebuild: bool,
    pause: float | None,
    report: Callable[[str, Outcome | Failure], None],
) -> None:
    """One query's failure doesn't stop the others. With a `pause`, go on for ever."""
    catalog, is_first = warehouse.catalog, True
    while True:
        for cached in [find(catalog, name) for name in chosen] or all_cached(catalog):
            try:
                if rebuild and is_first:
                    with held(warehouse, cached.name, alone=True):
                        Store(catalog, find(catalog, cached.name)).set_up()
                report(cached.name, _run(warehouse, cached.name, count_files=is_first))
            except Failure as failure:
                report(cached.name, failure)
        if pause is None:
            return
        is_first = False
        time.sleep(max(pause, 0.05))


def listing(catalog: Catalog) -> Iterator[Listed]:
    for cached in all_cached(catalog):
        store, defined = Store(catalog, cached), cached.definition
        is_set_up = store.is_set_up
        objects, size = store.usage() if is_set_up else (0, 0)
        seq, current = store.manifest.get("_seq"), is_set_up and _is_up_to_date(catalog, store)
        yield Listed(
            cached.name,
            cached.plan.types,
            defined.format,
            objects,
            size,
            seq,
            current,
            str(store.folder),
            defined.sql,
        )


def _run(warehouse: Warehouse, name: str, count_files: bool) -> Outcome:
    with ready(warehouse, name) as store, locks.by_name(store.private("runs"), [""]):
        if _is_up_to_date(warehouse.catalog, store) and (not count_files or store.is_whole()):
            return Outcome()
        from rtdw_cli.serving.cache.computing import computing

        total = written = left_out = 0
        with computing(warehouse, store.cached) as computation:
            for batch in _batches(computation.objects):
                put = store.put(batch, computation.moment)
                total, written, left_out = total + len(batch), written + put.written, left_out + put.left_out
        removed = store.remove_older(computation.moment)
        store.write_manifest(computation.moment)
        return Outcome(written, total - written - left_out, removed, bool(left_out))


def _is_up_to_date(catalog: Catalog, store: Store) -> bool:
    cached, manifest = store.cached, store.manifest
    state = state_of(catalog, cached.plan.reads, cached.definition.tz)
    return is_current(cached, state, manifest.get("version", ""), manifest.get("computed_at", 0))


def _batches(objects: Iterable[Fresh]) -> Iterator[list[Fresh]]:
    batch: list[Fresh] = []
    rows = 0
    for each in objects:
        batch.append(each)
        rows += each.rows
        if len(batch) >= _BATCH_OBJECTS or rows >= _BATCH_ROWS:
            yield batch
            batch, rows = [], 0
    if batch:
        yield batch

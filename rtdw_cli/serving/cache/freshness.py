"""Whether an object is current, from a few rows of the catalog."""

import json
import time
from typing import Any, NamedTuple
from zlib import crc32

from rtdw_cli.serving.cache.definition import Cached, Reads
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.records import Table


class State(NamedTuple):
    """Of all that a query reads."""

    version: str  # differs whenever the answer may
    shapes: str  # differs whenever the plan may
    seq: int  # of the latest change
    tables: set[str]
    at: float  # in Unix seconds, just before it was read


def state_of(catalog: Catalog, reads: Reads, tz: str) -> State:
    at = time.time()
    with catalog.transaction(writing=False):
        found, aggregates = _tables(catalog, reads)
        seqs = [seq for schema, table in found for seq in _seqs(schema, table)]
        seq = catalog.seq if reads.whole_warehouse else max(seqs, default=0)
        shapes = [
            [table.id, *(f"{each.label} {each.type}" for each in table.live_columns)] for _, table in found
        ]
        # Neither an erasure nor the expiry of old versions need come with a commit.
        removals = [(table.erased, schema == "history" and table.horizon) for schema, table in found]
        digest = f"{crc32(json.dumps([shapes, aggregates]).encode()):08x}"
        parts = [catalog.stamp(seq), digest, seq, *seqs, *removals, reads.day and _today(tz)]
    return State(" ".join(map(str, parts)), digest, seq, {table.name for _, table in found}, at)


def is_current(cached: Cached, state: State, version: str, computed_at: float) -> bool:
    max_age = cached.definition.max_age
    if version != state.version:
        return False
    return not cached.plan.reads.unseen if max_age is None else abs(state.at - computed_at) <= max_age


def _seqs(schema: str, table: Table) -> list[int]:
    if schema == "static" and not table.is_derived:
        return [table.swept_seq]
    return [table.last_seq, table.swept_seq] if schema in ("static", "realtime") else [table.last_seq]


def _tables(catalog: Catalog, reads: Reads) -> tuple[list[tuple[str, Table]], list[Any]]:
    """Each with the schema that it is read through; and the definitions of the aggregates among them."""
    names = {label.lower(): name for name, label in catalog.labels().items()}
    wanted = [("", name) for name in names.values()] if reads.whole_warehouse else []
    aggregates = []
    for schema, name in reads.tables:
        label = f"{schema}.{name}" if schema else name
        if aggregate := _aggregate(catalog, label):
            # It is read with the changes since its last run, so only its inputs count.
            aggregates.append(aggregate["definition"])
            wanted += [("", each["name"]) for each in aggregate["inputs"].values()]
        elif stored := names.get(label) or names.get(name):
            wanted.append((schema, stored))
    return [(schema, table) for schema, name in wanted if (table := catalog.table(name))], aggregates


def _aggregate(catalog: Catalog, label: str) -> Any:
    if not label.startswith("agg."):
        return None
    levels = {label.removeprefix("agg."), label.removeprefix("agg.").removesuffix("_to_date")}
    entries = catalog.entries("agg").values()
    return next((each for each in entries if levels.intersection(each["vocabulary"]["levels"])), None)


def _today(tz: str) -> str:
    from datetime import datetime
    from zoneinfo import ZoneInfo

    return datetime.now(ZoneInfo(tz)).date().isoformat()

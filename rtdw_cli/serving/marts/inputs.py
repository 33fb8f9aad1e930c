"""A mart's inputs, as they were at the `_seq` of a run."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rtdw_cli.errors import Failure
from rtdw_cli.serving.marts.definition import OWNER
from rtdw_cli.sql.connection import Connection
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import REALTIME, Frozen, Segment, Table
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import create_views

_AGGREGATES = "rtdw-agg"


class NotSwept(Failure):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"not built, because {what} has not been swept yet, and marts are built from what is swept.",
            "Run rtdw-sweep and then rtdw-mart run; or, to build from the present, rtdw-mart run --latest.",
        )


def swept_seq(catalog: Catalog) -> int:
    return int((catalog.entry("sweep", "last") or {"seq": 0})["seq"])


def tables_read(warehouse: Warehouse, reads: Sequence[str]) -> set[str]:
    """Their labels in lower case, with those whose changes come through aggregates."""
    labels = {label.lower() for label in reads}
    if aggregates := _aggregates_in(reads):
        from rtdw_cli.incremental.aggregates.reading import tables_behind

        known = warehouse.catalog.labels()
        labels |= {known.get(name, name).lower() for name in tables_behind(warehouse, aggregates)}
    return labels


def rewound(snapshot: Snapshot, seq: int) -> Snapshot:
    """Less the real-time segments and the columns that came later. Marts are left as they are."""
    tables, segments = dict(snapshot.tables), dict(snapshot.segments)
    for name, table in snapshot.tables.items():
        if table.owner in (OWNER, _AGGREGATES) or table.last_seq <= seq:
            continue
        if all(column.added > seq for column in table.columns):
            raise NotSwept(table.label)
        segments[name] = [each for each in segments[name] if not _is_later(table, each, seq)]
        columns = (
            each._replace(dropped=each.added if each.added > seq else None)
            if max(each.added, each.dropped or 0) > seq
            else each
            for each in table.columns
        )
        eras = 1 + max((each.era for each in segments[name]), default=0)
        tables[name] = table._replace(columns=tuple(columns), keys=table.keys[:eras])
    return Snapshot(seq, tables, segments, snapshot.paths)


def fingerprints(
    catalog: Catalog, snapshot: Snapshot, labels: Collection[str], reads_history: bool
) -> dict[str, str]:
    """By input, all but its changes that a result depends on."""
    found = {}
    for table in snapshot.tables.values():
        if table.label.lower() not in labels or table.owner == _AGGREGATES:
            continue
        known = (column for column in table.columns if column.dropped != column.added)
        columns = [(column.id, column.label, column.type, column.dropped) for column in known]
        if table.owner == OWNER:
            found[table.name] = json.dumps([columns, table.keys])
        else:
            horizon = table.horizon if reads_history else 0
            found[table.name] = json.dumps([table.id, columns, table.keys, table.erased, horizon])
    if aggregates := _aggregates_in(labels):
        for name, entry in catalog.entries("agg").items():
            if f"agg.{name.lower()}" in aggregates:
                found[f"aggregate {name}"] = json.dumps(entry["definition"])
    return found


def frozen_points(catalog: Catalog) -> dict[str, Frozen]:
    return {name: Frozen(**body) for name, body in catalog.entries("frozen").items()}


def has_changes(snapshot: Snapshot, labels: Collection[str], after: int) -> bool:
    return any(
        segment.last_seq > after
        for name, table in snapshot.tables.items()
        if table.label.lower() in labels and table.owner not in (OWNER, _AGGREGATES)
        for segment in snapshot.segments[name]
    )


@contextmanager
def views_of(
    warehouse: Warehouse, connection: Connection, snapshot: Snapshot, reads: Sequence[str], words: str
) -> Iterator[None]:
    """Create the views of what is read, at the snapshot's `_seq`. `words` may ask for `history` too."""
    labels = {label.lower() for label in reads}
    with ExitStack() as stack:
        if aggregates := _aggregates_in(reads):
            stack.enter_context(_aggregate_views(warehouse, connection, aggregates, snapshot.seq))
        tables = {
            name: table
            for name, table in snapshot.tables.items()
            if table.label.lower() in labels and table.owner != _AGGREGATES
        }
        create_views(connection, snapshot._replace(tables=tables), words)
        # Where one segment has changes from before and after, only the slower way into the past will do.
        mixed = {
            name: table
            for name, table in tables.items()
            if table.owner != OWNER and any(each.last_seq > snapshot.seq for each in snapshot.segments[name])
        }
        if mixed:
            create_views(connection, snapshot._replace(tables=mixed), words, Frozen(snapshot.seq))
        yield


@contextmanager
def _aggregate_views(warehouse: Warehouse, connection: Connection, sql: str, seq: int) -> Iterator[None]:
    from rtdw_cli.incremental.aggregates.reading import open_views, tables_behind

    behind = filter(None, map(warehouse.catalog.table, tables_behind(warehouse, sql)))
    if all(table.last_seq <= seq for table in behind):  # then what is stored will do, unless a load cuts in
        with open_views(warehouse, connection, sql) as reading:
            if all(each.last_seq <= seq or each.is_derived for each in reading.snapshot.tables.values()):
                yield
                return
    with open_views(warehouse, connection, sql, str(seq)):
        yield


def _aggregates_in(reads: Collection[str]) -> str:
    return " ".join(label.lower() for label in reads if label.lower().startswith("agg."))


def _is_later(table: Table, segment: Segment, seq: int) -> bool:
    return segment.kind == REALTIME and max(segment.first_seq, table.swept_seq + 1) > seq

"""What reads a table: aggregates, marts, cached objects and cursors."""

from collections.abc import Collection
from typing import NamedTuple

from rtdw_cli.errors import Failure
from rtdw_cli.incremental.aggregates.definition import Aggregate, all_aggregates
from rtdw_cli.serving.cache.erasing import queries_reading
from rtdw_cli.serving.marts.definition import Mart
from rtdw_cli.serving.marts.running import Runner
from rtdw_cli.serving.stage.ledger import Ledger
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.missing import no_table
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.views import named_in


class Reader(NamedTuple):
    """A cursor that follows a table."""

    cursor: Cursor
    seq: int  # it may still read the table as it was then, and the changes since
    sql: str = ""  # in which it may name the table's columns

    def __str__(self) -> str:
        return f"the cursor {self.cursor.name} of rtdw-{self.cursor.command}"


def find_table(catalog: Catalog, name: str) -> Table:
    """By its name in SQL, or else in the stream."""
    labels = catalog.labels()
    by_label = {label.lower(): each for each, label in labels.items()}
    if table := catalog.table(name if labels.get(name) == name else by_label.get(name.lower(), name)):
        return table
    raise no_table(name, labels.values())


def refuse_derived(table: Table, but_for: Collection[str] = ()) -> None:
    if table.is_derived and table.name not in but_for:
        raise Failure(
            f"{table.owner} computes {table.label} from other tables.",
            f"Change those, or its definition: see {table.owner} --help",
        )


def aggregates_reading(catalog: Catalog, names: Collection[str]) -> list[Aggregate]:
    return [
        aggregate
        for aggregate in all_aggregates(catalog)
        if any(table.name in names for table in aggregate.inputs.values())
    ]


def marts_reading(warehouse: Warehouse, names: Collection[str]) -> list[Mart]:
    """Directly, or through aggregates and other marts."""
    labels = warehouse.catalog.labels()
    return Runner(warehouse).reading([labels[name] for name in names if name in labels])


def cached_reading(catalog: Catalog, table: Table) -> dict[str, str]:
    """The SQL of cache definitions, by name."""
    return {each.name: each.definition.sql for each in queries_reading(catalog, [table.name])}


def cursors_reading(warehouse: Warehouse, table: Table) -> list[Reader]:
    """One that doesn't record its tables is taken to read them all. Those of aggregates are left out."""
    readers = []
    is_in_all = table.is_loaded
    for cursor in Cursor.all(warehouse.catalog):
        if cursor.seq is None or cursor.command in ("agg", "trend"):  # a trend reads only its aggregate
            continue
        state = cursor.state if isinstance(cursor.state, dict) else {}
        seq, tables, sql = cursor.seq, state.get("tables") or (), state.get("where") or ""
        reads = is_in_all or cursor.command == "watch"
        if cursor.command == "stage":
            ledger = Ledger(warehouse, cursor.name)
            seq = min(seq, ledger.progress.upto)
            if cycle := ledger.cycle(ledger.progress.cycles):
                settings = ledger.settings(cycle)
                tables, sql = settings.tables, f"{settings.query or ''} {settings.layout_text}"
                reads = named_in(settings.query, table.label) if settings.query else reads
        if bool({table.name, table.label} & set(tables)) if tables else reads:
            readers.append(Reader(cursor, seq, sql))
    return readers

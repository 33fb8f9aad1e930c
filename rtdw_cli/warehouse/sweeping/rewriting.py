"""Taking rows or columns out of stored segments, which otherwise never change."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from rtdw_cli.stream import types
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.conversions import converted
from rtdw_cli.warehouse.era import Era, File
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import BASE, REALTIME, Table, read_layout
from rtdw_cli.warehouse.sweeping.merging import Rewrite
from rtdw_cli.warehouse.writing import write_segment


@contextmanager
def no_sweep(warehouse: Warehouse) -> Iterator[None]:
    """Take it before `no_load`, as all do."""
    with locks.exclusive(warehouse.folder / "static"):
        yield


@contextmanager
def no_load(warehouse: Warehouse, *names: str) -> Iterator[None]:
    """Commits to these tables wait. This process must make none meanwhile, which would end the lock."""
    with locks.by_name(warehouse.folder / "tables.lock", names):
        yield


def rewrite_file(
    warehouse: Warehouse,
    era: Era,
    file: File,
    rewrite: Rewrite,
    kept: Callable[[list[str]], str] = lambda key: "true",
    without: Collection[int] = (),
) -> None:
    """Add the file's replacement to `rewrite`. `kept` gives a condition, given the key in today's types.

    The file keeps its own types, so that base files keep their order and their ranges.
    """
    segment, layout = file[0], read_layout(file[0].layout)
    warehouse.verify([segment])
    columns = tuple(
        column._replace(label=layout[column.id][0], type=layout[column.id][1], via=None)
        for column in era.table.columns
        if column.id in layout and column.id not in without
    )
    key = [
        converted(f"kept.{column.alias}", layout[column.id][1], types.stored_as(column.type), column.via)
        for column in map(era.table.column, era.table.keys[era.number])
    ]
    own = Era(era.connection, era.table._replace(columns=columns), era.number, [file])
    rows = f"(FROM {own.scan([file], segment.kind)} AS kept WHERE {kept(key or ['kept._row'])})"
    order = own.keys if segment.kind == BASE else "_ord" if segment.kind == REALTIME else None
    rewrite.removed.append(segment)
    if written := write_segment(warehouse, own, segment.kind, rows, order):
        rewrite.added.append(warehouse.seal(written))


def swap(
    warehouse: Warehouse, rewrite: Rewrite, table: Table, also: Callable[[], None] = lambda: None
) -> bool:
    """Commit it, with the table's new definition. False if a loader has folded one of the files meanwhile."""
    catalog = warehouse.catalog
    with catalog.transaction():
        if not catalog.has_segments(rewrite.removed):
            return False
        also()
        catalog.remove_segments(rewrite.removed)
        warehouse.publish(rewrite.added)
        catalog.save_table(table)
    return True


def delete_rows(
    warehouse: Warehouse,
    era: Era,
    rows: str,
    ts: int,
    amend: Callable[[Table], Table] = lambda table: table,
) -> int:
    """Under `no_load`, commit deletes for some present rows, and count them. They hold only the keys."""
    catalog, table = warehouse.catalog, era.table
    stamps = f"0::BIGINT AS _seq, {table.next_ord + 1}::BIGINT AS _ord, make_timestamptz({ts}) AS _ts"
    deletes = f"SELECT {era.keys}, {stamps}, true AS _deleted FROM {rows}"
    written = write_segment(
        warehouse, era, REALTIME, f"(FROM {era.scan([], REALTIME)} UNION ALL BY NAME {deletes})"
    )
    if written is None:
        return 0
    written = warehouse.seal(written)
    with catalog.transaction():
        catalog.advance(1)
        seq, count = catalog.seq, written.segment.rows
        placed = written.segment._replace(first_seq=seq, last_seq=seq, seq_shift=seq)
        warehouse.publish([written._replace(segment=placed)])
        table = table._replace(
            last_seq=seq, next_ord=table.next_ord + 2, last_ts=ts, changes=table.changes + count
        )
        catalog.save_table(amend(table))
    return count


def with_erased(table: Table, first: int, end: int) -> Table:
    """The table with one more span of erased rows, joined to those that it meets."""
    spans: list[tuple[int, int]] = []
    for low, high in sorted([*table.erased, (first, end)]):
        if spans and low <= spans[-1][1]:
            low, high = spans[-1][0], max(spans.pop()[1], high)
        spans.append((low, high))
    return table._replace(erased=tuple(spans))

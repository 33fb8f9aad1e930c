"""Dropping and renaming tables, dropping columns, and unfreezing. Each returns what the user should know."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.admin.dependents import (
    aggregates_reading,
    cached_reading,
    cursors_reading,
    find_table,
    marts_reading,
    refuse_derived,
)
from rtdw_cli.serving.admin.derived import rebuild_copies
from rtdw_cli.serving.admin.lines import LINE_TABLES
from rtdw_cli.serving.admin.scrubbing import READERS_SECONDS, scrub
from rtdw_cli.serving.marts.definition import Mart, all_marts
from rtdw_cli.serving.marts.models.model import unlisted
from rtdw_cli.sql.connection import connect
from rtdw_cli.sql.quoting import literal
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import DROPPED, REALTIME, StoredColumn, Table, read_layout
from rtdw_cli.warehouse.sweeping.merging import Rewrite
from rtdw_cli.warehouse.sweeping.rewriting import no_load, no_sweep, rewrite_file, swap, with_erased
from rtdw_cli.warehouse.views import TableViews, named_in

_RESERVED = ("agg.", "mart.", "rtdw.", "dispatch.", "history.", "static.", "realtime.")


def drop_table(warehouse: Warehouse, name: str, force: bool) -> str | None:
    catalog = warehouse.catalog
    with _alone(warehouse, name) as table:
        _refuse_dependents(warehouse, table, None, force, also=_frozen_with(catalog, table))
        is_mirror = table.owner and not table.is_derived
        with catalog.transaction():
            catalog.drop_table(table.name)
            if is_mirror:
                catalog.put_entry(DROPPED, table.name, table.owner)
            catalog.advance(1)
    warehouse.collect_garbage()
    if not is_mirror:
        return None
    return (
        f"changes to {table.name} from {table.owner} are passed over from now on. A new copy of the table, "
        f"as from rtdw-capture --resync, brings it back; to prevent that, capture with --exclude."
    )


def rename_table(warehouse: Warehouse, name: str, new: str, force: bool) -> str | None:
    catalog = warehouse.catalog
    if not new.strip() or "\0" in new or new.lower() == "rejects" or new.lower().startswith(_RESERVED):
        raise UsageError(f"{new!r} can't name a table.")
    with _alone(warehouse, name, new) as table:
        _refuse_fixed(table)
        _refuse_dependents(warehouse, table, None, force)
        _rename(catalog, table, new)
    if table.owner:
        return f"{table.owner} goes on filling {new}. In the stream, its name is still {table.name}."
    return f"load it as {new} from now on: input for {table.name} would start another table."


def _rename(catalog: Catalog, table: Table, new: str) -> None:
    with catalog.transaction():
        others = (pair for pair in catalog.labels().items() if pair[0] != table.name)
        if any(new.lower() in (each.lower(), label.lower()) for each, label in others):
            raise Failure(f"there is already a table {new}.", "Choose another name.")
        catalog.advance(1)
        # A mirror keeps its name in the stream, under which its source goes on sending changes.
        in_stream = table.name if table.owner else new
        renamed = table._replace(last_seq=catalog.seq, former_names=(*table.former_names, table.name))
        # To a follower it is a new table, whose earlier rows it has never had.
        catalog.save_table(renamed if table.owner else with_erased(renamed, 1, catalog.seq))
        catalog.execute("UPDATE tables SET name = ?, label = ? WHERE id = ?", in_stream, new, table.id)


def drop_column(warehouse: Warehouse, name: str, label: str, purge: bool, force: bool) -> str | None:
    catalog = warehouse.catalog
    with _alone(warehouse, name) as table:
        _refuse_fixed(table)
        named = [each for each in table.columns if each.label.lower() == label.lower()]
        live = next((each for each in named if each.dropped is None), None)
        _check_column(table, label, named if purge else [live] if live else [])
        frozen = _frozen_with(catalog, table) if purge else []
        _refuse_dependents(warehouse, table, label, force, also=frozen)
        if live:
            with catalog.transaction():
                catalog.advance(1)
                catalog.save_table(_without(table, live, catalog.seq))
        while purge and not _purge(warehouse, table.name, {each.id for each in named}):
            pass
    if purge:
        failures = rebuild_copies(warehouse, [table.name])  # `select *` has it without naming it
        scrub(warehouse, READERS_SECONDS)
        if failures:
            raise Failure(f"a mart may still hold {label}: {failures[0]}", "Mend it, and purge again.")
        _check_no_lines(warehouse, table, label, named)
    if live is None:
        return None
    if table.owner is None:
        return f"input that has {live.name} would add it again, as a new column."
    return (
        f"{live.name} is left out of the changes from {table.owner} from now on. A new copy of the table, as "
        "from rtdw-capture --resync, brings it back; to prevent that, capture with --columns."
    )


def unfreeze(warehouse: Warehouse, name: str) -> None:
    catalog = warehouse.catalog
    with catalog.transaction():
        if not catalog.frozen(name):
            names = ", ".join(catalog.entries("frozen")) or "none"
            raise Failure(f"there is no frozen snapshot {name!r}.", f"The frozen snapshots: {names}.")
        if marts := [each.name for each in all_marts(catalog).values() if name in _snapshots_of(each)]:
            raise Failure(
                f"{name!r} is needed by the mart {', the mart '.join(marts)}; nothing was changed.",
                "Drop or redefine those first.",
            )
        catalog.drop_entry("frozen", name)


def _snapshots_of(mart: Mart) -> list[str]:
    return unlisted(mart.definition.options.get("snapshots", ""))


@contextmanager
def _alone(warehouse: Warehouse, name: str, *more: str) -> Iterator[Table]:
    """The table, while nothing else can change it."""
    with no_sweep(warehouse), no_load(warehouse, find_table(warehouse.catalog, name).name, *more):
        table = find_table(warehouse.catalog, name)
        refuse_derived(table, but_for=LINE_TABLES)
        yield table


def _refuse_fixed(table: Table) -> None:
    if table.name in LINE_TABLES:
        raise Failure(
            f"{table.label} has a fixed name and columns.",
            f"To empty it: rtdw-admin drop-table {table.label}",
        )


def _refuse_dependents(
    warehouse: Warehouse, table: Table, column: str | None, force: bool, also: list[str] | None = None
) -> None:
    """Definitions would stop working, so they always refuse. `force` overrules cursors and `also`."""
    catalog = warehouse.catalog

    def reads(sql: str) -> bool:
        return column is None or named_in(sql, column)

    definitions = [
        *(
            f"the aggregate {each.name}"
            for each in aggregates_reading(catalog, [table.name])
            if reads(f"{each.definition.sql} {each.definition.time or ''}")
        ),
        *(
            f"the mart {each.name}"
            for each in marts_reading(warehouse, [table.name])
            if reads(
                " ".join([each.definition.sql, *each.definition.options.values(), *each.definition.sort])
            )
        ),
        *(f"the cache {name}" for name, sql in cached_reading(catalog, table).items() if reads(sql)),
    ]
    cursors = [str(each) for each in cursors_reading(warehouse, table) if reads(each.sql)]
    if named := definitions + ([] if force else [*cursors, *(also or ())]):
        subject = table.label if column is None else f"{table.label}.{column}"
        raise Failure(
            f"{subject} is needed by {', '.join(named)}; nothing was changed.",
            "Drop or redefine those first."
            if definitions
            else "Drop those first, or go on regardless: --force",
        )


def _frozen_with(catalog: Catalog, table: Table) -> list[str]:
    began = min((segment.first_seq for segment in catalog.segments(table.id)), default=catalog.seq + 1)
    frozen = catalog.entries("frozen")
    return [f"the frozen snapshot {name}" for name, point in frozen.items() if point["seq"] >= began]


def _check_column(table: Table, label: str, columns: list[StoredColumn]) -> None:
    if not columns:
        listed = ", ".join(each.label for each in table.live_columns)
        raise Failure(f"{table.label} has no column {label}.", f"Its columns: {listed}")
    if any(each.id in key for each in columns for key in table.keys):
        raise Failure(
            f"{label} is or was in the key of {table.label}, by which its history is kept.",
            f"Load the rows into a new table without it, and then drop {table.label}.",
        )
    if all(each in columns for each in table.live_columns):
        raise Failure(f"{label} is the only column of {table.label}.", "To drop both: rtdw-admin drop-table")


def _check_no_lines(warehouse: Warehouse, table: Table, label: str, columns: list[StoredColumn]) -> None:
    """A line is kept whole or not at all, and may be its row's only copy, so the user must choose."""
    names = ", ".join(map(literal, dict.fromkeys([table.name, *table.former_names])))
    named = " or ".join(dict.fromkeys(f"contains(line, {literal(each.name)})" for each in columns))
    condition, remedies = f"table_name in ({names}) and ({named})", []
    with (
        warehouse.snapshot(lambda name, _: name in LINE_TABLES) as snapshot,
        connect(warehouse.scratch / "spill") as sql,
    ):
        for name, holder in snapshot.tables.items():
            lines = TableViews(sql, snapshot, name).history()
            if sql.execute(f"SELECT 1 FROM ({lines}) WHERE {condition} LIMIT 1").fetchall():
                remedies.append(shlex.join(["rtdw-admin", "erase", holder.label, "--where", condition]))
    if remedies:
        raise Failure(
            f"{label} has left {table.label}, but some rejected or undelivered lines still have it.",
            "To remove those lines:\n" + "\n".join(remedies),
        )


def _without(table: Table, column: StoredColumn, seq: int) -> Table:
    return table._replace(
        columns=(*(each for each in table.columns if each != column), column._replace(dropped=seq)),
        references=tuple(each for each in table.references if column.name not in each.columns),
        ignored=(*table.ignored, column.name) if table.owner else table.ignored,
        last_seq=seq,
    )


def _purge(warehouse: Warehouse, name: str, ids: set[int]) -> bool:
    """Rewrite the files that may hold the columns. False: a loader folded one meanwhile, so begin again."""
    rewrite = Rewrite()
    with (
        warehouse.snapshot(lambda each, _: each == name) as snapshot,
        connect(warehouse.scratch / "spill") as sql,
    ):
        table = snapshot.tables[name]
        for era in Era.all(sql, table, snapshot.files(name)):
            for file in era.files:
                # A real-time file has all that its source sent, even what its layout leaves out.
                if file[0].kind == REALTIME or ids & read_layout(file[0].layout).keys():
                    rewrite_file(warehouse, era, file, rewrite, without=ids)
        # An empty span loses no follower a change, but tells copies of the history that it has changed.
        return swap(warehouse, rewrite, with_erased(table, snapshot.seq, snapshot.seq))

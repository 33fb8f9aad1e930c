"""rtdw-admin erase, drop-table, rename-table, drop-column and unfreeze"""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.commands.runtime import (
    DEFAULT_WAREHOUSE,
    WarehouseOption,
    chosen_warehouse,
    new_app,
    say,
    summarize,
)

if TYPE_CHECKING:
    from rtdw_cli.serving.admin.erase import Erased

app = new_app()

TableArgument = Annotated[str, typer.Argument(metavar="TABLE", help="As queries name it.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Even if cursors or frozen snapshots need it.")]


@app.command()
def erase(
    context: typer.Context,
    table: TableArgument,
    where: Annotated[str, typer.Option(metavar="SQL", help="The rows that have ever met this condition.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be erased.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even if that is every row of the table.")] = False,
    wait: Annotated[
        str | None,
        typer.Option(
            metavar="D",
            help="For cursors to take the deletes (default: 2s), and queries to leave the old files (30s).",
        ),
    ] = None,
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The time zone of --where.")] = "UTC",
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Remove rows for good: from the present, history, frozen snapshots, rejects and derived results.

    No byte of them stays in the folder. It lists the copies that it can't reach, as text on a terminal and
    otherwise as NDJSON. If it is cut off, run it again.

    \b
    Examples:
      rtdw-admin erase customers --where "email = 'ada@example.com'" --dry-run
      rtdw-admin erase orders --where 'customer_id = 7'
    """
    from rtdw_cli.commands.tables import printable
    from rtdw_cli.durations import parse_duration
    from rtdw_cli.serving.admin import erase as erasing
    from rtdw_cli.warehouse.folder import Warehouse

    seconds = None if wait is None else parse_duration(wait, "--wait", allow_zero=True).total_seconds()
    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        erased = erasing.erase(opened, table, where, tz, dry_run, force, seconds)
    for record, sentence in _account(erased, dry_run):
        print(printable(sentence) if sys.stdout.isatty() else json.dumps(record, ensure_ascii=False))
    for failure in erased.failures:
        say(
            f"a result may still hold the rows: {failure}",
            f"{failure.remedy or 'Mend it.'}\nThen erase again.",
        )
    if erased.failures:
        raise typer.Exit(1)
    if erased.delay:
        raise erased.delay


def _account(erased: "Erased", dry_run: bool) -> Iterator[tuple[dict[str, object], str]]:
    """Each line, for a program and for a person."""

    def line(verb: str, done: str, kind: str, name: str, **more: int) -> tuple[dict[str, object], str]:
        action = f"would {verb}" if dry_run else done
        counts = ", ".join(f"{label}: {count:,}" for label, count in more.items())
        sentence = f"{action.capitalize()} the {kind} {name}{f' ({counts})' if counts else ''}."
        return {"action": action, "kind": kind, "name": name, **more}, sentence

    for label, count in erased.counts.items():
        yield line("erase from", "erased from", "table", label, **count._asdict())
    for kind, name in erased.rebuilt:
        yield line("purge", "purged", kind, name)
    for source in erased.discarded:
        yield line("discard", "discarded", "unfinished snapshot", source)
    for export in erased.exports:
        sentence = f"Out of reach: {export.kind}, {export.name}. {export.advice}"
        yield {"action": "out of reach", **export._asdict()}, sentence


@app.command()
def drop_table(
    context: typer.Context,
    table: TableArgument,
    force: ForceOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Remove a table and all its history.

    It refuses while an aggregate, a mart, the cache, a cursor or a frozen snapshot needs the table. A capture
    that goes on sending its changes has them passed over.

    \b
    Examples:
      rtdw-admin drop-table sessions
    """
    from rtdw_cli.serving.admin import altering
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        _tell(f"Dropped {table}.", altering.drop_table(opened, table, force))


@app.command()
def rename_table(
    context: typer.Context,
    table: TableArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its new name.")],
    force: ForceOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Give a table another name, in the present and in the past.

    It refuses while an aggregate, a mart, the cache or a cursor needs the table. A capture from a database
    goes on filling it.

    \b
    Examples:
      rtdw-admin rename-table stdin orders
    """
    from rtdw_cli.serving.admin import altering
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        _tell(f"Renamed {table} to {name}.", altering.rename_table(opened, table, name, force))


@app.command()
def drop_column(
    context: typer.Context,
    table: TableArgument,
    column: Annotated[str, typer.Argument(metavar="COLUMN", help="Not one of the key.")],
    purge: Annotated[
        bool, typer.Option("--purge", help="Also remove its values from the past and the disk.")
    ] = False,
    force: ForceOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Remove a column from the present. History and frozen snapshots keep it, unless it is purged.

    It refuses while an aggregate, a mart, the cache or a cursor names the column. A capture that goes on
    sending it has it left out.

    \b
    Examples:
      rtdw-admin drop-column customers fax
      rtdw-admin drop-column customers passport --purge
    """
    from rtdw_cli.serving.admin import altering
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        _tell(f"Dropped {table}.{column}.", altering.drop_column(opened, table, column, purge, force))


@app.command()
def unfreeze(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="As given to rtdw-sweep --freeze.")],
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Forget a frozen snapshot. Its rows stay in history until rtdw-sweep --retain takes them.

    \b
    Examples:
      rtdw-admin unfreeze january
    """
    from rtdw_cli.serving.admin import altering
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        altering.unfreeze(opened, name)
    summarize(f"Unfroze {name}.")


def _tell(done: str, consequence: str | None) -> None:
    summarize(done)
    if consequence:
        say(consequence)

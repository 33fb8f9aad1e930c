"""rtdw-admin"""

from pathlib import Path
from typing import Annotated

import typer

from rtdw_cli.amounts import short_size
from rtdw_cli.commands import admin_changes
from rtdw_cli.commands.runtime import (
    DEFAULT_WAREHOUSE,
    WarehouseOption,
    chosen_warehouse,
    new_app,
    progress,
    say,
    summarize,
)

app = new_app()
app.add_typer(admin_changes.app)


@app.callback(no_args_is_help=True)
def admin(context: typer.Context, warehouse: WarehouseOption = DEFAULT_WAREHOUSE) -> None:
    """Check, back up, erase from and alter a warehouse.

    Each of these is safe while loads, sweeps and queries run.

    \b
    Examples:
      rtdw-admin check
      rtdw-admin backup /mnt/backup/warehouse
    """
    context.obj = warehouse


@app.command()
def check(context: typer.Context, warehouse: WarehouseOption = DEFAULT_WAREHOUSE) -> None:
    """Check the catalog, and every file against its checksum.

    It changes nothing. For each damaged file it names the table and the way back, and exits with status 1.

    \b
    Examples:
      rtdw-admin check -w /mnt/backup/warehouse
    """
    from rtdw_cli.serving.admin.checking import check_warehouse
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened, progress("Checking") as report:
        checked = check_warehouse(opened, report)
    for damage in checked.damage:
        say(*damage)
    if checked.damage:
        raise typer.Exit(1)
    summarize(f"Sound at _seq {checked.seq}: {checked.segments:,} segments, {short_size(checked.bytes)}.")


@app.command()
def backup(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder, or an earlier backup.")],
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Copy the warehouse at one _seq, or only what is new since the last backup to DIR.

    The copy is a working warehouse, and stays whole if the backup is cut off. To restore, use it in the
    original's place, or back it up to a new folder.

    \b
    Examples:
      rtdw-admin backup /mnt/backup/warehouse
      rtdw-admin backup -w /mnt/backup/warehouse restored
    """
    from rtdw_cli.serving.admin.backup import back_up
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened, progress("Copying") as report:
        done = back_up(opened, folder, report)
    summarize(f"Backed up to _seq {done.seq}; {done.files:,} new files, {short_size(done.bytes)}.")

"""rtdw-sweep"""

from typing import Annotated

import typer

from rtdw_cli.commands.runtime import DEFAULT_WAREHOUSE, WarehouseOption, new_app, progress, summarize
from rtdw_cli.errors import UsageError

app = new_app()


@app.command()
def sweep(
    freeze: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also name this point, for rtdw-query --as-of.")
    ] = None,
    as_of: Annotated[
        str | None, typer.Option(metavar="SEQ|TIME|NAME", help="Freeze this earlier point instead.")
    ] = None,
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The time zone of --as-of.")] = "UTC",
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Move the real-time partition into Parquet, at one consistent point.

    It also compacts, and removes files that nothing needs. It changes no answer and holds up no load or
    query. If another sweep is under way, this one leaves the work to it.

    \b
    Examples:
      rtdw-sweep
      rtdw-sweep --freeze january --as-of 2027-01-31T23:59:59.999999Z
    """
    from rtdw_cli.warehouse.folder import Warehouse
    from rtdw_cli.warehouse.sweep import sweep_partition

    if as_of is not None and freeze is None:
        raise UsageError("--as-of says which point to freeze.", "Give it a name: --freeze NAME")
    with Warehouse.open(warehouse) as opened, progress("Sweeping") as report:
        swept = sweep_partition(opened, freeze, as_of, tz, report)
    summarize(
        f"Swept {swept.changes:,} changes, up to _seq {swept.seq}."
        if swept
        else "Another sweep is under way."
    )

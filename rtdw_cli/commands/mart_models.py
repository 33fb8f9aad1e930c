"""The subcommands of rtdw-mart that make ready-made models from history."""

from pathlib import Path
from typing import Annotated

import typer

from rtdw_cli.commands.mart_adding import LatestOption, ReplaceOption, ToOption, add_marts
from rtdw_cli.commands.runtime import DEFAULT_WAREHOUSE, WarehouseOption, chosen_warehouse, new_app, say

app = new_app()

Name = Annotated[str, typer.Argument(metavar="NAME", help="Of the mart: letters, digits and underscores.")]
Table = Annotated[str, typer.Argument(metavar="TABLE", help="The table that it is made from.")]
Columns = Annotated[
    str | None, typer.Option("--columns", metavar="COLUMNS", help="The other columns to keep. Default: all.")
]


@app.command()
def dimension(
    context: typer.Context,
    name: Name,
    table: Table,
    type1: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMNS", help="A change overwrites the value. Default: all that are not named."
        ),
    ] = None,
    type2: Annotated[
        str | None, typer.Option(metavar="COLUMNS", help="A change begins a new row. '*' is all not named.")
    ] = None,
    type3: Annotated[
        str | None, typer.Option(metavar="COLUMNS", help="A change moves the value to previous_COLUMN.")
    ] = None,
    to: ToOption = None,
    replace: ReplaceOption = False,
    latest: LatestOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Add a slowly changing dimension, with a surrogate key NAME_key.

    \b
    Examples:
      rtdw-mart dimension customer customers --type2 city,tier --type3 region
      rtdw-mart dimension product products --type2 '*' --to reports.duckdb
    """
    options = {"type1": type1, "type2": type2, "type3": type3}
    _add(chosen_warehouse(context, warehouse), "dimension", name, table, options, to, replace, latest)


@app.command()
def facts(
    context: typer.Context,
    name: Name,
    table: Table,
    time: Annotated[str, typer.Option(metavar="COLUMN", help="When each fact happened.")],
    dimensions: Annotated[
        list[str],
        typer.Option(
            "--dimension", metavar="MART=COLUMNS", help="A dimension, and what refers to it. May be repeated."
        ),
    ],
    columns: Columns = None,
    tz: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Of a --time that has no zone. Default: UTC.")
    ] = None,
    to: ToOption = None,
    replace: ReplaceOption = False,
    latest: LatestOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Add facts, joined to their dimensions as of their own time.

    \b
    Examples:
      rtdw-mart facts sales orders --time ordered_at --dimension customer=customer_id
    """
    options = {"time": time, "dimension": "; ".join(dimensions), "columns": columns}
    _add(chosen_warehouse(context, warehouse), "facts", name, table, options, to, replace, latest, tz)


@app.command()
def states(
    context: typer.Context,
    name: Name,
    table: Table,
    state: Annotated[str, typer.Option(metavar="COLUMNS", help="The columns that are the state.")],
    columns: Columns = None,
    to: ToOption = None,
    replace: ReplaceOption = False,
    latest: LatestOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Add a state table: a row for each stay in a state, however brief.

    \b
    Examples:
      rtdw-mart states stays orders --state status --columns total
      rtdw-query "select id, entered_at, seconds from mart.stays where status = 'credit hold'"
    """
    options = {"state": state, "columns": columns}
    _add(chosen_warehouse(context, warehouse), "states", name, table, options, to, replace, latest)


@app.command()
def balances(
    context: typer.Context,
    name: Name,
    table: Table,
    period: Annotated[str, typer.Option(metavar="PERIOD", help="1d, 1w, 1mo, 1q, 6mo or 1y.")],
    columns: Columns = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Leave out periods that end before this day.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="DATE", help="Leave out periods that end after this day.")
    ] = None,
    tz: Annotated[str | None, typer.Option(metavar="ZONE", help="In which days end. Default: UTC.")] = None,
    to: ToOption = None,
    replace: ReplaceOption = False,
    latest: LatestOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Add periodic snapshots: each row as it stood at each period's end.

    \b
    Examples:
      rtdw-mart balances month_end accounts --period 1mo --columns balance --tz Europe/Oslo
    """
    options = {"period": period, "columns": columns, "since": since, "until": until}
    _add(chosen_warehouse(context, warehouse), "balances", name, table, options, to, replace, latest, tz)


@app.command()
def frozen(
    context: typer.Context,
    name: Name,
    table: Table,
    snapshots: Annotated[
        str, typer.Option(metavar="NAMES", help="Two or more names from rtdw-sweep --freeze.")
    ],
    columns: Columns = None,
    to: ToOption = None,
    replace: ReplaceOption = False,
    latest: LatestOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Add frozen snapshots of a table side by side, with their differences.

    \b
    Examples:
      rtdw-mart frozen january accounts --snapshots jan_first,jan_final --columns balance
      rtdw-query 'from mart.january where is_changed'
    """
    options = {"snapshots": snapshots, "columns": columns}
    _add(chosen_warehouse(context, warehouse), "frozen", name, table, options, to, replace, latest)


@app.command()
def vault(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The start of each mart's name.")],
    tables: Annotated[
        list[str] | None, typer.Argument(metavar="[TABLE]...", help="Default: all that have a key.")
    ] = None,
    to: ToOption = None,
    replace: ReplaceOption = False,
    latest: LatestOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Add a data vault: hubs, links and satellites from keys and references.

    \b
    Examples:
      rtdw-mart vault dv customers orders
      rtdw-query 'from mart.dv_link_orders_customers join mart.dv_hub_customers using (customers_hk)'
    """
    from rtdw_cli.serving.marts.definition_file import request
    from rtdw_cli.serving.marts.models.model import THE_REST, listed
    from rtdw_cli.serving.marts.models.vault_plan import VAULT, VaultPlan
    from rtdw_cli.warehouse.folder import Warehouse

    folder = chosen_warehouse(context, warehouse)
    asked = request(name, listed(tables) if tables else THE_REST, to or (), model=VAULT)
    with Warehouse.open(folder) as opened, opened.snapshot() as snapshot:
        for what in VaultPlan(asked.definition, snapshot).left_out:
            say(f"left out {what}.")
    add_marts(folder, [asked], replace, latest)


def _add(
    folder: Path,
    model: str,
    name: str,
    table: str,
    options: dict[str, str | None],
    to: list[str] | None,
    replace: bool,
    latest: bool,
    tz: str | None = None,
) -> None:
    from rtdw_cli.serving.marts.definition_file import request

    given = [f"{option}={value}" for option, value in options.items() if value is not None]
    add_marts(folder, [request(name, table, to or (), tz=tz, model=model, options=given)], replace, latest)

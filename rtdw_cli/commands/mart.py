"""rtdw-mart"""

from typing import Annotated

import typer

from rtdw_cli.commands import mart_models
from rtdw_cli.commands.definitions import FileOption, ListFormatOption, NewNameArgument, print_listing
from rtdw_cli.commands.mart_adding import (
    LatestOption,
    ReplaceOption,
    Reporter,
    ToOption,
    add_marts,
    exit_status,
)
from rtdw_cli.commands.runtime import (
    DEFAULT_WAREHOUSE,
    WarehouseOption,
    chosen_warehouse,
    new_app,
    summarize,
)
from rtdw_cli.commands.spark_options import EngineOption, PublishedOption, open_engine
from rtdw_cli.errors import UsageError

app = new_app()
app.add_typer(mart_models.app)


@app.callback(no_args_is_help=True)
def mart(context: typer.Context, warehouse: WarehouseOption = DEFAULT_WAREHOUSE) -> None:
    """Build data marts: tables made by SQL, here and in other databases.

    A mart is read as mart.NAME. It is built from the tables as the last sweep left them, and stays as it is
    until the next run. It may also be copied to a Parquet folder, a DuckDB or SQLite file, or PostgreSQL.

    \b
    Examples:
      rtdw-mart add by_city 'select city, sum(total) as total from orders group by 1' --to reports.duckdb
      rtdw-sweep && rtdw-mart run
      rtdw-query 'from mart.by_city'
    """
    context.obj = warehouse


@app.command()
def add(
    context: typer.Context,
    name: NewNameArgument = None,
    sql: Annotated[
        str | None, typer.Argument(metavar="SQL", help="A SELECT; or, with --model, the table to model.")
    ] = None,
    to: ToOption = None,
    sort: Annotated[
        str | None, typer.Option(metavar="COLUMNS", help="The order of its rows, such as 'city,total desc'.")
    ] = None,
    partition: Annotated[
        str | None,
        typer.Option(metavar="COLUMNS", help="Keep rows together by these; in a Parquet target, in folders."),
    ] = None,
    tz: Annotated[str | None, typer.Option(metavar="ZONE", help="Of the SQL. Default: UTC.")] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="A ready-made model of history, such as dimension."),
    ] = None,
    options: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="NAME=VALUE", help="An option of the model. May be repeated."),
    ] = None,
    file: FileOption = None,
    replace: ReplaceOption = False,
    latest: LatestOption = False,
    engine: EngineOption = None,
    published: PublishedOption = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Define a mart, and build it.

    In a file, each SELECT follows a line `-- name: NAME`, and perhaps `-- to:`, `-- sort:`, `-- partition:`,
    `-- tz:`, `-- model:` and `-- with:`. Applying it builds those that are new or have changed, and leaves
    other marts alone.

    \b
    Examples:
      rtdw-mart add sales 'from orders join cities using (city)' --partition country --sort at --to lake
      rtdw-mart add customers 'from customers' --to 'postgres://bi@db/reports?schema=shop'
      rtdw-mart add -q marts.sql
    """
    from rtdw_cli.serving.marts.definition_file import read_requests, request

    if file is None and name is not None and sql is not None:
        requests = [request(name, sql, to or (), sort, partition, tz, model, options or ())]
    elif file is not None and not (name or to or sort or partition or tz or model or options):
        requests = read_requests(file)
    else:
        raise UsageError("give a NAME and its SQL, or else -q FILE, which has the settings of its marts too.")
    add_marts(
        chosen_warehouse(context, warehouse), requests, replace or file is not None, latest, engine, published
    )


@app.command()
def run(
    context: typer.Context,
    chosen: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="With the marts that they read. Default: all."),
    ] = None,
    latest: LatestOption = False,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Compute and deliver everything, though nothing has changed.")
    ] = False,
    engine: EngineOption = None,
    published: PublishedOption = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Bring marts and their targets to one _seq, that of the last sweep.

    Marts whose inputs have not changed are skipped.

    \b
    Examples:
      rtdw-sweep && rtdw-mart run
      rtdw-mart run by_city --latest
    """
    from rtdw_cli.serving.marts.running import Runner
    from rtdw_cli.warehouse.folder import Warehouse

    reporter = Reporter()
    with (
        Warehouse.open(chosen_warehouse(context, warehouse)) as opened,
        open_engine(opened, engine, published) as spark,
    ):
        Runner(opened, spark).run(chosen or [], reporter, latest, rebuild)
    raise typer.Exit(exit_status(reporter.failures))


@app.command("list")
def list_(
    context: typer.Context,
    format_: ListFormatOption = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """List the marts, with the _seq at which each is exact, and its targets.

    \b
    Examples:
      rtdw-mart list | jq -r 'select(.is_behind).name'
    """
    from rtdw_cli.serving.marts.listing import listing
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        listed = listing(opened)
    rows = (
        [
            each.name,
            "" if each.seq is None else str(each.seq),
            "" if each.rows is None else f"{each.rows:,}",
            "not built" if each.seq is None else "behind" if each.is_behind else "current",
            ", ".join(each.reads),
            ", ".join(target + " (behind)" * (target in each.undelivered) for target in each.to),
        ]
        for each in listed
    )
    headings = ["name", "seq", "rows", "state", "reads", "to"]
    print_listing(format_, listed, headings, rows, numbers=("seq", "rows"))


@app.command()
def drop(
    context: typer.Context,
    chosen: Annotated[list[str], typer.Argument(metavar="NAME...", help="The marts to remove.")],
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Remove marts. Their copies in targets stay as they are.

    \b
    Examples:
      rtdw-mart drop by_city
    """
    from rtdw_cli.serving.marts.running import Runner
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        for each in Runner(opened).drop(chosen):
            summarize(f"Dropped {each.name}." + "".join(f" Its copy in {to} stays." for to in each.delivered))

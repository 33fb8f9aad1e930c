"""rtdw-agg"""

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.commands.definitions import (
    ChosenArgument,
    EveryOption,
    Failing,
    FileOption,
    ListFormatOption,
    NewNameArgument,
    print_listing,
)
from rtdw_cli.commands.options import FollowOption
from rtdw_cli.commands.runtime import (
    DEFAULT_WAREHOUSE,
    WarehouseOption,
    chosen_warehouse,
    names,
    new_app,
    summarize,
)
from rtdw_cli.errors import Failure, UsageError

if TYPE_CHECKING:
    from rtdw_cli.incremental.aggregates.running import Outcome

app = new_app()

_TABLE_BUCKETS = 3  # under a chart


class ShowFormat(StrEnum):
    chart = "chart"
    table = "table"
    ndjson = "ndjson"


@app.callback(no_args_is_help=True)
def agg(context: typer.Context, warehouse: WarehouseOption = DEFAULT_WAREHOUSE) -> None:
    """Keep aggregates up to date from the warehouse's changes.

    An aggregate is read as agg.NAME, or with grains as agg.NAME_1h, and always includes the changes since its
    last run. rtdw-query also uses it for queries on the detail, wherever that gives the same answer.

    \b
    Examples:
      rtdw-agg add sales 'select city, sum(total) as total from orders group by 1' --time at --grain 1h,1d
      rtdw-agg run
      rtdw-query 'from agg.sales_1d where not is_open'
    """
    context.obj = warehouse


@app.command()
def add(
    context: typer.Context,
    name: NewNameArgument = None,
    sql: Annotated[
        str | None, typer.Argument(metavar="SQL", help="A SELECT with groups or aggregates.")
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The column, or expression, that puts a row in a bucket."),
    ] = None,
    grain: Annotated[
        str | None, typer.Option(metavar="LIST", help="The levels, such as 15m,1h,1d,1w,1mo.")
    ] = None,
    tz: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Of the buckets and the SQL. Default: UTC.")
    ] = None,
    file: FileOption = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Build it anew if it has another definition.")
    ] = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Define an aggregate, and build it.

    In a file, each SELECT follows a line `-- name: NAME`, and perhaps `-- time:`, `-- grain:` and `-- tz:`.
    Applying it builds those that are new or have changed, and leaves other aggregates alone.

    \b
    Examples:
      rtdw-agg add stock 'select product_id, sum(quantity) as items from moves group by 1'
      rtdw-agg add load 'select count(*) as n from calls' --time at --grain 15m,1d --tz Europe/Oslo
      rtdw-agg add -q aggregates.sql
    """
    from rtdw_cli.incremental.aggregates.definition_file import define, read_definitions
    from rtdw_cli.incremental.aggregates.running import Runner
    from rtdw_cli.warehouse.folder import Warehouse

    if file is None and name is not None and sql is not None:
        definitions = [define(name, sql, time, names(grain) or (), tz or "UTC")]
    elif file is not None and not (name or time or grain or tz):
        definitions = read_definitions(file)
    else:
        raise UsageError("give a NAME and its SQL, or else -q FILE with no --time, --grain or --tz.")
    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        for outcome in Runner(opened).add(definitions, replace or file is not None):
            _summarize(outcome)


@app.command()
def run(
    context: typer.Context,
    chosen: ChosenArgument = None,
    follow: FollowOption = False,
    every: EveryOption = "1s",
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Compute everything from the detail.")] = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Store the changes since the last run, in the groups that they touch.

    \b
    Examples:
      rtdw-agg run && rtdw-sweep
      rtdw-agg run sales -f --every 10s
    """
    from rtdw_cli.durations import parse_duration
    from rtdw_cli.incremental.aggregates.running import run_all
    from rtdw_cli.warehouse.folder import Warehouse

    pause = parse_duration(every, "--every", allow_zero=True).total_seconds()
    failing = Failing()

    def report(name: str, outcome: "Outcome | Failure") -> None:
        if isinstance(outcome, Failure):
            failing.add(name, str(outcome), outcome.remedy)
            return
        failing.discard(name)
        if outcome.rows or not follow:
            _summarize(outcome)

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        run_all(opened, chosen or [], rebuild, pause if follow else None, report)
    raise typer.Exit(bool(failing))


@app.command("list")
def list_(
    context: typer.Context,
    format_: ListFormatOption = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """List the aggregates, with the _seq at which each was last stored, and the changes since.

    \b
    Examples:
      rtdw-agg list | jq -r 'select(.behind > 100000).name'
    """
    from rtdw_cli.incremental.aggregates.definition import listing
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        listed = listing(opened.catalog)
    rows = (
        [
            each.name,
            each.time or "",
            ",".join(each.grains),
            each.tz,
            str(each.seq),
            f"{each.behind:,}",
            " ".join(each.sql.split()),
        ]
        for each in listed
    )
    headings = ["name", "time", "grains", "tz", "seq", "behind", "sql"]
    print_listing(format_, listed, headings, rows, numbers=("seq", "behind"))


@app.command()
def show(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="An aggregate, or a level such as sales_1d.")],
    grain: Annotated[
        str | None,
        typer.Option("--grain", metavar="GRAIN", help="Default: the finest; with --to-date, the coarsest."),
    ] = None,
    measure: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="What to draw. Default: the first.")
    ] = None,
    last: Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="How many buckets.")] = 100,
    to_date: Annotated[
        bool, typer.Option("--to-date", help="Cut every bucket off where the open one has come to.")
    ] = False,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Take this time for the present.")] = None,
    format_: Annotated[
        ShowFormat | None, typer.Option("--format", help="Default: chart on a terminal, else ndjson.")
    ] = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Draw an aggregate's latest buckets, or print their rows.

    \b
    Examples:
      rtdw-agg show sales --grain 1d --measure total --last 30
      rtdw-agg show sales --grain 1mo --to-date --format table
    """
    from rtdw_cli.commands.charts import COLOURS, Line, chart
    from rtdw_cli.commands.tables import print_result, printable
    from rtdw_cli.incremental.aggregates.definition import find_level
    from rtdw_cli.incremental.aggregates.showing import showing
    from rtdw_cli.sql.output import write_ndjson
    from rtdw_cli.warehouse.folder import Warehouse

    format_ = format_ or (ShowFormat.chart if sys.stdout.isatty() else ShowFormat.ndjson)
    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        aggregate, level = find_level(opened.catalog, name, grain)
        if to_date and grain is None and name.lower().removeprefix("agg.") == aggregate.name.lower():
            level = aggregate.levels[-1]
        aggregate.numeric_measure(measure)  # a wrong name is refused in any format
        with showing(opened, aggregate, level, last, to_date, at) as shown:
            series = shown.series(measure, len(COLOURS)) if format_ == ShowFormat.chart else None
            if format_ == ShowFormat.ndjson:
                write_ndjson(shown.rows(), 1)
            elif series is None:
                print_result(shown.rows())
            else:
                some = f", the largest {len(series.lines)} of {series.groups:,} groups" * (
                    series.groups > len(series.lines)
                )
                print(printable(f"{series.measure} in agg.{level.name}{' to date' * to_date}{some}"))
                lines = [Line(*each) for each in series.lines.items()]
                print(chart(series.times, lines, series.labels.__getitem__), end="\n\n")
                print_result(shown.rows(_TABLE_BUCKETS if series.groups <= len(COLOURS) else 1))


@app.command()
def drop(
    context: typer.Context,
    chosen: Annotated[list[str], typer.Argument(metavar="NAME...", help="The aggregates to remove.")],
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Remove aggregates, with all their levels. The detail is not touched.

    \b
    Examples:
      rtdw-agg drop sales
    """
    from rtdw_cli.incremental.aggregates.definition import find
    from rtdw_cli.incremental.aggregates.running import Runner
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        for name in dict.fromkeys([find(opened.catalog, each).name for each in chosen]):
            Runner(opened).drop(name)
            summarize(f"Dropped {name}.")


def _summarize(outcome: "Outcome") -> None:
    if outcome.afresh:
        summarize(f"{outcome.name}: built, {outcome.rows:,} rows.")
    else:
        summarize(f"{outcome.name}: {f'{outcome.rows:,} rows changed' if outcome.rows else 'up to date'}.")

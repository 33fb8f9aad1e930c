"""rtdw-trend"""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from rtdw_cli.commands.options import (
    DropCursorOption,
)
from rtdw_cli.commands.runtime import DEFAULT_WAREHOUSE, WarehouseOption, new_app, summarize
from rtdw_cli.errors import UsageError

app = new_app()


class Baseline(StrEnum):
    auto = "auto"
    week = "week"
    day = "day"
    recent = "recent"


class Format(StrEnum):
    chart = "chart"
    text = "text"
    ndjson = "ndjson"


@app.command()
def trend(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="An aggregate, or a level such as sales_1h.")
    ] = None,
    measure: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="What to follow. Default: the first measure.")
    ] = None,
    grain: Annotated[
        str | None, typer.Option("--grain", metavar="GRAIN", help="Default: the finest.")
    ] = None,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="Only the groups that meet a condition.")
    ] = None,
    baseline: Annotated[
        Baseline,
        typer.Option(
            help="The same time in earlier weeks or days, or the recent past. "
            "auto takes the first of them that a group is old enough for."
        ),
    ] = Baseline.auto,
    threshold: Annotated[
        float,
        typer.Option(metavar="N", help="The evidence that a departure needs. Less is sooner and noisier."),
    ] = 8,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on, as each bucket closes.")] = False,
    cursor: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Report only what earlier runs with this name have not."),
    ] = None,
    drop: DropCursorOption = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Where to begin, unless a cursor says. Default: 500 buckets back."),
    ] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Take this time for the present.")] = None,
    delay: Annotated[
        str | None,
        typer.Option(
            metavar="D",
            help="How long a closed bucket waits for late rows. Default: 1m, or the grain if that is less.",
        ),
    ] = None,
    table: Annotated[str, typer.Option(metavar="NAME", help="The _table of the NDJSON rows.")] = "departures",
    format_: Annotated[
        Format | None, typer.Option("--format", help="Default: chart on a terminal, else ndjson.")
    ] = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Report when a measure of an aggregate departs from its baseline, and when it returns.

    Each group is compared with its own past. Small differences add up, so a slow drift is found early, and so
    is a group that has fallen silent. Only closed buckets are judged.

    \b
    Examples:
      rtdw-trend sales_1h --measure total
      rtdw-trend sales_15m --cursor mail --format text
      rtdw-trend sales_15m -f | jq -c 'select(.direction == "silent")'
      rtdw-trend sales_1h --cursor log | rtdw-load --key departure
    """
    if (name is None) == (drop is None):
        raise UsageError("name an aggregate, or else give --drop-cursor.", "rtdw-agg list shows them.")
    if follow and at is not None:
        raise UsageError("-f follows the clock, so it can't go with --at.")
    if not 1 <= threshold <= 1000:
        raise UsageError("--threshold must be from 1 to 1000.")
    if not table.strip() or (cursor is not None and not cursor.strip()):
        raise UsageError(f"{'--cursor' if table.strip() else '--table'} needs a name.")

    from rtdw_cli.commands.trend_output import Charts, Lines, Rows
    from rtdw_cli.durations import parse_duration
    from rtdw_cli.incremental.aggregates.definition import find_level
    from rtdw_cli.incremental.trends.judging import Subject
    from rtdw_cli.incremental.trends.running import Request, drop_cursor, run_trend
    from rtdw_cli.warehouse.folder import Warehouse

    seconds = None if delay is None else parse_duration(delay, "--delay", allow_zero=True).total_seconds()
    format_ = format_ or (Format.chart if sys.stdout.isatty() else Format.ndjson)
    with Warehouse.open(warehouse) as opened:
        if name is None:
            drop_cursor(opened.catalog, str(drop))
            summarize(f"Dropped the cursor {drop}.")
            return
        subject = Subject.of(*find_level(opened.catalog, name, grain), measure, where, baseline, threshold)
        output = {Format.chart: Charts(subject), Format.text: Lines(), Format.ndjson: Rows(table)}[format_]
        run_trend(opened, subject, Request(since, at, seconds, cursor, follow), output)

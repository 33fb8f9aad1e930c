"""rtdw-status"""

import sys
import time
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.commands.runtime import DEFAULT_WAREHOUSE, WarehouseOption, new_app, summarize
from rtdw_cli.errors import UsageError

if TYPE_CHECKING:
    from rtdw_cli.serving.status import Status
    from rtdw_cli.warehouse.folder import Warehouse

    Look = Callable[[], tuple[Status, list[str]]]  # the status now, and its problems

app = new_app()


class Format(StrEnum):
    table = "table"
    ndjson = "ndjson"
    prometheus = "prometheus"


@app.command()
def status(
    follow: Annotated[
        bool,
        typer.Option("--follow", "-f", help="A live screen with rates; on a pipe, NDJSON again and again."),
    ] = False,
    interval: Annotated[str, typer.Option(metavar="D", help="The time between readings, with -f.")] = "1s",
    check: Annotated[
        bool, typer.Option("--check", help="Print one line for each problem, and exit 1 if there is any.")
    ] = False,
    max_lag: Annotated[
        str | None,
        typer.Option(metavar="D", help="A source that lags more than this, such as 5m, is a problem."),
    ] = None,
    max_cursor_lag: Annotated[
        str | None,
        typer.Option(
            metavar="D", help="A cursor that is behind, and has not moved for this long, is a problem."
        ),
    ] = None,
    max_held: Annotated[
        int,
        typer.Option(metavar="MB", min=0, help="A source that holds back more log than this is a problem."),
    ] = 1000,
    sources: Annotated[
        list[str] | None,
        typer.Option(
            "--source",
            metavar="NAME",
            help="Of the sources, only this one, which must exist. May be repeated.",
        ),
    ] = None,
    position: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Print only this source's position, for rtdw-capture --after."),
    ] = None,
    format_: Annotated[
        Format | None, typer.Option("--format", help="Default: table on a terminal, else ndjson.")
    ] = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Show lag, partition sizes, cursors, rejects and the log held on each source.

    It reads only the warehouse. A source's lag is the age of the newest thing that is known of it, so it
    grows when a pipeline stops. --check also finds rejects, missing files and a disk that is nearly full.

    \b
    Examples:
      rtdw-status -f
      rtdw-status --check --max-lag 5m
      rtdw-status | jq 'select(.kind == "source") | .lag_seconds'
      rtdw-status --position shop | ssh db rtdw-capture postgres:///shop --after - | rtdw-load
      rtdw-status --format prometheus > rtdw.tmp && mv rtdw.tmp rtdw.prom
    """
    from rtdw_cli.commands.tables import printable
    from rtdw_cli.durations import parse_duration
    from rtdw_cli.serving import health, metrics
    from rtdw_cli.serving.status import Monitor
    from rtdw_cli.warehouse.folder import Warehouse

    if position is not None and (check or format_ or not position):
        raise UsageError("--position takes a source's name, and neither --check nor --format.")
    if check and (follow or format_):
        raise UsageError("--check prints its problems once, so it takes neither -f nor --format.")
    format_ = format_ or (Format.table if sys.stdout.isatty() else Format.ndjson)
    if follow and format_ == Format.prometheus:
        raise UsageError("Prometheus's format holds one reading, so it can't follow.", "Run it from cron.")
    if follow and format_ == Format.table and not sys.stdout.isatty():
        raise UsageError("the live screen needs a terminal.", "For a pipe: --format ndjson")
    seconds = parse_duration(interval, "--interval").total_seconds()
    lag, cursor_lag = (
        None if text is None else parse_duration(text, option, allow_zero=True).total_seconds()
        for text, option in ((max_lag, "--max-lag"), (max_cursor_lag, "--max-cursor-lag"))
    )
    limits = health.Limits(lag, cursor_lag, max_held * 1_000_000, tuple(sources or ()))
    with Warehouse.open(warehouse) as opened:
        if position is not None:
            _write_position(opened, position, seconds if follow else None)
            return
        monitor = Monitor(opened, limits.sources)

        def look() -> "tuple[Status, list[str]]":
            damaged = health.damaged_files(opened)
            now = monitor.read(count_rejects=not damaged)
            return now, [*damaged, *health.problems(now, limits)]

        if follow:
            (_show_live if format_ == Format.table else _write_live)(look, seconds)
            return
        now, problems = look()
    if check:
        sys.stdout.writelines(printable(problem) + "\n" for problem in problems)
        if problems:
            raise typer.Exit(1)
        summarize("No problems.")
    elif format_ == Format.table:
        from rich.console import Console

        from rtdw_cli.commands.status_screen import report

        Console().print(report(now, problems))
    elif format_ == Format.ndjson:
        sys.stdout.write(metrics.as_ndjson(now, problems, {}))
    else:
        sys.stdout.write(metrics.as_prometheus(now, problems))


def _show_live(look: "Look", seconds: float) -> None:
    from rich.live import Live

    from rtdw_cli.commands.status_screen import screen
    from rtdw_cli.serving.rates import Rates

    rates = Rates()
    with Live(screen=True, auto_refresh=False) as live:
        while True:
            now, problems = look()
            rates.add(now)
            live.update(screen(now, problems, rates, *live.console.size), refresh=True)
            time.sleep(seconds)


def _write_live(look: "Look", seconds: float) -> None:
    from rtdw_cli.serving.metrics import as_ndjson
    from rtdw_cli.serving.rates import Rates

    rates = Rates()
    while True:
        now, problems = look()
        rates.add(now)
        print(as_ndjson(now, problems, rates.latest), end="", flush=True)
        time.sleep(seconds)


def _write_position(warehouse: "Warehouse", source: str, interval: float | None) -> None:
    from rtdw_cli.warehouse.loading.receipts import Receipt

    while True:
        sys.stdout.write(f"{Receipt.of(warehouse, source)}\n")
        sys.stdout.flush()
        if interval is None:
            return
        time.sleep(interval)

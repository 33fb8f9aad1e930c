"""rtdw-cache"""

import json
import sys
from enum import StrEnum
from pathlib import Path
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
from rtdw_cli.commands.options import (
    FollowOption,
)
from rtdw_cli.commands.runtime import (
    DEFAULT_WAREHOUSE,
    WarehouseOption,
    chosen_warehouse,
    new_app,
    say,
    summarize,
)
from rtdw_cli.errors import Failure, UsageError

if TYPE_CHECKING:
    from rtdw_cli.serving.cache.definition import Cached
    from rtdw_cli.serving.cache.running import Outcome

app = new_app()

Name = Annotated[str, typer.Argument(metavar="NAME", help="Letters, digits and underscores.")]
Values = Annotated[list[str] | None, typer.Argument(metavar="[K=V]...", help="A value for each parameter.")]
Nulls = Annotated[list[str] | None, typer.Option("--is-null", metavar="K", help="A parameter that is NULL.")]


class Format(StrEnum):
    json = "json"
    csv = "csv"
    xml = "xml"
    parquet = "parquet"
    html = "html"


@app.callback(no_args_is_help=True)
def cache(context: typer.Context, warehouse: WarehouseOption = DEFAULT_WAREHOUSE) -> None:
    """Keep the answers of named queries as plain files, which any web server can serve.

    An object is one query's answer for one value of each of its parameters.

    \b
    Examples:
      rtdw-cache add by_city 'select id, total from orders where city = $city order by id desc limit 10'
      rtdw-cache run
      rtdw-cache get by_city city=Oslo --guaranteed 200ms
    """
    context.obj = warehouse


@app.command()
def add(
    context: typer.Context,
    name: NewNameArgument = None,
    sql: Annotated[
        str | None, typer.Argument(metavar="SQL", help="A SELECT, with $parameters; - is stdin.")
    ] = None,
    format_: Annotated[Format | None, typer.Option("--format", help="Default: json.")] = None,
    template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Render with this Jinja template instead.")
    ] = None,
    values: Annotated[
        list[str] | None, typer.Option(metavar="K=LIST|SELECT", help="The values to precompute.")
    ] = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", metavar="K=TYPE", help="A parameter's type.")
    ] = None,
    default: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The answer of last resort. Default: no rows.")
    ] = None,
    default_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The same, from a file.")] = None,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="Of an HTML report.")] = None,
    pivot: Annotated[
        str | None, typer.Option(metavar="ROWS,COLUMNS,NUMBER", help="What an HTML report sums and draws.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="Keep the objects in DIR/NAME.")
    ] = None,
    group: Annotated[
        str | None, typer.Option("--group", metavar="GROUP", help="With --dir, let this group read them.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of all its objects together. Default: 1GB.")
    ] = None,
    max_age: Annotated[
        str | None, typer.Option(metavar="D", help="How long an answer that reads now() is current.")
    ] = None,
    tz: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Of the SQL and its results. Default: UTC.")
    ] = None,
    file: FileOption = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace another definition.")] = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Define a query whose answers are kept.

    In `city = $city`, the parameter takes its type and its values from the column.

    In a file, each SELECT follows a line `-- name: NAME`, and perhaps options in the same form, such as
    `-- format: html`. Applying it adds those that are new or have changed, and leaves other queries alone.

    \b
    Examples:
      rtdw-cache add sales 'select city, status, total from static.orders' --format html
      rtdw-cache add hello 'from customers where id = $id' --template hello.txt --default 'Welcome!'
      rtdw-cache add large 'from orders where total > $least' --values least=100,500
      rtdw-cache add -q objects.sql
    """
    from rtdw_cli.serving.cache import running
    from rtdw_cli.serving.cache.options import Options, read_definitions
    from rtdw_cli.sql.files import read_sql
    from rtdw_cli.warehouse.folder import Warehouse

    rendering = (format_ and format_.value, template, default, default_file, title, pivot)
    options = Options(values or (), types or (), *rendering, folder, group, max_size, max_age, tz)
    if file is None and name is not None and sql is not None:
        definitions = [options.define(name, read_sql(Path(sql)) if sql == "-" else sql)]
    elif file is not None and name is None and options == Options():
        definitions = read_definitions(file)
    else:
        raise UsageError(
            "give NAME and SQL with their options, or else -q FILE with the options in the file."
        )
    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        for added in running.add(opened, definitions, replace or file is not None):
            _tell_of(added)


@app.command()
def run(
    context: typer.Context,
    chosen: ChosenArgument = None,
    follow: FollowOption = False,
    every: EveryOption = "1s",
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Remove the objects first.")] = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Precompute the objects whose tables have changed, and rewrite those that differ.

    \b
    Examples:
      rtdw-sweep && rtdw-cache run
      rtdw-cache run by_city -f --every 10s
    """
    from rtdw_cli.durations import parse_duration
    from rtdw_cli.serving.cache.running import run_all
    from rtdw_cli.warehouse.folder import Warehouse

    pause = parse_duration(every, "--every", allow_zero=True).total_seconds()
    failing = Failing()

    def report(name: str, outcome: "Outcome | Failure") -> None:
        if isinstance(outcome, Failure):
            failing.add(name, f"{name}: {outcome}", outcome.remedy)
            return
        failing.discard(name)
        if outcome.is_full:
            say(f"{name} is full, so some values have no object.", "Give it a larger --max-size.")
        if outcome.written or outcome.removed:
            written, unchanged, removed, _ = outcome
            summarize(f"{name}: {written:,} written, {unchanged:,} unchanged, {removed:,} removed.")
        elif not follow:
            summarize(f"{name}: up to date.")

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        run_all(opened, chosen or [], rebuild, pause if follow else None, report)
    raise typer.Exit(bool(failing))


@app.command()
def get(
    context: typer.Context,
    name: Name,
    values: Values = None,
    null: Nulls = None,
    guaranteed: Annotated[
        str | None, typer.Option(metavar="D", help="Answer within this time, and never compute.")
    ] = None,
    headers: Annotated[
        bool, typer.Option("--headers", help="Begin with CGI headers: its type, _seq and kind of answer.")
    ] = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Print an object. One that is missing or stale is computed and stored first, with a warning.

    With --guaranteed, it is the stored object, even if stale, or else the default; stderr tells which.

    \b
    Examples:
      rtdw-cache get by_city city=Oslo
      rtdw-cache get hello id=7 --guaranteed 200ms
    """
    from rtdw_cli.serving.cache import answering

    folder, given = chosen_warehouse(context, warehouse), _given(values, null)
    if guaranteed is None:
        answer = answering.accelerated(folder, name, given, say)
    else:
        answer = answering.guaranteed(folder, name, given, guaranteed)
        say(answer.told)
    if answer.format == Format.parquet and sys.stdout.isatty():
        raise UsageError("Parquet is not for a terminal.", "Send it to a file: > cube.parquet")
    with open(1, "wb", closefd=False) as output:
        output.write(answer.headers + answer.body if headers else answer.body)


@app.command()
def probe(
    context: typer.Context,
    name: Name,
    values: Values = None,
    null: Nulls = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Tell whether an object is current, stale or missing, with its _seq and path. Exit 0 only if current.

    \b
    Examples:
      rtdw-cache probe by_city city=Oslo | jq -r .path
    """
    from rtdw_cli.serving.cache.answering import CURRENT, look_up

    found = look_up(chosen_warehouse(context, warehouse), name, _given(values, null), is_use=False)
    print(json.dumps({"state": found.kind, "_seq": found.seq, "path": found.path and str(found.path)}))
    raise typer.Exit(found.kind != CURRENT)


@app.command("list")
def list_(
    context: typer.Context,
    format_: ListFormatOption = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """List the queries, with their objects' number and size, and the _seq of the last run.

    \b
    Examples:
      rtdw-cache list | jq -r 'select(.current | not).name'
    """
    from rtdw_cli.amounts import short_size
    from rtdw_cli.serving.cache.running import listing
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        listed = list(listing(opened.catalog))
    rows = (
        [
            *(each.name, ",".join(each.parameters), each.format, f"{each.objects:,}", short_size(each.bytes)),
            *("" if each.seq is None else str(each.seq), "yes" if each.current else "no"),
        ]
        for each in listed
    )
    headings = ["name", "parameters", "format", "objects", "size", "seq", "current"]
    print_listing(format_, listed, headings, rows, numbers=("objects", "size", "seq"))


@app.command()
def drop(
    context: typer.Context,
    chosen: Annotated[list[str], typer.Argument(metavar="NAME...", help="The queries to remove.")],
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Remove queries, with all their objects.

    \b
    Examples:
      rtdw-cache drop by_city
    """
    from rtdw_cli.serving.cache import running
    from rtdw_cli.serving.cache.definition import find
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(chosen_warehouse(context, warehouse)) as opened:
        for name in dict.fromkeys([find(opened.catalog, each).name for each in chosen]):
            running.drop(opened, name)
            summarize(f"Dropped {name}.")


def _tell_of(added: "Cached") -> None:
    name, plan = added.name, added.plan
    if plan.types and not plan.domain:
        say(
            f"the SQL doesn't show every parameter's values, so only get will compute objects of {name}.",
            "For run to compute them, add: --values K=1,2,3 or --values 'K=select …'",
        )
    elif plan.types and not plan.in_one_pass:
        summarize(f"{name}: this SQL can't be run for all values at once, so run takes one query for each.")
    summarize(f"Added {name}.")


def _given(values: list[str] | None, nulls: list[str] | None) -> dict[str, str | None]:
    from rtdw_cli.serving.cache.keys import assignments

    given = assignments([*(values or []), *(f"{name}=" for name in nulls or [])], "VALUE")
    return {**given, **dict.fromkeys(name.lower() for name in nulls or [])}

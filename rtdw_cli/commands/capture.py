"""rtdw-capture."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rtdw_cli.commands import file_options as reading
from rtdw_cli.commands import polling, verifying
from rtdw_cli.commands.options import TypeOption
from rtdw_cli.commands.runtime import (
    DEFAULT_WAREHOUSE,
    WarehouseOption,
    names,
    new_app,
    progress,
    say,
    summarize,
)
from rtdw_cli.errors import UsageError
from rtdw_cli.sources.selection import Selection
from rtdw_cli.sources.source import CaptureOptions, FileOptions, open_source

app = new_app()

SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="postgres://USER@HOST/DATABASE, mysql://USER@HOST/DATABASE, sqlite:///ABSOLUTE/PATH, "
        "kafka://HOST:PORT/TOPIC, rtdw:///ABSOLUTE/PATH, a file, a glob, a folder or -.",
    ),
]
FollowOption = Annotated[bool, typer.Option("--follow", "-f", help="Keep sending changes as they happen.")]
NameOption = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="The source's name in the warehouse; by default, its own."),
]
TablesOption = Annotated[
    str | None, typer.Option(metavar="A,B", help="Capture only these tables; * and ? are wildcards.")
]
ExcludeOption = Annotated[str | None, typer.Option(metavar="A,B", help="Leave out these tables.")]
ColumnsOption = Annotated[
    str | None,
    typer.Option(metavar="TABLE.COLUMN,...", help="Of each table named here, capture only these columns."),
]
TriggersOption = Annotated[
    bool, typer.Option("--install-triggers", help="Let capture add triggers: for SQLite, and for templates.")
]
TemplateOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also send the events that this TOML file describes.")
]
CheckOption = Annotated[
    bool, typer.Option("--check", help="Say what would stop capture and how to mend it; change nothing.")
]
ResyncOption = Annotated[
    str | None,
    typer.Option(metavar="[TABLE]", help="Take a new snapshot of these tables or, with none named, of all."),
]
RateOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="ROWS", help="Read a snapshot at no more than this many rows a second."),
]
AfterOption = Annotated[
    str | None,
    typer.Option(
        metavar="POSITION",
        help="For a warehouse on another host: what rtdw-status --position prints, or - for stdin.",
    ),
]
DropOption = Annotated[bool, typer.Option("--drop", help="Remove what capture has put in the source.")]


class _BareOptions(TyperCommand):
    """Lets `--resync` and `--poll` stand without a value, which typer has no way to declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled = [
            f"{word}="
            if word in ("--resync", "--poll") and (after.startswith("-") or "://" in after)
            else word
            for word, after in zip(args, [*args[1:], "--"], strict=False)
        ]
        return super().parse_args(ctx, spelled)


@app.command(cls=_BareOptions)
def capture(
    address: SourceArgument,
    follow: FollowOption = False,
    name: NameOption = None,
    tables: TablesOption = None,
    exclude: ExcludeOption = None,
    columns: ColumnsOption = None,
    install_triggers: TriggersOption = False,
    template: TemplateOption = None,
    check: CheckOption = False,
    resync: ResyncOption = None,
    max_rate: RateOption = None,
    drop: DropOption = False,
    after: AfterOption = None,
    verify: verifying.VerifyOption = False,
    rules: verifying.RulesOption = None,
    lookup: verifying.LookupOption = None,
    mask_key_file: verifying.MaskKeyOption = None,
    tz: verifying.ZoneOption = None,
    poll: polling.PollOption = None,
    overlap: polling.OverlapOption = None,
    every: polling.EveryOption = None,
    table: reading.TableOption = None,
    key: reading.KeyOption = None,
    type_: TypeOption = None,
    format_: reading.FormatOption = None,
    encoding: reading.EncodingOption = None,
    delimiter: reading.DelimiterOption = None,
    skip: reading.SkipOption = None,
    header: reading.HeaderOption = None,
    null: reading.NullOption = None,
    date_format: reading.DateFormatOption = None,
    decimal_comma: reading.DecimalOption = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Write a database's rows, and then its changes, as a stream; or what is new in files.

    The first run sends a snapshot. Each later one goes on from the position that rtdw-load stored in
    the warehouse, so a pipeline can be killed and run again with nothing lost and nothing doubled.

    \b
    Examples:
      rtdw-capture postgres://db/shop --check
      rtdw-capture postgres://db/shop -f | rtdw-load
      rtdw-capture sqlite:///srv/shop.db --install-triggers | rtdw-load
      rtdw-capture postgres://db/shop --columns users.id,users.city | rtdw-load
      rtdw-capture postgres://db/shop --resync orders | rtdw-load
      rtdw-capture postgres://db/shop --template events.toml --install-triggers | rtdw-load
      rtdw-capture postgres://db/shop --verify -q rules.sql
      rtdw-capture mysql://db/shop --poll updated_at -f | rtdw-load
      rtdw-capture postgres://db/shop --max-rate 20000 | rtdw-load
      rtdw-capture postgres://db/shop --drop
      rtdw-capture kafka://broker:9092/clicks -f | rtdw-load
      rtdw-capture rtdw:///srv/branch/warehouse -f | rtdw-load
      rtdw-status --position shop | ssh db rtdw-capture postgres:///shop --after - | rtdw-load
      rtdw-capture /var/log/app.log -f | rtdw-load
      rtdw-capture 'drop/orders-*.csv' --table orders --key id | rtdw-load
    """
    if check and drop:
        raise UsageError("--check and --drop can't go together.")
    if drop and (follow or resync is not None):
        raise UsageError("--drop captures nothing, so it takes neither --follow nor --resync.")
    if verify and (check or drop or resync or (follow and resync is None)):
        raise UsageError(
            "--verify takes neither --check nor --drop, no TABLE after --resync, and -f only with it."
        )
    if (transform := verifying.transform_arguments(rules, lookup, mask_key_file, tz)) and not verify:
        raise UsageError("-q is for --verify.", "To transform the stream: | rtdw-transform -q FILE")
    selection = Selection(names(tables), names(exclude) or (), names(columns) or ())
    formats = reading.formats(format_, encoding, delimiter, skip, header, null, date_format, decimal_comma)
    files = FileOptions(table, names(key), tuple(type_ or ()), formats)
    with progress("Copying") as report:
        options = CaptureOptions(
            warehouse, name, follow, selection, names(resync), install_triggers, report, warn=say, files=files
        )
        if after is not None:
            from rtdw_cli.sources.remote import Remote

            if verify:
                raise UsageError("--verify reads the warehouse itself, so it takes no --after.")
            options = replace(options, after=Remote(after, address, name))
        if template and not drop:
            from rtdw_cli.sources.templates import read_templates

            options = replace(options, templates=read_templates(template))
        options = replace(options, polling=polling.chosen(poll, overlap, every), max_rate=max_rate)
        if verify:
            if not (mending := verifying.verify(address, options, transform)):
                return
            options = mending
        source = open_source(address, options)
        if check:
            problems = source.check()
            for problem in problems:
                say(*problem)
            if problems:
                raise typer.Exit(1)
            summarize("Ready to capture.")
        elif drop:
            source.drop()
            summarize("Dropped.")
        else:
            from rtdw_cli.stream.writer import Writer

            source.capture(Writer())

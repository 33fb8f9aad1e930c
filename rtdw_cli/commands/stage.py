"""rtdw-stage"""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rtdw_cli.commands.options import (
    PlainOption,
    StdinKeyOption,
    StdinTableOption,
)
from rtdw_cli.commands.runtime import (
    DEFAULT_WAREHOUSE,
    WarehouseOption,
    hint_if_typing,
    names,
    new_app,
    say,
    summarize,
)
from rtdw_cli.errors import BadData, UsageError

if TYPE_CHECKING:
    from rtdw_cli.stream.events import Reject

app = new_app()

_SPOOL = ".spool"


@app.command()
def stage(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the files appear.")],
    tables: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TABLE]...", help="Default: all. With - among them, stdin is the source."),
    ] = None,
    mode: Annotated[
        Literal["changes", "net", "full"] | None,
        typer.Option(help="Every change (the default), each row's net change, or a full extract."),
    ] = None,
    query: Annotated[
        str | None, typer.Option(metavar="SQL", help="Stage this SELECT's result, by default in full.")
    ] = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="What the query's files are called.")
    ] = "query",
    format_: Annotated[
        Literal["csv", "tsv", "fixed"] | None,
        typer.Option("--format", help="Default: fixed if the layout has widths, else csv."),
    ] = None,
    layout: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="TOML: fields, widths, encoding, header and trailer records."),
    ] = None,
    spreadsheet: Annotated[
        bool, typer.Option("--spreadsheet", help="Mark text that looks like a formula as text.")
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep running. On its own, cut a cycle as changes arrive.")
    ] = False,
    every: Annotated[
        str | None, typer.Option(metavar="D", help="Keep running, and cut by the clock: 15m, 1h, 1d.")
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Cut after the transaction that brings a cycle to N changes."),
    ] = None,
    tz: Annotated[
        str, typer.Option(metavar="ZONE", help="The time zone of the clock, the SQL and the files.")
    ] = "UTC",
    empty: Annotated[bool, typer.Option("--empty", help="Issue a cycle even if it has no rows.")] = False,
    keep: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Remove the files of all but the last N cycles.")
    ] = None,
    reissue: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Write cycle N again as it was, and nothing else.")
    ] = None,
    resync: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="After a restore: issue a full extract as cycle N, and exit."),
    ] = None,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="start|now|SEQ", help="What a new feed begins with. Default: start."),
    ] = None,
    cursor: Annotated[
        str | None, typer.Option(metavar="NAME", help="The feed's name. Default: the full path of DIR.")
    ] = None,
    spool: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"With -: where input is kept. Default: DIR/{_SPOOL}")
    ] = None,
    table: StdinTableOption = "stdin",
    key: StdinKeyOption = None,
    plain: PlainOption = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Write changes as numbered flat files, for systems that only take batches.

    Each run cuts one cycle: a file for each table, all at one _seq, and then manifest.NNNNNN.json with their
    counts and checksums. Each change is in exactly one cycle, through any kill, and the consumer may take the
    files away. A value that doesn't fit its field fails the cycle, with exit status 65; it is never cut.

    \b
    Examples:
      rtdw-stage outbox orders customers --keep 96
      rtdw-stage outbox --mode net --every 1d --tz Europe/Oslo --empty
      rtdw-stage ledger payments --format fixed --layout ledger.toml
      rtdw-stage sales --query 'select city, sum(total) as total from orders group by 1'
      rtdw-capture postgres://db/shop -f -w outbox/.spool | rtdw-stage outbox - --every 15m
      rtdw-stage outbox --reissue 42
    """
    from rtdw_cli.durations import parse_duration
    from rtdw_cli.serving.stage.feed import Policy, StagingFeed
    from rtdw_cli.serving.stage.layout import read_layout
    from rtdw_cli.serving.stage.schedule import Runner, Schedule
    from rtdw_cli.serving.stage.settings import choose_settings
    from rtdw_cli.warehouse.folder import Warehouse

    from_stdin = "-" in (tables or [])
    if str(folder) == "-":
        raise UsageError("DIR comes first.", "To stage stdin: rtdw-stage DIR -")
    if not from_stdin and (spool or key or plain or table != "stdin"):
        raise UsageError("--spool, --table, --key and --plain are for stdin.", "To read it: rtdw-stage DIR -")
    if reissue and (follow or every or rows):
        raise UsageError("--reissue writes one old cycle, so it takes no -f, --every or --rows.")
    if resync and (follow or every or rows or reissue or from_stdin):
        raise UsageError("--resync writes one cycle, so it takes no -, -f, --every, --rows or --reissue.")
    named = tuple(each for each in tables or [] if each != "-")
    settings = choose_settings(
        "full" if resync else mode,
        format_,
        named,
        query,
        name,
        read_layout(layout) if layout else "",
        tz,
        spreadsheet,
    )
    schedule = Schedule(
        follow or every is not None or bool(from_stdin and rows),
        None if every is None else parse_duration(every, "--every"),
        rows,
    )
    source = (spool or folder / _SPOOL) if from_stdin else warehouse
    with Warehouse.open(source, create=from_stdin and not reissue) as opened:
        feed_name = cursor or ("stdin" if from_stdin else str(folder.resolve()))
        feed = StagingFeed(
            opened, folder, feed_name, settings, Policy(start, empty, keep, awaits_tables=from_stdin)
        )
        rejected = 0
        if reissue:
            for changed in feed.reissue(reissue):
                say(f"{changed} is not byte for byte what it was; the manifest has its new checksum.")
        elif resync:
            feed.resync(resync, time.time())
        elif from_stdin:
            from rtdw_cli.serving.stage.spool import Spooler
            from rtdw_cli.stream.reader import ReadOptions
            from rtdw_cli.warehouse.spools import leave_word

            leave_word(warehouse, source)
            hint_if_typing()
            rejected = (
                Spooler(feed, schedule, table, ReadOptions(names(key), plain=plain), _tell).run().rejected
            )
            for missing in feed.missing if opened.catalog.seq else ():
                say(f"the input has had no table {missing} yet.")
        else:
            Runner(feed, schedule).run()
    summarize(f"Issued cycle {reissue} again." if reissue else feed.summary)
    if rejected:
        raise BadData(
            f"bad lines kept in the spool's rejects: {rejected:,}; the rest was staged.",
            f"To see them: rtdw-query -w {shlex.quote(str(source))} 'from rejects'",
        )


def _tell(reject: "Reject") -> None:
    say(f"{reject.place}: {reject.reason}; kept in rejects.")

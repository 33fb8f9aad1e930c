"""rtdw-dispatch"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rtdw_cli.commands.options import (
    DropCursorOption,
    FollowOption,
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
from rtdw_cli.errors import BadData, Failure, TryAgain, UsageError

if TYPE_CHECKING:
    from rtdw_cli.serving.dispatch.running import Outcome
    from rtdw_cli.serving.dispatch.subscriptions import Subscription
    from rtdw_cli.stream.events import Reject

app = new_app()


@app.command()
def dispatch(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="The subscriptions, in TOML.", show_default=False)
    ] = None,
    follow: FollowOption = False,
    only: Annotated[str | None, typer.Option(metavar="A,B", help="Only these subscriptions.")] = None,
    patience: Annotated[
        str,
        typer.Option(metavar="D", help="Without -f, how long to retry a target before leaving it for later."),
    ] = "10s",
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The time zone of conditions.")] = "UTC",
    stdin: Annotated[
        bool, typer.Option("--stdin", help="Dispatch a stream or NDJSON as it arrives, instead of the log.")
    ] = False,
    spool: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where stdin and its cursors are kept. Default: FILE's name.spool."),
    ] = None,
    table: StdinTableOption = "stdin",
    key: StdinKeyOption = None,
    plain: PlainOption = False,
    resync: Annotated[
        bool, typer.Option("--resync", help="Go on after a restore. Whole streams send their tables again.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Check the file, and send nothing.")] = False,
    list_: Annotated[
        bool, typer.Option("--list", help="Show how far each subscription has come, and any trouble.")
    ] = False,
    letters: Annotated[bool, typer.Option("--dead-letters", help="List the dead letters.")] = False,
    replay: Annotated[bool, typer.Option("--replay", help="Send the dead letters again.")] = False,
    discard: Annotated[bool, typer.Option("--discard", help="Throw the dead letters away.")] = False,
    drop: DropCursorOption = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Send each change to every command, webhook or file that asked for it.

    Each subscription has its own cursor, which moves only on success: changes arrive in order and at least
    once, with an idempotency key, and a slow or dead target holds up no other. A new subscription begins with
    the changes that come after its first run, unless it says from = "start". A row that comes to meet its
    condition is sent as an insert, and one that ceases to as a delete.

    \b
    A subscription:
      [reroute]
      tables = ["delays"]
      where = "city = 'Chicago' and heavy > 5"
      on = ["enter"]              # or: after = "10m", once it has persisted
      command = ["./reroute.sh"]  # or: webhook = "https://...", or: file = "delays.ndjson"

    \b
    Examples:
      rtdw-dispatch subscriptions.toml -f
      rtdw-watch -f -q delays.sql | rtdw-dispatch alerts.toml --stdin
      rtdw-trend sales_1h -f | rtdw-dispatch trends.toml --stdin
      rtdw-dispatch --list
      rtdw-dispatch subscriptions.toml --replay --only billing
    """
    if sum([check, list_, letters, replay, discard, drop is not None, follow]) > 1:
        raise UsageError(
            "give only one of -f, --check, --list, --dead-letters, --replay, --discard and --drop-cursor."
        )
    if not stdin and (spool or key or plain or table != "stdin"):
        raise UsageError("--spool, --table, --key and --plain are for --stdin.")
    is_upkeep = list_ or letters or discard or drop is not None
    if file is None and (not is_upkeep or (stdin and not spool)):
        raise UsageError("name the file of subscriptions.", "For an example: rtdw-dispatch --help")
    if str(file) == "-":
        raise UsageError("the subscriptions must be in a file.", "To dispatch stdin: FILE --stdin")
    folder = (spool or Path(str(file)).with_suffix(".spool")) if stdin else warehouse
    chosen = names(only) or ()
    if is_upkeep:
        _look_after(folder, file, chosen, list_, letters, drop)
        return

    from rtdw_cli.durations import parse_duration
    from rtdw_cli.serving.dispatch.running import Request, run_dispatch
    from rtdw_cli.serving.dispatch.spool import Spooler
    from rtdw_cli.serving.dispatch.subscriptions import read_subscriptions
    from rtdw_cli.stream.reader import ReadOptions

    assert file is not None
    seconds = parse_duration(patience, "--patience", allow_zero=True).total_seconds()
    subscriptions = read_subscriptions(file, chosen, tz)
    if check:
        summarize(f"{file} is in order, with {len(subscriptions):,} subscriptions.")
        return
    if replay:
        _replay(folder, subscriptions)
        return
    spooler = None
    if stdin:
        spooler = Spooler(folder, table, ReadOptions(names(key), plain=plain), _tell)
        spooler.prepare(warehouse)
        hint_if_typing()
    outcome = run_dispatch(folder, Request(subscriptions, follow, seconds, tz, say, spooler, resync))
    rejected = spooler.loaded.result().rejected if spooler else 0
    _conclude(outcome, rejected, " --stdin" * stdin)


def _conclude(outcome: "Outcome", rejected: int, flags: str) -> None:
    summarize(f"Delivered {outcome.delivered:,} changes.")
    if outcome.new and not flags:
        summarize(f'New, and so beginning from now: {_some(outcome.new)}. For the past: from = "start"')
    if outcome.taken:
        summarize(f"Left to another run: {_some(outcome.taken)}.")
    if outcome.broken:
        raise Failure(f"stopped until it is mended: {_some(outcome.broken)}; nothing is lost.")
    if outcome.stalled:
        raise TryAgain(f"left for the next run: {_some(outcome.stalled)}; nothing is lost.")
    if outcome.dead:
        raise BadData(
            f"changes kept in the dead letters: {outcome.dead:,}.",
            f"To see them: rtdw-dispatch FILE{flags} --dead-letters. To send them again: --replay",
        )
    if rejected:
        raise typer.Exit(BadData.status)


def _replay(folder: Path, subscriptions: "list[Subscription]") -> None:
    from rtdw_cli.serving.dispatch.upkeep import replay
    from rtdw_cli.warehouse.folder import Warehouse

    try:
        with Warehouse.open(folder) as warehouse:
            sent, left = replay(warehouse, subscriptions, say)
    finally:
        for each in subscriptions:
            each.target.close()
    summarize(f"Delivered {sent:,} changes from the dead letters.")
    if left:
        raise BadData(f"changes still in the dead letters: {left:,}.")


def _look_after(
    folder: Path, file: Path | None, chosen: tuple[str, ...], list_: bool, letters: bool, drop: str | None
) -> None:
    from rtdw_cli.serving.dispatch import upkeep
    from rtdw_cli.serving.dispatch.subscriptions import read_tables
    from rtdw_cli.warehouse.folder import Warehouse

    chosen = chosen or (tuple(read_tables(file)) if file and drop is None else ())
    with Warehouse.open(folder) as warehouse:
        if drop is not None:
            upkeep.drop(warehouse, drop)
            summarize(f"Dropped the cursor {drop}.")
        elif list_:
            _show(row for row in upkeep.standings(warehouse) if not chosen or row["name"] in chosen)
        elif letters:
            _show(upkeep.dead_letters(warehouse, chosen))
        elif chosen:
            summarize(f"Discarded {upkeep.discard(warehouse, chosen):,} changes.")
        else:
            raise UsageError("--discard needs to know whose.", "Name the file, or some: --only A,B")


def _show(rows: Iterable[dict[str, Any]]) -> None:
    if not sys.stdout.isatty():
        sys.stdout.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    elif listed := list(rows):
        from rtdw_cli.commands.tables import print_table

        cells = (["" if value is None else str(value) for value in row.values()] for row in listed)
        print_table(list(listed[0]), cells, [isinstance(value, int) for value in listed[0].values()])


def _some(listed: list[str]) -> str:
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5:,} more" if len(listed) > 5 else "")


def _tell(reject: "Reject") -> None:
    say(f"{reject.place}: {reject.reason}; kept in the spool's rejects, and not dispatched.")

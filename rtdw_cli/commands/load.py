"""rtdw-load"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.commands import file_options as reading
from rtdw_cli.commands.options import (
    PlainOption,
    TypeOption,
)
from rtdw_cli.commands.runtime import (
    DEFAULT_WAREHOUSE,
    WarehouseOption,
    hint_if_typing,
    names,
    new_app,
    progress,
    say,
    summarize,
)
from rtdw_cli.errors import BadData, UsageError
from rtdw_cli.producers import producers_of

if TYPE_CHECKING:
    from rtdw_cli.stream.events import Reject
    from rtdw_cli.stream.reader import ReadOptions

app = new_app()


@app.command()
def load(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE]...", help="NDJSON, JSON, CSV, TSV or Parquet, compressed or not. Default: stdin."
        ),
    ] = None,
    table: reading.TableOption = None,
    key: reading.KeyOption = None,
    type_: TypeOption = None,
    prefix: Annotated[
        str, typer.Option(metavar="P", help="Put this before every table's name.", show_default=False)
    ] = "",
    replace: Annotated[
        bool, typer.Option("--replace", help="Swap the input in for the table's contents.")
    ] = False,
    plain: PlainOption = False,
    replay_rejects: Annotated[
        bool, typer.Option("--replay-rejects", help="Try the lines in rejects again.")
    ] = False,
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
    """Load a stream, or files, into the real-time partition.

    A stream from rtdw-capture is stored exactly once, in whole transactions. Plain input is applied each time
    it is sent: from a pipe as it arrives, from files all or nothing. Its bad lines are kept in the table
    rejects, and the exit status is then 65.

    \b
    Examples:
      rtdw-capture postgres://db/shop -f | rtdw-load
      rtdw-load orders.ndjson.gz --key id --type 'total=decimal(12,2)'
      rtdw-load prices.csv --key sku --replace
      rtdw-load export.csv --encoding cp1252 --decimal-comma --date-format %d.%m.%Y
      rtdw-load --type total=text --replay-rejects
    """
    producers = producers_of(files or ["-"]) if replace else []  # at once, while they still run
    from rtdw_cli.stream.reader import ReadOptions
    from rtdw_cli.stream.types import parse_declarations
    from rtdw_cli.warehouse.loading.inputs import load_inputs

    options = ReadOptions(names(key), parse_declarations(type_ or []), plain)
    formats = reading.formats(format_, encoding, delimiter, skip, header, null, date_format, decimal_comma)
    if replay_rejects:
        if files or replace or prefix:
            raise UsageError("--replay-rejects reads the table rejects, not files, and takes no --prefix.")
        _replay(warehouse, table, options)
        return
    if not files or "-" in files:
        hint_if_typing()
    with progress("Loading") as report:
        outcome = load_inputs(
            warehouse, files or ["-"], table, options, formats, prefix, replace, _tell, report, producers
        )
    summarize(f"Loaded {outcome.changes:,} changes.")
    for column in outcome.unused_types:
        say(f"--type names {column!r}, but no table has such a column.", "Names must match in letter case.")
    if outcome.rejected > 1:
        raise BadData(
            f"{outcome.rejected:,} lines are kept in rejects; the rest loaded.",
            "To see them: rtdw-query 'from rejects'"
            + ("" if outcome.changes or format_ else "\nIf the input is in another format: --format csv"),
        )
    if outcome.rejected:
        raise typer.Exit(BadData.status)


def _replay(warehouse: Path, table: str | None, options: "ReadOptions") -> None:
    from rtdw_cli.warehouse.loading.replay import replay

    outcome = replay(warehouse, table, options)
    summarize(f"Loaded {outcome.loaded:,} lines from rejects.")
    if outcome.outdated:
        say(
            f"lines left out, since their keys have changed again: {outcome.outdated:,}; see history.rejects."
        )
    if outcome.left:
        raise BadData(f"lines still in rejects: {outcome.left:,}.", outcome.first_reason)


def _tell(reject: "Reject") -> None:
    mendable = reject.flag and reject.replayable
    remedy = f"To take text in that column: rtdw-load {reject.flag} --replay-rejects" if mendable else None
    say(f"{reject.place}: {reject.reason}; kept in rejects.", remedy)

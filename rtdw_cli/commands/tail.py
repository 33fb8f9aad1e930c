"""rtdw-tail"""

import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rtdw_cli.commands.options import (
    DropCursorOption,
    FollowOption,
    StreamFormatOption,
    is_text,
)
from rtdw_cli.commands.runtime import DEFAULT_WAREHOUSE, WarehouseOption, new_app, say, summarize
from rtdw_cli.errors import UsageError

app = new_app()

_ON_A_TERMINAL = 10


@app.command()
def tail(
    tables: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TABLE]...", help="Default: all but aggregates, marts and rejects."),
    ] = None,
    follow: FollowOption = False,
    from_: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="start|now|SEQ",
            help="Begin at the start, with what comes next, or with this _seq's changes.",
        ),
    ] = None,
    last: Annotated[
        int | None,
        typer.Option("--lines", "-n", metavar="N", min=0, max=2**62, help="Begin with the last N changes."),
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(
            metavar="SQL",
            help="Only rows that meet a condition. One that comes to meet it shows as an insert, "
            "and one that ceases to as a delete.",
        ),
    ] = None,
    cursor: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Go on from where the last run with this name stopped. "
            "On a pipe it records what was written, not what was received.",
        ),
    ] = None,
    resync: Annotated[
        bool, typer.Option("--resync", help="Begin with each table as it is now, in place of its past.")
    ] = False,
    cursors: Annotated[
        bool, typer.Option("--list-cursors", "--cursors", help="List the cursors, and exit.")
    ] = False,
    drop: DropCursorOption = None,
    format_: StreamFormatOption = None,
    rows_only: Annotated[
        bool, typer.Option("--rows-only", help="Leave out the open, schema and commit lines.")
    ] = False,
    tz: Annotated[
        str,
        typer.Option(
            metavar="ZONE", help="The time zone of --where, and of the times that begin text lines."
        ),
    ] = "UTC",
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Write the warehouse's changes as a stream, with whole old rows.

    Changes come in the order in which they were stored, the same before and after a sweep. A row's _tx is
    its _seq. A pipe or a file gets the log from its start; a terminal gets the last ten changes, one coloured
    line each.

    \b
    Examples:
      rtdw-tail -f orders --where 'total > 100'
      rtdw-tail orders --from 1200 | jq -c 'select(._op == "delete")'
      rtdw-tail --cursor audit >> audit.ndjson
      rtdw-tail | rtdw-load -w copy
    """
    if cursors or drop is not None:
        _manage_cursors(warehouse, drop, as_table=is_text(format_))
        return
    if from_ is not None and not re.fullmatch("start|now|[0-9]{1,18}", from_):
        raise UsageError(
            f"--from {from_!r} is not start, now or a _seq.",
            "From a time: --from start --where \"_ts >= '2027-01-31'\"",
        )
    if cursor is not None and not cursor.strip():
        raise UsageError("--cursor needs a name.")
    if resync and (from_ is not None or last is not None):
        raise UsageError("--resync begins at the present, so it takes no --from or -n.")
    if last is None and from_ is None and cursor is None and not resync and sys.stdout.isatty():
        last = _ON_A_TERMINAL

    from rtdw_cli.commands.change_lines import ChangeLines
    from rtdw_cli.serving.tail import Output, Request, run_tail, write_stream
    from rtdw_cli.warehouse.folder import Warehouse

    output: Output = ChangeLines(tz) if is_text(format_) else partial(write_stream, rows_only=rows_only)
    with Warehouse.open(warehouse) as opened:
        after = None if from_ is None else _seq_before(from_, opened.catalog.seq)
        request = Request(
            tuple(tables or ()), where, tz, after, last, cursor, follow, resync, not is_text(format_)
        )
        run_tail(opened, request, output, say)


def _seq_before(start: str, latest: int) -> int:
    if start == "now":
        return latest
    return 0 if start == "start" else max(int(start) - 1, 0)


def _manage_cursors(folder: Path, drop: str | None, as_table: bool) -> None:
    from rtdw_cli.commands.tables import print_table
    from rtdw_cli.serving.tail import drop_cursor, list_cursors
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(folder) as warehouse:
        if drop is not None:
            drop_cursor(warehouse.catalog, drop)
            summarize(f"Dropped the cursor {drop}.")
            return
        found, latest = list_cursors(warehouse.catalog), warehouse.catalog.seq
    rows = [
        {"name": each.name, "seq": each.seq, "behind": latest - (each.seq or 0), **each.state}
        for each in found
    ]
    if not as_table:
        sys.stdout.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
        return
    cells = (
        [
            row["name"],
            str(row["seq"]),
            str(row["behind"]),
            ", ".join(row["tables"]) or "all",
            row["where"] or "",
        ]
        for row in rows
    )
    print_table(["name", "seq", "behind", "tables", "where"], cells, [False, True, True, False, False])

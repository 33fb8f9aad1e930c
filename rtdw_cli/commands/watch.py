"""rtdw-watch"""

import gc
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rtdw_cli.commands.options import (
    DropCursorOption,
    PlainOption,
    StdinKeyOption,
    StreamFormatOption,
    TypeOption,
    is_text,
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
from rtdw_cli.errors import UsageError

app = new_app()


@app.command()
def watch(
    sql: Annotated[str | None, typer.Argument(metavar="[SQL]", help="A SELECT.")] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--queries",
            "-q",
            metavar="FILE",
            help="SELECTs, each after a line `-- name: X`. Reloaded when it changes.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on, with each change of a result.")
    ] = False,
    stdin: Annotated[
        bool,
        typer.Option(
            "--stdin", help="Follow the stream on stdin until it ends. Other tables are the warehouse's."
        ),
    ] = False,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The _table of SQL's result. Default: result."),
    ] = None,
    cursor: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Send only what has changed since the last run with this name."),
    ] = None,
    drop: DropCursorOption = None,
    share: Annotated[
        str | None,
        typer.Option(
            metavar="kafka://HOST/TOPIC", help="Share the queries with every other process that names this."
        ),
    ] = None,
    table: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="For rows of stdin with no _table. Default: the table that the SQL reads."
        ),
    ] = None,
    key: StdinKeyOption = None,
    type_: TypeOption = None,
    plain: PlainOption = False,
    format_: StreamFormatOption = None,
    rows_only: Annotated[
        bool, typer.Option("--rows-only", help="Leave out the open, schema, truncate and commit lines.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say how each shape of query is kept up to date.")
    ] = False,
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The time zone of the SQL.")] = "UTC",
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Run standing queries: print each one's result, then its changes.

    The output is a stream with one _table a query, and changes only between whole transactions. Filters,
    joins, aggregates and sliding windows are kept up to date from the changes alone; other SQL is recomputed,
    and a message says so. A query may read another by its name.

    \b
    Examples:
      rtdw-watch -f 'select city, sum(total) from orders group by city'
      rtdw-watch -f "select count(*) from orders where ts > now() - interval '5 minutes'"
      rtdw-watch -f -q alerts.sql --cursor pager | jq -c 'select(._op == "insert")'
      rtdw-watch -f -q alerts.sql --share kafka://broker:9092/alerts | rtdw-load -w results
      tail -f clicks.ndjson | rtdw-watch --stdin 'select page, count(*) from clicks group by page'
    """
    if drop is not None:
        _drop_cursor(warehouse, drop)
        return
    if sql is None and file is None:
        raise UsageError("there is no query.", "Give a SELECT, or a file of them: -q FILE")
    if stdin and str(file) == "-":
        raise UsageError("stdin can't hold both the queries and the rows.", "Give -q a file.")
    if not stdin and (table or key or type_ or plain):
        raise UsageError("--table, --key, --type and --plain describe the input of --stdin.")
    if cursor is not None and (stdin or not cursor.strip()):
        raise UsageError(
            "--cursor is a place in the warehouse, so it can't go with --stdin."
            if stdin
            else "--cursor needs a name."
        )
    if share is not None and (stdin or cursor is not None or not follow):
        raise UsageError("--share follows the warehouse, so it needs -f, and takes no --stdin or --cursor.")

    gc.disable()
    from rtdw_cli.incremental.watch.queries import Queries
    from rtdw_cli.incremental.watch.results import Sink
    from rtdw_cli.incremental.watch.run import Request, run_watch
    from rtdw_cli.incremental.watch.stream_sink import StreamSink
    from rtdw_cli.stream.reader import ReadOptions
    from rtdw_cli.stream.types import parse_declarations

    gc.freeze()  # or each full collection would walk the libraries, and delay a change by 40 ms
    gc.enable()
    options = ReadOptions(names(key), parse_declarations(type_ or []), plain) if stdin else None
    request = Request(Queries(sql, name, file), warehouse, follow, tz, cursor, options, table, explain)

    def new_sink() -> Sink:
        if is_text(format_):
            from rtdw_cli.commands.watch_text import TextSink

            return TextSink(tz)
        return StreamSink(rows_only, holds_steps=share is not None)

    if stdin:
        hint_if_typing()
    if share is None:
        run_watch(request, new_sink(), say)
        return
    from rtdw_cli.incremental.watch.federation import Share

    with closing(Share(share, new_sink, say)) as own:
        run_watch(replace(request, share=own), own, say)


def _drop_cursor(folder: Path, name: str) -> None:
    from rtdw_cli.incremental.watch.bookmark import Bookmark
    from rtdw_cli.warehouse.folder import Warehouse

    with Warehouse.open(folder) as warehouse:
        Bookmark(warehouse.catalog, name).drop()
    summarize(f"Dropped the cursor {name}.")

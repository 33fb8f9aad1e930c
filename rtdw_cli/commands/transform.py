"""rtdw-transform"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.commands.options import (
    StdinKeyOption,
    TypeOption,
)
from rtdw_cli.commands.runtime import DEFAULT_WAREHOUSE, WarehouseOption, hint_if_typing, names, new_app, say
from rtdw_cli.errors import BadData, UsageError
from rtdw_cli.sql.files import read_sql

if TYPE_CHECKING:
    from rtdw_cli.stream.events import Reject

app = new_app()

_SHOWN_REJECTS = 3


@app.command()
def transform(
    sql: Annotated[
        str | None, typer.Argument(metavar="[SQL]", help="A SELECT, or several with ; between them.")
    ] = None,
    rules: Annotated[
        list[Path] | None,
        typer.Option("--rules", "-q", metavar="FILE", help="A file of rules. May be repeated."),
    ] = None,
    lookup: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="A CSV, Parquet or NDJSON file to join to. May be repeated."),
    ] = None,
    mask_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The secret key of mask(). Default: $RTDW_MASK_KEY.")
    ] = None,
    table: Annotated[str | None, typer.Option(metavar="T", help="The table of rows with no _table.")] = None,
    key: StdinKeyOption = None,
    type_: TypeOption = None,
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The time zone of the SQL.")] = "UTC",
    keep_rejects: Annotated[
        bool,
        typer.Option(
            "--keep-rejects", help="Pass bad lines on to rtdw-load even if the input is bare NDJSON."
        ),
    ] = False,
    allow_stale: Annotated[
        bool,
        typer.Option("--allow-stale", help="Allow a join to a warehouse table that this stream also writes."),
    ] = False,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Filter, derive, join, mask and rename with SQL, row by row.

    Each rule is a SELECT on the table in its FROM, or on stdin for rows with no _table. Other tables pass
    through. Updates and deletes are rewritten too, so loading the output gives what the SELECT would give on
    the source's table. A row on which a rule fails is a bad line, and the exit status is then 65.

    A line "-- name: X" before a rule renames its table, and several rules can split one. A rule may join to
    files and to warehouse tables. mask(value) is a keyed hash.

    \b
    Examples:
      rtdw-transform "select id, total * 1.25 as gross from stdin where paid" < orders.ndjson
      rtdw-capture postgres://db/shop -f | rtdw-transform -q rules.sql | rtdw-load
      rtdw-transform --mask-key-file key 'select * replace (mask(email) as email) from customers'
      rtdw-transform --lookup cities=cities.csv 'from orders left join cities using (city)'
    """
    from rtdw_cli.flow.transform.pipe import Options, transform_stdin
    from rtdw_cli.stream.reader import ReadOptions
    from rtdw_cli.stream.types import parse_declarations

    texts: list[tuple[str | None, str]] = [(str(path), read_sql(path)) for path in rules or ()]
    secret = (
        mask_key_file.read_bytes().rstrip(b"\r\n") if mask_key_file else os.environb.get(b"RTDW_MASK_KEY")
    )
    reading = ReadOptions(names(key), parse_declarations(type_ or []))
    options = Options(warehouse, reading, table, _files(lookup or []), secret, tz, keep_rejects, allow_stale)
    rejected = 0

    def tell(reject: "Reject", is_passed_on: bool) -> None:
        nonlocal rejected
        rejected += 1
        if not is_passed_on:  # then this is the only record of it
            say(f"{reject.place}: {reject.reason}.", reject.line.decode(errors="backslashreplace"))
        elif rejected <= _SHOWN_REJECTS:
            say(f"{reject.place}: {reject.reason}; passed on as a reject.")

    hint_if_typing()
    for warning in transform_stdin([*texts, (None, sql or "")], options, tell):
        say(warning)
    if rejected > 1:
        raise BadData(f"{rejected:,} lines were bad; the rest were transformed.")
    if rejected:
        raise typer.Exit(BadData.status)


def _files(options: list[str]) -> dict[str, Path]:
    files = {}
    for option in options:
        name, _, file = option.partition("=")
        if not name or not file:
            raise UsageError(f"--lookup {option}: expected NAME=FILE, such as cities=cities.csv.")
        files[name] = Path(file)
    return files

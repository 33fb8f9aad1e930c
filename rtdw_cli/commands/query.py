"""rtdw-query"""

import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.commands.runtime import DEFAULT_WAREHOUSE, WarehouseOption, hint_if_typing, new_app, say
from rtdw_cli.commands.spark_options import EngineOption, PublishedOption, open_engine
from rtdw_cli.errors import UsageError

if TYPE_CHECKING:
    from rtdw_cli.incremental.navigator.preparing import Route

app = new_app()


class Format(StrEnum):
    ndjson = "ndjson"
    csv = "csv"
    table = "table"
    parquet = "parquet"


@app.command()
def query(
    sql: Annotated[
        str, typer.Argument(metavar="SQL", help="One or more statements; - reads them from stdin.")
    ],
    as_of: Annotated[
        str | None,
        typer.Option(
            metavar="SEQ|TIME|NAME", help="Read the past: at a _seq, a source's time, or a frozen snapshot."
        ),
    ] = None,
    format_: Annotated[
        Format | None, typer.Option("--format", help="Default: table on a terminal, else ndjson.")
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="In CSV, leave text that looks like a formula as it is.")
    ] = False,
    tz: Annotated[
        str, typer.Option(metavar="ZONE", help="The time zone of the SQL and its results.")
    ] = "UTC",
    explain: Annotated[
        bool,
        typer.Option("--explain", help="Also say, on stderr, whether an aggregate or the detail answers."),
    ] = False,
    detail: Annotated[
        bool, typer.Option("--detail", help="Read the detail even where an aggregate has the answer.")
    ] = False,
    engine: EngineOption = None,
    published: PublishedOption = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Run SQL on the warehouse, with all statements at one _seq.

    The SQL is DuckDB's. A table T is the present; history.T has every version, with _seq, _valid_from and
    _valid_to; static.T and realtime.T are the two partitions. Statements may create temporary tables, but
    can't change the warehouse. agg.NAME is an aggregate of rtdw-agg, with the changes since its last run; a
    query on the detail is answered from one wherever that gives the same answer.

    \b
    Examples:
      rtdw-query 'select city, sum(total) from orders group by 1'
      rtdw-query 'from history.orders where id = 7 order by _seq'
      rtdw-query --as-of 2027-01-31T23:59:59Z --format csv - < balances.sql > balances.csv
    """
    from rtdw_cli.commands.tables import print_result
    from rtdw_cli.incremental.navigator.preparing import warmed_up, with_aggregates
    from rtdw_cli.sql import output
    from rtdw_cli.sql.files import read_sql
    from rtdw_cli.warehouse.folder import Warehouse
    from rtdw_cli.warehouse.query import Prepare, run_query, shortened_histories

    format_ = format_ or (Format.table if sys.stdout.isatty() else Format.ndjson)
    if format_ == Format.parquet and sys.stdout.isatty():
        raise UsageError("Parquet is not for a terminal.", "Send it to a file: > result.parquet")
    if sql == "-":
        hint_if_typing()
        sql = read_sql(Path(sql))
    writers = {
        Format.ndjson: partial(output.write_ndjson, descriptor=1),
        Format.csv: partial(output.write_csv, descriptor=1, exact=exact),
        Format.parquet: partial(output.write_parquet, descriptor=1),
    }
    prepare: Prepare = partial(with_aggregates, navigate=not detail, tell=_tell if explain else None)
    with Warehouse.open(warehouse) as opened, open_engine(opened, engine, published) as spark:
        if spark:
            prepare = partial(spark.prepare, tell=say, explain=explain)
        elif not detail and as_of is None:
            prepare = warmed_up(prepare, opened.catalog, sql)
        for notice in shortened_histories(opened.catalog, sql):
            say(notice)
        show = writers.get(format_, print_result)
        run_query(opened, sql, show, as_of, tz, one_result=format_ == Format.parquet, prepare=prepare)


def _tell(route: "Route") -> None:
    from rtdw_cli.commands.tables import printable

    sources = ", ".join(f"agg.{name}" for name in dict.fromkeys(route.levels)) or "the detail"
    reasons = () if route.levels else route.reasons.items()
    notes = [printable(f"Not {name}: {why}.") for name, why in reasons]
    if route.only_to_explain:
        notes.append("Without --explain, tables this small are read directly, which is quicker.")
    say(f"answered from {sources}.", "\n".join(notes))

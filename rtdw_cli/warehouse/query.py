"""Running users' SQL at one `_seq`."""

import re
from collections.abc import Callable

import duckdb

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.sql import statements
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse import past
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.views import create_views, mentioned_in

_LISTED_TABLES = 30


def run_query(
    warehouse: Warehouse,
    sql: str,
    show: Callable[[duckdb.DuckDBPyRelation], None],
    as_of: str | None = None,
    tz: str = "UTC",
    one_result: bool = False,
) -> None:
    """Run the statements, and hand each result to `show`."""
    try:
        with connect(warehouse.temporary / "spill", tz=tz) as connection:
            parsed = statements.parse(connection, sql)
            if one_result and sum(map(statements.answers, parsed)) > 1:
                raise UsageError("this format holds one result, but the SQL has several.")
            with warehouse.snapshot(mentioned_in(sql)) as snapshot:
                point = (
                    None
                    if as_of is None
                    else past.resolve(warehouse.catalog, connection, as_of, snapshot.seq)
                )
                create_views(connection, snapshot, sql, point)
                for result in statements.run(connection, parsed):
                    show(result)
    except duckdb.Error as error:
        raise explain(warehouse, error, as_of is not None) from error


def explain(warehouse: Warehouse, error: duckdb.Error, in_the_past: bool = False) -> Failure:
    """DuckDB's complaint about users' SQL, as ours."""
    message, _, rest = str(error).strip().partition("\n")
    if isinstance(error, duckdb.CatalogException) and "Table with name" in message:
        labels = sorted(warehouse.catalog.labels().values())
        rest = f"The tables: {', '.join(labels[:_LISTED_TABLES]) or 'none yet'}{', …' * (len(labels) > _LISTED_TABLES)}"
        if in_the_past and re.search("realtime|static", str(error)):
            rest = "realtime.T and static.T are of the present, so --as-of can't read them."
    return Failure(message, "\n".join(line for line in rest.splitlines() if line.strip()) or None)

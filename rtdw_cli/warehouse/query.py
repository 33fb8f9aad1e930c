"""Running users' SQL at one `_seq`."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import duckdb

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.sql import statements
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.warehouse import past
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.complaints import in_users_terms
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.missing import the_tables
from rtdw_cli.warehouse.views import create_views, mentioned_in, named_in


class Request(NamedTuple):
    sql: str
    statements: list[duckdb.Statement]
    as_of: str | None
    tz: str


# Creates the views that a request reads, holds their snapshot open, and gives the statements to run on them.
Prepare = Callable[[Warehouse, Connection, Request], AbstractContextManager[list[duckdb.Statement]]]


@contextmanager
def plain_views(
    warehouse: Warehouse, connection: Connection, request: Request
) -> Iterator[list[duckdb.Statement]]:
    sql, as_of = request.sql, request.as_of
    with warehouse.snapshot(mentioned_in(sql)) as snapshot:
        point = None if as_of is None else past.resolve(warehouse.catalog, connection, as_of, snapshot.seq)
        create_views(connection, snapshot, sql, point)
        yield request.statements


def run_query(
    warehouse: Warehouse,
    sql: str,
    show: Callable[[duckdb.DuckDBPyRelation], None],
    as_of: str | None = None,
    tz: str = "UTC",
    one_result: bool = False,
    prepare: Prepare = plain_views,
) -> None:
    """Run the statements, and hand each result to `show`."""
    try:
        with connect(warehouse.temporary / "spill", tz=tz) as connection:
            connection.execute("SET parquet_metadata_cache = true")  # each file is planned three times
            parsed = statements.parse(connection, sql)
            if one_result and sum(map(statements.answers, parsed)) > 1:
                raise UsageError("this format holds one result, but the SQL has several.")
            with prepare(warehouse, connection, Request(sql, parsed, as_of, tz)) as prepared:
                for result in statements.run(connection, prepared):
                    show(result)
    except duckdb.Error as error:
        raise explain(warehouse, error, as_of is not None) from error


def shortened_histories(catalog: Catalog, sql: str) -> Iterator[str]:
    """What to tell someone whose SQL reads a history that has lost its beginning."""
    for name, label in catalog.labels().items() if named_in(sql, "history") else ():
        own = rf"(?i)history\s*\.\s*{re.escape(label.replace(chr(34), ''))}(?!\w)"
        if re.search(own, sql.replace('"', "")) and (table := catalog.table(name)) and table.horizon:
            yield f"{past.horizon_of(table)}, so versions that ended by then are missing."


def explain(warehouse: Warehouse, error: duckdb.Error, in_the_past: bool = False) -> Failure:
    """DuckDB's complaint about users' SQL, as ours."""
    message, _, rest = str(error).strip().partition("\n")
    if isinstance(error, duckdb.ConversionException):
        message = in_users_terms(message, warehouse.catalog.tables())
    if isinstance(error, duckdb.CatalogException) and "Table with name" in message:
        rest = the_tables(warehouse.catalog.labels().values())
        if in_the_past and re.search("realtime|static", str(error)):
            rest = "realtime.T and static.T are of the present, so --as-of can't read them."
    return Failure(message, "\n".join(line for line in rest.splitlines() if line.strip()) or None)

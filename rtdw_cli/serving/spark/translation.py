"""From DuckDB's SQL over the published tables to Spark's."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import traverse_scope

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.publishing.manifest import HISTORY, Column, Manifest
from rtdw_cli.serving.spark.oracle import Oracle, type_name
from rtdw_cli.serving.spark.queries import Queries, Relation, Scope
from rtdw_cli.serving.spark.values import Untranslatable, Value, spark_type
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.stream import types
from rtdw_cli.warehouse.views import RESERVED_SCHEMAS


class Translation(NamedTuple):
    sql: str
    views: dict[str, str]  # that it reads, with columns c0, c1, …, and the table that each stands for
    names: list[str]
    columns: list[Value]


def translate(connection: Connection, sql: str, known: Mapping[str, list[Column]], tz: str) -> Translation:
    """`known` is by name in lower case. The connection must have those tables, but no row of them is read."""
    try:
        tree = sqlglot.parse_one(sql, "duckdb")
        if not isinstance(tree, exp.Query):
            raise Untranslatable(tree)
        views = _resolve_tables(tree, known)
        expected = connection.sql(sql)
        schema = {view: {each.name: "unknown" for each in known[name]} for view, name in views.items()}
        tree = qualify(tree, dialect="duckdb", schema=dict(schema), validate_qualify_columns=False)
    except SqlglotError as error:
        raise Untranslatable(f"this SQL ({str(error).splitlines()[0].rstrip('.')})") from None
    tables = {
        view: Relation.of(view, [each.name for each in known[name]], list(map(_value, known[name])))
        for view, name in views.items()
    }
    result = Queries(Oracle(connection), tz).translate(tree, Scope(tables, ChainMap()))
    # A check on sqlglot's reading of the SQL, and on ours.
    if [column.type for column in result.columns] != list(map(type_name, expected.types)):
        raise Untranslatable("this query, whose columns would have other types there")
    return Translation(result.sql, views, expected.columns, list(result.columns))


def _resolve_tables(tree: exp.Expr, known: Collection[str]) -> dict[str, str]:
    """Give each published table in the tree the name of its view."""
    views: dict[str, str] = {}
    for scope in traverse_scope(tree):
        defined = {name.lower() for name in scope.cte_sources}
        for table in scope.tables:
            name = ".".join(part.name for part in table.parts).lower().removeprefix("main.")
            if name in defined and not table.db:
                continue
            if not isinstance(table.this, exp.Identifier):
                raise Untranslatable(table)
            if name not in known:
                raise UsageError(
                    f"{name} is not published, so Spark can't read it.",
                    "rtdw-sweep --publish sends loaded tables and their history, not aggregates or marts.",
                )
            view = f"rtdw_view_{len(views)}"
            views[view] = name
            table.set("alias", table.args.get("alias") or exp.TableAlias(this=table.this))
            table.set("this", exp.to_identifier(view))
            table.set("db", None)
    return views


def _value(column: Column) -> Value:
    type_ = types.TEXT if column.type == types.UNKNOWN else column.type
    is_opaque = column.delta_type == "string" and spark_type(type_) != "string"
    return Value("", type_, is_opaque)


def create_empty_views(connection: Connection, manifest: Manifest) -> None:
    """The tables with the columns that they were published with, for DuckDB to check SQL against."""
    statements = [f"CREATE OR REPLACE MACRO rtdw_seq() AS {manifest.seq}::BIGINT"]
    for label, entry in manifest.tables.items():
        places = [("main", label, entry.present), (HISTORY, label, entry.history)]
        schema, _, rest = label.partition(".")
        if schema and rest and schema.lower() not in RESERVED_SCHEMAS:
            places.append((schema, rest, entry.present))
        for schema, name, version in places:
            row = ", ".join(
                f"(SELECT NULL::{_value(each).type}) AS {identifier(each.name)}" for each in version.columns
            )
            statements.append(f"CREATE SCHEMA IF NOT EXISTS {identifier(schema)}")
            statements.append(
                f"CREATE OR REPLACE VIEW {identifier(schema)}.{identifier(name)} AS SELECT {row}"
            )
    connection.execute(";".join(statements))

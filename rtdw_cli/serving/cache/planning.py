"""From a definition to a plan, checked against the warehouse's tables without reading their rows."""

import os
import re
from binascii import b2a_base64
from contextlib import suppress

import duckdb
from sqlglot import exp

from rtdw_cli.errors import UsageError
from rtdw_cli.incremental.core.plan import Unmaintainable
from rtdw_cli.incremental.core.syntax import Node, parse
from rtdw_cli.serving.cache import parameters
from rtdw_cli.serving.cache.binding import with_nulls
from rtdw_cli.serving.cache.computing import Computation, views
from rtdw_cli.serving.cache.definition import Cached, Definition, Plan, Reads
from rtdw_cli.serving.cache.freshness import state_of
from rtdw_cli.serving.cache.ordering import with_order_in_columns
from rtdw_cli.serving.cache.reads import reads_of
from rtdw_cli.sql import statements
from rtdw_cli.sql.connection import Connection
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.folder import Warehouse

_PARAMETER = re.compile("[a-z][a-z0-9_]*")


def planned(warehouse: Warehouse, definition: Definition) -> Cached:
    texts = [definition.sql, *filter(parameters.is_select, definition.values.values())]
    reads = _all_of([reads_of(text, _tree(text)) for text in texts])
    state = state_of(warehouse.catalog, reads, definition.tz)
    with views(warehouse, "\n".join(texts), definition.tz) as (connection, _):
        [(sql, names), *others] = [_one_select(connection, text) for text in texts]
        if any(names for _, names in others):
            raise UsageError("the SELECT of --values can't have parameters.")
        tree = _tree(sql)
        types, domain = parameters.resolve(connection, definition, tree, names)
        columns = _columns(connection, sql, tree, types)
        if "is_open" in columns and any(schema == "agg" for schema, _ in reads.tables):
            reads = reads._replace(unseen=True)
        ordered = with_order_in_columns(connection, sql, tree, columns)
        if ordered.sql != sql and not _binds(connection, with_nulls(ordered.sql, types), ordered.width):
            ordered = ordered._replace(sql=sql, width=len(columns), order=None)
        plan = Plan(
            reads,
            sorted(state.tables),
            state.shapes,
            types,
            domain,
            ordered.sql,
            columns,
            ordered.width,
            ordered.order,
            False,
        )
        computation = Computation(connection, Cached(definition, plan, "", False, os.urandom(6).hex()))
        plan = plan._replace(in_one_pass=computation.can_be_one_pass())
        default = definition.default
        if default is None:
            default = b2a_base64(computation.empty_object(), newline=False).decode()
        return computation.cached._replace(plan=plan, default=default)


def _tree(sql: str) -> Node | None:
    with suppress(Unmaintainable):
        return parse(sql)
    return None


def _all_of(reads: list[Reads]) -> Reads:
    tables, *flags = zip(*reads, strict=True)
    return Reads([table for each in tables for table in each], *map(any, flags))


def _one_select(connection: Connection, sql: str) -> tuple[str, list[str]]:
    """Its text, and the names of its parameters."""
    parsed = statements.parse(connection, sql)
    if [each.type.name for each in parsed] != ["SELECT"]:
        raise UsageError(
            "an object's SQL must be one SELECT.", "A PIVOT must list its columns: ON year IN (…)."
        )
    names = sorted({name.lower() for name in parsed[0].named_parameters})
    if not all(map(_PARAMETER.fullmatch, names)):
        raise UsageError("give each parameter a name of ASCII letters and digits, as in: where city = $city")
    return parsed[0].query.strip().rstrip("; \t\r\n"), names


def _columns(connection: Connection, sql: str, tree: Node | None, types: dict[str, str]) -> list[str]:
    try:
        names = list(connection.sql(with_nulls(sql, types)).columns)
    except duckdb.BinderException as error:
        texts = [name for name, type_ in types.items() if type_ == "VARCHAR"]
        if texts and "VARCHAR" in str(error).partition("\n")[0]:
            remedy = f"If ${texts[0]} is not text, write ${texts[0]}::TYPE, or add --type {texts[0]}=TYPE."
            raise UsageError(str(error).partition("\n")[0], remedy) from None
        raise
    selected = tree.selects if isinstance(tree, exp.Query) else []
    for place, each in enumerate(selected if len(selected) == len(names) else ()):
        if isinstance(each, exp.Placeholder):
            names[place] = each.name  # and not CAST(NULL AS …)
    return names if len(set(names)) == len(names) else distinct_names(names)


def _binds(connection: Connection, sql: str, width: int) -> bool:
    with suppress(duckdb.Error):
        return len(connection.sql(sql).columns) == width
    return False

"""From a definition to an aggregate, given the tables as they are now."""

import re
from pathlib import Path

from rtdw_cli.errors import UsageError
from rtdw_cli.incremental.aggregates.definition import GROUP, Aggregate, Definition, InputTable
from rtdw_cli.incremental.aggregates.grains import parse_grains
from rtdw_cli.incremental.core.analysis import BadFirstKey, analyze
from rtdw_cli.incremental.core.plan import Plan, Unmaintainable
from rtdw_cli.sql.connection import connect
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import create_views, mentioned_in

_NAME = re.compile(r"[^\W\d]\w{0,99}")
_STAMPS = ("_weight", "_seq", "_ord", "_ts")  # the change log's own columns
_USE_A_MART = "What an aggregate can't do may go in the query that reads it, or in rtdw-mart."


def make_aggregate(snapshot: Snapshot, definition: Definition, spill: Path) -> Aggregate:
    name = definition.name
    _check_options(definition)
    mentioned = mentioned_in(definition.sql)
    tables = {key: table for key, table in snapshot.tables.items() if mentioned(key, table.label)}
    with connect(spill, tz=definition.tz) as connection:
        create_views(connection, snapshot._replace(tables=tables), definition.sql)
        connection.execute("BEGIN TRANSACTION READ ONLY")
        try:
            plan = analyze(connection, definition.sql, first_key=definition.time)
        except BadFirstKey as reason:
            raise UsageError(
                f"{name} can't have {definition.time!r} as its time, because {reason}.",
                "Give a column or an expression of type date or timestamp, as in --time ordered_at",
            ) from None
        except Unmaintainable as reason:
            raise UsageError(f"{name} can't be kept up to date, because {reason}.", _USE_A_MART) from None
    _check_plan(definition, plan)
    by_label = {table.label.lower(): table for table in tables.values()}
    inputs = {label: InputTable.of(_usable(name, plan, label, by_label.get(label))) for label in plan.tables}
    return Aggregate(definition, plan, inputs)


def _check_options(definition: Definition) -> None:
    if not _NAME.fullmatch(definition.name):
        raise UsageError(
            f"{definition.name!r} can't name an aggregate.",
            "Use up to 100 letters, digits and underscores, and no digit first.",
        )
    if (definition.time is None) != (not definition.grains):
        raise UsageError(
            f"{definition.name}: a time and grains go together.",
            "For example: --time ordered_at --grain 1h,1d",
        )
    grains = parse_grains(definition.grains)
    if len({grain.seconds for grain in grains}) < len(grains):
        raise UsageError(f"{definition.name}: two of its grains are the same length.")


def _check_plan(definition: Definition, plan: Plan) -> None:
    name = definition.name
    if not plan.is_grouped:
        raise UsageError(
            f"{name} has no GROUP BY and no aggregate function.", "To keep a filtered copy of rows: rtdw-mart"
        )
    if definition.time and not re.fullmatch(
        r"DATE|TIMESTAMP(_S|_MS|_NS| WITH TIME ZONE)?", plan.keys[0].type
    ):
        raise UsageError(
            f"{name}: its time, {definition.time}, is {plan.keys[0].type}, not a date or a timestamp.",
            "An expression will do: --time 'to_timestamp(seconds)'",
        )
    taken = {GROUP, *(("bucket", "is_open") if definition.time else ())}
    for column in plan.outputs:
        if column.name.lower() in taken:
            raise UsageError(
                f"{name} would have two columns called {column.name}.", "Give yours another name with AS."
            )
        taken.add(column.name.lower())


def _usable(name: str, plan: Plan, label: str, table: Table | None) -> Table:
    if table is None or table.owner == "rtdw-agg":
        raise UsageError(
            f"{name} reads {label}, but an aggregate reads only tables' present rows.",
            "For coarser buckets of an aggregate, give it more grains.",
        )
    if stamps := [column for column in plan.columns_of(label) if column.lower() in _STAMPS]:
        raise UsageError(
            f"{name} reads {label}.{stamps[0]}, but the change log has a column of that name.",
            "Rename it on the way in, with rtdw-transform.",
        )
    return table

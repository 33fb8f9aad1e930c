"""From a shape's SQL to the plan that keeps its results, and to the key of those results."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace
from sqlglot import exp

from rtdw_cli.incremental.core import syntax
from rtdw_cli.incremental.core.analysis import analyze
from rtdw_cli.incremental.core.plan import Field, Plan, Unmaintainable
from rtdw_cli.incremental.shapes import CONSTANTS, MEMBER, QueryShape
from rtdw_cli.incremental.watch.tables import Source
from rtdw_cli.incremental.watch.windows import Window, take_windows, with_clock_stopped
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier

_COLUMN = r'"(?:[^"]|"")*"\."(?:[^"]|"")*"'
_EQUALITY = re.compile(f"({_COLUMN}) = ({_COLUMN})")


class Planned(NamedTuple):
    plan: Plan  # its outputs are `MEMBER`, `_r0`, `_r1`…
    windows: dict[str, Window]
    key: tuple[int, ...] | None  # see `result_key`

    def horizons_of(self, table: str) -> list[set[str]]:
        """For each time that it reads the table, the conditions past which it has no use for a row."""
        whole: list[set[str]] = [set()] if table in self.plan.tables else []
        return whole + [window.horizons for window in self.windows.values() if window.table == table]


def plan_query(connection: Connection, sql: str, sources: Mapping[str, Source]) -> Planned:
    plan = analyze(connection, syntax.write(with_clock_stopped(syntax.parse(sql))))
    for source in plan.sources:
        if source.table not in sources or not sources[source.table].has_log:
            raise Unmaintainable(f"it reads {source.table}, which has no change log")
        if reserved := source.columns.keys() - sources[source.table].columns.keys():
            raise Unmaintainable(f"it reads a column named {min(reserved)}")
    return _planned(plan, "0", plan.outputs, result_key(plan, sources))


def plan_shape(connection: Connection, shape: QueryShape, first: Planned) -> Planned:
    """Given the plan of its first query. The connection must have the shape's constants, as `CONSTANTS`."""
    assert shape.select is not None
    select = with_clock_stopped(shape.select)
    for star in (item for item in select.expressions if isinstance(item, exp.Star)):
        hidden = [exp.column(name, CONSTANTS) for name in shape.columns]
        star.set("except_", [*(star.args.get("except_") or []), *hidden])
    select.append("expressions", exp.column(MEMBER, CONSTANTS))
    group = select.args.get("group") or exp.Group()
    if first.plan.is_grouped and not select.args.get("distinct"):
        shown = [*select.expressions, *filter(None, [select.args.get("having")])]
        names = {
            column.name for each in shown for column in each.find_all(exp.Column) if column.table == CONSTANTS
        }
        if group.args.get("all"):  # which takes in only what the select list has
            select.set(
                "expressions",
                [
                    *select.expressions[:-1],
                    *(exp.column(name, CONSTANTS) for name in sorted(names - {MEMBER})),
                    select.expressions[-1],
                ],
            )
        else:
            group.set(
                "expressions", [*group.expressions, *(exp.column(name, CONSTANTS) for name in sorted(names))]
            )
            select.set("group", group)
    joins = [exp.Join(this=select.args["from_"].this, kind="CROSS"), *(select.args.get("joins") or [])]
    select.set("from_", exp.From(this=exp.table_(CONSTANTS)))
    select.set("joins", joins)
    select.set("order", None)
    plan = analyze(connection, syntax.write(select))
    return _planned(plan, plan.outputs[-1].sql, plan.outputs[: len(first.plan.outputs) - 1], first.key)


def result_key(plan: Plan, sources: Mapping[str, Source]) -> tuple[int, ...] | None:
    """The places of outputs that tell the rows apart: () for a result of one row, None if none do."""
    places = {
        syntax.write(syntax.bare(syntax.parse(each.sql))): place
        for place, each in reversed(list(enumerate(plan.outputs)))
    }
    if plan.is_grouped:
        candidates = [plan.key_names]
    else:
        keys = {
            each.alias: [_column(each.alias, name) for name in sources[each.table].key]
            for each in plan.sources
        }
        candidates = [*keys.values(), [column for key in keys.values() for column in key]]
        candidates = [each for each in candidates if each and _fixes_every_row(plan, keys, set(each))]
    found = (tuple(places[name] for name in each) for each in candidates if set(each) <= places.keys())
    return next(found, None)


def _fixes_every_row(plan: Plan, keys: dict[str, list[str]], known: set[str]) -> bool:
    """Whether these columns leave one row of each table, as an order's key does of its customer."""
    types = {
        _column(each.alias, name): type_ for each in plan.sources for name, type_ in each.columns.items()
    }
    links: dict[
        str, list[tuple[str, str]]
    ] = {}  # by alias: a column, and the column of its key that equals it
    for source in plan.sources:
        joined = (
            map(syntax.write, syntax.conjuncts(syntax.parse(source.left_join_on)))
            if source.left_join_on
            else []
        )
        matches = filter(None, map(_EQUALITY.fullmatch, [*plan.conditions, *joined]))
        pairs = [pair for match in matches for pair in (match.groups(), match.groups()[::-1])]
        links[source.alias] = [
            (one, other) for one, other in pairs if other in keys[source.alias] and types[one] == types[other]
        ]
    fixed: set[str] = set()
    for _ in plan.sources:
        for source in plan.sources:
            known |= {other for one, other in links[source.alias] if one in known}
            if keys[source.alias] and known.issuperset(keys[source.alias]):
                fixed.add(source.alias)
                known |= {_column(source.alias, name) for name in source.columns}
    return len(fixed) == len(plan.sources)


def _column(alias: str, name: str) -> str:
    return f"{identifier(alias)}.{identifier(name)}"


def _planned(plan: Plan, member: str, outputs: tuple[Field, ...], key: tuple[int, ...] | None) -> Planned:
    numbered = (replace(each, name=f"_r{place}") for place, each in enumerate(outputs))
    return Planned(*take_windows(replace(plan, outputs=(Field(MEMBER, member, "INTEGER"), *numbered))), key)

"""The types and the values of parameters: as stated, or else as the SQL shows them.

In `city = $city`, the parameter has the type of `city`, and its values are those of that column.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import duckdb
from sqlglot import exp

from rtdw_cli.errors import UsageError
from rtdw_cli.incremental.core.plan import Unmaintainable
from rtdw_cli.incremental.core.syntax import Node, bare, write
from rtdw_cli.serving.cache.definition import Definition
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal

_SELECT = re.compile(r"\s*\(*\s*(select|from|with|values)\b[\s(*]", re.IGNORECASE)
_COMPARISONS = (exp.EQ, exp.NullSafeEQ, exp.NEQ, exp.NullSafeNEQ, exp.GT, exp.GTE, exp.LT, exp.LTE)


class Use(NamedTuple):
    """An expression that a parameter is compared with, and where its rows come from."""

    expression: str
    prefix: str  # any WITH clause
    source: str
    type: str
    is_equality: bool
    takes_null: bool


def is_select(values: str) -> bool:
    return bool(_SELECT.match(values))


def resolve(
    connection: Connection, definition: Definition, tree: Node | None, names: Sequence[str]
) -> tuple[dict[str, str], str | None]:
    """Each parameter's type, and a SELECT of their values if those of all are known."""
    stated = {
        tuple(each.strip() for each in listed.split(",")): text for listed, text in definition.values.items()
    }
    given = [name for group in stated for name in group]
    if unknown := {*given, *definition.types}.difference(names):
        raise UsageError(f"the SQL has no parameter ${min(unknown)}.")
    if len(set(given)) < len(given):
        raise UsageError("give --values once for each parameter.")
    selects = {group: _stated_select(group, text) for group, text in stated.items()}
    held = {
        name: str(type_)
        for group, select in selects.items()
        for name, type_ in zip(group, _types_of(connection, group, select), strict=True)
    }
    types: dict[str, str] = {}
    shown: dict[tuple[str, str], dict[str, Use]] = {}
    for name in names:
        places = (
            [each for each in tree.find_all(exp.Placeholder) if each.name.lower() == name] if tree else []
        )
        uses = sorted(
            filter(None, (_use(connection, each) for each in places)), key=lambda use: not use.is_equality
        )
        candidates = [
            definition.types.get(name),
            *map(_own_type, places),
            *(use.type for use in uses),
            held.get(name),
        ]
        types[name] = _checked(connection, next(filter(None, candidates), "VARCHAR"))
        if name not in held and uses and uses[0].is_equality:
            shown.setdefault((uses[0].prefix, uses[0].source), {})[name] = uses[0]
    selects |= {tuple(group): _shown_select(list(group.values())) for group in shown.values()}
    if sum(map(len, selects)) < len(names):
        return types, None
    sources = (
        f"(\n{select}\n) AS values{place}({', '.join(map(identifier, group))})"
        for place, (group, select) in enumerate(selects.items())
    )
    fields = ", ".join(f"CAST({identifier(name)} AS {type_})" for name, type_ in types.items())
    return types, f"SELECT DISTINCT {fields} FROM {', '.join(sources)}" if names else None


def _stated_select(group: Sequence[str], text: str) -> str:
    if is_select(text):
        return text.strip().removesuffix(";")
    if len(group) > 1 or not text:
        raise UsageError(f"--values {','.join(group)}: give a SELECT" + ", or a list." * (len(group) == 1))
    [values] = csv.reader([text], skipinitialspace=True)
    return f"SELECT unnest([{', '.join(map(literal, values))}])"


def _types_of(connection: Connection, group: Sequence[str], select: str) -> list[object]:
    types = list[object](connection.sql(f"FROM (\n{select}\n)").types)
    if len(types) != len(group):
        raise UsageError(f"--values {','.join(group)}: its SELECT must have one column for each parameter.")
    return types


def _shown_select(uses: Sequence[Use]) -> str:
    """The combinations that occur."""
    present = " AND ".join(f"({use.expression}) IS NOT NULL" for use in uses if not use.takes_null)
    listed = ", ".join(use.expression for use in uses)
    return f"{uses[0].prefix} SELECT DISTINCT {listed} FROM {uses[0].source} WHERE {present or 'true'}"


def _checked(connection: Connection, type_: str) -> str:
    try:
        return str(connection.sqltype(type_))
    except duckdb.Error:
        raise UsageError(f"{type_!r} is not a type.", "Name one such as varchar, bigint or date.") from None


def _own_type(place: Node) -> str | None:
    if isinstance(place.parent, exp.Cast):
        return write(place.parent.to)
    return "BIGINT" if isinstance(place.parent, exp.Limit | exp.Offset) else None


def _use(connection: Connection, place: Node) -> Use | None:
    while isinstance(place.parent, exp.Cast | exp.Paren):
        place = place.parent
    comparison = place.parent
    if isinstance(comparison, _COMPARISONS):
        other = comparison.expression if comparison.this is place else comparison.this
    elif isinstance(comparison, exp.Between | exp.In) and comparison.this is not place:
        other = comparison.this
    else:
        return None
    is_equality = isinstance(comparison, exp.EQ | exp.NullSafeEQ | exp.In)
    for prefix, source in _sources(comparison):
        try:
            expression = write(other)
            select = f"{prefix} SELECT {expression} FROM {source}"
            [type_] = connection.sql(select).types
            is_equality = is_equality and _is_of_rows(
                connection, f"{select} WHERE {expression} IS NULL", other
            )
        except (duckdb.Error, Unmaintainable, ValueError):
            continue
        return Use(
            expression, prefix, source, str(type_), is_equality, isinstance(comparison, exp.NullSafeEQ)
        )
    return None


def _is_of_rows(connection: Connection, filtered: str, expression: Node) -> bool:
    """Not a constant, nor an aggregate, which can't be in a WHERE."""
    try:
        connection.sql(filtered)
    except duckdb.Error:
        return False
    return bare(expression).find(exp.Column) is not None


def _sources(node: Node) -> Iterator[tuple[str, str]]:
    """Where the columns at a node may come from: each table alone, and then all of them joined."""
    select = node.find_ancestor(exp.Select)
    if select is None or not (first := select.args.get("from_")):
        return
    joins = select.args.get("joins") or []
    clause = next(filter(None, (each.args.get("with_") for each in _outwards(select))), None)
    free = [each for each in clause.expressions if not each.find(exp.Placeholder)] if clause else []
    bound = {each.alias.lower() for each in clause.expressions if each not in free} if clause else set()
    try:
        prefix = (
            write(exp.With(expressions=[each.copy() for each in free], recursive=clause.recursive))
            if clause and free
            else ""
        )
        for parts in [*([each.this] for each in [first, *joins]), [first.this, *joins]]:
            tables = {table.name.lower() for part in parts for table in part.find_all(exp.Table)}
            if not tables & bound and not any(part.find(exp.Placeholder) for part in parts):
                yield prefix, " ".join(map(write, parts))
    except Unmaintainable:
        return


def _outwards(node: Node | None) -> Iterator[Node]:
    while node:
        yield node
        node = node.parent

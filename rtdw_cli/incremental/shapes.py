"""Queries that differ only in their constants, as one query joined to a table of those constants.

`WHERE city = 'Oslo'` and `WHERE city = 'Rome'` become `WHERE city = _constants._c0`, so a batch is read once
for thousands of queries. Only one query of each shape is parsed; the rest are matched by their text.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from sqlglot import exp

from rtdw_cli.incremental.core import syntax
from rtdw_cli.incremental.core.analysis import is_volatile
from rtdw_cli.incremental.core.plan import Unmaintainable

CONSTANTS = "_constants"  # the table's name in a shape's SELECT
MEMBER = "_member"  # its first column: the query's place among the shape's names

# Comments and unusual quoting are matched only so that nothing inside them is taken for a constant.
_TOKEN = re.compile(
    r"""(
        --[^\n]* | /\*.*?\*/ | "(?:[^"]|"")*" | \b[eE]'(?:[^'\\]|\\.|'')*' | \$\w*\$.*\$\w*\$
        | '(?:[^']|'')*' | (?<![\w$.\#])\d+(?:\.\d+)?(?![\w.])
    )""",
    re.VERBOSE | re.DOTALL,
)
_MAX_DIGITS = 18
_TEXT = "VARCHAR"
_COMPARISONS = (exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.NullSafeEQ, exp.NullSafeNEQ)
_TEXT_TESTS = ("starts_with", "ends_with", "prefix", "suffix", "contains")
_ARITHMETIC = (exp.Paren, exp.Neg, exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod)


class QueryShape(NamedTuple):
    """Queries with one evaluation."""

    names: list[str]
    sql: str  # of the first
    select: exp.Expr | None  # reads its constants from the table; None if sqlglot can't parse it
    constants: pa.Table  # `MEMBER`, then each constant that differs, as text
    types: list[str]  # of those constants
    spread: list[str]  # those of an IN list, each of which gets a row so that the join can be on equality

    def constants_from(self, relation: str) -> str:
        """The SELECT of the typed constants, given a relation that holds `constants`."""
        casts = (f"CAST(_c{place} AS {type_}) AS _c{place}" for place, type_ in enumerate(self.types))
        typed = f"SELECT {', '.join([MEMBER, *casts])} FROM {relation}"
        if not self.spread:
            return typed
        each = f"unnest([{', '.join(self.spread)}]) AS _item, unnest(range({len(self.spread)})) AS _place"
        return f"SELECT *, {each} FROM ({typed})"

    @property
    def columns(self) -> list[str]:
        """Of `constants_from`."""
        return [*self.constants.column_names, *(["_item", "_place"] if self.spread else [])]


def group_by_shape(queries: Mapping[str, str]) -> list[QueryShape]:
    """The shapes of SELECTs, given by name. The caller joins each shape's `select` to its constants."""
    alike: defaultdict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
    for name, sql in queries.items():
        pieces = _TOKEN.split(sql)
        tokens = pieces[1::2]
        pieces[1::2] = [_type_of(token) or token for token in tokens]
        alike[
            tuple(" ".join(piece.split()) if place % 2 == 0 else piece for place, piece in enumerate(pieces))
        ][name] = tokens
    return [shape for members in alike.values() for shape in _shapes(members, queries)]


def parse(sql: str) -> exp.Expr | None:
    try:
        return syntax.parse(sql)
    except Unmaintainable:
        return None


def _type_of(token: str) -> str | None:
    """A type that compares as the constant does; None if the token must stay in the text."""
    if token[0] == "'":
        return _TEXT
    if not token[0].isdigit() or len(token) > _MAX_DIGITS:
        return None
    return f"DECIMAL({_MAX_DIGITS},{len(token) - token.index('.') - 1})" if "." in token else "BIGINT"


def _shapes(members: dict[str, list[str]], queries: Mapping[str, str]) -> Iterator[QueryShape]:
    """Queries of one wording still part ways over a constant that no table can supply, such as a LIMIT."""
    differing = [
        place for place, column in enumerate(zip(*members.values(), strict=True)) if len(set(column)) > 1
    ]
    sample = queries[next(iter(members))]
    movable = _movable(parse(sample), sample) if differing else {}
    moved = [place for place in differing if place in movable]
    fixed = [place for place in differing if place not in movable]
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, tokens in members.items():
        groups[tuple(tokens[place] for place in fixed)].append(name)
    for names in groups.values():
        sql = queries[names[0]]
        select = parse(sql)
        literals = _movable(select, sql) if moved and len(names) > 1 else {}
        columns = {MEMBER: pa.array(np.arange(len(names), dtype=np.int32))}
        types: list[str] = []
        test, listed = _in_list(select, literals, members[names[0]], moved)
        spread = []
        for place in sorted({*moved, *listed}) if literals else []:
            column = f"_c{len(types)}"
            columns[column] = pa.array([_value(members[name][place]) for name in names], pa.string())
            types.append(_type_of(members[names[0]][place]) or _TEXT)
            _move(literals[place], exp.column(column, CONSTANTS))
            spread += [column] if place in listed else []
        if test is not None:
            _spread(test)
        yield QueryShape(names, sql, select, pa.table(columns), types, spread)


def _in_list(
    select: exp.Expr | None, literals: dict[int, exp.Literal], tokens: list[str], moved: list[int]
) -> tuple[exp.In | None, list[int]]:
    """A condition `column IN (…)` whose constants differ and are of one type, and their places."""
    where = select.args.get("where") if select else None
    for test in syntax.conjuncts(where.this) if where else ():
        places = sorted(place for place, literal in literals.items() if literal.parent is test)
        is_list = (
            isinstance(test, exp.In)
            and isinstance(test.this, exp.Column)
            and len(places) == len(test.expressions)
        )
        if is_list and set(places) & set(moved) and len({_type_of(tokens[place]) for place in places}) == 1:
            assert isinstance(test, exp.In)
            return test, places
    return None, []


def _spread(test: exp.In) -> None:
    """A row matches only the first of equal items, so that it is counted once."""
    value, items = syntax.write(test.this), [syntax.write(each) for each in test.expressions]
    item = (
        f"{CONSTANTS}._item"
        if isinstance(test.expressions[0], exp.Column)
        else f"cast_to_type({CONSTANTS}._item, {value})"
    )
    first = f"list_position([{', '.join(items)}], {item}) = {CONSTANTS}._place + 1"
    test.replace(syntax.parse(f"({value} = {item} AND {first})"))


def _value(token: str) -> str:
    return token[1:-1].replace("''", "'") if token[0] == "'" else token


def _movable(select: exp.Expr | None, sql: str) -> dict[int, exp.Literal]:
    """The constants that mean the same when they come from a column, by their place among the tokens."""
    if not isinstance(select, exp.Select):
        return {}
    places = {match.start(): place for place, match in enumerate(_TOKEN.finditer(sql))}
    return {
        places[literal.meta["start"]]: literal
        for literal in select.find_all(exp.Literal)
        if literal.meta.get("start") in places
        and literal.parent_select is select
        and _can_move(literal, select)
    }


def _can_move(literal: exp.Literal, select: exp.Select) -> bool:
    if isinstance(literal.parent, exp.Alias) and literal.parent.parent is select:
        return True  # a label
    operand: exp.Expr = literal
    while (outer := operand.parent) is not None and (
        isinstance(outer, exp.Cast)
        or (literal.is_number and (isinstance(outer, _ARITHMETIC) or syntax.function_name(outer) == "abs"))
    ):
        operand = outer
    test = operand.parent
    if isinstance(test, (*_COMPARISONS, exp.Between, exp.In)):
        is_untyped = literal.is_string and operand is literal and not _takes_other_sides_type(literal, test)
        if is_untyped or any(map(is_volatile, test.walk())):
            return False
    elif not (
        literal.is_string
        and (isinstance(test, (exp.Like, exp.ILike)) or syntax.function_name(test) in _TEXT_TESTS)
    ):
        return False
    clause: exp.Expr = literal
    while clause.parent is not None and clause.parent is not select:
        clause = clause.parent
    # Without an alias, an item of the select list has the constant in its very name.
    return isinstance(clause, exp.Where | exp.Join | exp.Having | exp.Alias)


def _takes_other_sides_type(literal: exp.Literal, test: exp.Expr) -> bool:
    """In `n BETWEEN '1.4' AND 5.5` it does not, since the other bound has a say."""
    items = (each for each in test.iter_expressions() if each is not test.this)
    is_alone = isinstance(test, _COMPARISONS) or all(each.is_string for each in items)
    return is_alone and _other_side(literal) is not None


def _other_side(literal: exp.Literal) -> exp.Expr | None:
    """What a string is compared with, and so takes its type from."""
    test = literal.parent
    if not isinstance(test, (*_COMPARISONS, exp.Between, exp.In)):
        return None
    other: exp.Expr | None = test.expression if literal is test.this else test.this
    return other if other is not None and other.find(exp.Column) else None


def _move(literal: exp.Literal, column: exp.Expr) -> None:
    other = _other_side(literal) if literal.is_string else None
    literal.replace(
        column if other is None else exp.Anonymous(this="cast_to_type", expressions=[column, other.copy()])
    )

"""Whether an aggregate's state holds all that a query's plan needs, and the SQL that gets it from there."""

import re
from typing import NamedTuple

from sqlglot import exp

from rtdw_cli.incremental.aggregates.definition import BUCKET, Aggregate
from rtdw_cli.incremental.aggregates.grains import INSTANT
from rtdw_cli.incremental.core.delta import all_of
from rtdw_cli.incremental.core.plan import Method, Part, Plan, Source
from rtdw_cli.incremental.core.syntax import Node, bare, conjuncts, function_name, parse, rewrite, write
from rtdw_cli.incremental.navigator.moments import TIME, witnesses
from rtdw_cli.sql.quoting import identifier

# The others depend on the order of rows, or on chance.
_DETERMINED = re.compile(
    r"count(_?if)?|sum|avg|mean|min|max|median|mad|(quantile|percentile|stddev|var)(_\w+|iance)?"
)
_ZONED = re.compile(r"(?i)timestamptz|timetz|time zone|timezone|(to|extract)_timestamp|strptime|current_")


class Mismatch(Exception):
    """Why an aggregate can't serve. It reads on from the aggregate's name."""


class Match(NamedTuple):
    rows: str  # FROM and WHERE, with `_state` for a level's state
    keys: list[str]
    parts: list[str]
    witnesses: list[str]  # see `moments`
    is_one_to_one: bool  # each of the query's groups must be a single one of the aggregate's
    parts_read: set[str]  # the names of the aggregate's


def state_of(plan: Plan, match: Match, aggregate: Aggregate, stored: str) -> str:
    """The query's own state, from that of a level. `_merged` counts the level's groups in each."""
    time = f", CAST({BUCKET} AS {aggregate.time.type}) AS {TIME}" if aggregate.grains else ""
    fields = [f"{sql} AS {name}" for sql, name in zip(match.keys, plan.key_names, strict=True)]
    fields += ["CAST(coalesce(sum(_state._count), 0) AS BIGINT) AS _count", "count(*) AS _merged"]
    fields += [
        f"CAST({sql} AS {part.type}) AS {part.name}"
        for sql, part in zip(match.parts, plan.parts, strict=True)
    ]
    places = ", ".join(str(place + 1) for place in range(len(plan.keys)))
    return (
        f"(WITH _state AS NOT MATERIALIZED (SELECT *{time} FROM {stored} WHERE _count > 0)"
        f" SELECT {', '.join(fields)} FROM {match.rows} GROUP BY {places or '()'})"
    )


class Matcher:
    def __init__(self, plan: Plan, aggregate: Aggregate, tz: str) -> None:
        self._plan = plan
        self._kept = aggregate.plan
        self._witnesses: list[str] = []
        self._is_one_to_one = False
        self._parts_read: set[str] = set()
        self._aliases = _pair(plan.sources, self._kept.sources)  # the aggregate's, by the query's
        if tz != aggregate.tz and _depends_on_zone(self._kept):
            raise Mismatch(f"its SQL is in the time zone {aggregate.tz}")
        self._keys = {
            _canonical(parse(key.sql)): TIME if key.name == BUCKET else f"_state.{key.name}"
            for key in self._kept.keys  # a key that is also the time comes later, and wins
        }
        self._parts = {_canonical(parse(part.sql)): part for part in self._kept.parts}

    def match(self) -> Match:
        plan = self._plan
        theirs = {_canonical(parse(each)): each for each in self._kept.conditions}
        ours = {_canonical(node): node for node in map(self._read, plan.conditions)}
        if missing := theirs.keys() - ours.keys():
            raise Mismatch(f"it keeps only rows where {_plain(theirs[min(missing)])}")
        where = all_of(self._lift(node) for text, node in ours.items() if text not in theirs)
        joins = "".join(map(self._join, plan.sources))
        keys = [self._lift(self._read(key.sql)) for key in plan.keys]
        parts = [self._part(part) for part in plan.parts]
        witnessed = list(dict.fromkeys(self._witnesses))
        rows = f"_state{joins} WHERE {where}"
        return Match(rows, keys, parts, witnessed, self._is_one_to_one, self._parts_read)

    def _join(self, source: Source) -> str:
        """A table that the aggregate lacks is joined to its state, which stands for rows with equal keys."""
        on = self._read(source.left_join_on) if source.left_join_on else None
        if source.alias in self._aliases:
            [kept] = [each for each in self._kept.sources if each.alias == self._aliases[source.alias]]
            if _conditions(on) != _conditions(parse(kept.left_join_on) if kept.left_join_on else None):
                raise Mismatch(f"it joins {source.table} in another way")
            return ""
        table = ".".join(map(identifier, source.table.split(".", 1)))
        named = f"{table} AS {identifier('joined ' + source.alias)}"
        return f" CROSS JOIN {named}" if on is None else f" LEFT JOIN {named} ON {self._lift(on)}"

    def _part(self, part: Part) -> str:
        call = self._read(part.sql)
        if kept := self._parts.get(_canonical(call)):
            value = self._value(kept)
            if kept.method != Method.ROWS:
                return kept.combined(value)
            if not _DETERMINED.fullmatch(kept.function):
                raise Mismatch(f"{_plain(part.sql)} may depend on the order of rows")
            self._is_one_to_one = True
            return f"coalesce(min({value}), 0)" if kept.function == "count" else f"min({value})"
        argument = bare(call.expressions[0]) if len(call.expressions) == 1 else None
        if (
            argument is not None
            and part.method != Method.ROWS
            and (filtered := self._filtered(part, argument))
        ):
            return filtered
        try:
            if part.method == Method.EXTREME or (
                part.function == "count" and isinstance(argument, exp.Distinct)
            ):
                return self._lift(call)  # of keys alone, and the same however often a value comes
            if part.method == Method.WEIGHTS and argument is not None:
                value = self._lift(argument)
                if part.function == "count":
                    return part.combined(f"CASE WHEN ({value}) IS NOT NULL THEN _state._count END")
                return part.combined(f"CAST({value} AS {part.type}) * _state._count")
        except Mismatch:
            pass
        raise Mismatch(f"it has no {_plain(part.sql)}")

    def _filtered(self, part: Part, argument: Node) -> str | None:
        """sum(x) FILTER (city = 'Oslo') comes from sum(x), if city is a key."""
        if not isinstance(argument, exp.Case) or argument.this or argument.args.get("default"):
            return None
        [branch, *others] = argument.args["ifs"]
        kept = self._parts.get(
            _canonical(exp.Anonymous(this=part.function, expressions=[branch.args["true"].copy()]))
        )
        if others or kept is None or kept.method == Method.ROWS:
            return None
        return kept.combined(f"CASE WHEN {self._lift(branch.this)} THEN {self._value(kept)} END")

    def _value(self, kept: Part) -> str:
        self._parts_read.add(kept.name)
        return f"_state.{kept.name}"

    def _read(self, sql: str) -> Node:
        """The query's SQL, with the aggregate's aliases."""
        node = parse(sql)
        for column in node.find_all(exp.Column):
            alias = self._aliases.get(column.table, "joined " + column.table)
            column.set("table", exp.to_identifier(alias, quoted=True))
        return node

    def _lift(self, node: Node) -> str:
        """The same over the state."""

        def replace(each: Node) -> Node | None:
            if each.find(exp.Column) and (key := self._keys.get(_canonical(each))):
                return exp.Var(this=key)
            if isinstance(each, exp.Column) and not each.table.startswith("joined "):
                raise Mismatch(f"it is not grouped by {each.name}")
            return None

        lifted = rewrite(node, replace)
        self._witnesses += witnesses(lifted)
        return write(lifted)


def _pair(ours: tuple[Source, ...], theirs: tuple[Source, ...]) -> dict[str, str]:
    paired: dict[str, str] = {}
    for kept in theirs:
        found = next((each for each in ours if each.table == kept.table and each.alias not in paired), None)
        if found is None:
            raise Mismatch(f"it also reads {kept.table}")
        paired[found.alias] = kept.alias
    return paired


def _depends_on_zone(plan: Plan) -> bool:
    """Whether it does more with an instant than group by it, count it or take its extremes."""
    instants = [
        f"{identifier(source.alias)}.{identifier(name)}"
        for source in plan.sources
        for name, type_ in source.columns.items()
        if "TIME ZONE" in type_ or type_ == INSTANT
    ]
    texts = [*plan.conditions, *(source.left_join_on or "" for source in plan.sources)]
    texts += [*(key.sql for key in plan.keys), *(part.argument or part.sql for part in plan.parts)]
    return any(
        text not in instants and (_ZONED.search(text) or any(column in text for column in instants))
        for text in texts
    )


def _canonical(node: Node) -> str:
    """The same text for `a = b` and `(b = a)`."""
    node = bare(node)
    if isinstance(node, exp.EQ):
        return " = ".join(sorted(f"({write(bare(side))})" for side in (node.this, node.expression)))
    if function_name(node) and len(node.expressions) == 1:
        return f"{function_name(node)}({_canonical(node.expressions[0])})"
    return write(node)


def _conditions(node: Node | None) -> set[str] | None:
    return None if node is None else set(map(_canonical, conjuncts(node)))


def _plain(sql: str) -> str:
    return re.sub(r'"[^"]*"\."([^"]*)"', r"\1", sql)

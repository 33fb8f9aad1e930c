"""Sliding windows: a condition on one table and the time, such as `ts > now() - INTERVAL 5 MINUTE`.

The condition is taken out of the plan and put on the table, whose rows then come and go as the clock moves.
"""

from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace
from sqlglot import exp

from rtdw_cli.incremental.core import syntax
from rtdw_cli.incremental.core.delta import all_of
from rtdw_cli.incremental.core.plan import Plan, Unmaintainable
from rtdw_cli.sql.quoting import identifier

# Stands for now() while the SQL is analysed.
_NOW = "make_timestamptz(1000000000000000 + 0 + 0 + 0)"
_INSTANTS = ("now", "get_current_timestamp", "transaction_timestamp")
_ELSEWHERE = "it reads the time other than in a condition on one table"


@dataclass
class Window:
    alias: str
    table: str
    conditions: list[str]

    def at(self, clock: int) -> str:
        return at(all_of(self.conditions), clock)

    def present(self, rows: str, clock: int) -> str:
        return f"(FROM {rows} AS {identifier(self.alias)} WHERE {self.at(clock)})"

    def changes(self, present: str, changes: str | None, then: int, now: int) -> str:
        """The SELECT of the rows that the clock has brought or taken, and of the changes in the window."""
        alias = identifier(self.alias)
        selects = [
            f"SELECT *, {weight} AS _weight FROM {present} AS {alias}"
            f" WHERE {self.at(inside)} AND ({self.at(outside)}) IS NOT TRUE"
            for weight, inside, outside in ((-1, then, now), (1, now, then))
            if weight < 0 or len(self.horizons) < len(self.conditions)
        ]
        if changes:
            selects.append(f"FROM {changes} AS {alias} WHERE {self.at(then)}")
        return " UNION ALL BY NAME ".join(selects)

    @cached_property
    def horizons(self) -> set[str]:
        """The conditions that a row, once it has failed them, fails for good. They name no table."""
        found = set()
        for condition in map(syntax.parse, self.conditions):
            if isinstance(condition, exp.GT | exp.GTE | exp.LT | exp.LTE):
                sides = [syntax.write(condition.this), syntax.write(condition.expression)]
                value, bound = sides if isinstance(condition, exp.GT | exp.GTE) else reversed(sides)
                if _NOW not in value and _keeps_pace(syntax.parse(bound)):
                    for column in condition.find_all(exp.Column):
                        column.set("table", None)
                    found.add(syntax.write(condition))
        return found


def at(condition: str, clock: int) -> str:
    """`clock` is in microseconds since the Unix epoch."""
    return condition.replace(_NOW, f"make_timestamptz({clock})")


def with_clock_stopped(select: exp.Expr) -> exp.Expr:
    def stand_in(node: exp.Expr) -> exp.Expr | None:
        name = syntax.function_name(node)
        if isinstance(node, exp.CurrentTimestamp) or name in _INSTANTS:
            return syntax.parse(_NOW)
        if isinstance(node, exp.CurrentDate) or name == "today":
            return syntax.parse(f"CAST({_NOW} AS DATE)")
        if isinstance(node, exp.Localtimestamp) or name == "current_localtimestamp":
            return syntax.parse(f"CAST({_NOW} AS TIMESTAMP)")
        if name == "ago" and len(node.expressions) == 1:
            return syntax.parse(f"({_NOW} - CAST({syntax.write(node.expressions[0])} AS INTERVAL))")
        return None

    return syntax.rewrite(select, stand_in)


def take_windows(plan: Plan) -> tuple[Plan, dict[str, Window]]:
    """A plan without the clock, and the windows by the names under which it reads them."""
    sources = {source.alias: source for source in plan.sources}
    windows: dict[str, Window] = {}
    for condition in (each for each in plan.conditions if _NOW in each):
        aliases = {column.table for column in syntax.parse(condition).find_all(exp.Column)}
        if len(aliases) != 1 or (source := sources[aliases.pop()]).left_join_on:
            raise Unmaintainable(_ELSEWHERE)
        window = windows.setdefault(f"window {source.alias}", Window(source.alias, source.table, []))
        window.conditions.append(condition)
    for name, window in windows.items():
        sources[window.alias] = replace(sources[window.alias], table=name)
    conditions = tuple(each for each in plan.conditions if _NOW not in each)
    plan = replace(plan, sources=tuple(sources.values()), conditions=conditions)
    if _NOW in repr(plan):
        raise Unmaintainable(_ELSEWHERE)
    return plan, windows


def _keeps_pace(bound: exp.Expr) -> bool:
    """Whether it never falls as the clock rises. A month back can, as 30 March turns into 31 March."""
    bound = syntax.bare(bound)
    if isinstance(bound, exp.Add | exp.Sub):
        step = syntax.write(bound.expression).lower()
        is_steady = not any(
            word in step for word in (_NOW, '"', "mon", "quarter", "y", "week", "dec", "cen", "mil")
        )
        return is_steady and _keeps_pace(bound.this)
    if isinstance(bound, exp.Cast):
        return bound.to.is_type("date") and _keeps_pace(bound.this)
    if syntax.function_name(bound) in ("epoch", "epoch_ms", "epoch_us"):
        return _keeps_pace(bound.expressions[0])
    return syntax.write(bound) == _NOW

"""Foreign keys, made to point at their parents as the rules leave them."""

from collections.abc import Iterable
from functools import cache

from rtdw_cli.errors import UsageError
from rtdw_cli.flow.transform.plan import Plan
from rtdw_cli.flow.transform.rules import Rule
from rtdw_cli.sql.connection import Connection
from rtdw_cli.stream.events import ForeignKey
from rtdw_cli.stream.inference import UNSEEN
from rtdw_cli.stream.shape import Shape


class Parents:
    def __init__(self, connection: Connection, rules: dict[str, list[Rule]]) -> None:
        """`rules` are by their tables' names in lower case."""
        self._connection, self._rules = connection, rules
        self._target = cache(self._find_target)

    def follow(self, references: Iterable[ForeignKey]) -> tuple[ForeignKey, ...]:
        """One whose parent's columns are hidden or changed no longer holds, and is left out."""
        return tuple(
            ForeignKey(each.columns, *target)
            for each in references
            if (target := self._target(each.table, each.to))
        )

    def _find_target(self, table: str, to: tuple[str, ...]) -> tuple[str, tuple[str, ...]] | None:
        if table.lower() not in self._rules:
            return table, to
        for rule in sorted(self._rules[table.lower()], key=lambda each: each.output.lower() != table.lower()):
            names = self._new_names(rule, to)
            if names.keys() >= set(to):
                return rule.new_name or table, tuple(names[name] for name in to)
        return None

    def _new_names(self, rule: Rule, columns: tuple[str, ...]) -> dict[str, str]:
        """A child may be declared before its parent, so the rule is tried on these columns alone."""
        try:
            outputs = Plan(self._connection, rule, Shape(dict.fromkeys(columns, UNSEEN), ())).outputs
        except UsageError:  # it needs the types of the others
            return dict(zip(columns, columns, strict=True))
        return {each.copies: each.name for each in reversed(outputs) if each.copies}

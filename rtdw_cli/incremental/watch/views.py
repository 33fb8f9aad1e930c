"""The results of the queries of one shape, kept current.

A view's relations have the columns `MEMBER`, which says whose row it is, and `_r0`, `_r1`…
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.incremental.core import delta
from rtdw_cli.incremental.core.analysis import analyze
from rtdw_cli.incremental.core.plan import Unmaintainable
from rtdw_cli.incremental.shapes import CONSTANTS, MEMBER
from rtdw_cli.incremental.watch.planning import Planned, result_key
from rtdw_cli.incremental.watch.tables import Changes, Source, netted, new_name, store
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import union

_CLOCK = re.compile(
    r"\b(now|today|ago|age|current_\w+|get_current_\w+|localtime\w*|transaction_timestamp)\b", re.I
)
_UNREPEATABLE = re.compile(
    r"\b(random|uuid\w*|gen_random_uuid|sample|tablesample|read_\w+|rtdw_seq|realtime|static)\b", re.I
)
_TIES = re.compile(r"\b(limit|offset|over|distinct\s+on)\b", re.I)
_COLLATES = re.compile(r"\bcollate\b", re.I)
_RECOMPUTE_SECONDS = 1


@dataclass(frozen=True)
class Setting:
    """What a view is made in."""

    connection: Connection
    names: list[str]
    headings: list[str]  # of the result's columns
    sources: Mapping[str, Source]
    clock: int  # in microseconds


class View(ABC):
    key: tuple[int, ...] | None = None  # the places of its columns; () for one row, None for a bag
    has_groups = True
    reads_clock = False
    is_repeatable = True  # the same rows give the same result
    breaks_ties = False
    why_recomputed: str | None = None

    def __init__(self, setting: Setting) -> None:
        self.names, self.headings, self.sources = setting.names, setting.headings, setting.sources
        self.depends_on_order = self.has_groups or any(
            each.depends_on_order for each in self.sources.values()
        )
        self.connection = setting.connection.cursor()  # its own, so that views can advance side by side
        self._clock = setting.clock
        self._tables: list[str] = []
        self._netted = self._own("netted")

    @abstractmethod
    def present(self) -> str:
        """The relation of the results."""

    @abstractmethod
    def advance(self, clock: int) -> Changes | None:
        """The changes that the sources' changes and the time bring. They can be read until `settle`.

        With a key, they may have an old and a new row that are equal.
        """

    def settle(self) -> None:  # noqa: B027
        """Finish the step. This is apart so that it can wait until the changes are written."""

    def horizons_of(self, table: str) -> list[set[str]]:
        return [set()]

    def kept(self, changes: Changes) -> Changes | None:
        """The changes as other queries need them: netted, and readable until the next step."""
        count = store(self.connection, self._netted, netted(changes.relation, self.types))
        self.settle()
        return Changes(self._netted, changes.retracts) if count else None

    @cached_property
    def types(self) -> list[DuckDBPyType]:
        return self.connection.sql(f"SELECT * EXCLUDE ({MEMBER}) FROM {self.present()} LIMIT 0").types

    def drop(self) -> None:
        self.connection.execute(";".join(f"DROP TABLE IF EXISTS {name}" for name in self._tables))
        self.connection.close()

    def _own(self, purpose: str) -> str:
        self._tables.append(new_name(purpose))
        return self._tables[-1]


class Filtered(View):
    """Rows that are filtered and joined. It keeps nothing."""

    has_groups = False

    def __init__(self, setting: Setting, planned: Planned, constants: str | None) -> None:
        super().__init__(setting)
        self._planned = planned
        self._plan, self.windows, self.key = planned
        self.reads_clock = bool(self.windows)
        self._constants = constants
        self._tables += [constants] if constants else []
        self._window_changes = {name: self._own("window") for name in self.windows}

    @property
    def joins(self) -> bool:
        return sum(source.table != CONSTANTS for source in self._plan.sources) > 1

    def present(self) -> str:
        return delta.all_rows(self._plan, self._inputs({}))

    def advance(self, clock: int) -> Changes | None:
        changes = self._changes(clock)
        if not changes:
            return None
        rows = delta.changed_rows(self._plan, self._inputs(changes, self.joins))
        return (
            Changes(f"({netted(rows, self.types)})", True)
            if self._retracts(changes)
            else Changes(rows, False)
        )

    def horizons_of(self, table: str) -> list[set[str]]:
        return self._planned.horizons_of(table)

    def _changes(self, clock: int) -> dict[str, Changes]:
        """Of the plan's tables."""
        then, self._clock = self._clock, clock
        found = {name: changes for name, source in self.sources.items() if (changes := source.changes)}
        for name, window in self.windows.items():
            source, table = self.sources[window.table], self._window_changes[name]
            moved = window.changes(source.present(), source.changes and source.changes.relation, then, clock)
            if store(self.connection, table, netted(f"({moved})", source.columns.values())):
                found[name] = Changes(table, True)
        return {name: found[name] for name in self._plan.tables if name in found}

    def _retracts(self, changes: Mapping[str, Changes]) -> bool:
        changed = [source for source in self._plan.sources if source.table in changes]
        return len(changed) > 1 or any(each.left_join_on or changes[each.table].retracts for each in changed)

    def _inputs(self, changes: Mapping[str, Changes], present: bool = True) -> dict[str, delta.Input]:
        """A table's present can be costly even to spell, so it is left out where it won't be read."""
        inputs = {}
        for name in self._plan.tables:
            rows = ""
            if name == CONSTANTS and self._constants:
                rows = self._constants
            elif present and (window := self.windows.get(name)):
                rows = window.present(self.sources[window.table].present(), self._clock)
            elif present:
                rows = self.sources[name].present()
            inputs[name] = delta.Input(rows, changes[name].relation if name in changes else None)
        return inputs


class Recomputed(View):
    """Any SELECT. It is run again after each change, and compared with its last result."""

    def __init__(self, setting: Setting, sql: str, expose: Callable[[], None], reason: str) -> None:
        super().__init__(setting)
        self._expose, self.why_recomputed = expose, reason
        self.reads_clock = bool(_CLOCK.search(sql)) or any(each.reads_clock for each in self.sources.values())
        self.is_repeatable = not (self.reads_clock or _UNREPEATABLE.search(sql))
        self.breaks_ties = bool(_TIES.search(sql))
        with suppress(Unmaintainable, KeyError):
            plan = analyze(self.connection, sql, across_groups=True)
            self.key = result_key(plan, self.sources) if plan.is_grouped else None
        values = [f"#{place + 1}" for place in range(len(self.headings))]
        if _COLLATES.search(sql):  # a result's text has no collation, or 'a' and 'A' would cancel
            is_text = [str(each) == "VARCHAR" for each in self.connection.sql(sql).types]
            values = [
                f"decode(encode({each}))" if text else each
                for each, text in zip(values, is_text, strict=True)
            ]
        fields = ", ".join(f"{value} AS _r{place}" for place, value in enumerate(values))
        self._select = f"SELECT 0 AS {MEMBER}, {fields} FROM (\n{sql}\n)"
        self._result, self._earlier = self._own("result"), self._own("result")
        self._run()

    def present(self) -> str:
        return self._result

    def advance(self, clock: int) -> Changes | None:
        is_due = self.reads_clock and time.monotonic() - self._ran_at >= _RECOMPUTE_SECONDS
        if not is_due and not any(source.has_moved for source in self.sources.values()):
            return None
        self._result, self._earlier = self._earlier, self._result
        self._expose()
        self._run()
        both = union([f"SELECT *, 1 AS _weight FROM {self._result}", f"SELECT *, -1 FROM {self._earlier}"])
        return Changes(f"({netted(both, self.types)})", True)

    def _run(self) -> None:
        store(self.connection, self._result, self._select)
        self._ran_at = time.monotonic()

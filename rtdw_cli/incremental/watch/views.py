"""The results of the queries of one shape, kept current.

A view's relations have the columns `MEMBER`, which says whose row it is, and `_r0`, `_r1`…
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from duckdb import DuckDBPyRelation
from msgspec.structs import replace

from rtdw_cli.incremental.core import delta, state
from rtdw_cli.incremental.core.analysis import analyze
from rtdw_cli.incremental.core.plan import Unmaintainable
from rtdw_cli.incremental.shapes import CONSTANTS, MEMBER
from rtdw_cli.incremental.watch.planning import Planned, result_key
from rtdw_cli.incremental.watch.tables import Changes, Held, Source, netted, new_name, store
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import literal, union

_CLOCK = re.compile(
    r"\b(now|today|ago|age|current_\w+|get_current_\w+|localtime\w*|transaction_timestamp)\b", re.I
)
_UNREPEATABLE = re.compile(
    r"\b(random|uuid\w*|gen_random_uuid|sample|tablesample|read_\w+|rtdw_seq|realtime|static)\b", re.I
)
_TIES = re.compile(r"\b(limit|offset|over|distinct\s+on)\b", re.I)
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
        count = store(self.connection, self._netted, netted(changes.relation))
        self.settle()
        return Changes(self._netted, changes.retracts) if count else None

    def empty_result(self) -> DuckDBPyRelation:
        return self.connection.sql(f"SELECT * EXCLUDE ({MEMBER}) FROM {self.present()} LIMIT 0")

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
        return Changes(f"({netted(rows)})", True) if self._retracts(changes) else Changes(rows, False)

    def horizons_of(self, table: str) -> list[set[str]]:
        return self._planned.horizons_of(table)

    def _changes(self, clock: int) -> dict[str, Changes]:
        """Of the plan's tables."""
        then, self._clock = self._clock, clock
        found = {name: changes for name, source in self.sources.items() if (changes := source.changes)}
        for name, window in self.windows.items():
            source, table = self.sources[window.table], self._window_changes[name]
            moved = window.changes(source.present(), source.changes and source.changes.relation, then, clock)
            if store(self.connection, table, netted(f"({moved})")):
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


class Grouped(Filtered):
    """Aggregates. It keeps the state of each group."""

    has_groups = True

    def __init__(self, setting: Setting, planned: Planned, constants: str | None, is_total: bool) -> None:
        """A total has no GROUP BY, so it has a row even when no row is counted."""
        super().__init__(setting, planned, constants)
        plan = self._plan
        self._touched = self._own("touched")
        self._is_unsettled = False
        self._shown = replace(plan, keys=()) if is_total else plan
        self._of_nothing: dict[str, str] = {}
        first = state.from_scratch(plan, self._inputs({}))
        if is_total and constants:
            nothing = state.from_scratch(self._shown, delta.empty_inputs(plan.sources))
            [texts] = self.connection.execute(f"SELECT COLUMNS(*)::VARCHAR FROM {nothing}").fetchall()
            self._of_nothing = {
                name: f"CAST({'NULL' if text is None else literal(text)} AS {type_})"
                for (name, type_), text in zip(self._shown.state_columns.items(), texts, strict=True)
            }
            keys = ", ".join(f"{key.sql} AS {key.name}" for key in plan.keys)
            everyone = f"(SELECT DISTINCT {keys} FROM {constants} AS {CONSTANTS})"
            first = self._filled(f"{everyone} LEFT JOIN {first} USING ({', '.join(plan.key_names)})")
        self._state = Held(self.connection, f"FROM {first}")
        self._tables.append(self._state.name)

    @property
    def needs_rows(self) -> bool:
        return not self._plan.by_weights_alone

    def present(self) -> str:
        self.settle()
        return state.result(self._shown, self._state.name)

    def advance(self, clock: int) -> Changes | None:
        plan, changes = self._plan, self._changes(clock)
        if not changes:
            return None
        merged = state.merged(plan, self._inputs(changes, self.joins), self._state.name)
        if not store(self.connection, self._touched, f"FROM {merged}"):
            return None
        if self.needs_rows and (self._retracts(changes) or not plan.rolls_up):
            self._recompute_stale()
        self._is_unsettled = True
        same = state.same_keys(plan.key_names, "old", "new")
        old = f"(FROM {self._state.name} AS old SEMI JOIN {self._touched} AS new ON {same})"
        rows = union(
            f"FROM {state.result(self._shown, groups, [f'{weight} AS _weight'])}"
            for weight, groups in ((1, self._filled(self._touched)), (-1, old))
        )
        return Changes(f"({netted(rows)})" if self.key is None else rows, True)

    def settle(self) -> None:
        if self._is_unsettled:
            self._is_unsettled = False
            self._state.delete(
                f"USING {self._touched} AS new WHERE {state.same_keys(self._plan.key_names, 'held', 'new')}"
            )
            alive = "_count > 0" if self._shown.keys else "true"
            self._state.insert(f"FROM {self._filled(self._touched)} WHERE {alive}")

    def _recompute_stale(self) -> None:
        stale = f"(FROM {self._touched} WHERE _stale)"
        if not self.connection.execute(f"SELECT 1 FROM {stale} LIMIT 1").fetchall():
            return
        inputs = self._inputs({})
        if self._constants:
            members = f"SELECT {self._plan.outputs[0].sql} FROM {stale}"
            inputs[CONSTANTS] = delta.Input(f"(FROM {self._constants} WHERE {MEMBER} IN ({members}))")
        anew = state.recomputed(self._plan, inputs, stale)
        store(
            self.connection,
            self._touched,
            f"FROM {self._touched} WHERE NOT _stale UNION ALL SELECT *, false FROM {anew}",
        )

    def _filled(self, groups: str) -> str:
        """Their state, with the aggregates of no rows where a shape's total has none."""
        fields = (
            f"if(_count > 0, {name}, {self._of_nothing[name]}) AS {name}"
            if name in self._of_nothing
            else name
            for name in self._plan.state_columns
        )
        return f"(SELECT {', '.join(fields)} FROM {groups})"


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
        fields = ", ".join(f"#{place + 1} AS _r{place}" for place in range(len(self.headings)))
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
        return Changes(f"({netted(both)})", True)

    def _run(self) -> None:
        store(self.connection, self._result, self._select)
        self._ran_at = time.monotonic()

"""The view of queries with aggregates."""

from msgspec.structs import replace

from rtdw_cli.incremental.core import delta, state
from rtdw_cli.incremental.shapes import CONSTANTS, MEMBER
from rtdw_cli.incremental.watch.planning import Planned
from rtdw_cli.incremental.watch.tables import Changes, Held, netted, store
from rtdw_cli.incremental.watch.views import Filtered, Setting
from rtdw_cli.sql.quoting import literal, union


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
        self._earlier = {name: f"_old{name}" for name in plan.state_columns if name not in plan.key_names}
        self._as_it_was = ", ".join(
            [*plan.key_names, *(f"{old} AS {name}" for name, old in self._earlier.items())]
        )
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
        differences = state.differences(plan, self._inputs(changes, self.joins))
        carry = [f"old.{name} AS {earlier}" for name, earlier in self._earlier.items()]
        merged = state.merge(plan, differences, self._state.name, carry)
        if not store(self.connection, self._touched, f"FROM {merged}"):
            return None
        if self.needs_rows and (self._retracts(changes) or not plan.rolls_up):
            self._recompute_stale()
        self._is_unsettled = True
        old = f"(SELECT {self._as_it_was} FROM {self._touched})"
        rows = union(
            f"FROM {state.result(self._shown, groups, [f'{weight} AS _weight'])}"
            for weight, groups in ((1, self._filled(self._touched)), (-1, old))
        )
        return (
            Changes(f"({netted(rows, self.types)})", True)
            if self.key is None
            else Changes(rows, True, self._pairs())
        )

    def _pairs(self) -> str:
        """A touched group has its old state beside its new, so no join is needed to compare their results."""
        member, *outputs = self._plan.outputs
        shown = f"({state.is_in_result(self._shown)}) IS TRUE"
        new, old = (
            ", ".join(f"CASE WHEN {shown} THEN {each.sql} END AS {side}{n}" for n, each in enumerate(outputs))
            for side in ("_now", "_o")
        )
        touched = self._filled(self._touched, *self._earlier.values())
        nows = ", ".join(f"_now{n}" for n in range(len(outputs)))
        latest = ", ".join(f"if(_is, _now{n}, _o{n}) AS _n{n}, _o{n}" for n in range(len(outputs)))
        return f"""(
            SELECT {MEMBER}, _is::BIGINT - _was::BIGINT AS _weight, {latest} FROM (
                SELECT {member.sql} AS {MEMBER}, _is, {nows}, {shown} AS _was, {old} FROM (
                    SELECT {self._as_it_was}, _is, {nows} FROM (
                        SELECT *, {shown} AS _is, {new} FROM {touched}
                    )
                )
            ) WHERE _is OR _was
        )"""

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
            f"""
            FROM {self._touched} WHERE NOT _stale UNION ALL
            SELECT anew.*, false, {", ".join(self._earlier.values())} FROM {anew} AS anew
            JOIN {stale} AS stale ON {state.same_keys(self._plan.key_names, "anew", "stale")}
        """,
        )

    def _filled(self, groups: str, *carry: str) -> str:
        """Their state, with the aggregates of no rows where a shape's total has none."""
        fields = (
            f"if(_count > 0, {name}, {self._of_nothing[name]}) AS {name}"
            if name in self._of_nothing
            else name
            for name in self._plan.state_columns
        )
        return f"(SELECT {', '.join([*fields, *carry])} FROM {groups})"

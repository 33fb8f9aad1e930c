"""The state of a plan's groups: making it, keeping it current, and reading results from it."""

from collections.abc import Sequence

from rtdw_cli.incremental.core.delta import Inputs, all_of, joined_changes, joined_rows
from rtdw_cli.incremental.core.plan import Method, Part, Plan
from rtdw_cli.sql.quoting import identifier


def from_scratch(plan: Plan, inputs: Inputs, conditions: Sequence[str] = ()) -> str:
    """`conditions` are over the sources, and must keep or leave whole groups."""
    fields = [*_keys(plan), "count(*) AS _count", *(f"{part.sql} AS {part.name}" for part in plan.parts)]
    return f"({joined_rows(plan, inputs, fields, conditions)}{_grouped(plan)})"


def differences(plan: Plan, inputs: Inputs) -> str:
    """What the changes do to each group that they touch: its keys, and the columns that `merge` needs."""
    arguments = {
        each: f"_a{n}" for n, each in enumerate(dict.fromkeys(p.argument for p in plan.parts)) if each
    }
    rows = joined_changes(
        plan, inputs, [*_keys(plan), *(f"{sql} AS {name}" for sql, name in arguments.items())]
    )
    fields = [*plan.key_names, "CAST(sum(_weight) AS BIGINT) AS _count"]
    for part in plan.parts:
        fields += _difference(part, arguments.get(part.argument, ""))
    return f"(SELECT {', '.join(fields)} FROM {rows}{_grouped(plan)} HAVING count(*) > 0)"


def merge(plan: Plan, differences: str, old: str, carry: Sequence[str] = ()) -> str:
    """`carry` has more fields, which may read the old state as `old`."""
    count = "coalesce(old._count, 0) + new._count"
    counts = {part.argument: part.name for part in plan.parts if part.function == "count"}
    fields = [*(f"new.{name}" for name in plan.key_names), f"{count} AS _count"]
    doubts = []
    for part in plan.parts:
        was, came, went = f"old.{part.name}", f"new.{part.name}", f"new.{part.name}_gone"
        if part.method == Method.WEIGHTS:
            value = f"coalesce({was}, 0) + coalesce({came}, 0)"
            if part.function == "sum":
                counted = counts[part.argument]
                value = f"CASE WHEN coalesce(old.{counted}, 0) + new.{counted} > 0 THEN {value} END"
        elif part.method == Method.EXTREME:
            pick, reaches = ("least", "<=") if part.function == "min" else ("greatest", ">=")
            value = f"{pick}({was}, {came})"
            doubts.append(f"{went} IS NOT NULL AND {went} {reaches} {value}")
        elif part.method == Method.INSERTS:
            value = f"list_aggregate([{was}, {came}], '{part.function}')"
            doubts.append(f"{went} IS NOT NULL")
        else:
            value = "NULL"
            doubts.append("true")
        fields.append(f"CAST({value} AS {part.type}) AS {part.name}")
    stale = " OR ".join(f"({each})" for each in doubts) or "false"
    if plan.keys:
        stale = f"({stale}) AND {count} > 0"
    return (
        f"(SELECT {', '.join([*fields, f'{stale} AS _stale', *carry])} FROM {differences} AS new"
        f" LEFT JOIN {old} AS old ON {same_keys(plan.key_names, 'new', 'old')})"
    )


def recomputed(plan: Plan, inputs: Inputs, groups: str, conditions: Sequence[str] = ()) -> str:
    """The state of the groups whose keys a relation has. `conditions` may narrow the search."""
    if not plan.keys:
        return f"(FROM {from_scratch(plan, inputs)} WHERE EXISTS (FROM {groups}))"
    same = all_of(f"_groups.{key.name} IS NOT DISTINCT FROM ({key.sql})" for key in plan.keys)
    return from_scratch(plan, inputs, [*conditions, f"EXISTS (FROM {groups} AS _groups WHERE {same})"])


def rolled_up(plan: Plan, finer: str, keys: Sequence[str]) -> str:
    """Coarser groups from a state with the same parts, if `plan.rolls_up`. `keys` are over that state."""
    fields = [f"{sql} AS {name}" for sql, name in zip(keys, plan.key_names, strict=True)]
    fields.append("CAST(coalesce(sum(_count), 0) AS BIGINT) AS _count")
    fields += [f"{part.combined(part.name)} AS {part.name}" for part in plan.parts]
    return f"(SELECT {', '.join(fields)} FROM {finer}{_grouped(plan)})"


def result(plan: Plan, state: str, carry: Sequence[str] = ()) -> str:
    """The plan's outputs, then any fields in `carry`, which are over the state."""
    fields = [f"{each.sql} AS {identifier(each.name)}" for each in plan.outputs]
    return (
        f"(SELECT {'DISTINCT ' * plan.distinct}{', '.join([*fields, *carry])}"
        f" FROM {state} WHERE {is_in_result(plan)} {plan.ending})"
    )


def is_in_result(plan: Plan) -> str:
    """The condition on a group's state."""
    return all_of([*(["_count > 0"] if plan.keys else []), *filter(None, [plan.having])])


def same_keys(names: Sequence[str], one: str, other: str) -> str:
    return all_of(f"{one}.{name} IS NOT DISTINCT FROM {other}.{name}" for name in names)


def _keys(plan: Plan) -> list[str]:
    return [f"{key.sql} AS {key.name}" for key in plan.keys]


def _grouped(plan: Plan) -> str:
    return f" GROUP BY {', '.join(str(place + 1) for place in range(len(plan.keys)))}" if plan.keys else ""


def _difference(part: Part, argument: str) -> list[str]:
    if part.method == Method.ROWS:
        return []
    if part.function == "count":
        return [f"coalesce(sum(_weight) FILTER ({argument} IS NOT NULL), 0) AS {part.name}"]
    if part.method == Method.WEIGHTS:
        return [f"sum(CAST({argument} AS {part.type}) * _weight) AS {part.name}"]
    came = f"CAST({argument} AS DOUBLE) * _weight" if part.function == "sum" else argument
    gone = part.function if part.method == Method.EXTREME else "min"
    return [
        f"{part.function}({came}) FILTER (_weight > 0) AS {part.name}",
        f"{gone}({argument}) FILTER (_weight < 0) AS {part.name}_gone",
    ]

"""The joined, filtered rows of a plan, and which of them came and went."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rtdw_cli.incremental.core.plan import Plan, Source
from rtdw_cli.sql.quoting import identifier, union


class Input(NamedTuple):
    present: str  # after the changes
    changes: str | None = None  # the table's columns and a `_weight`


Inputs = Mapping[str, Input]


def empty(columns: Mapping[str, str]) -> str:
    """A relation with these names and types, and no rows."""
    fields = ", ".join(f"CAST(NULL AS {type_}) AS {identifier(name)}" for name, type_ in columns.items())
    return f"(SELECT {fields or 'NULL'} WHERE false)"


def empty_inputs(sources: Sequence[Source]) -> Inputs:
    plan = Plan(tuple(sources), (), ())
    return {table: Input(empty(plan.columns_of(table))) for table in plan.tables}


def net(plan: Plan, table: str, changes: str) -> str:
    """Optional. With it, rows that came and went are not evaluated, nor are updates of other columns."""
    return _summed(plan.columns_of(table), changes)


def compares_loosely(type_: str) -> bool:
    """Whether different values can be equal, as 1 month and 30 days are. Their texts tell them apart."""
    return "INTERVAL" in type_.upper()


def exactly(value: str, type_: str) -> str:
    """SQL that is equal only for the very same value."""
    return f"CAST({value} AS VARCHAR)" if compares_loosely(type_) else value


def from_clause(sources: Sequence[Source], inputs: Inputs) -> str:
    return _joined(sources, [inputs[source.table].present for source in sources])


def joined_rows(plan: Plan, inputs: Inputs, fields: Sequence[str], conditions: Sequence[str] = ()) -> str:
    """A SELECT, without parentheses, that a GROUP BY may follow."""
    where = all_of([*plan.conditions, *conditions])
    return f"SELECT {', '.join(fields)} FROM {from_clause(plan.sources, inputs)} WHERE {where}"


def joined_changes(plan: Plan, inputs: Inputs, fields: Sequence[str]) -> str:
    """The fields, and a `_weight`, which may be any whole number. Some rows may cancel others."""
    selects = [
        f"SELECT {', '.join([*fields, f'{weight} AS _weight'])} FROM {tables}"
        f" WHERE {all_of([*plan.conditions, *conditions])}"
        for tables, weight, conditions in _terms(plan.sources, inputs)
    ]
    return union(selects or [joined_rows(plan, inputs, [*fields, "1 AS _weight"], ["false"])])


def all_rows(plan: Plan, inputs: Inputs) -> str:
    return f"({joined_rows(plan, inputs, _outputs(plan))})"


def changed_rows(plan: Plan, inputs: Inputs) -> str:
    return joined_changes(plan, inputs, _outputs(plan))


def all_of(conditions: Iterable[str]) -> str:
    return " AND ".join(f"({each})" for each in conditions) or "true"


def _outputs(plan: Plan) -> list[str]:
    return [f"{each.sql} AS {identifier(each.name)}" for each in plan.outputs]


def _terms(sources: Sequence[Source], inputs: Inputs) -> Iterator[tuple[str, str, list[str]]]:
    """FROM clauses, with their weights and conditions, whose rows add up to the change.

    The tables change one at a time, from the left: each one's changes meet those before it as they are now,
    and those after it as they were.
    """
    for place, source in enumerate(sources):
        present, changes = inputs[source.table]
        if changes is None:
            continue
        before = [inputs[each.table].present for each in sources[:place]]
        later = sources[place + 1 :]
        after = [_past(each, inputs[each.table]) for each in later]
        weights = "".join(
            f" * coalesce({identifier(each.alias)}._weight, 1)"
            for each in later
            if inputs[each.table].changes
        )
        alias, on = identifier(source.alias), source.left_join_on
        inner = [*sources[:place], Source(source.alias, source.table, source.columns), *later]
        yield _joined(inner, [*before, changes, *after]), f"{alias}._weight{weights}", [on] if on else []
        if on:
            # A row that gains its first match, or loses its last, also loses or gains a row of NULLs.
            now = f"(SELECT count(*) FROM {present} AS {alias} WHERE {on})"
            gained = f"(SELECT coalesce(sum({alias}._weight), 0) FROM {changes} AS {alias} WHERE {on})"
            weight = f"(CAST({now} = 0 AS INTEGER) - CAST({now} = {gained} AS INTEGER))"
            unmatched = _joined(sources, [*before, empty(source.columns), *after])
            yield (
                unmatched,
                weight + weights,
                [f"EXISTS (FROM {changes} AS {alias} WHERE {on})", f"{weight} <> 0"],
            )


def _past(source: Source, now: Input) -> str:
    if now.changes is None:
        return now.present
    columns = "".join(f"{identifier(name)}, " for name in source.columns)
    rows = union(
        [f"SELECT {columns}1 AS _weight FROM {now.present}", f"SELECT {columns}-_weight FROM {now.changes}"]
    )
    # A left join must not find a match in two rows that cancel.
    return _summed(source.columns, rows) if source.left_join_on else rows


def _summed(columns: Mapping[str, str], rows: str) -> str:
    names = list(map(identifier, columns))
    texts = [exactly(identifier(name), type_) for name, type_ in columns.items() if compares_loosely(type_)]
    weight = "CAST(sum(_weight) AS BIGINT)"
    return (
        f"(SELECT {', '.join([*names, weight])} AS _weight FROM {rows}"
        f" GROUP BY {', '.join([*names, *texts]) or '()'} HAVING {weight} <> 0)"
    )


def _joined(sources: Sequence[Source], relations: Sequence[str]) -> str:
    words = [f"{relations[0]} AS {identifier(sources[0].alias)}"]
    for source, relation in zip(sources[1:], relations[1:], strict=True):
        named = f"{relation} AS {identifier(source.alias)}"
        words.append(
            f"LEFT JOIN {named} ON {source.left_join_on}" if source.left_join_on else f"CROSS JOIN {named}"
        )
    return " ".join(words)

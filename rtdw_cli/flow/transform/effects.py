"""What a rule makes of changes, so that loading them gives the rule's SELECT of the source's table."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from rtdw_cli.flow.transform.evaluation import Result, evaluate
from rtdw_cli.flow.transform.images import Changes, Image
from rtdw_cli.flow.transform.plan import Output, Plan
from rtdw_cli.stream.arrays import Indices, Mask, mask
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE

_SEND_WHOLE_ROWS = "in PostgreSQL, ALTER TABLE ... REPLICA IDENTITY FULL sends it, then rtdw-capture --resync"


@dataclass(frozen=True)
class Effect:
    """Lines to write. Those that come of one change are written in the order of their effects."""

    result: Result
    op: int | None = None  # by default, that of the change
    before: tuple[Result, ...] = ()
    unchanged: tuple[str, ...] = ()


def keyed_effects(plan: Plan, changes: Changes, is_new: Mask) -> Iterator[Effect]:
    """`is_new`: the rows that surely replace none. Any other that is filtered out must delete its key."""
    new, old = changes.new, changes.old
    is_delete = changes.ops == DELETE
    puts = _puts(plan, changes, changes.good(~is_delete))
    is_gone = ~is_delete & ~(is_new & (changes.ops == INSERT))
    is_kept = np.zeros_like(is_gone)
    for result, _ in puts:
        if len(result.multiplied):
            raise plan.rule.refusal(
                f"one row of {plan.rule.table} became several, which would all have the same key.",
                "A join must find at most one row: make its columns unique in the lookup.",
            )
        is_kept[result.rows] = True
    is_gone &= ~is_kept
    yield Effect(_keys(plan, changes, old, changes.good(is_gone & _moves(changes))), DELETE)
    yield Effect(_keys(plan, changes, new, changes.good(is_gone)), DELETE)
    for result in _old_rows(plan, changes, new, changes.good(is_delete)):
        yield Effect(result, DELETE)
    before = _old_rows(plan, changes, old, changes.good(is_kept & changes.has_old))
    for result, unchanged in puts:
        yield Effect(result, None, before, unchanged)


def bag_effects(plan: Plan, changes: Changes, may_have_key: bool) -> Iterator[Effect]:
    """`may_have_key`: nothing has said that there is none, and the loader may know of one."""
    is_update, is_delete = changes.ops == UPDATE, changes.ops == DELETE
    if not (is_update | is_delete).any():
        for result, unchanged in _puts(plan, changes, changes.good(~is_delete)):
            yield Effect(result, None, (), unchanged)
        return
    if not may_have_key and not plan.is_repeatable:
        reason = f"{plan.rule.place} uses the clock or chance, so with no key it can't find the row to change"
        changes.reject(np.flatnonzero(is_update | is_delete), reason)
    has_old = is_update & changes.has_old
    if not may_have_key:
        reason = "the table has no key, so an update needs the whole old row in _before"
        changes.reject(np.flatnonzero(is_update & ~has_old), reason)
    puts = _puts(plan, changes, changes.good(~is_delete))
    kept = np.concatenate([result.rows for result, _ in puts] or [np.empty(0, np.int64)])
    for result in _removals(plan, changes, changes.new, changes.good(is_delete), may_have_key):
        yield Effect(result, DELETE)
    if len(gone := _except(changes.good(is_update & ~has_old), kept)):
        yield Effect(_unfiltered(plan, changes, changes.new, gone), DELETE)
    olds = _removals(plan, changes, changes.old, changes.good(has_old), may_have_key)
    # An update stays one only if it is still of one row to one row.
    paired = np.intersect1d(
        _once(kept), _once(np.concatenate([old.rows for old in olds])), assume_unique=True
    )
    unpaired = _except(np.flatnonzero(has_old), paired)
    for result in olds:
        yield Effect(result.without(paired), DELETE)
    for result, unchanged in puts:
        yield Effect(result.without(unpaired), None, tuple(old.among(paired) for old in olds), unchanged)
        if len(unpaired):
            yield Effect(result.among(unpaired), INSERT, (), unchanged)


def _puts(plan: Plan, changes: Changes, rows: Indices) -> list[tuple[Result, tuple[str, ...]]]:
    """The new rows that pass, each group with the output columns that keep their values."""
    puts = []
    for unsent, group in changes.by_unchanged(rows):
        unchanged = [each for each in plan.outputs if each.reads & unsent]
        needs = {"its filter": plan.filter_reads & unsent}
        needs |= {f'"{each.name}"': each.reads & unsent for each in unchanged if each.reads - unsent}
        if part := next((part for part, missing in needs.items() if missing), None):
            reason = (
                f'{plan.rule.place} needs "{min(needs[part])}" for {part}, but it was not sent (_unchanged)'
            )
            changes.reject(group, f"{reason}; {_SEND_WHOLE_ROWS}")
            continue
        outputs = [each for each in plan.outputs if each not in unchanged]
        puts.append(
            (_surely(plan, changes, changes.new, group, outputs), tuple(each.name for each in unchanged))
        )
    return puts


def _old_rows(plan: Plan, changes: Changes, image: Image, rows: Indices) -> tuple[Result, ...]:
    """Each whole if it was sent whole and passes; or else its key, which is all that a keyed table needs."""
    if not len(rows):
        return ()
    entire = evaluate(plan, image, rows[image.has_more_than(changes.key)[rows]], plan.outputs)
    entire = entire.without(entire.multiplied)
    return entire, _keys(plan, changes, image, _except(rows, entire.rows))


def _removals(plan: Plan, changes: Changes, image: Image, rows: Indices, may_have_key: bool) -> list[Result]:
    """Old rows, with no known key. One that lacks what the rule reads may be just a key, and passes."""
    partial = rows[:0]
    if may_have_key and len(rows):
        doubtful = [name for name in plan.reads if not image.has(name)[rows].all()]
        if doubtful:
            sent = map(json.loads, changes.lines.take(rows).to_pylist())
            partial = rows[[not (line.get("_before") or line).keys() >= set(doubtful) for line in sent]]
    whole = _surely(plan, changes, image, _except(rows, partial), plan.outputs)
    return [whole, _unfiltered(plan, changes, image, partial)]


def _unfiltered(plan: Plan, changes: Changes, image: Image, rows: Indices) -> Result:
    """Every column that might be part of the key."""
    sent = {name for name in image.cells if len(rows) and image.has(name)[rows].any()}
    outputs = [each for each in plan.outputs if each.reads <= sent and not each.uses_joins]
    return _surely(plan, changes, image, rows, outputs, filtered=False)


def _keys(plan: Plan, changes: Changes, image: Image, rows: Indices) -> Result:
    return _surely(plan, changes, image, rows, plan.key, filtered=False)


def _surely(
    plan: Plan, changes: Changes, image: Image, rows: Indices, outputs: list[Output], filtered: bool = True
) -> Result:
    """A result that the change can't do without, so a failure makes it a bad line."""
    result = evaluate(plan, image, rows, outputs, filtered)
    changes.bad = result.failed | changes.bad
    return result


def _moves(changes: Changes) -> Mask:
    """Where the key may have changed."""
    moves = np.zeros_like(changes.has_old)
    if changes.has_old.any():
        for name in changes.key:
            if name in changes.new.cells and name in changes.old.cells:
                moves |= mask(pc.not_equal(changes.new.cells[name].text, changes.old.cells[name].text))
    return moves & changes.has_old


def _once(rows: Indices) -> Indices:
    if not len(rows):
        return rows
    return np.flatnonzero(np.bincount(rows) == 1)


def _except(rows: Indices, others: Indices) -> Indices:
    return rows[~np.isin(rows, others, kind="table")]

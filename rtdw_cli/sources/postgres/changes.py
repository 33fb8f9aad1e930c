"""One table's inserts, updates and deletes in a block of the log, as rows of the stream."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.sources.holding import within_copied
from rtdw_cli.sources.postgres import pgoutput
from rtdw_cli.sources.postgres.columns import spell
from rtdw_cli.sources.postgres.copying import Texts
from rtdw_cli.sources.postgres.generated import Generator, Unreadable
from rtdw_cli.sources.postgres.pgoutput import Messages, Tuples
from rtdw_cli.sources.postgres.tables import Copied, Table
from rtdw_cli.stream.arrays import INSTANT, Indices, Mask, mask, spread
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE, Rows
from rtdw_cli.stream.shape import escape

_FIRST_TUPLE = 5  # past a change's kind and its table's oid


@dataclass(frozen=True)
class Changes:
    """Some of a block's messages, with each one's transaction."""

    messages: Messages
    lines: Indices
    xids: Indices
    times: Indices

    def pick(self, places: Indices | Mask) -> "Changes":
        return replace(self, lines=self.lines[places], xids=self.xids[places], times=self.times[places])


class TableDecoder:
    def __init__(self, table: Table, generator: Generator) -> None:
        self.table = table
        self.layout = [pgoutput.Layout(each.name, each.type_oid, each.modifier) for each in table.logged]
        self._generator = generator
        self._shape = table.shape
        self._formulas = {column.name: column.formula for column in table.selected if column.formula}
        needed = {column.name for column in table.selected}.union(
            *(f.inputs for f in self._formulas.values())
        )
        self._new = {each.name: index for index, each in enumerate(self.layout) if each.name in needed}
        self._old = self._new if table.logs_old_rows else {name: self._new[name] for name in table.key}

    def decode(self, changes: Changes) -> list[Rows]:
        is_delete = changes.messages.kinds[changes.lines] == pgoutput.DELETE
        if not is_delete.any():
            return self._writes(changes)
        deletes = self._deletes(changes.pick(is_delete))
        return deletes if is_delete.all() else [*self._writes(changes.pick(~is_delete)), *deletes]

    def _deletes(self, changes: Changes) -> list[Rows]:
        old, _ = self._old_rows(changes, changes.messages.starts[changes.lines] + _FIRST_TUPLE)
        rows = self._rows(changes, np.full(len(changes.lines), DELETE), old)
        if self.table.copied:
            rows = rows.where(self._generator.are_copied(self.table.copied, old, len(rows)))
        return [rows] if len(rows) else []

    def _writes(self, changes: Changes) -> list[Rows]:
        block, count = changes.messages.block, len(changes.lines)
        is_update = changes.messages.kinds[changes.lines] == pgoutput.UPDATE
        tags = changes.messages.starts[changes.lines] + _FIRST_TUPLE
        has_old = block.bytes[tags] != ord("N")
        if self.table.logs_old_rows and (has_old != is_update).any():
            raise Unreadable
        old: Texts = {}
        if len(places := np.flatnonzero(has_old)):
            old, tags[places] = self._old_rows(changes, tags[places])
            old = {name: spread(text, places, count) for name, text in old.items()}
        tuples = Tuples(block, tags, len(self.layout))
        new = tuples.texts(self._new)
        missing: dict[str, Mask] = {}
        for name, unchanged in tuples.unchanged(self._new).items():
            if name in old:
                new[name] = pc.if_else(unchanged, old[name], new[name])
                unchanged &= mask(new[name].is_null())
            if unchanged.any():
                missing[name] = unchanged
        self._generate(changes, new, missing)
        rows = self._rows(changes, np.where(is_update, UPDATE, INSERT), new)
        if before := old and spell(self.table, old):
            struct = pa.StructArray.from_arrays(list(before.values()), list(before), mask=pa.array(~has_old))
            rows = replace(rows, before=struct)
        listed = {
            escape(name): where for name, where in missing.items() if escape(name) in self._shape.columns
        }
        if listed:
            rows = replace(rows, unchanged=_names_by_row(listed))
        return self._within(self.table.copied, rows, new, old) if self.table.copied else [rows]

    def _within(self, copied: Copied, rows: Rows, new: Texts, old: Texts) -> list[Rows]:
        inside = self._generator.are_copied(copied, new, len(rows))
        was_inside = inside.copy()
        if rows.before is not None:
            places = np.flatnonzero(mask(rows.before.is_valid()))
            keys = {name: old[name].take(places) for name in self.table.key}
            was_inside[places] = self._generator.are_copied(copied, keys, len(places))
        if rows.unchanged is not None and (inside & ~was_inside & mask(rows.unchanged.is_valid())).any():
            raise Unreadable  # it keeps a value that was never sent
        return within_copied(rows, inside, was_inside)

    def _old_rows(self, changes: Changes, tags: Indices) -> tuple[Texts, Indices]:
        """Whole rows or keys, and where each ends."""
        block = changes.messages.block
        # A partition's change has the tag of its root's identity, whatever its own.
        if (
            self.table.logs_old_rows
            and not self.table.is_partitioned
            and (block.bytes[tags] != ord("O")).any()
        ):
            raise Unreadable
        tuples = Tuples(block, tags, len(self.layout))
        old = tuples.texts(self._old)
        if self.table.logs_old_rows:
            old |= {name: self._generator.compute(f, old, len(tags)) for name, f in self._formulas.items()}
        return old, tuples.ends

    def _generate(self, changes: Changes, new: Texts, missing: dict[str, Mask]) -> None:
        """Add the generated columns. One is unchanged where all that it reads is."""
        count = len(changes.lines)
        for name, formula in self._formulas.items():
            gaps = sum(
                (missing[each] for each in formula.inputs if each in missing), np.zeros(count, np.int64)
            )
            known = np.flatnonzero(gaps == 0)
            inputs = {each: new[each].take(known) for each in formula.inputs}
            new[name] = spread(self._generator.compute(formula, inputs, len(known)), known, count)
            if len(partly := np.flatnonzero((gaps > 0) & (gaps < len(formula.inputs)))):
                keys = {each: new[each].take(partly) for each in self.table.key}
                found = self._generator.look_up(
                    self.table, name, formula, keys, pa.array(changes.xids[partly])
                )
                new[name] = pc.coalesce(new[name], spread(found, partly, count))
            if formula.inputs and (unchanged := gaps == len(formula.inputs)).any():
                missing[name] = unchanged

    def _rows(self, changes: Changes, ops: Indices, texts: Texts) -> Rows:
        if any(texts[name].null_count for name in self.table.key):  # it was not the key at the time
            raise Unreadable
        values = pa.table(spell(self.table, texts))
        times = pa.array(changes.times).view(INSTANT)
        return Rows(self.table.name, self._shape, values, ops, changes.lines, pa.array(changes.xids), times)


def _names_by_row(columns: dict[str, Mask]) -> pa.ListArray:
    """For each row, the names whose mask is true there; null if there are none."""
    grid = np.column_stack(list(columns.values()))
    counts = grid.sum(axis=1)
    offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    names = pa.array(list(columns), pa.string()).take(np.nonzero(grid)[1])
    return pa.ListArray.from_arrays(offsets, names, mask=pa.array(counts == 0))

"""A table of the stream that has rules: its columns, their types, and the schema lines of its outputs."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.errors import BadData, UsageError
from rtdw_cli.flow.transform.effects import Effect, bag_effects, keyed_effects
from rtdw_cli.flow.transform.images import Changes, cells_at, is_plain_inserts
from rtdw_cli.flow.transform.plan import Plan
from rtdw_cli.flow.transform.references import Parents
from rtdw_cli.flow.transform.rules import STDIN, Rule
from rtdw_cli.flow.transform.spelling import Speller
from rtdw_cli.sql.connection import Connection
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Mask, arrow_type, mask
from rtdw_cli.stream.cells import Scan, scan_exactly
from rtdw_cli.stream.events import ForeignKey, Schema
from rtdw_cli.stream.inference import UNSEEN, fit
from rtdw_cli.stream.reader import ReadOptions
from rtdw_cli.stream.scanner import Scanner
from rtdw_cli.stream.shape import MAX_COLUMNS, RESERVED, Column, Shape
from rtdw_cli.stream.table_reader import TableReader

_DECLARE_IT = "If the name is right, and rows may lack it: --type {}=TYPE"


@dataclass(frozen=True)
class Transformed:
    changes: Changes
    effects: list[tuple[Speller, Effect]]


class RuledTable:
    def __init__(
        self, connection: Connection, name: str | None, rules: list[Rule], options: ReadOptions
    ) -> None:
        """`name` is None for rows that have no `_table`."""
        label = name or STDIN
        self.name, self.rules, self._label = name, rules, label
        self.has_rows = False
        self.scanner = self._wide_scanner = Scanner()
        self._only_inserts = True
        self._connection = connection
        self._forced = {column.removeprefix(f"{label}."): type_ for column, type_ in options.types.items()}
        self._reader = TableReader(label, Shape({}, options.key or ()), self._forced)
        self._knows_key = options.key is not None
        self._plans: list[Plan] = []
        self._planned_for: Shape | None = None
        self._announced: list[Schema] | None = None  # None until the input has had a schema line

    @property
    def output_names(self) -> list[str | None]:
        return [rule.new_name or self.name for rule in self.rules]

    @property
    def clear_columns(self) -> set[str]:
        """Those that every rule passes on as they are."""
        return set.intersection(
            *({each.copies for each in plan.outputs if each.copies} for plan in self.plans())
        )

    def declare(self, line: Schema, complete: bool) -> None:
        self._reader.declare(line, complete)
        self._knows_key |= line.key is not None or complete
        self._announced = []

    def forget_plans(self) -> None:
        self._planned_for = None

    def plans(self) -> list[Plan]:
        self._add_columns(list(self._reader.shape.key))
        while (shape := self._reader.shape) != self._planned_for:
            self._plans = [Plan(self._connection, rule, shape) for rule in self.rules]
            forced = {name.lower(): name for name in self._forced}
            self._add_columns(
                [forced[n.lower()] for p in self._plans for n in p.unseen if n.lower() in forced]
            )
            self._planned_for = shape
        for plan in self._plans:
            for name in plan.unseen:
                if shape.complete or (self.has_rows and self._likely_meant(plan, name)):
                    raise self._no_such_column(plan, name)
        return self._plans

    def news(self, parents: Parents) -> list[Schema]:
        """The outputs' schema lines, if they are due."""
        if self._announced is None:
            return []
        schemas = [self._schema(plan, parents) for plan in self.plans()]
        news = [schema for schema in schemas if schema not in self._announced]
        self._announced = schemas
        return news

    def transform(self, lines: pa.StringArray, scan: Scan, scanner: Scanner, is_new: Mask) -> Transformed:
        self.has_rows = True
        self._only_inserts &= is_plain_inserts(scan)
        needs = self._needs() if scanner.only is not None else None
        if scanner.only is not None and (needs is None or not needs <= scanner.only):
            scan = self._wide_scanner.scan(lines)
        self._note_columns(scan)
        if scanner.only is not None and self._needs() != needs:
            self._note_columns(scan := self._wide_scanner.scan(lines))
        read, columns = self._read_columns(), self._reader.shape.columns
        doubtful = {
            name
            for name in self._reader.needs_spelling(scan)
            if name in read or (columns[name].declared and not types.is_number(columns[name].type))
        }
        changes = Changes(lines, scan_exactly(lines) if doubtful else scan, self._reader.shape.key)
        self._give_types(changes, read)
        if (needs := self._needs()) != self.scanner.only:
            self.scanner = self._wide_scanner if needs is None else Scanner(needs)
        if spelled := {name for name in doubtful if not self._reader.takes_doubles(name)}:
            self.scanner.keep_spelling(spelled)
        return Transformed(changes, list(self._effects(changes, is_new)))

    def refuse_unseen_columns(self) -> None:
        """A column that no row had was read as null, and was most likely misspelled."""
        for plan in self._plans if self.has_rows else ():
            for name in plan.unseen:
                raise self._no_such_column(plan, name)

    def _effects(self, changes: Changes, is_new: Mask) -> Iterator[tuple[Speller, Effect]]:
        shape = self._reader.shape
        for plan in self.plans():
            declared = frozenset(self._declared(plan) if self._announced is not None else ())
            speller = Speller(
                plan.rule.new_name or self.name, declared, len(shape.columns) if plan.extends else None
            )
            effects = (
                keyed_effects(plan, changes, is_new)
                if plan.key
                else bag_effects(plan, changes, not self._knows_key)
            )
            yield from ((speller, effect) for effect in effects if len(effect.result.rows))

    def _needs(self) -> frozenset[str] | None:
        """The columns to parse, or None for all."""
        plans = self.plans()
        if any(plan.needs is None or (plan.extends and not self._only_inserts) for plan in plans):
            return None
        return frozenset().union(*(plan.needs or () for plan in plans))

    def _note_columns(self, scan: Scan) -> None:
        """Give each new column a type, which is enough to see what the rules read."""
        self._add_columns([name for name in (*scan.columns, *scan.before) if name not in RESERVED])
        columns = dict(self._reader.shape.columns)
        if len(columns) > MAX_COLUMNS:
            raise BadData(f"{self._label} has more than the {MAX_COLUMNS:,} columns that a table can have.")
        for name, cells in (*scan.columns.items(), *scan.before.items()):
            if columns.get(name) == UNSEEN:
                telling = mask(cells.values.is_valid()).astype(np.int8)
                if cells.values.type == pa.float64():  # a fraction saves reading the block again for it
                    telling += mask(pc.not_equal(cells.values, pc.trunc(cells.values)))
                columns[name], _ = fit(UNSEEN, cells_at(cells, telling.argmax(0, keepdims=True)))
        self._reader.shape = self._reader.shape._replace(columns=columns)

    def _read_columns(self) -> list[str]:
        read = frozenset().union(*(plan.reads for plan in self.plans()))
        return [name for name in self._reader.shape.columns if name in read]

    def _give_types(self, changes: Changes, names: list[str]) -> None:
        columns = dict(self._reader.shape.columns)
        for name in names:
            sides = [side for side in (changes.new, changes.old) if name in side.cells]
            for side in sides:
                columns[name], side.typed[name] = fit(columns[name], side.cells[name])
                if side.typed[name].null_count > side.cells[name].values.null_count:
                    changes.reject(
                        np.flatnonzero(side.has(name) & mask(side.typed[name].is_null())),
                        f"{json.dumps(name, ensure_ascii=False)} is {columns[name].type}, but not in this"
                        f" row; to read it as text: rtdw-transform --type {name}=text",
                    )
            for side in sides:  # an old row may have widened it
                side.typed[name] = side.typed[name].cast(arrow_type(columns[name].type))
        self._reader.shape = self._reader.shape._replace(columns=columns)

    def _add_columns(self, names: list[str]) -> None:
        shape = self._reader.shape
        if new := [name for name in names if name not in shape.columns]:
            added = {name: Column(self._forced[name]) if name in self._forced else UNSEEN for name in new}
            self._reader.shape = shape._replace(columns=shape.columns | added)

    def _declared(self, plan: Plan) -> dict[str, str]:
        """The output's types, as far as they follow from declared ones; the others may yet widen."""
        columns = self._reader.shape.columns
        return {
            each.name: columns[each.copies].type if each.copies else each.type
            for each in plan.outputs
            if all(columns.get(name, UNSEEN).declared for name in each.reads)
        }

    def _schema(self, plan: Plan, parents: Parents) -> Schema:
        copies = {each.copies: each.name for each in reversed(plan.outputs)}
        references = parents.follow(
            ForeignKey(tuple(copies[name] for name in each.columns), each.table, each.to)
            for each in self._reader.shape.references
            if copies.keys() >= set(each.columns)
        )
        key = tuple(each.name for each in plan.key) if self._knows_key else None
        return Schema(plan.rule.new_name or self.name, key, self._declared(plan), references or None)

    def _likely_meant(self, plan: Plan, name: str) -> str | None:
        """A column that differs from the name as a slip would, and not as line1 does from line2."""
        in_clear = {each.copies for each in plan.outputs}
        for output in plan.outputs:  # as in REPLACE (mask(email) AS mail), which hides nothing
            if output.name == name and name not in output.reads and output.reads & in_clear:
                return min(output.reads & in_clear)
        words = set(re.findall(r"\w+", plan.rule.sql.lower()))
        others = [
            each
            for each in map(str.lower, self._reader.shape.columns)
            if each not in words and re.sub(r"\d", "", each) != re.sub(r"\d", "", name.lower())
        ]
        return next(iter(difflib.get_close_matches(name.lower(), others, 1, cutoff=0.8)), None)

    def _no_such_column(self, plan: Plan, name: str) -> UsageError:
        meant = self._likely_meant(plan, name)
        hint = f"Did you mean {meant}?" if meant else f"Its columns: {', '.join(self._reader.shape.columns)}"
        if self._reader.shape.complete:
            return plan.rule.refusal(f"{self._label} has no column {name}.", hint)
        return plan.rule.refusal(
            f"no row of {self._label} has had a column {name}.", f"{hint}\n{_DECLARE_IT.format(name)}"
        )

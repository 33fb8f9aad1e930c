"""The filter: one block is parsed while the last is transformed and the one before is written."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from rtdw_cli.errors import BadData, UsageError
from rtdw_cli.flow.transform.attendance import Attendance, is_from_tail
from rtdw_cli.flow.transform.blocks import Block, Run
from rtdw_cli.flow.transform.lookups import Lookups
from rtdw_cli.flow.transform.masking import define_mask
from rtdw_cli.flow.transform.references import Parents
from rtdw_cli.flow.transform.rejects import censored
from rtdw_cli.flow.transform.rules import STDIN, Rule, parse_rules
from rtdw_cli.flow.transform.table import RuledTable
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.stream import blocks
from rtdw_cli.stream.ahead import Ahead
from rtdw_cli.stream.events import Hold, Open, Reject, Resume, Schema, Truncate, marked
from rtdw_cli.stream.reader import ReadOptions
from rtdw_cli.stream.routing import ControlLine
from rtdw_cli.stream.scanner import Scanner
from rtdw_cli.stream.writer import Writer
from rtdw_cli.temporary import private_folder

_WAITING_BLOCKS = 2


@dataclass(frozen=True)
class Options:
    warehouse: Path
    reading: ReadOptions = field(default_factory=ReadOptions)
    table: str | None = None  # of rows that name none
    lookups: dict[str, Path] = field(default_factory=dict)
    mask_key: bytes | None = None
    tz: str = "UTC"
    keep_rejects: bool = False
    allow_stale: bool = False


# Hears of each bad line, and whether it is also passed on for the loader to keep.
OnReject = Callable[[Reject, bool], None]


def transform_stdin(texts: list[tuple[str | None, str]], options: Options, on_reject: OnReject) -> list[str]:
    """Returns warnings."""
    with private_folder() as spill, connect(spill, tz=options.tz) as connection:
        connection.execute("SET threads = 1")  # a block is too small to share
        rules = parse_rules(connection, texts)
        define_mask(connection, rules, options.mask_key)
        with Lookups(connection, rules, options.lookups, options.warehouse) as lookups:
            lookups.refresh()
            transformer = Transformer(connection, rules, lookups, options, on_reject)
            _pump(transformer)
            return transformer.finish()


def _pump(transformer: "Transformer") -> None:
    writer, written = Writer(), deque[Future[None]]()
    source = blocks.Input(blocks.STDIN, parses=lambda table: transformer.scanner_for(table) is not None)
    scanned = Ahead(source.blocks(), lambda data: Block.scan(data, transformer.scanner_for))
    output = ThreadPoolExecutor(1)
    try:
        for block in scanned:
            transformer.take(block)
            written.append(output.submit(lambda done: writer.write(done.render()), block))
            while len(written) > (0 if scanned.is_dry else _WAITING_BLOCKS):
                written.popleft().result()
    except Exception:
        output.shutdown()  # what came before is good, and must not end in mid-line
        raise
    for each in written:
        each.result()


class Transformer:
    def __init__(
        self,
        connection: Connection,
        rules: list[Rule],
        lookups: Lookups,
        options: Options,
        on_reject: OnReject,
    ) -> None:
        self._connection, self._lookups, self._options, self._on_reject = (
            connection,
            lookups,
            options,
            on_reject,
        )
        self._rules: dict[str, list[Rule]] = {}
        for rule in rules:
            self._rules.setdefault(rule.table.lower(), []).append(rule)
        self._outputs = {rule.output.lower(): rule for rule in rules}
        self._parents = Parents(connection, self._rules)
        self._attendance = Attendance(rules, options.reading.types)
        settings = (
            [(rule.sql, rule.output) for rule in rules],
            options.reading.types,
            options.tz,
            options.mask_key,
        )
        self._mark = hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
        self._may_hide = any(rule.may_hide for rule in rules)
        self._scanners: defaultdict[str | None, Scanner] = defaultdict(Scanner)
        self._tables: dict[str | None, RuledTable] = {}
        self._passed: set[str | None] = set()
        self._open: Open | None = None
        self._is_stream = options.keep_rejects  # as opposed to bare NDJSON, whose reader expects only rows
        self._last_declared: tuple[str | None, int] | None = None
        self._snapshots: dict[str | None, int] = {}  # the tables in one, with the commits before it
        self._commits = 0
        self._first_line = 1

    def scanner_for(self, name: str | None) -> Scanner | None:
        if not self._label(name):
            return None
        table = self._tables.get(name or self._options.table)
        return table.scanner if table else self._scanners[name]

    def take(self, block: Block) -> None:
        routed = block.routed
        if (block.runs or routed.controls) and self._lookups.refresh():
            for table in self._tables.values():
                table.forget_plans()
        self._is_stream |= bool(routed.controls) or any(routed.rows)
        declared = (line.table for line in routed.controls.values() if isinstance(line, Schema))
        for name in {*routed.rows, *declared}:
            self._attendance.came(self._label(name))
        steps: list[tuple[int, Run | ControlLine]] = [(int(run.places[0]), run) for run in block.runs]
        for place, step in sorted([*steps, *routed.controls.items()], key=lambda each: each[0]):
            if isinstance(step, Run):
                self._take_rows(block, step)
            else:
                self._take_control(block, place, step)
        for name, places in routed.rows.items():
            if self._label(name):
                continue
            self._let_pass(name)
            if name and self._attendance.is_wary:
                self._attendance.rows_pass(name, routed.pick(places))
            if name is None and self._may_hide:  # they may be of a table that has something to hide
                routed.bad.update(dict.fromkeys(places.tolist(), "it names no _table, so no rule applies"))
            else:
                block.passing.append(places)
        self._attendance.committed(commit.source for commit in routed.commits)
        block.passing.append(routed.commit_lines)
        for place, reason in sorted(routed.bad.items()):
            self._reject(block, place, reason, None)
        self._commits += len(routed.commits)
        self._first_line += len(routed.lines)

    def finish(self) -> list[str]:
        for table in self._tables.values():
            table.refuse_unseen_columns()
        return self._attendance.warnings()

    def _take_rows(self, block: Block, run: Run) -> None:
        table = self._table(run.table)
        commits = self._commits + np.searchsorted(block.routed.commit_lines, run.places)
        transformed = table.transform(
            run.lines, run.scan, run.scanner, commits == self._snapshots.get(run.table, -1)
        )
        if self._open and is_from_tail(self._open):  # each of its rows has every column
            table.refuse_unseen_columns()
        block.controls += [(int(run.places[0]), line) for line in table.news(self._parents)]
        block.transformed.append((run.places, transformed))
        for row, reason in sorted(transformed.changes.bad.items()):
            self._reject(block, int(run.places[row]), reason, table)

    def _take_control(self, block: Block, place: int, line: ControlLine) -> None:
        if isinstance(line, Open):
            self._open = line
            self._snapshots.clear()
            self._attendance.opened(line)
        elif isinstance(line, Hold | Resume):
            if isinstance(line, Resume):
                self._attendance.resumed()
            if not self._attendance.is_in_doubt:
                block.controls.append((place, marked(line, self._mark)))
            return
        elif isinstance(line, Reject) and (self._label(line.table) or not line.table):
            table = self._table(line.table) if line.table else None
            block.controls.append((place, censored(line, self._clear_columns(table))))
            return
        elif isinstance(line, Schema | Truncate) and self._label(line.table):
            block.controls += [(place, each) for each in self._rewrite(block, place, line)]
            return
        elif isinstance(line, Schema | Reject):
            self._let_pass(line.table)
        if isinstance(line, Schema) and line.references:
            references = self._parents.follow(line.references)
            if references != line.references:
                block.controls.append((place, msgspec.structs.replace(line, references=references)))
                return
        block.passing.append(np.array([place]))

    def _rewrite(self, block: Block, place: int, line: Schema | Truncate) -> list[Schema] | list[Truncate]:
        table, is_database = self._table(line.table), self._open is not None and not self._open.files
        if isinstance(line, Truncate):
            if is_database and self._last_declared == (line.table, self._first_line + place - 1):
                self._snapshots[line.table] = self._commits + int(
                    np.searchsorted(block.routed.commit_lines, place)
                )
            return [msgspec.structs.replace(line, table=name) for name in table.output_names]
        try:
            table.declare(line, complete=is_database)
        except BadData as error:
            raise BadData(f"stdin:{self._first_line + place}: {error}", error.remedy) from None
        self._last_declared = (line.table, self._first_line + place)
        return table.news(self._parents)

    def _reject(self, block: Block, place: int, reason: str, table: RuledTable | None) -> None:
        if self._open and place == block.routed.cut_line:
            block.ends_early = True
            return
        name = table.output_names[0] if table else None
        reject = Reject(f"stdin:{self._first_line + place}", reason, block.line(place), name)
        reject = censored(reject, self._clear_columns(table))
        if self._is_stream:
            block.controls.append((place, reject))
        self._on_reject(reject, self._is_stream)

    def _clear_columns(self, table: RuledTable | None) -> set[str] | None:
        """The columns that a bad line may show; None for all. One of no known table might be of any."""
        if table:
            return table.clear_columns if any(rule.may_hide for rule in table.rules) else None
        return set() if self._may_hide else None

    def _label(self, name: str | None) -> str | None:
        """What the rules call a table, if it has any."""
        labels = [name] if name else [self._options.table or STDIN, STDIN]
        return next((label.lower() for label in labels if label.lower() in self._rules), None)

    def _table(self, name: str | None) -> RuledTable:
        rules, name = self._rules[self._label(name) or ""], name or self._options.table
        if name not in self._tables:
            self._tables[name] = RuledTable(self._connection, name, rules, self._options.reading)
            for output in self._tables[name].output_names:
                self._check_freshness(output)
        return self._tables[name]

    def _let_pass(self, name: str | None) -> None:
        if name in self._passed:
            return
        if name is None and not self._tables:
            table = next(iter(self._rules.values()))[0].table
            raise UsageError(
                "these rows name no _table, so no rule would apply to them.",
                f"Write FROM stdin, or name their table: --table {table}",
            )
        if rule := self._outputs.get((name or "").lower()):
            raise rule.refusal(
                f"the stream has a table {name} of its own.", "Give this rule's table another name."
            )
        self._check_freshness(name)
        self._passed.add(name)
        if name:
            self._attendance.passes(name)

    def _check_freshness(self, name: str | None) -> None:
        if (rule := self._lookups.from_warehouse.get((name or "").lower())) and not self._options.allow_stale:
            raise rule.refusal(
                f"{name} is in this same stream, so the join would miss its rows that are not loaded yet.",
                "Join them after loading, in rtdw-query or rtdw-mart. If a miss does no harm: --allow-stale",
            )

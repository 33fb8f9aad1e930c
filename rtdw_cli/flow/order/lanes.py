"""One input: its groups in their own order, and how far its clock has come."""

import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

import numpy as np

from rtdw_cli.errors import BadData
from rtdw_cli.flow.order.groups import MEMORY_BYTES, Block, Cutter, Group, Stage, seconds
from rtdw_cli.flow.order.references import References
from rtdw_cli.flow.order.runs import Backlog, Run, ordinary_commits
from rtdw_cli.stream.blocks import STDIN, Input
from rtdw_cli.stream.events import Commit, Hold, Open, Resume, Schema, Truncate
from rtdw_cli.stream.routing import ControlLine


class Lane:
    def __init__(self, path: str, references: References, bell: int) -> None:
        """A byte is written to `bell` whenever there is something to pull."""
        self.path = "stdin" if path == STDIN else path
        self.groups = Backlog()
        self.opens: dict[str, Open] = {}
        self.watermark = -math.inf  # nothing older is still to be read
        self.heard_at = time.time()
        self.has_ended = self.is_pipe = False
        self._references = references
        self._unfinished = Group()
        self._clock_offsets: dict[str, float] = {}
        self._blocks: queue.Queue[Block | Exception | None] = queue.Queue(2)
        threading.Thread(target=self._read, args=(path, bell), daemon=True).start()

    @property
    def name(self) -> str:
        return ", ".join(self.opens) or self.path

    @property
    def is_full(self) -> bool:
        """Then it is not read, so its capture waits, and the source keeps the rest."""
        return self.groups.size > MEMORY_BYTES and self.groups.has_several

    @property
    def head(self) -> Group:
        """The group that is next, whole or not."""
        return self.groups.first if self.groups else self._unfinished

    @property
    def follows(self) -> bool:
        return self.is_pipe and any(line.follows for line in self.opens.values())

    @property
    def is_cut(self) -> bool:
        pieces = self._unfinished.pieces if self.has_ended else []
        return any(piece.block.data[piece.start : piece.stop].strip() for piece in pieces)

    def pull(self, on_open: Callable[["Lane", Open, bytes], None]) -> bool:
        """Take in one block, if one has come and there is room."""
        if self.is_full or self._blocks.empty():
            return False
        block = self._blocks.get()
        if isinstance(block, Exception):
            raise block
        if block is None:
            self.has_ended = True
        else:
            self._take(block, on_open)
        return True

    def _read(self, path: str, bell: int) -> None:
        def hand_over(item: Block | Exception | None) -> None:
            self._blocks.put(item)
            with suppress(BlockingIOError):
                os.write(bell, b".")

        try:
            # Here, since opening a named pipe waits for its writer.
            source = Input(path, parses=lambda table: False)
            self.is_pipe = not source.is_file
            for data in source.blocks():
                hand_over(Block(data))
            hand_over(None)
        except Exception as error:
            hand_over(error)

    def _take(self, block: Block, on_open: Callable[["Lane", Open, bytes], None]) -> None:
        routed, cutter = block.routed, Cutter(block)
        odd, stated = ordinary_commits(routed)
        # By its line, each commit that is in no run, and the commits of the run that follows it.
        ends: dict[int, Commit | Open | Hold] = {}
        runs: dict[int, range] = {}
        for number, next_odd in pairwise([*odd.tolist(), len(routed.commits)]):
            place = routed.commit_lines.item(number)
            ends[place], runs[place] = routed.commits[number], range(number + 1, next_odd)
        ends |= {place: line for place, line in routed.controls.items() if isinstance(line, Open | Hold)}
        controls, start = deque(sorted(routed.controls.items())), 0
        for stop in [*sorted(ends), len(routed.lines)]:
            end, piece, start = ends.get(stop), cutter.piece(start, stop), stop + 1
            if not self.opens and (
                isinstance(end, Commit | Hold) or block.data[piece.start : piece.stop].strip()
            ):
                raise BadData(
                    f"{self.path}: this is not a source's stream, which begins with an open line.",
                    "Give each input as <(rtdw-capture SOURCE); a plain file is such a SOURCE.",
                )
            self._unfinished.add(piece)
            while controls and controls[0][0] < stop:
                self._note(controls.popleft()[1])
            if isinstance(end, Commit):
                self._commit(end, cutter.line(stop))
                if run := runs[stop]:
                    edges = routed.commit_lines[run.start - 1 : run.stop] + 1
                    offset, start = self._clock_offsets[end.source], edges.item(-1)
                    times = np.maximum.accumulate(stated[run.start : run.stop] - offset).clip(self.watermark)
                    self._run(Run(cutter, routed.commits, run.start, edges, times, offset, self.heard_at))
            elif isinstance(end, Hold):
                self._hold(end)
            elif end:
                self._unfinished = Group(resumes=end.resumes)  # an open line abandons them
                if end.source in self.opens and self.groups:
                    self.groups.append(Group(end, cutter.line(stop), time=self.watermark))
                else:
                    on_open(self, end, cutter.line(stop))
                    self._clock_offsets.setdefault(end.source, self._references.clock_offset(end.source))
                self.opens[end.source] = end

    def _note(self, control: ControlLine) -> None:
        if isinstance(control, Schema):
            self._references.declare(control)
            if not any(each.files for each in self.opens.values()):  # a file may add columns later
                self._references.check_columns(control)
        if isinstance(control, Schema | Truncate) and control.table:
            self._unfinished.tables.add(control.table)
        if isinstance(control, Resume):
            self._unfinished.tables.update(self._references.declare_held(control.source))

    def _hold(self, hold: Hold) -> None:
        if hold.source not in self.opens:
            raise BadData(f"{self.path}: a hold of {hold.source} follows no open line of that source.")
        self._unfinished.offered = Stage(hold, len(self._unfinished.pieces))
        self._references.note_writer(self.opens[hold.source], self._unfinished.tables)

    def _commit(self, commit: Commit, line: bytes) -> None:
        source, group, self._unfinished = commit.source, self._unfinished, Group()
        if source not in self.opens:
            raise BadData(f"{self.path}: a commit of {source} follows no open line of that source.")
        if commit.gauges and "clock_offset" in commit.gauges:
            self._clock_offsets[source] = commit.gauges["clock_offset"]
        group.end, group.line, group.clock_offset = commit, line, self._clock_offsets[source]
        group.arrived = self.heard_at = time.time()
        try:
            stated = seconds(commit.ts)
        except ValueError:
            raise BadData(f"{self.path}: a commit's _ts, {commit.ts!r}, is not an ISO 8601 time.") from None
        if stated is not None:
            self.watermark = max(self.watermark, stated - group.clock_offset)
        elif group.pieces:
            self.watermark = max(self.watermark, group.first_row_time() or group.arrived)
        group.time = self.watermark
        self._references.note_writer(self.opens[source], group.tables)
        self.groups.append(group)

    def _run(self, run: Run) -> None:
        self.watermark = run.times.item(-1)
        self._references.note_writer(self.opens[run.source], run.tables)
        self.groups.append(run)

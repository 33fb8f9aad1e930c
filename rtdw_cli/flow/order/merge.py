"""The merge: of the groups at the head of each input, the oldest that is free to go."""

import math
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from rtdw_cli.amounts import short_time
from rtdw_cli.errors import TryAgain, UsageError
from rtdw_cli.flow.order.bulk import Bulk
from rtdw_cli.flow.order.groups import Group
from rtdw_cli.flow.order.lanes import Lane
from rtdw_cli.flow.order.outlet import Outlet
from rtdw_cli.flow.order.parents import RETRY_SECONDS, Stored
from rtdw_cli.flow.order.references import Link, Orphans, References
from rtdw_cli.stream.events import Commit, Open

Warn = Callable[[str, str | None], None]

_SINGLE_STEPS = 32  # between tries in bulk, so that those which fail cost little
_TICK_SECONDS = 0.05
_REPEAT_SECONDS = 60
_DOUBT_SECONDS = 10  # a follower has no end at which to say that a reference matched nothing


@dataclass(frozen=True)
class Options:
    """Times are in seconds."""

    warehouse: Path
    prefix: str
    references: list[Link]
    tolerance: float
    delay: float
    max_wait: float
    warn_after: float


def merge(paths: list[str], options: Options, warn: Warn) -> None:
    with closing(Stored(options.warehouse, options.prefix)) as stored:
        Merger(paths, options, stored, warn).run()


class Merger:
    def __init__(self, paths: list[str], options: Options, stored: Stored, warn: Warn) -> None:
        self._options, self._stored, self._warn = options, stored, warn
        self._references = References(options.references, stored)
        self._bell, rope = os.pipe()
        os.set_blocking(self._bell, False)
        os.set_blocking(rope, False)
        self._lanes = [Lane(path, self._references, rope) for path in paths]
        self._outlet = Outlet(stored)
        self._bulk = Bulk(self._lanes, self._references, self._outlet, options.tolerance)
        self._orphaned: dict[Lane, Orphans] = {}
        self._stalled: list[Lane] = []
        self._warned_at: dict[str, float] = {}
        self._busy_at = self._now = time.time()
        self._doubts_at = self._now + _DOUBT_SECONDS

    def run(self) -> None:
        while not all(lane.has_ended and not lane.groups for lane in self._lanes):
            pulled = [lane.pull(self._open) for lane in self._lanes]
            steps = 0
            while self._step():
                steps += 1
                if steps % _SINGLE_STEPS == 0:
                    self._pass_many()
            self._pass_holds()
            self._outlet.flush()
            if any(pulled) or steps:
                self._busy_at = time.time()
            elif not self._give_way():
                self._check_hope()
                self._wait()
            self._report()
        self._check_hope()
        for doubt in self._references.doubts():
            raise UsageError(f"--reference: {doubt}, so it held nothing back.", "Check its spelling.")

    def _step(self) -> bool:
        self._now, self._orphaned, self._stalled = time.time(), {}, []
        waiting = sorted(
            (lane for lane in self._lanes if lane.groups), key=lambda lane: lane.groups.first.time
        )
        yielding: list[Lane] = []
        for lane in waiting:
            group = lane.groups.first
            if self._options.delay and self._now < group.time + self._options.delay:
                return False
            if not group.pieces:
                return self._pass(lane)
            self._stalled = self._behind(lane, group.time)
            if self._stalled:
                return False
            if orphans := self._references.orphans(group):
                self._orphaned[lane] = orphans
                if self._joins_next(lane, orphans):
                    return True
                continue
            children = self._references.bereaved(group)
            if children or self._references.may_gain_parents(group.tables):
                self._stalled = self._behind(lane, group.time + self._options.tolerance)
                if self._stalled:
                    return False
            if not (children and self._children_change_first(lane, children)):
                return self._pass(lane)
            yielding.append(lane)
        return bool(yielding) and self._pass(yielding[0])

    def _pass_many(self) -> None:
        unfinished = [lane for lane in self._lanes if not lane.has_ended or self._is_broken(lane)]
        self._bulk.advance(unfinished, self._now - self._options.delay if self._options.delay else math.inf)

    def _pass_holds(self) -> None:
        """No one sees what is held, so it keeps no order. But a later run can't check its parents."""
        for lane in self._lanes:
            group = lane.head
            if not (group.offered and group.is_holdable) or self._references.orphans(group):
                continue
            others = (other for other in self._lanes if other is not lane)
            is_unheard = any(other.watermark == -math.inf and not other.has_ended for other in others)
            if not (is_unheard and self._references.may_gain_parents(group.tables)):
                self._outlet.hold(group)

    def _behind(self, own: Lane, moment: float) -> list[Lane]:
        """The inputs that may yet send something older, and are still waited for."""
        behind = [
            lane
            for lane in self._lanes
            if lane.watermark < moment
            and lane is not own
            and not lane.is_full
            and (not lane.has_ended or self._is_broken(lane))
            and not self._awaits_parents(lane)
        ]
        for lane in list(behind):
            if self._now - min(lane.heard_at, self._free_at(own.groups.first)) > self._options.max_wait:
                self._warn_at_times(
                    f"past {lane.name}", f"going on without {lane.name}, which is behind.", None
                )
                behind.remove(lane)
        return behind

    def _awaits_parents(self, lane: Lane) -> bool:
        """Whether it is inside a large snapshot that others will overtake in any case."""
        return bool(not lane.groups and lane.head.offered and self._references.orphans(lane.head))

    def _children_change_first(self, own: Lane, children: list[str]) -> bool:
        """Deletes go the other way round: within the tolerance, a parent leaves after its children."""
        limit = own.groups.first.time + self._options.tolerance
        for lane in self._lanes:
            for group in lane.groups if lane is not own else ():
                if not group.tables.isdisjoint(children) and (group.first_row_time() or group.time) <= limit:
                    return True
                if group.time > limit:
                    break
        return False

    def _joins_next(self, lane: Lane, orphans: Orphans) -> bool:
        """A later parent from the child's own source can't overtake it, but can share its commit."""
        groups = iter(lane.groups)
        group, later = next(groups), next(groups, None)
        if not (later and isinstance(later.end, Commit) and later.source == group.source):
            return False
        if not self._references.is_written_by(orphans.link.parent, group.source):
            return False
        lane.groups.join_first_two()
        return True

    def _give_way(self) -> bool:
        """With nothing else to do, stop waiting for parents that are overdue or can no longer come."""
        for lane, orphans in self._orphaned.items():
            is_overdue = self._now - self._free_at(lane.groups.first) > self._options.max_wait
            if is_overdue or (self._options.max_wait < math.inf and self._is_deadlocked()):
                self._warn(f"{lane.name}: passed on without their parents: {orphans}.", None)
                self._references.pardon(lane.groups.first, orphans)
                return True
        return False

    def _check_hope(self) -> None:
        """End the run if waiting can't help. What was held back stays in its source, for the next run."""
        for lane in self._lanes:
            is_spent = not lane.groups or lane in self._orphaned or any(map(self._is_broken, self._stalled))
            if self._is_broken(lane) and is_spent:
                raise TryAgain(
                    f"the stream of {lane.name} ended {'inside a transaction' if lane.is_cut else 'early'}.",
                    "Run the same line again: each source goes on from its last stored commit.",
                )
        if self._is_deadlocked():
            raise TryAgain(
                "; ".join(f"{lane.name} is held back by {each}" for lane, each in self._orphaned.items())
                + ".",
                "Nothing is lost: run again once the parents exist. To go on without them: --max-wait 0",
            )

    def _is_broken(self, lane: Lane) -> bool:
        """Whether it ended by mishap. Others must not run on for ever without it."""
        if not lane.has_ended:
            return False
        never_began = lane.is_pipe and not lane.opens and any(each.follows for each in self._lanes)
        return lane.is_cut or lane.follows or never_began

    def _is_deadlocked(self) -> bool:
        """Whether only orphans are left, and the warehouse has been asked since it got all that was sent."""
        others = (lane for lane in self._lanes if lane not in self._orphaned)
        if not self._orphaned or any(lane.groups or not lane.has_ended for lane in others):
            return False
        if not all(lane.has_ended or (lane.is_full and not lane.follows) for lane in self._orphaned):
            return False
        for line in (line for lane in self._lanes for line in lane.opens.values()):
            stored = self._stored.source(line.source)
            if (
                line.token
                and stored.token == line.token
                and stored.position != self._outlet.positions[line.source]
            ):
                self._busy_at = self._now
        return self._now - self._busy_at > 3 * RETRY_SECONDS

    def _free_at(self, group: Group) -> float:
        """Since when it has been waiting for anything but the delay."""
        return max(group.arrived, group.time + self._options.delay if self._options.delay else 0)

    def _report(self) -> None:
        if self._now > self._doubts_at and all(lane.watermark > -math.inf for lane in self._lanes):
            self._doubts_at = math.inf
            for doubt in self._references.doubts():
                self._warn(f"--reference: {doubt}.", None)
        for lane, orphans in self._orphaned.items():
            if (waited := self._now - self._free_at(lane.groups.first)) > self._options.warn_after:
                self._warn_at_times(
                    f"orphans {lane.name}",
                    f"{lane.name} has been held back for {short_time(waited)} by {orphans}.",
                    "It goes on when they arrive. To wait only so long: --max-wait D",
                )
        since = min(
            (self._free_at(lane.groups.first) for lane in self._lanes if lane.groups), default=self._now
        )
        for lane in self._stalled if self._now - since > self._options.warn_after else ():
            self._warn_at_times(
                f"stalled {lane.name}",
                f"waiting for {lane.name}, which has held back the rest for {short_time(self._now - since)}.",
                "To wait only so long: --max-wait D",
            )

    def _warn_at_times(self, topic: str, message: str, remedy: str | None) -> None:
        if self._now - self._warned_at.get(topic, 0) > _REPEAT_SECONDS:
            self._warned_at[topic] = self._now
            self._warn(message, remedy)

    def _wait(self) -> None:
        self._outlet.pause(_TICK_SECONDS, [self._bell])
        with suppress(BlockingIOError):
            os.read(self._bell, 1 << 16)

    def _open(self, lane: Lane, line: Open, text: bytes) -> None:
        if any(line.source in other.opens for other in self._lanes if other is not lane):
            raise UsageError(
                f"two inputs are named {line.source}.", "Give one another: rtdw-capture --name NAME"
            )
        self._outlet.open(line, text)

    def _pass(self, lane: Lane) -> bool:
        group = lane.groups.pop()
        assert group.end
        if isinstance(group.end, Open):
            self._open(lane, group.end, group.line)
        else:
            self._outlet.commit(group, group.end.position)
            self._references.note_passed(group.pieces)
        return True

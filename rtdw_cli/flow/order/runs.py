"""Small transactions by the thousand: arrays of their times and places, and a `Group` only on request."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.flow.order.groups import Cutter, Group, Piece
from rtdw_cli.stream import values
from rtdw_cli.stream.arrays import Indices, mask, matching, only, strings
from rtdw_cli.stream.events import Commit
from rtdw_cli.stream.routing import Routed

Times = npt.NDArray[np.float64]

_FEWEST_COMMITS = 16  # in a block, for arrays to pay
# What holding each costs, apart from its lines.
_GROUP_BYTES = 4 << 10
_COMMIT_BYTES = 256


def ordinary_commits(routed: Routed) -> tuple[Indices, Times]:
    """Which commits can't be in a run, by their number in the block; and the time that each states.

    One in a run has a time and no gauges, and follows a commit of its own source with only rows between.
    """
    commits = routed.commits
    if len(commits) < _FEWEST_COMMITS:
        return np.arange(len(commits)), np.empty(0)
    stamps = pa.array(list(map(attrgetter("ts"), commits)), pa.string())
    moments = values.parse(only(stamps, matching(stamps, r"\d{4}-.*")), "timestamptz")
    is_odd = mask(moments.is_null()) | np.fromiter(map(attrgetter("gauges"), commits), np.bool_)
    sources = pa.array(list(map(attrgetter("source"), commits)), pa.string())
    is_odd[1:] |= mask(pc.not_equal(sources[1:], sources[:-1]))
    after_controls = np.searchsorted(routed.commit_lines, [0, *routed.controls])
    is_odd[after_controls[after_controls < len(commits)]] = True
    return np.flatnonzero(is_odd), moments.cast(pa.int64()).fill_null(0).to_numpy() / 1e6


@dataclass(slots=True)
class Run:
    """Ordinary transactions of one source, which follow each other in one block."""

    cutter: Cutter
    commits: list[Commit]  # all of the block's
    first: int  # among those
    edges: Indices  # the line at which each begins, and the one after the last
    times: Times  # on our clock, and rising
    clock_offset: float
    arrived: float
    tables: set[str] = field(init=False)  # perhaps also of those that have been dropped
    _groups: dict[int, Group] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tables = self.piece(len(self)).tables

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: int) -> Group:
        """The same object each time, since it keeps notes."""
        if (number := self.first + index) not in self._groups:
            start, end = self.edges[index : index + 2].tolist()
            group = self._groups[number] = Group(self.commits[number], self.cutter.line(end - 1))
            group.time, group.clock_offset = self.times.item(index), self.clock_offset
            group.arrived = self.arrived
            group.add(self.cutter.piece(start, end - 1))
        return self._groups[number]

    @property
    def source(self) -> str:
        return self.commits[self.first].source

    @property
    def size(self) -> int:
        offset = self.cutter.offsets.item
        return int(offset(self.edges[-1]) - offset(self.edges[0])) + len(self) * _COMMIT_BYTES

    def piece(self, count: int) -> Piece:
        """The first so many, with their commit lines."""
        return self.cutter.piece(self.edges.item(0), self.edges.item(count))

    def texts(self, count: int) -> pa.StringArray:
        """The lines of each of the first so many."""
        return strings(self.cutter.data, self.cutter.offsets[self.edges[: count + 1]])

    def holders(self, lines: Indices) -> Indices:
        """Which transaction has each of some lines."""
        return np.searchsorted(self.edges, lines, "right") - 1

    def drop(self, count: int) -> None:
        self.first, self.edges, self.times = self.first + count, self.edges[count:], self.times[count:]
        if count == 1:
            self._groups.pop(self.first - 1, None)
        else:
            self._groups = {number: it for number, it in self._groups.items() if number >= self.first}


class Backlog:
    """The whole groups of an input that wait, in their order."""

    def __init__(self) -> None:
        self.size = 0  # in bytes
        self._items: deque[Group | Run] = deque()

    def __bool__(self) -> bool:
        return bool(self._items)

    def __iter__(self) -> Iterator[Group]:
        for item in self._items:
            yield from map(item.__getitem__, range(len(item))) if isinstance(item, Run) else (item,)

    @property
    def first(self) -> Group:
        item = self._items[0]
        return item[0] if isinstance(item, Run) else item

    @property
    def has_several(self) -> bool:
        return len(self._items) > 1 or len(self.run or ()) > 1

    @property
    def run(self) -> Run | None:
        """If they begin with one."""
        return self._items[0] if self._items and isinstance(self._items[0], Run) else None

    def append(self, item: Group | Run) -> None:
        self._items.append(item)
        self.size += item.size + _GROUP_BYTES

    def pop(self) -> Group:
        group = self.first
        self.drop(1)
        return group

    def drop(self, count: int) -> None:
        """Several can only be those of one run."""
        item = self._items[0]
        self.size -= item.size
        if isinstance(item, Run) and count < len(item):
            item.drop(count)
            self.size += item.size
        else:
            self._items.popleft()
            self.size -= _GROUP_BYTES

    def join_first_two(self) -> None:
        group = self.pop()
        group.absorb(self.pop())
        self._items.appendleft(group)
        self.size += group.size + _GROUP_BYTES

"""A run of rtdw-watch: the first results, then a step whenever an input, the time or the queries change."""

import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rtdw_cli.errors import Failure, TryAgain
from rtdw_cli.incremental.watch.bookmark import Bookmark, Moment
from rtdw_cli.incremental.watch.engine import Engine, wanted_by
from rtdw_cli.incremental.watch.groups import Group, arrange
from rtdw_cli.incremental.watch.inputs import Inputs, Missing
from rtdw_cli.incremental.watch.queries import Queries
from rtdw_cli.incremental.watch.results import Sender, Sink
from rtdw_cli.incremental.watch.stdin import Stdin
from rtdw_cli.incremental.watch.stored import Stored
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.stream.reader import ReadOptions
from rtdw_cli.stream.writer import Writer
from rtdw_cli.temporary import private_folder
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse

if TYPE_CHECKING:
    from rtdw_cli.incremental.watch.federation import Share

Say = Callable[[str, str | None], None]

_STDIN_MEMORY = "2GB"  # past this, the rows held of an endless input go to disk
_POLL_SECONDS = 0.003
_CHORE_SECONDS = 0.1
_TICK_SECONDS = 0.25
_FORGET_SECONDS = 2
_PATIENCE_SECONDS = 2  # for a table or column that stdin has not had yet


@dataclass(frozen=True)
class Request:
    queries: Queries
    folder: Path
    follow: bool = False
    tz: str = "UTC"
    cursor: str | None = None
    stdin: ReadOptions | None = None
    table: str | None = None  # for the rows of stdin that name none
    explain: bool = False
    share: "Share | None" = None  # in a group of processes; it is the sink too


def run_watch(request: Request, sink: Sink, say: Say) -> None:
    with ExitStack() as stack:
        spill = stack.enter_context(private_folder())
        connection = stack.enter_context(connect(spill, _STDIN_MEMORY if request.stdin else None, request.tz))
        groups = arrange(connection, request.queries.read())
        stored = stdin = None
        if request.stdin is None or Catalog.exists(request.folder):
            stored = Stored(connection, stack.enter_context(Warehouse.open(request.folder)))
        if request.stdin is not None:
            table = request.table or _default_table(groups, stored)
            stdin = Stdin(connection, request.stdin, table, wanted_by(groups), say)
        inputs = Inputs(connection, stored, stdin, request.follow or stdin is not None)
        _Run(request, connection, inputs, sink, say).run(groups)


def _default_table(groups: list[Group], stored: Stored | None) -> str:
    """Rows with no `_table` go to the one table that they can be meant for."""
    read = set(wanted_by(groups))
    labels = {label.lower() for label in stored.warehouse.catalog.labels().values()} if stored else set()
    candidates = read - labels or read
    return candidates.pop() if len(candidates) == 1 else "stdin"


class _Run:
    def __init__(
        self, request: Request, connection: Connection, inputs: Inputs, sink: Sink, say: Say
    ) -> None:
        self._request, self._connection, self._inputs, self._sink, self._say = (
            request,
            connection,
            inputs,
            sink,
            say,
        )
        self._stored, self._stdin = inputs.stored, inputs.stdin
        self._bookmark = (
            Bookmark(self._stored.warehouse.catalog, request.cursor)
            if request.cursor and self._stored
            else None
        )
        self._sender = Sender(connection, sink, self._bookmark.start_sending if self._bookmark else None)
        self._engine = Engine(connection, inputs, self._sender, request.tz)
        self._stdout = Writer()
        self._all_groups: list[Group] = []
        self._clock = 0
        self._position: str | None = None
        self._told: set[str] = set()
        self._has_started = False
        self._started_at = self._next_tick = self._next_forgetting = self._next_chores = time.monotonic()

    def run(self, groups: list[Group]) -> None:
        self._begin(groups)
        if self._stdin is None:
            self._step()
        while self._request.follow if self._stdin is None else not self._stdin.has_ended:
            if self._wait():
                self._step()
            if time.monotonic() >= self._next_chores:
                self._do_chores()
        if self._stdin is not None:
            self._stdin.finish()
        for problem in self._problems():
            raise problem

    def _begin(self, groups: list[Group]) -> None:
        names = [name for group in groups for name in group.queries]
        digest = zlib.crc32(repr(sorted(names)).encode())
        source = f"watch-{names[0]}" if len(names) == 1 else f"watch-{digest:08x}"
        moment = None
        if self._bookmark is not None:
            source, moment = self._bookmark.source, self._bookmark.moment
            self._engine.identities, self._sender.bags = self._bookmark.identities, self._bookmark.bags
        self._position = moment.position if moment else None
        self._sink.begin(source, self._position)
        self._take(groups)
        if moment is not None:
            self._clock = moment.clock
            with self._inputs.advanced(self._engine.wanted, moment.seq):
                self._engine.step(self._clock, holds_still=True)

    def _take(self, groups: list[Group]) -> None:
        self._all_groups = groups
        if share := self._request.share:
            needed = share.needed(groups)
            groups = arrange(self._connection, needed)
            self._sender.owed |= share.take_gained(needed)
        self._engine.take(groups)

    def _wait(self) -> bool:
        """A short wait for anything that may change a result."""
        stored, stdin = self._stored, self._stdin
        follows_warehouse = stored is not None and (
            stdin is None or (self._has_started and self._engine.wanted.keys() - stdin.tables.keys())
        )
        if stdin is not None and stdin.wait(_POLL_SECONDS if follows_warehouse else _CHORE_SECONDS):
            return True
        if stored is not None and follows_warehouse and stored.warehouse.catalog.seq > stored.seq:
            return True
        if stdin is None:
            time.sleep(_POLL_SECONDS)
        return self._has_started and time.monotonic() >= self._next_tick

    def _step(self) -> None:
        began = time.monotonic()
        self._clock = max(self._clock, time.time_ns() // 1000)
        with self._inputs.advanced(self._engine.wanted):
            self._engine.step(self._clock)
            if not self._has_started and self._stdin is None:
                for problem in self._problems():
                    if not (self._request.follow and isinstance(problem, Missing)):
                        raise problem
            self._finish_step()
        if not self._has_started:
            self._has_started, self._started_at = True, began
        self._schedule_tick(time.monotonic() - began)

    def _schedule_tick(self, cost: float) -> None:
        ticks = any(view.reads_clock for view in self._engine.views)
        self._next_tick = time.monotonic() + _TICK_SECONDS + cost if ticks else float("inf")

    def _finish_step(self) -> None:
        self._tell_of_methods()
        self._engine.send_owed()
        seq = self._stdin.position if self._stdin else self._stored.seq if self._stored else 0
        if has_sent := self._sender.has_sent:
            earlier, _, count = (self._position or "").partition(".")
            self._position = f"{seq}.{int(count or 0) + 1}" if earlier == str(seq) else str(seq)
            self._sender.commit(self._position)
        if self._bookmark is not None and (has_sent or not self._has_started):
            self._move_bookmark(self._bookmark)
        self._engine.settle()

    def _move_bookmark(self, bookmark: Bookmark) -> None:
        assert self._stored is not None
        state = (
            Moment(self._stored.seq, self._clock, self._position),
            self._engine.identities,
            self._sender.bags,
        )
        try:
            bookmark.move(*state)
        except Exception:
            raise
        except BaseException:  # a signal to stop, which often follows the very lines just written
            with suppress(TryAgain):
                bookmark.move(*state)
            raise

    def _do_chores(self) -> None:
        now = time.monotonic()
        self._next_chores = now + _CHORE_SECONDS
        self._stdout.pause(0)
        if now >= self._next_forgetting:
            self._next_forgetting = now + _FORGET_SECONDS
            self._engine.forget_expired(self._clock)
        if self._request.queries.has_changed():
            self._reload()
        if self._request.share and self._request.share.has_changed():
            self._switch_to(self._all_groups)
        if self._stdin is None or (now - self._started_at > _PATIENCE_SECONDS and not self._stdin.has_ended):
            for problem in self._problems():
                self._tell_once(f"{str(problem).removesuffix('.')}; waiting.", problem.remedy)
        if self._bookmark is not None and self._stored is not None and self._bookmark.lags(self._stored.seq):
            self._move_bookmark(self._bookmark)

    def _reload(self) -> None:
        try:
            groups = arrange(self._connection, self._request.queries.read())
        except (Failure, FileNotFoundError) as error:
            self._say(str(error), "The queries stay as they were.")
            return
        self._switch_to(groups)

    def _switch_to(self, groups: list[Group]) -> None:
        self._take(groups)
        with self._inputs.advanced(self._engine.wanted, self._stored.seq if self._stored else 0):
            if self._has_started:
                self._engine.step(self._clock, holds_still=True)
                self._finish_step()
        self._schedule_tick(0)

    def _problems(self) -> list[Failure]:
        return [group.problem for group in self._engine.groups if group.problem]

    def _tell_of_methods(self) -> None:
        for group in (each for each in self._engine.groups if each.results):
            if reason := group.results[0].view.why_recomputed:
                message = f"{group.title} is recomputed after each change, because {reason}."
            elif self._request.explain:
                count = len(group.results)
                evaluations = f"{count:,} evaluation{'s' * (count > 1)}"
                message = f"{group.title} is kept up to date from the changes, in {evaluations}."
            else:
                continue
            self._tell_once(message)

    def _tell_once(self, message: str, remedy: str | None = None) -> None:
        if message not in self._told:
            self._told.add(message)
            self._say(message, remedy)

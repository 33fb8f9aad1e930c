"""When cycles are cut: once a run, by the clock, or by size."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from rtdw_cli.serving.stage.drafting import MEMORY
from rtdw_cli.serving.stage.feed import StagingFeed
from rtdw_cli.sql.connection import connect
from rtdw_cli.sql.quoting import union
from rtdw_cli.warehouse.following.changes import ChangeLog

_MONDAY = datetime(1970, 1, 5)
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Schedule:
    follow: bool = False
    every: timedelta | None = None
    rows: int | None = None


def next_tick(after: float, every: timedelta, zone: ZoneInfo) -> float:
    """When the zone's clocks next show a multiple of `every`, counted from a Monday's midnight."""
    wall = datetime.fromtimestamp(after, zone).replace(tzinfo=None)
    tick = wall + every - (wall - _MONDAY) % every
    if every <= timedelta(hours=1):  # these go on at their pace when the clocks change
        return after + (tick - wall).total_seconds()
    while (moment := tick.replace(tzinfo=zone).timestamp()) <= after:
        tick += every
    return moment


class Runner:
    def __init__(
        self, feed: StagingFeed, schedule: Schedule, after_cycle: Callable[[], object] = lambda: None
    ) -> None:
        self._feed = feed
        self._schedule = schedule
        self._after_cycle = after_cycle
        self._started = time.time()
        self._counted_upto = self._counted = 0  # changes since the last cycle

    def run(self, has_ended: Callable[[], bool] = lambda: False) -> None:
        """Cut cycles for as long as it follows and its input lasts, and then a last one."""
        self._feed.begin()
        while self._schedule.follow and not has_ended():
            if self._has_news() or self._is_time():
                self._step(last=False)
            time.sleep(_POLL_SECONDS)
        self._step(last=True)

    def _has_news(self) -> bool:
        if self._schedule.every and not self._schedule.rows:
            return False
        return self._feed.warehouse.catalog.seq > max(self._feed.ledger.seq, self._counted_upto)

    def _is_time(self) -> bool:
        """A tick that passed while no one was running counts too."""
        every, since = self._schedule.every, self._feed.ledger.progress.looked_at or self._started
        return every is not None and time.time() >= next_tick(since, every, ZoneInfo(self._feed.settings.tz))

    def _step(self, last: bool) -> None:
        feed, schedule = self._feed, self._schedule
        with feed.turn():
            issued, upto = feed.issued, feed.warehouse.catalog.seq
            is_time, now = self._is_time(), time.time()
            for seq in self._cuts_by_size(upto, schedule.rows) if schedule.rows else ():
                feed.cut(seq, now)
            has_rest = upto > feed.ledger.seq
            if last:
                is_due = has_rest or feed.issued == 0
            elif schedule.every or schedule.rows:
                is_due = is_time and (has_rest or feed.issued == issued)
            else:
                is_due = has_rest and any(table.last_seq > feed.ledger.seq for table in feed.tables())
                if has_rest and not is_due:
                    feed.ledger.save(upto)  # only other tables have changed, so the feed is not behind
            if is_due:
                feed.cut(upto, now)
            feed.prune()
        if feed.issued > issued:
            self._after_cycle()

    def _cuts_by_size(self, upto: int, size: int) -> list[int]:
        """Each `_seq` at which `size` changes have gathered since the cut before."""
        feed = self._feed
        if self._counted_upto <= feed.ledger.seq:
            self._counted_upto, self._counted = feed.ledger.seq, 0
        after, self._counted_upto = self._counted_upto, upto
        names = {table.name for table in feed.tables() if table.last_seq > after}
        if not names:
            return []
        with (
            connect(feed.warehouse.temporary / "spill", MEMORY) as connection,
            feed.warehouse.snapshot(lambda name, label: name in names) as snapshot,
        ):
            logs = (ChangeLog(connection, snapshot, name, may_have_gaps=True) for name in names)
            changes = union(log.seqs(after, upto) for log in logs)
            found = connection.sql(
                f"SELECT _seq, count(*) AS n FROM {changes} GROUP BY 1 ORDER BY 1"
            ).fetchnumpy()
        totals = self._counted + np.cumsum(np.asarray(found["n"]))
        cuts, staged = [], 0
        while (place := int(np.searchsorted(totals, staged + size))) < len(totals):
            cuts.append(int(found["_seq"][place]))
            staged = int(totals[place])
        self._counted = int(totals[-1]) - staged if len(totals) else self._counted
        return cuts

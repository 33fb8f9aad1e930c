"""A run: the reader and the couriers, from claiming the subscriptions to the last cursor stored."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.errors import TryAgain
from rtdw_cli.serving.dispatch.backlog import Backlog
from rtdw_cli.serving.dispatch.couriers import Courier, MessageCourier, Office
from rtdw_cli.serving.dispatch.ledger import Ledger, claimed, erasures
from rtdw_cli.serving.dispatch.routing import Router
from rtdw_cli.serving.dispatch.spool import Spooler
from rtdw_cli.serving.dispatch.streaming import StreamCourier
from rtdw_cli.serving.dispatch.subscriptions import Subscription
from rtdw_cli.serving.dispatch.targets import StreamTarget
from rtdw_cli.serving.dispatch.trimming import trim
from rtdw_cli.serving.dispatch.waitlist import Waitlist
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.missing import the_tables

_MEMORY_BYTES = 64 << 20  # for all backlogs together
_TICK_SECONDS = 0.02
_IDLE_SECONDS = 0.2
_SAVING_SECONDS = 1  # between moves of cursors past changes that did not concern them
_GRACE_SECONDS = 5  # for deliveries that are under way when a signal comes


@dataclass(frozen=True)
class Request:
    subscriptions: list[Subscription]
    follow: bool
    patience: float  # the seconds for which a run that does not follow waits for a failing target
    tz: str
    warn: Callable[[str, str | None], None]
    spooler: Spooler | None
    resync: bool  # go on from cursors that a restore has set back


class Outcome(NamedTuple):
    delivered: int
    dead: int
    new: list[str]  # the subscriptions that begin from now
    taken: list[str]  # by another run
    stalled: list[str]
    broken: list[str]


def run_dispatch(folder: Path, request: Request) -> Outcome:
    names = [each.name for each in request.subscriptions]
    with ExitStack() as stack:
        warehouse = stack.enter_context(Warehouse.open(folder))
        if request.spooler:  # each run has input of its own, so they take turns
            (folder / "stdin.lock").touch(0o600)
            if not stack.enter_context(locks.exclusive(folder / "stdin.lock", wait=False)):
                request.warn(f"waiting for another rtdw-dispatch to finish with {folder}.", None)
                stack.enter_context(locks.exclusive(folder / "stdin.lock"))
        ours = stack.enter_context(claimed(folder, names))
        taken = [name for name in names if name not in ours]
        if taken and (request.follow or request.spooler):
            raise TryAgain(f"another rtdw-dispatch is delivering for {taken[0]}.")
        subscriptions = [each for each in request.subscriptions if each.name in ours]
        for each in subscriptions:
            if isinstance(each.target, StreamTarget):
                each.target.is_resyncing = request.resync
        while True:
            with (
                Warehouse(folder) as own,
                closing(_Run(warehouse, Ledger(own), request, subscriptions)) as run,
            ):
                if run.deliver():
                    outcome = run.outcome(taken)
                    break
        if request.spooler:
            trim(warehouse)
        return outcome


class _Run:
    def __init__(
        self, warehouse: Warehouse, ledger: Ledger, request: Request, subscriptions: list[Subscription]
    ) -> None:
        self._warehouse, self._request = warehouse, request
        self._office = office = Office(ledger, request.warn)
        self._couriers: list[Courier] = []
        self._messengers: list[MessageCourier] = []
        self._new = [each.name for each in subscriptions if each.start is None and not ledger.knows(each)]
        waits = ledger.waits(subscriptions)
        memory = _MEMORY_BYTES // max(len(subscriptions), 8)
        for each, progress in zip(subscriptions, ledger.begin(subscriptions, request.resync), strict=True):
            if isinstance(each.target, StreamTarget):
                self._couriers.append(StreamCourier(office, each, progress, warehouse.folder))
                continue
            queue = (
                Waitlist(each, progress.position, waits[each.name])
                if each.after
                else Backlog(each, progress.position, memory, warehouse.new_file)
            )
            self._messengers.append(MessageCourier(office, each, progress.trouble, queue))
            self._couriers.append(self._messengers[-1])
        self._router = Router(warehouse, self._messengers, request.tz, ledger.erasures)

    def deliver(self) -> bool:
        """False if rows have been erased meanwhile. They may be waiting here, so all must be read afresh."""
        catalog, spooler = self._warehouse.catalog, self._request.spooler
        if spooler:
            spooler.start(needs_tables=len(self._messengers) < len(self._couriers))
        else:
            self._warn_of_missing_tables()
        upto, is_last, saved_at = -1, False, time.monotonic()
        while True:
            is_current = spooler is None or spooler.is_current
            if not is_last:
                is_last = spooler.loaded.done() if spooler else not self._request.follow
                is_current = is_current or is_last
                upto = catalog.seq
            self._tick(upto, is_current)
            if is_last and all(self._is_finished(courier, upto) for courier in self._couriers):
                break
            if time.monotonic() - saved_at > _SAVING_SECONDS:
                if erasures(catalog) != self._office.ledger.erasures:
                    return False
                self._save()
                saved_at = time.monotonic()
            self._office.ledger.save(may_wait=True)
            if is_last:
                time.sleep(_TICK_SECONDS)
            else:
                is_idle = not spooler and not any(courier.has_work for courier in self._couriers)
                catalog.wait_past(upto, _IDLE_SECONDS if is_idle else _TICK_SECONDS)
        if spooler:
            self._warn_of_missing_tables()
        return True

    def close(self) -> None:
        self._office.is_closing = True
        try:
            deadline = time.monotonic() + _GRACE_SECONDS
            while any(courier.is_busy for courier in self._couriers) and time.monotonic() < deadline:
                time.sleep(_TICK_SECONDS)
            if not self._office.crashes:
                self._save()
        finally:
            self._office.ledger.close()
            for courier in self._couriers:
                courier.close()
            self._office.crew.dismiss()
            self._router.close()
        if self._office.crashes:
            raise self._office.crashes[0]

    def outcome(self, taken: list[str]) -> Outcome:
        now = time.time()
        return Outcome(
            sum(courier.delivered for courier in self._couriers),
            sum(courier.dead for courier in self._couriers),
            self._new,
            taken,
            [
                each.subscription.name
                for each in self._couriers
                if each.has_work and (each.trouble.failures or each.retry_at > now)
            ],
            [each.subscription.name for each in self._couriers if each.is_broken],
        )

    def _tick(self, upto: int, is_current: bool) -> None:
        if self._office.crashes:
            raise self._office.crashes[0]
        self._router.catch_up(upto)
        for courier in self._couriers:
            if isinstance(courier, StreamCourier):
                courier.goal = upto
            elif isinstance(courier, MessageCourier) and isinstance(courier.queue, Waitlist):
                courier.queue.settle(is_current and courier.queue.end.seq > upto)
            courier.poke()

    def _is_finished(self, courier: Courier, upto: int) -> bool:
        if courier.is_busy:
            return False
        if courier.has_work:
            if courier.is_broken and not courier.trouble.failures:
                return isinstance(courier, MessageCourier) and courier.queue.peek() is None
            latest = courier.failing_since + self._request.patience
            return not self._request.follow and courier.retry_at > max(latest, time.time())
        return courier.is_broken or not isinstance(courier, MessageCourier) or courier.queue.end.seq > upto

    def _save(self) -> None:
        for courier in self._couriers:
            courier.note()
        self._office.ledger.save()

    def _warn_of_missing_tables(self) -> None:
        labels = self._warehouse.catalog.labels()
        named = {table for courier in self._couriers for table in courier.subscription.tables}
        if self._request.spooler and not labels:
            return
        for table in sorted(named - {*labels, *labels.values(), "rejects", "dispatch.dead_letters"}):
            self._request.warn(f"there is no table {table} yet.", the_tables(labels.values()))

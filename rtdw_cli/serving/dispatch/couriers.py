"""Delivering. Each subscription has a courier, with a thread for as long as it has something to do."""

import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from rtdw_cli.errors import Failure
from rtdw_cli.serving.dispatch.backlog import Backlog
from rtdw_cli.serving.dispatch.crew import Crew
from rtdw_cli.serving.dispatch.ledger import Ledger, Progress, Trouble
from rtdw_cli.serving.dispatch.lines import lines_with_columns
from rtdw_cli.serving.dispatch.subscriptions import Subscription
from rtdw_cli.serving.dispatch.tables import DEAD_LETTERS, WAITING
from rtdw_cli.serving.dispatch.targets import Message, MessageTarget, Undelivered
from rtdw_cli.serving.dispatch.waitlist import Waitlist

_LONGEST_PAUSE = 24 * 3600  # whatever a target asks for


def send(subscription: Subscription, message: Message, is_letter: bool = False) -> None:
    assert isinstance(subscription.target, MessageTarget)
    if subscription.is_narrowed_late or (is_letter and subscription.columns):
        message = Message(message.key, lines_with_columns(message.lines, subscription.columns))
    subscription.target.send(message)


@dataclass
class Office:
    """What the couriers of one run share."""

    ledger: Ledger
    warn: Callable[[str, str | None], None]
    crew: Crew = field(default_factory=Crew)
    is_closing: bool = False
    crashes: list[Exception] = field(default_factory=list)  # such as a full disk, which end the run


class Courier(ABC):
    def __init__(self, office: Office, subscription: Subscription, trouble: Trouble) -> None:
        self.subscription = subscription
        self.trouble = trouble
        self.delivered = self.dead = 0
        self.is_broken = self.is_busy = False
        self.retry_at = trouble.not_before
        self.failing_since = time.time()
        self._office = office
        self._told: str | None = None

    @property
    @abstractmethod
    def has_work(self) -> bool: ...

    @abstractmethod
    def note(self) -> None:
        """Tell the ledger how far it has come."""

    @abstractmethod
    def _step(self) -> bool:
        """Deliver something, or tell that there is nothing, or raise `Undelivered`."""

    def poke(self) -> None:
        if not self.is_busy and self.has_work and self.retry_at <= time.time():
            self.is_busy = True
            self._office.crew.submit(self._work)

    def close(self) -> None:
        self.subscription.target.close()

    def fail(self, failure: Failure) -> None:
        """Trying again would not help. The cursor stays, and the other subscriptions go on."""
        self.is_broken = True
        self._tell(str(failure), failure.remedy)

    def _work(self) -> None:
        try:
            try:
                while not self._office.is_closing and self._step():
                    pass
            except Undelivered as error:
                if not self._office.is_closing:
                    self._back_off(error)
        except Exception as error:
            self._office.crashes.append(error)
        finally:
            self.is_busy = False

    def _back_off(self, error: Undelivered) -> None:
        subscription, now, failures = self.subscription, time.time(), self.trouble.failures + 1
        if failures == 1:
            self.failing_since = now
        pause = min(subscription.backoff * 2 ** min(failures - 1, 40), subscription.max_backoff)
        not_before = now + min(error.retry_after, _LONGEST_PAUSE) if error.retry_after > 0 else 0
        self.retry_at = max(now + pause * random.uniform(0.8, 1), not_before)
        self.trouble = Trouble(failures, str(error), not_before)
        self._tell(f"{subscription.target.shown}: {error}; it will be tried again.")
        self._save()

    def _save(self) -> None:
        self.note()
        self._office.ledger.save()

    def _succeeded(self) -> None:
        self.trouble, self._told = Trouble(), None

    def _tell(self, message: str, remedy: str | None = None) -> None:
        """Once, however often it happens in a row."""
        if message != self._told:
            self._office.warn(f"{self.subscription.name}: {message}", remedy)
        self._told = message


class MessageCourier(Courier):
    def __init__(
        self, office: Office, subscription: Subscription, trouble: Trouble, queue: Backlog | Waitlist
    ) -> None:
        super().__init__(office, subscription, trouble)
        self.queue = queue
        self._noting = threading.RLock()

    @property
    def has_work(self) -> bool:
        return not self.queue.is_empty

    def close(self) -> None:
        super().close()
        if isinstance(self.queue, Backlog):
            self.queue.discard()

    def note(self) -> None:
        with self._noting:
            progress, name = Progress(self.queue.position, self.trouble), self.subscription.name
            if isinstance(self.queue, Waitlist) and (changed := self.queue.unsaved()):
                added = [{"subscription": name, "id": id_, **w._asdict()} for id_, w in changed.items() if w]
                removed = [{"subscription": name, "id": id_} for id_, wait in changed.items() if not wait]
                self._office.ledger.save_with(self.subscription, progress, WAITING, added, removed)
            else:
                self._office.ledger.note(self.subscription, progress)

    def _step(self) -> bool:
        if (message := self.queue.peek()) is None:
            return False
        try:
            send(self.subscription, message)
        except Undelivered as error:
            attempts, most = self.trouble.failures + 1, self.subscription.attempts
            if self._office.is_closing or not most or (attempts < most and not error.is_final):
                raise
            self._bury(message, str(error), attempts)
            self.retry_at = time.time() + min(error.retry_after, _LONGEST_PAUSE)
            return error.retry_after <= 0
        self.delivered += message.lines.count(b"\n")
        self.queue.done(message)
        self._succeeded()
        self.note()
        self._office.ledger.save(may_wait=not self.subscription.target.IS_ACTION)
        return True

    def _bury(self, message: Message, reason: str, attempts: int) -> None:
        failure = {"failed_at": time.time_ns() // 1000, "attempts": attempts, "reason": reason}
        letters = [
            {"subscription": self.subscription.name, "delivery": message.key, "place": place, **failure}
            | {"table_name": msgspec.json.decode(line)["_table"], "line": line.decode()}
            for place, line in enumerate(message.lines.splitlines())
        ]
        with self._noting:
            # The letters come first, so that a kill in between can only repeat them.
            progress = Progress(self.queue.position, self.trouble)
            self.note()
            self._office.ledger.save_with(self.subscription, progress, DEAD_LETTERS, letters)
            self.queue.done(message)
            self.trouble = Trouble()
        self.dead += len(letters)
        self._tell(f"{self.subscription.target.shown}: {reason}; kept in the dead letters.")
        self._save()

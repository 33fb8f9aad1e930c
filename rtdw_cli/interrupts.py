"""Work that a signal must cut short: DuckDB runs a query to its end before it lets an exception out."""

from contextlib import suppress
from typing import Protocol
from weakref import WeakSet


class Interruptible(Protocol):
    def interrupt(self) -> object: ...


RUNNING: WeakSet[Interruptible] = WeakSet()


def interrupt_all() -> None:
    for each in list(RUNNING):
        with suppress(Exception):  # it may be closed already
            each.interrupt()

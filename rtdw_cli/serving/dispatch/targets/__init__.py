"""Where changes go. A subscription names its kind of target by having that key: `webhook = "https://…"`.

A target is built when the file is read, and must not connect until it is used. It is then called by one
thread at a time, so it may block, for about `timeout` seconds. Only `close` comes from another thread.
"""

import importlib
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from rtdw_cli.serving.dispatch.settings import Settings

if TYPE_CHECKING:
    from rtdw_cli.warehouse.catalog import Catalog

# By key, the module and class. Each is imported only when a subscription has it.
KINDS = {
    "command": "rtdw_cli.serving.dispatch.targets.command:Command",
    "webhook": "rtdw_cli.serving.dispatch.targets.webhook:Webhook",
    "kafka": "rtdw_cli.serving.dispatch.targets.kafka:Kafka",
    "file": "rtdw_cli.serving.dispatch.targets.file:File",
}


class Undelivered(Exception):
    """A try has failed. The reason is shown and stored, so it must hold no secret and no row's value."""

    def __init__(self, reason: str, retry_after: float = 0, is_final: bool = False) -> None:
        super().__init__(reason)
        self.retry_after = retry_after  # the seconds that the target asked for
        self.is_final = is_final  # the target refuses this very message, so it goes to the dead letters


class Message(NamedTuple):
    key: str  # the same at every try, in every run
    lines: bytes  # NDJSON: a row of the stream for each change


class Target(ABC):
    SETTINGS: ClassVar[tuple[str, ...]] = ()  # its own, besides the key of its kind
    IS_ACTION: ClassVar[bool] = False  # each delivery is recorded before the next, and not with its fellows
    shown: str  # for messages, with no secret

    def __init__(self, settings: Settings) -> None:
        self.timeout = settings.seconds("timeout", 30)

    @abstractmethod
    def close(self) -> None:
        """Cut short whatever is under way, and let go of what is held."""


class MessageTarget(Target):
    """Takes rows, a message at a time."""

    IS_BULK: ClassVar[bool] = False  # messages are of any size, and each line carries its own key

    @abstractmethod
    def send(self, message: Message) -> None:
        """Return once the target has it for good, or raise `Undelivered`."""


class StreamTarget(Target):
    """Takes the whole stream, with its control lines. Nothing is ever skipped or made a dead letter.

    A session is `resume`, then `send` after `send`. After `Undelivered` and a back-off a new one begins.
    A `Failure` stops this subscription, with its message and remedy, and no other.
    """

    is_resyncing = False  # if so, `resume` must refuse no position: the session replaces every table

    @abstractmethod
    def resume(self, catalog: "Catalog", source: str, after: int) -> int:
        """Abandon any unfinished transaction, and return the `_seq` that the target has come to.

        `after` is the cursor's, which may be behind the target's own. The session's first lines are `open`,
        with `source` and that `_seq` as `_after` (null for 0), and a `schema` for each table.
        """

    @abstractmethod
    def send(self, lines: bytes, seq: int | None) -> None:
        """Take some megabytes of whole lines, or raise `Undelivered`.

        With a `seq`, the last line is the `commit` of that `_seq`. The cursor moves there on return, so
        all that was sent must then be safe. With None, the lines hold no `commit`, and more will follow.
        """


def kind_of(key: str) -> type[Target]:
    module, _, name = KINDS[key].partition(":")
    kind: type[Target] = getattr(importlib.import_module(module), name)
    return kind

"""The file of subscriptions: a TOML table for each."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.dispatch.matching import fault_in
from rtdw_cli.serving.dispatch.settings import Settings
from rtdw_cli.serving.dispatch.targets import KINDS, MessageTarget, StreamTarget, Target, kind_of
from rtdw_cli.sql.files import read_sql
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE
from rtdw_cli.toml_files import parse_toml
from rtdw_cli.warehouse.records import Table

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
_SETTINGS = ("tables", "where", "columns", "from", "timeout", "backoff", "max_backoff")
_MESSAGE_SETTINGS = ("on", "after", "attempts")
_EVENTS = {"enter": INSERT, "update": UPDATE, "leave": DELETE, "insert": INSERT, "delete": DELETE}
_EXAMPLE = 'For example:\n[large]\ntables = ["orders"]\nwhere = "total > 100"\nfile = "large.ndjson"'


@dataclass(frozen=True, eq=False)
class Subscription:
    name: str
    file: Path
    target: Target
    tables: tuple[str, ...]  # none means all
    where: str | None
    columns: tuple[str, ...]  # none means all
    ops: tuple[int, ...]  # as the condition shows them: a row that enters it is an insert
    after: float  # the seconds for which a row must meet the condition; 0 sends each change at once
    start: int | None  # the `_seq` that a new subscription begins after; None is the present
    batch: int
    attempts: int  # before a message becomes a dead letter; 0 is no limit
    backoff: float
    max_backoff: float
    tz: str

    @cached_property
    def selection(self) -> str:
        """A digest of all that decides which changes it gets."""
        deciding = [self.name, sorted(self.tables), self.where, self.ops, bool(self.after), self.tz]
        return hashlib.sha256(json.dumps(deciding).encode()).hexdigest()[:10]

    @property
    def is_bulk(self) -> bool:
        return isinstance(self.target, MessageTarget) and self.target.IS_BULK

    @property
    def is_narrowed_late(self) -> bool:
        """Its lines may be stored, so until they are sent they have more than its `columns`."""
        return bool(self.columns and (self.attempts or self.after))

    def wants(self, table: Table) -> bool:
        if self.tables:
            return table.name in self.tables or table.label in self.tables
        return table.is_loaded


def read_subscriptions(file: Path, only: tuple[str, ...] = (), tz: str = "UTC") -> list[Subscription]:
    tables = read_tables(file)
    if not tables:
        raise UsageError(f"{file} has no subscriptions.", _EXAMPLE)
    for name in only:
        if name not in tables:
            raise UsageError(f"{file} has no subscription {name}.", f"It has: {', '.join(tables)}")
    return [_read(file, name, values, tz) for name, values in tables.items() if not only or name in only]


def read_tables(file: Path) -> dict[str, Any]:
    return parse_toml(read_sql(file), str(file), _EXAMPLE)


def _read(file: Path, name: str, values: object, tz: str) -> Subscription:
    if not isinstance(values, dict):
        raise UsageError(f"{file}: {name} is not a subscription; each begins with a line [NAME].", _EXAMPLE)
    if not _NAME.fullmatch(name):
        raise UsageError(f"{file}: [{name}]: a name is up to 64 of the letters A to Z, digits, _ and -.")
    settings = Settings(file, name, values)
    target = _target(settings)
    where = settings.text("where")
    if where and (fault := fault_in(where)):
        raise settings.error("where", *fault)
    is_bulk = isinstance(target, MessageTarget) and target.IS_BULK
    backoff = settings.seconds("backoff", 1)
    for key in ("on", "batch"):
        if key in values and "after" in values:
            raise settings.error(key, "it does not go with after, which sends one row at a time, once.")
    return Subscription(
        name,
        file.resolve(),
        target,
        settings.names("tables"),
        where,
        settings.names("columns"),
        _ops(settings),
        settings.seconds("after", 0),
        _start(settings, "start" if isinstance(target, StreamTarget) else "now"),
        settings.count("batch", 1, least=1),
        settings.count("attempts", 20 if isinstance(target, MessageTarget) and not is_bulk else 0),
        backoff,
        settings.seconds("max_backoff", max(backoff, 2 if is_bulk else 600)),
        tz,
    )


def _target(settings: Settings) -> Target:
    keys = [key for key in KINDS if key in settings.values]
    if not keys:
        known = [*KINDS, *_SETTINGS, *_MESSAGE_SETTINGS, "batch"]
        settings.allow_only(known)
    if len(keys) != 1:
        raise UsageError(f"{settings.place} needs exactly one target: {', '.join(KINDS)}.", _EXAMPLE)
    kind = kind_of(keys[0])
    own = _MESSAGE_SETTINGS if issubclass(kind, MessageTarget) else ()
    settings.allow_only([*keys, *_SETTINGS, *own, *kind.SETTINGS])
    return kind(settings)


def _ops(settings: Settings) -> tuple[int, ...]:
    events = settings.names("on") or _EVENTS
    if unknown := [event for event in events if event not in _EVENTS]:
        raise settings.error("on", f"{unknown[0]!r} is not enter, update or leave.")
    return tuple(sorted({_EVENTS[event] for event in events}))


def _start(settings: Settings, default: str) -> int | None:
    start = settings.values.get("from", default)
    if type(start) is int and start >= 0:
        return max(start - 1, 0)
    if start not in ("start", "now"):
        raise settings.error("from", 'expected "start", "now" or a _seq.')
    return 0 if start == "start" else None

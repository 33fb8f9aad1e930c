"""Answering a request: with the current object, or with whatever can be had in time."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.cache.definition import Cached, find
from rtdw_cli.serving.cache.freshness import is_current, state_of
from rtdw_cli.serving.cache.keys import file_name, key_of
from rtdw_cli.serving.cache.shelf import Shelf, copied_definition
from rtdw_cli.warehouse.catalog import Catalog

CURRENT, STALE, MISSING, COMPUTED, DEFAULT = "current", "stale", "missing", "computed", "default"
Given = Mapping[str, str | None]

_LATE = "the cache did not answer in time"
_LEAST_SECONDS = 0.01  # in which a look-up and the ending could both be done


class Answer(NamedTuple):
    kind: str
    body: bytes = b""
    format: str = "txt"
    seq: int | None = None
    path: Path | None = None
    why: str = ""  # it is the default
    computed_at: float = 0

    @property
    def told(self) -> str:
        return f"default: {self.why}." if self.kind == DEFAULT else f"{self.kind} object, at _seq {self.seq}."

    @property
    def headers(self) -> bytes:
        """For CGI."""
        import mimetypes

        known = mimetypes.types_map.get(f".{self.format}", "text/plain")
        type_ = "application/vnd.apache.parquet" if self.format == "parquet" else f"{known}; charset=utf-8"
        seq = "" if self.seq is None else f"Rtdw-Seq: {self.seq}\r\n"
        return f"Content-Type: {type_}\r\nRtdw-Answer: {self.kind}\r\n{seq}\r\n".encode()


def look_up(folder: Path, name: str, given: Given, is_use: bool = True) -> Answer:
    """What is stored: current, stale or missing."""
    with _opened(folder) as catalog:
        return look_up_in(catalog, find(catalog, name), given, is_use)


def look_up_in(catalog: Catalog, cached: Cached, given: Given, is_use: bool = True) -> Answer:
    shelf, format_ = Shelf(catalog.folder, cached), cached.definition.format
    state = state_of(catalog, cached.plan.reads, cached.definition.tz)
    try:
        file = file_name(cached, key_of(cached, given))
    except UsageError:
        if state.shapes == cached.plan.shapes:
            raise
        return Answer(MISSING, format=format_)  # the parameter's type may have changed with its column's
    path = (shelf.folder / file).absolute()
    stored = (
        shelf.read(file, is_use) if shelf.is_set_up and state.tables.issuperset(cached.plan.tables) else None
    )
    if stored is None or catalog.stamp(stored.record.seq) != stored.record.stamp:
        return Answer(MISSING, format=format_, path=path)
    body, record = stored
    kind = CURRENT if is_current(cached, state, record.version, record.computed_at) else STALE
    return Answer(kind, body, format_, record.seq, path, computed_at=record.computed_at)


def accelerated(folder: Path, name: str, given: Given, warn: Callable[[str], None]) -> Answer:
    """The object if it is current, and otherwise the answer of its query, which is then stored."""
    asked_at, caller = time.time(), os.getppid()
    found = look_up(folder, name, given)
    if found.kind == CURRENT:
        return found
    from rtdw_cli.serving.cache.missing import answer_miss, stop_when_caller_leaves

    stop_when_caller_leaves(caller)
    warn(f"this object of {name} is {found.kind}, so there is a delay while it is computed.")
    return answer_miss(folder, name, given, asked_at)


def guaranteed(folder: Path, name: str, given: Given, duration: str) -> Answer:
    """The stored object, or else the default, within a duration of the process's start."""
    from rtdw_cli.durations import parse_duration

    seconds = parse_duration(duration, "--guaranteed").total_seconds()
    search = _Search(folder, name, given)
    search.start()
    left = seconds - _age()
    # Half is kept back for writing and ending. If it is too late already, the answer may as well be good.
    search.is_over.wait(min(left if left > _LEAST_SECONDS else seconds, threading.TIMEOUT_MAX) / 2)
    if search.mistake:
        raise search.mistake
    return search.best


def _age() -> float:
    """The seconds since this process began, waiting for the CPU and the disk included."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


class _Search(threading.Thread):
    """Makes its answer better step by step, and is left behind if a lock or a disk holds it up."""

    def __init__(self, folder: Path, name: str, given: Given) -> None:
        super().__init__(daemon=True)
        self._folder, self._query, self._given = folder, name, given
        self.best = Answer(DEFAULT, why=_LATE)
        self.is_over = threading.Event()
        self.mistake: UsageError | None = None  # in a name, which is the caller's; a value may be a visitor's

    def run(self) -> None:
        try:
            for step in (self._without_catalog, self._with_catalog):
                try:
                    step()
                except (Failure, OSError) as error:
                    self.best = self.best._replace(why=str(error).rstrip("."))
        finally:
            self.is_over.set()

    def _without_catalog(self) -> None:
        if cached := copied_definition(self._folder, self._query):
            self.best = _default(cached, _LATE)
            if stored := Shelf(self._folder, cached).read(file_name(cached, key_of(cached, self._given))):
                self.best = Answer(STALE, stored.body, cached.definition.format, stored.record.seq)

    def _with_catalog(self) -> None:
        with _opened(self._folder) as catalog:
            try:
                cached = find(catalog, self._query)
                key_of(cached, dict.fromkeys(self._given))
            except UsageError as error:
                self.mistake = error
                return
            if self.best.kind == DEFAULT:
                self.best = _default(cached, _LATE)
            found = look_up_in(catalog, cached, self._given)
            self.best = _default(cached, "there is no such object") if found.kind == MISSING else found
            self.is_over.set()  # before the catalog is closed


def _opened(folder: Path) -> closing[Catalog]:
    """The catalog alone: the rest of a warehouse takes a while to import."""
    if not Catalog.exists(folder):
        from rtdw_cli.warehouse.folder import Warehouse

        Warehouse.open(folder)  # which says what is wrong
    return closing(Catalog(folder))


def _default(cached: Cached, why: str) -> Answer:
    return Answer(DEFAULT, cached.default_bytes, cached.definition.format, why=why)

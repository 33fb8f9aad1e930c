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

_LEAST_SECONDS = 0.02  # that a look-up is given, however little time is left


class Answer(NamedTuple):
    kind: str
    body: bytes = b""
    format: str = "txt"
    seq: int | None = None
    path: Path | None = None
    why: str = ""  # it is the default
    computed_at: float = 0


def look_up(folder: Path, name: str, given: Given, is_use: bool = True) -> Answer:
    """What is stored: current, stale or missing."""
    if not Catalog.exists(folder):
        from rtdw_cli.warehouse.folder import Warehouse

        Warehouse.open(folder)  # which says what is wrong
    with closing(Catalog(folder)) as catalog:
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


def guaranteed(folder: Path, name: str, given: Given, seconds: float) -> Answer:
    """The stored object, or else the default, within some seconds of the process's start.

    A thread makes the answer better step by step, and is left behind if a lock or a disk holds it up.
    """
    answers = [Answer(DEFAULT, why="the cache did not answer in time")]
    mistakes: list[UsageError] = []

    def default(cached: Cached, why: str) -> Answer:
        return Answer(DEFAULT, cached.default_bytes, cached.definition.format, why=why)

    def without_catalog(cached: Cached) -> None:
        answers.append(default(cached, answers[0].why))
        if stored := Shelf(folder, cached).read(file_name(cached, key_of(cached, given))):
            answers.append(Answer(STALE, stored.body, cached.definition.format, stored.record.seq))

    def with_catalog() -> None:
        with closing(Catalog(folder)) as catalog:
            try:
                cached = find(catalog, name)
            except UsageError as error:
                mistakes.append(error)
                return
            if answers[-1].kind == DEFAULT:
                answers.append(default(cached, answers[0].why))
            if given.keys() != cached.plan.types.keys():
                try:
                    key_of(cached, given)
                except UsageError as error:  # the caller's mistake, whereas a bad value may be a visitor's
                    mistakes.append(error)
            found = look_up_in(catalog, cached, given)
            answers.append(default(cached, "there is no such object") if found.kind == MISSING else found)

    def look() -> None:
        copy = copied_definition(folder, name)
        for step in [lambda: copy and without_catalog(copy), with_catalog]:
            try:
                step()
            except (Failure, OSError) as error:
                answers.append(answers[-1]._replace(why=str(error).rstrip(".")))

    looking = threading.Thread(target=look, daemon=True)
    looking.start()
    # Half is kept back, since on a busy machine starting took longer than its CPU time, and so will ending.
    looking.join(min(max((seconds - time.process_time()) / 2, _LEAST_SECONDS), threading.TIMEOUT_MAX))
    if mistakes:
        raise mistakes[0]
    return answers[-1]

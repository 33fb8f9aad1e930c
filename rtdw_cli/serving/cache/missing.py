"""A miss: one caller computes the object, for as long as it is wanted, and the others wait for it."""

import os
import select
import signal
import threading
from pathlib import Path

from rtdw_cli.interrupts import interrupt_all
from rtdw_cli.serving.cache.answering import COMPUTED, CURRENT, STALE, Answer, Given, look_up_in
from rtdw_cli.serving.cache.definition import find
from rtdw_cli.serving.cache.keys import file_name, key_of
from rtdw_cli.serving.cache.readying import ready
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse

_POLL_MILLISECONDS = 50


def answer_miss(folder: Path, name: str, given: Given, asked_at: float) -> Answer:
    with Warehouse.open(folder) as warehouse:
        if warehouse.catalog.is_writable:
            return _stored(warehouse, name, given, asked_at)
        from rtdw_cli.serving.cache.computing import computing

        cached = find(warehouse.catalog, name)
        with computing(warehouse, cached, key_of(cached, given)) as (moment, [fresh]):
            return Answer(COMPUTED, fresh.render(moment.seq), cached.definition.format, moment.seq)


def _stored(warehouse: Warehouse, name: str, given: Given, asked_at: float) -> Answer:
    with ready(warehouse, name) as store:
        cached = store.cached
        key = key_of(cached, given)
        file = file_name(cached, key)
        with locks.by_name(store.private("flights"), [file]):
            found = look_up_in(warehouse.catalog, cached, given)
            # One that was begun after we asked is as good as our own, however busy its tables are.
            if found.kind == CURRENT or (found.kind == STALE and found.computed_at >= asked_at):
                return found._replace(kind=CURRENT)
            from rtdw_cli.serving.cache.computing import computing

            with computing(warehouse, cached, key) as computation:
                [fresh] = computation.objects
                [(body, record)] = store.put([fresh], computation.moment, evict=True).objects
            return Answer(COMPUTED, body, cached.definition.format, record.seq)


def stop_when_caller_leaves(parent: int) -> None:
    """End this process as SIGTERM does, once its parent has died or nobody reads its output."""
    output = select.poll()
    output.register(1, 0)  # errors and hang-ups are reported unasked

    def watch() -> None:
        while not output.poll(_POLL_MILLISECONDS) and os.getppid() == parent:
            pass
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        interrupt_all()

    threading.Thread(target=watch, daemon=True).start()

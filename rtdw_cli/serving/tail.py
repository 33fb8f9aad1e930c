"""Tailing: where in the change log to begin, how the stream names itself, and moving a cursor behind it."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from rtdw_cli.durable import sync_stdout
from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.stream.events import Batch, Commit, Declared, Event, Open, Pause, Truncate
from rtdw_cli.stream.writer import Writer, schema_line
from rtdw_cli.warehouse import past
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.batches import text_of
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.following.feed import Change, Feed

Output = Callable[[Iterator[Event]], Iterator[Event]]  # gives each event back once it is written to stdout

_COMMAND = "tail"
_THREADS = 2


@dataclass(frozen=True)
class Request:
    tables: tuple[str, ...] = ()
    where: str | None = None
    tz: str = "UTC"
    after: int | None = None  # None: where the cursor is, or else the start
    last: int | None = None
    cursor: str | None = None
    follow: bool = False
    resync: bool = False
    is_stream: bool = False  # its output is `write_stream`, which needs only the lines

    @property
    def selection(self) -> dict[str, object]:
        return {"tables": sorted(set(self.tables)), "where": self.where}


def write_stream(events: Iterator[Event], rows_only: bool = False) -> Iterator[Event]:
    """An `Output` of NDJSON. Batches are spelled on other threads while the next are read."""
    writer = Writer()
    waiting: deque[tuple[Event, Future[pa.Buffer]]] = deque()
    with ThreadPoolExecutor(_THREADS) as threads:
        for event in chain(events, [Pause()]):
            if isinstance(event, Batch):
                waiting.append((event, threads.submit(text_of, Batch(event.rows) if rows_only else event)))
            while len(waiting) > (_THREADS if isinstance(event, Batch) else 0):
                batch, lines = waiting.popleft()
                writer.write(lines.result())
                yield batch
            if isinstance(event, Open | Truncate | Declared) and not rows_only:
                writer.control(schema_line(event) if isinstance(event, Declared) else event)
            if not isinstance(event, Batch):
                yield event


def run_tail(warehouse: Warehouse, request: Request, output: Output, warn: Callable[[str], None]) -> None:
    catalog, stdout = warehouse.catalog, Writer()
    cursor = None if request.cursor is None else Cursor.read(catalog, _COMMAND, request.cursor)
    after = _start(catalog, request, cursor)
    opening = _open_line(catalog, request, cursor, after)
    with Feed(warehouse, opening.source, request.tables, request.where, request.tz) as feed:
        feed.spells = request.is_stream
        try:
            feed.check_tables()
        except Failure as missing:
            if not request.follow:
                raise
            warn(f"{str(missing).removesuffix('.')} yet; waiting for it.")
        if not (after or request.resync):
            _tell_of_horizons(catalog, feed, request, warn)
        # A cursor that is under way must not pass over changes, whatever -n says.
        last = None if cursor and cursor.seq is not None and request.after is None else request.last
        if request.resync:
            events = _afresh(warehouse, feed, request.follow)
        else:
            events = feed.follow(after, last) if request.follow else feed.read(after, last=last)
        heading: list[Event] = [opening]
        if cursor and request.after:  # it is placed even if no change follows
            heading.append(Batch([], [Commit(opening.source, str(after))], np.zeros(1, np.int64)))
        with closing(events):
            for event in output(_headed(heading, events)):
                if isinstance(event, Pause) and request.follow:
                    stdout.pause(0)  # ends the run if the reader has gone
                elif cursor and isinstance(event, Batch) and event.commits:
                    cursor = _move(catalog, cursor, int(event.commits[-1].position), request)


def _afresh(warehouse: Warehouse, feed: Feed, follow: bool) -> Generator[Change | Pause, None, None]:
    with warehouse.snapshot(feed.wants) as snapshot:
        yield from feed.whole(snapshot)
    if follow:
        yield from feed.follow(snapshot.seq)


def _tell_of_horizons(catalog: Catalog, feed: Feed, request: Request, warn: Callable[[str], None]) -> None:
    """For a reader who starts at the beginning of a log that has lost its beginning."""
    for name, label in catalog.labels().items():
        table = catalog.table(name) if feed.wants(name, label) else None
        if table and table.horizon and (request.tables or table.is_loaded):
            if request.after is not None:
                past.check_horizon(table, request.after, f"The earliest: --from {table.horizon + 1}")
            if request.last is None:
                warn(f"{past.horizon_of(table)}, so the stream begins with the rows as they were then.")


def drop_cursor(catalog: Catalog, name: str) -> None:
    with catalog.transaction():
        Cursor.find(catalog, _COMMAND, name).drop(catalog)


def list_cursors(catalog: Catalog) -> list[Cursor]:
    return list(Cursor.of(catalog, _COMMAND).values())


def _start(catalog: Catalog, request: Request, cursor: Cursor | None) -> int:
    if request.after is not None:
        if request.after > catalog.seq:
            raise UsageError(
                f"--from {request.after + 1} is still to come: the warehouse is at _seq {catalog.seq}."
            )
        return request.after
    if cursor is None or cursor.seq is None or request.resync:
        return 0
    cursor.refuse_if_restored(
        f"To send the tables whole and go on: --resync. To go on regardless: --from {cursor.seq + 1}"
    )
    if cursor.state != request.selection:
        # It would pass over changes that its usual reader has not seen.
        where = f" where {cursor.state['where']}" if cursor.state["where"] else ""
        raise UsageError(
            f"the cursor {cursor.name} follows {', '.join(cursor.state['tables']) or 'all tables'}{where}.",
            f"Ask for the same, or use another cursor. To change what it follows: --from {cursor.seq + 1}",
        )
    return cursor.seq


def _open_line(catalog: Catalog, request: Request, cursor: Cursor | None, after: int) -> Open:
    """A loader takes each stream once, so a different excerpt of the log must go by a different name."""
    if cursor:
        suffix = f"-{cursor.name}"
    elif request.tables or request.where or after or request.last is not None:
        excerpt = [request.selection, after, None if request.last is None else [request.last, catalog.seq]]
        suffix = "-" + hashlib.sha256(json.dumps(excerpt).encode()).hexdigest()[:8]
    else:
        suffix = ""
    continues = cursor is not None and cursor.seq is not None and after > 0
    # As files, because the rows may be from many sources, whose clocks must not be merged into one.
    name = f"tail-{catalog.id[:8]}{suffix}"
    return Open(name, str(after) if continues else None, files=True, afresh=request.resync)


def _headed(heading: list[Event], events: Iterator[Event]) -> Iterator[Event]:
    """Nothing is written until the request has proved sound."""
    first = list(islice(events, 1))
    yield from chain(heading, first, events)


def _move(catalog: Catalog, cursor: Cursor, seq: int, request: Request) -> Cursor:
    sync_stdout()
    with catalog.transaction():
        return cursor.move(catalog, seq, request.selection)

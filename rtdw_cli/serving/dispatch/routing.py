"""One reading of the log for many subscriptions: each change is matched once, and spelled once."""

import hashlib
import itertools
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rtdw_cli.errors import Failure
from rtdw_cli.serving.dispatch import journal
from rtdw_cli.serving.dispatch.backlog import Backlog
from rtdw_cli.serving.dispatch.couriers import MessageCourier
from rtdw_cli.serving.dispatch.gathering import gathered, halves
from rtdw_cli.serving.dispatch.lines import as_seen, with_columns
from rtdw_cli.serving.dispatch.matching import Hits, Matcher, TooMany
from rtdw_cli.serving.dispatch.resending import netted
from rtdw_cli.serving.dispatch.tables import all_tables
from rtdw_cli.serving.dispatch.waitlist import Waitlist
from rtdw_cli.sql.connection import connect
from rtdw_cli.stream.arrays import INSTANT, Indices, arrow_type, groups
from rtdw_cli.stream.events import DELETE, OPS, Batch, Rows
from rtdw_cli.stream.writer import lines_of_each
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.budget import MEMORY
from rtdw_cli.warehouse.following.feed import Feed
from rtdw_cli.warehouse.records import Table

# Handing out costs a little for each subscription, so it waits until there is this much, or for this long.
_SORTED_BYTES = 16 << 20
_SORTED_SECONDS = 0.25
_SECONDS_EACH = 0.002
_BYTES_A_HIT = 40
_SPELLED_TOGETHER = 32  # tables, which is quicker than one by one
_PARCEL_BYTES = 4 << 20  # a courier makes several copies of each


class _Found(NamedTuple):
    """Hits, each with the place of its line among `texts`, which may still be to spell."""

    members: Indices
    order: Indices
    seqs: Indices
    places: Indices
    texts: pa.Array | Rows

    @property
    def size(self) -> int:
        assert not isinstance(self.texts, Rows)
        return int(self.texts.get_total_buffer_size()) + _BYTES_A_HIT * len(self.members)


def _spelled(found: list[_Found]) -> list[_Found]:
    lines = iter(lines_of_each([each.texts for each in found if isinstance(each.texts, Rows)]))
    return [each._replace(texts=next(lines)) if isinstance(each.texts, Rows) else each for each in found]


class Router:
    """A subscription's number is its courier's place in the list."""

    def __init__(self, warehouse: Warehouse, couriers: list[MessageCourier], tz: str, erasures: str) -> None:
        self._erasures = erasures
        self._warehouse = warehouse
        self._couriers = couriers
        self._subscriptions = [courier.subscription for courier in couriers]
        self._cleanup, self._feeding = ExitStack(), ExitStack()
        self._connection = self._cleanup.enter_context(connect(warehouse.temporary / "matching", MEMORY, tz))
        self._cleanup.enter_context(self._feeding)
        self._takes = np.zeros((len(couriers), len(OPS)), np.bool_)
        for member, each in enumerate(self._subscriptions):
            self._takes[member, list(each.ops)] = True
        self._is_timed = np.array([bool(each.after) for each in self._subscriptions], np.bool_)
        views = [(each.columns, each.is_narrowed_late) for each in self._subscriptions]
        self._views = list(dict.fromkeys(views))
        self._view_of = np.array(list(map(self._views.index, views)), np.int64)
        self._active = np.zeros(len(couriers), np.bool_)
        self._tables: dict[str, Table] = {}
        self._members: dict[str, Indices] = {}  # by table, those that want it and fit it
        self._matchers: dict[tuple[str, object], Matcher] = {}
        self._surveyed = -1
        self._feed: Feed | None = None
        self._found: list[_Found] = []

    def close(self) -> None:
        self._cleanup.close()

    def catch_up(self, upto: int) -> None:
        """Read up to a `_seq`, for every subscription that has room."""
        if upto != self._surveyed:
            self._survey()
            self._surveyed = upto
        ready = {
            member: courier.queue.end.seq - 1
            for member, courier in enumerate(self._couriers)
            if courier.queue.end.seq <= upto and courier.queue.has_room and not courier.is_broken
        }
        if not ready:
            return
        # Those that keep up go first, and don't wait while old changes are read again for the others.
        # Before a horizon, only some of the tables can be read.
        lead, horizon = max(ready.values()), max((each.horizon for each in self._tables.values()), default=0)
        parties = defaultdict(list)
        for member, seq in ready.items():
            parties[seq if seq == lead or seq < horizon else horizon].append(member)
        for _, party in sorted(parties.items(), reverse=True):
            self._read(party, min(ready[member] for member in party), upto)

    def _survey(self) -> None:
        """When tables or columns have changed, see again which subscriptions fit which."""
        tables = all_tables(self._warehouse.catalog)
        known, self._tables = self._tables, tables
        if {name: each.columns for name, each in tables.items()} == {n: t.columns for n, t in known.items()}:
            return
        self._matchers.clear()
        problems: dict[int, Failure] = {}
        for name, table in tables.items():
            wanting = [member for member, each in enumerate(self._subscriptions) if each.wants(table)]
            self._members[name] = np.array(wanting, np.int64)
            misfits = self._misfits(table, wanting) if wanting else {}
            self._members[name] = np.setdiff1d(self._members[name], np.array(list(misfits), np.int64))
            problems = misfits | problems
        fitting = {member for name in tables for member in self._members[name].tolist()}
        for member, courier in enumerate(self._couriers):
            courier.is_broken = False
            if member in problems and (courier.subscription.tables or member not in fitting):
                courier.fail(problems[member])
        self._feeding.close()
        self._feed = self._feeding.enter_context(Feed(self._warehouse, "dispatch", list(tables)))
        self._feed.resends = False  # rows that come again would set off their actions again

    def _misfits(self, table: Table, wanting: list[int]) -> dict[int, Failure]:
        shape = journal.source_shape(table.shape)
        values = pa.schema({name: arrow_type(type_) for name, type_ in shape.types.items()}).empty_table()
        none = np.empty(0, np.int64)
        rows = Rows(table.name, shape, values, none, none, pa.array(none), pa.array([], INSTANT))
        _, misfits = self._matcher(rows).match(rows, np.ones(len(self._couriers), np.bool_))
        problems = {
            member: f"where does not fit {table.label}: {misfit.reason}"
            for member, misfit in misfits.items()
            if misfit.lacks_column or self._subscriptions[member].tables
        }
        for member in wanting:
            if missing := [name for name in self._subscriptions[member].columns if name not in shape.columns]:
                problems[member] = f"{table.label} has no column {missing[0]}."
        remedy = f"Its columns: {', '.join(shape.columns)}"
        return {member: Failure(problem, remedy) for member, problem in problems.items()}

    def _matcher(self, rows: Rows) -> Matcher:
        name, key = rows.table, (rows.table, tuple(rows.shape.types.items()))
        if key not in self._matchers:
            wheres = {each: self._subscriptions[each].where for each in self._members[name].tolist()}
            self._matchers[key] = Matcher(
                self._connection, name, self._tables[name].label, rows.shape, wheres
            )
        return self._matchers[key]

    def _read(self, members: list[int], after: int, upto: int) -> None:
        self._active[:] = False
        self._active[members] = True
        for member in members:
            if isinstance(queue := self._couriers[member].queue, Backlog):
                queue.rewind()
        wanted = {
            name
            for name, table in self._tables.items()
            if table.last_seq > after and self._active[self._members[name]].any()
        }
        if wanted:
            assert self._feed is not None
            with self._warehouse.snapshot(lambda name, _: name in wanted) as snapshot:
                self._route_all(gathered(self._feed.between(snapshot, after, upto)), after)
        self._hand_out(upto, after)

    def _route_all(self, batches: Iterable[Batch], after: int) -> None:
        reached, since = after, time.monotonic()
        for batch in itertools.chain.from_iterable(map(self._routed, batches)):
            reached = int(batch.commits[-1].position) if batch.commits else reached
            size = sum(each.size for each in self._found)
            if size > _SORTED_BYTES or time.monotonic() - since > _SORTED_SECONDS + _SECONDS_EACH * len(
                self._couriers
            ):
                self._hand_out(reached, after)
                since = time.monotonic()
                if not self._active.any():
                    return

    def _routed(self, batch: Batch) -> Iterator[Batch]:
        """Route a batch, in parts if it has too many hits for memory. Each is given back when it is done."""
        earlier = spelled = len(self._found)
        try:
            for rows in batch.rows:
                changes, truncates = journal.unpacked(rows)
                for part in self._between(netted(self._warehouse.catalog, changes), truncates):
                    self._route(part)
                if len(self._found) - spelled >= _SPELLED_TOGETHER or rows is batch.rows[-1]:
                    self._found[spelled:], spelled = _spelled(self._found[spelled:]), len(self._found)
        except TooMany:
            del self._found[earlier:]
        else:
            yield batch
            return
        for half in halves(batch):
            yield from self._routed(half)

    def _between(self, rows: Rows, truncates: list[journal.Truncation]) -> Iterator[Rows]:
        """The runs of rows between a journal's truncates, each of which is routed in its turn."""
        for line, seq, text in truncates:
            yield rows.where(rows.lines < line)
            rows, members = rows.where(rows.lines > line), self._members[rows.table]
            members = members[self._active[members] & self._takes[members, DELETE]]
            for member in members[self._is_timed[members]]:
                if isinstance(queue := self._couriers[member].queue, Waitlist) and seq >= queue.end.seq:
                    queue.clear(rows.table)
            members = members[~self._is_timed[members]]
            order, seqs, places = (np.full(len(members), each) for each in (line, seq, 0))
            self._found.append(_Found(members, order, seqs, places, pa.array([text])))
        yield rows

    def _route(self, rows: Rows) -> None:
        if not len(rows):
            return
        assert rows.tx is not None
        active = np.zeros_like(self._active)
        active[self._members[rows.table]] = True
        hits, misfits = self._matcher(rows).match(rows, active & self._active)
        for member, misfit in misfits.items():
            if self._couriers[member].queue.end.seq <= rows.tx[-1].as_py():
                self._stop(member, rows, misfit.reason)
        is_timed = self._is_timed[hits.members]
        if is_timed.any():
            self._tell_waitlists(rows, Hits(*(each[is_timed] for each in hits)))
        is_taken = self._takes[hits.members, hits.ops] & ~is_timed
        if not is_taken.any():
            return
        hits = Hits(*(each[is_taken] for each in hits))
        for view, chosen in groups(self._view_of[hits.members]).items():
            members, places, ops = (each[chosen] for each in hits)
            distinct, among = np.unique(places * len(OPS) + ops, return_inverse=True)
            columns, is_narrowed_late = self._views[view]
            if is_narrowed_late:
                columns = (*columns, *rows.shape.key) if rows.shape.key else ()
            seen = with_columns(as_seen(rows, *np.divmod(distinct, len(OPS))), columns)
            seqs = rows.tx.to_numpy()[places]
            self._found.append(_Found(members, rows.lines[places], seqs, among, seen))

    def _stop(self, member: int, rows: Rows, reason: str) -> None:
        self._active[member] = False
        remedy = "Its cursor stays where it is. Mend the condition, perhaps with try_cast, and run it again."
        self._couriers[member].fail(Failure(f"where fails on a row of {rows.table}: {reason}", remedy))

    def _tell_waitlists(self, rows: Rows, hits: Hits) -> None:
        assert rows.tx is not None
        for member, chosen in groups(hits.members).items():
            queue, places = self._couriers[member].queue, hits.rows[chosen]
            assert isinstance(queue, Waitlist)
            marks = self._marks(rows.tx.to_numpy()[places]).to_pylist()
            queue.take(as_seen(rows, places, hits.ops[chosen]), marks)

    def _hand_out(self, reached: int, after: int) -> None:
        """Give each subscription its lines in order. All up to `reached` has been read."""
        found, self._found = self._found, []
        if any(len(each.members) for each in found):
            starts = np.cumsum([0, *(len(each.texts) for each in found)])
            places = np.concatenate([each.places + start for each, start in zip(found, starts, strict=False)])
            members = np.concatenate([each.members for each in found])
            order = np.concatenate([each.order for each in found])
            seqs = np.concatenate([each.seqs for each in found])
            texts, by_line = (
                pa.concat_arrays([each.texts for each in found]),
                np.argsort(order, kind="stable"),
            )
            marks, parcel = self._marks(seqs), _PARCEL_BYTES * len(texts) // texts.nbytes + 1
            found.clear()
            for member, chosen in groups(members[by_line]).items():
                queue, own = self._couriers[member].queue, by_line[chosen]
                if self._active[member] and isinstance(queue, Backlog):
                    for part in np.array_split(own, len(own) // parcel or 1):
                        queue.add(seqs[part], marks.take(part), texts.take(places[part]))
        for member in np.flatnonzero(self._active).tolist():
            courier = self._couriers[member]
            is_further = reached > after and reached >= courier.queue.end.seq - 1
            courier.queue.reach(reached)
            # It stays in until a transaction has ended, or a large one would be read over and over.
            if courier.queue.is_full and is_further:
                self._active[member] = False
            courier.poke()

    def _marks(self, seqs: Indices) -> pa.Array:
        distinct, among = np.unique(seqs, return_inverse=True)
        stamp = cache(self._warehouse.catalog.stamp)
        marks: list[str] = []
        while len(marks) < len(distinct):  # a writer's commits share a stamp, so few are looked up
            first = stamp(int(distinct[len(marks)]))
            end = bisect_left(distinct, True, len(marks), key=lambda seq: stamp(int(seq)) != first)
            marks += [hashlib.sha256((first + self._erasures).encode()).hexdigest()[:12]] * (end - len(marks))
        return pa.array(marks, pa.string()).take(among)

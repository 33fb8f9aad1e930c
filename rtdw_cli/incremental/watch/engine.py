"""One step of all standing queries: from the inputs' changes to the changes of every result."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import duckdb

from rtdw_cli.errors import Failure
from rtdw_cli.incremental.core.delta import all_of
from rtdw_cli.incremental.shapes import MEMBER
from rtdw_cli.incremental.watch import windows
from rtdw_cli.incremental.watch.building import build_views
from rtdw_cli.incremental.watch.groups import Group, explained
from rtdw_cli.incremental.watch.inputs import Inputs, Missing
from rtdw_cli.incremental.watch.reading import Wanted
from rtdw_cli.incremental.watch.results import Batches, Result, Sender
from rtdw_cli.incremental.watch.tables import Source
from rtdw_cli.incremental.watch.views import View
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier


class Engine:
    def __init__(self, connection: Connection, inputs: Inputs, sender: Sender, tz: str) -> None:
        self.groups: list[Group] = []
        self.wanted: dict[str, Wanted] = {}  # by table
        # For each result that has been sent, a digest of what it depends on besides rows; "" if unknown.
        self.identities: dict[str, str] = {}
        self._connection, self._inputs, self._sender, self._tz = connection, inputs, sender, tz
        self._read: set[str] = set()  # the queries that others read, by name in lower case
        self._readable: dict[str, Source] = {}
        self._workers = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))

    @property
    def views(self) -> list[View]:
        return [result.view for group in self.groups for result in group.results]

    def take(self, groups: list[Group]) -> None:
        """Run these from now on. The next step must hold the inputs still."""
        earlier = {(*group.queries.items(), group.upstream): group for group in self.groups}
        self.groups = [earlier.pop((*group.queries.items(), group.upstream), group) for group in groups]
        for group in earlier.values():
            self._demolish(group)
        for name in self.identities.keys() - {name for group in groups for name in group.queries}:
            self._sender.remove(name)
            del self.identities[name]
        self._read = {name for group in groups for name in group.upstream}
        self.wanted = wanted_by(groups)

    def step(self, clock: int, holds_still: bool = False) -> None:
        """While the inputs hold still, a query that is built again has the result that it had."""
        ahead = {} if holds_still else self._advance_side_by_side(clock)
        for group in self.groups:
            found = self._sources(group)
            may_recover = group.problem and any(source and source.has_moved for source in found.values())
            if found != group.built_on or (may_recover and not holds_still):
                self._build(group, found, clock, holds_still)
                continue
            for result in group.results:
                if holds_still:
                    self._offer(result)
                    continue
                with _blaming(group):
                    batches = ahead[result].result() if result in ahead else self._advance(result, clock)
                    self._sender.send_changes(result, batches)

    def send_owed(self) -> None:
        for group in self.groups if self._sender.owed else ():
            with _blaming(group):
                for result in group.results:
                    self._sender.send_owed(result)

    def settle(self) -> None:
        for view in self.views:
            view.settle()

    def forget_expired(self, clock: int) -> None:
        """Free the rows of stdin that every query has left behind."""
        for name, table in self._inputs.stdin.tables.items() if self._inputs.stdin else ():
            readers = [group for group in self.groups if name in group.tables]
            uses = [
                use for group in readers for result in group.results for use in result.view.horizons_of(name)
            ]
            if uses and all(uses) and all(group.results for group in readers):
                needed = " OR ".join({f"({all_of(sorted(use))})" for use in uses})
                table.forget({min(use) for use in uses if len(use) == 1}, windows.at(needed, clock))

    def _sources(self, group: Group) -> dict[str, Source | None]:
        tables = {name: self._inputs.source(name) for name in sorted(group.tables)}
        return tables | {name: self._readable.get(name) for name in sorted(group.upstream)}

    def _advance_side_by_side(self, clock: int) -> dict[Result, Future[Batches]]:
        """Most of a small step is DuckDB's planning, which uses one core a statement."""
        independent = [
            result
            for group in self.groups
            if not group.upstream and self._sources(group) == group.built_on
            for result in group.results
            if not result.view.why_recomputed
        ]
        if len(independent) < 2:
            return {}
        ahead = {result: self._workers.submit(self._advance, result, clock) for result in independent}
        wait(ahead.values())
        return ahead

    def _advance(self, result: Result, clock: int) -> Batches:
        view = result.view
        changes = view.advance(clock)
        if read := self._read_members(view):
            changes = changes and view.kept(changes)
        for member, name in read:
            source = self._readable[name]
            source.has_moved = changes is not None
            source.changes = changes and changes._replace(
                relation=_rows_of(result, member, changes.relation, ", _weight")
            )
        return result.fetch(changes) if changes and not self._sender.owed.issuperset(view.names) else iter(())

    def _build(self, group: Group, found: dict[str, Source | None], clock: int, holds_still: bool) -> None:
        self._demolish(group)
        group.built_on, group.problem = found, None
        sources = {name: source for name, source in found.items() if source is not None}
        try:
            for name in sorted(found.keys() - sources.keys()):
                raise (
                    Missing(f"it reads {name}, which has no result.")
                    if name in group.upstream
                    else self._inputs.why_not(name)
                )
            for view in build_views(self._connection, self._inputs, group, sources, clock):
                group.results.append(Result(view))
        except duckdb.Error as error:
            if not isinstance(error, duckdb.ProgrammingError | duckdb.DataError):
                raise
            group.problem = explained(group.title, error)
        except Failure as failure:
            group.problem = type(failure)(f"{group.title}: {failure}", failure.remedy)
        if group.problem:
            self._demolish(group)
            self.identities.update(dict.fromkeys(group.queries.keys() & self.identities.keys(), ""))
        for result in group.results:
            basis = self._basis(group, result, sources)
            for name in result.view.names:
                text = f"{basis} {group.queries[name]}".encode()
                identity = basis and hashlib.blake2b(text, digest_size=8).hexdigest()
                if not (holds_still and identity and self.identities.get(name) == identity):
                    self._sender.owed.add(name)
                elif result.may_differ(has_key=name not in self._sender.bags):
                    self._sender.doubtful.add(name)
                self.identities[name] = identity
            self._offer(result)

    def _basis(self, group: Group, result: Result, sources: Mapping[str, Source]) -> str:
        """What the results depend on, besides their SQL and the rows."""
        if not result.view.is_repeatable or not all(source.lineage for source in sources.values()):
            return ""
        read = [
            (
                source.lineage,
                [(name, type_) for name, type_ in source.columns.items() if name in group.wanted],
            )
            for source in sources.values()
        ]
        return repr((self._tz, read, result.shape.types, result.shape.key))

    def _offer(self, result: Result) -> None:
        """Make sources of the results that other queries read."""
        view = result.view
        for member, name in self._read_members(view):
            if name not in self._readable:
                self._readable[name] = _as_source(result, member, self.identities[view.names[member]])

    def _read_members(self, view: View) -> list[tuple[int, str]]:
        names = enumerate(map(str.lower, view.names)) if self._read else ()
        return [(member, name) for member, name in names if name in self._read]

    def _demolish(self, group: Group) -> None:
        for result in group.results:
            result.view.drop()
        group.results = []
        for name in group.queries:
            self._readable.pop(name.lower(), None)


def wanted_by(groups: list[Group]) -> dict[str, Wanted]:
    wanted: dict[str, Wanted] = {}
    for group in groups:
        for name in group.tables:
            wanted[name] = wanted.get(name, Wanted()) | group.wanted
    return wanted


def _as_source(result: Result, member: int, identity: str) -> Source:
    view = result.view
    columns = dict(zip(result.labels, result.types, strict=True))
    key = tuple(result.labels[place] for place in view.key or ())
    return Source(
        columns,
        key,
        lambda: _rows_of(result, member, view.present()),
        identity or None,
        view.depends_on_order,
    )


def _rows_of(result: Result, member: int, relation: str, extra: str = "") -> str:
    fields = ", ".join(f"_r{place} AS {identifier(label)}" for place, label in enumerate(result.labels))
    return f"(SELECT {fields}{extra} FROM {relation} WHERE {MEMBER} = {member})"


@contextmanager
def _blaming(group: Group) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, OSError) as error:  # Arrow's reader passes DuckDB's errors on as OSError
        if getattr(error, "errno", None):
            raise
        raise explained(group.title, error) from None

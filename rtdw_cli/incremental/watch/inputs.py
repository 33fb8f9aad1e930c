"""Where a table's name leads: to stdin once stdin has had that table, and otherwise to the warehouse."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from rtdw_cli.errors import Failure
from rtdw_cli.incremental.watch.reading import Wanted
from rtdw_cli.incremental.watch.stdin import Stdin
from rtdw_cli.incremental.watch.stored import Stored
from rtdw_cli.incremental.watch.tables import Source
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.missing import listed, the_tables

_RESTART = "To run it, start rtdw-watch again."


class Missing(Failure):
    """A table that may yet come."""


class Inputs:
    def __init__(
        self, connection: Connection, stored: Stored | None, stdin: Stdin | None, follows: bool
    ) -> None:
        self.stored, self.stdin = stored, stdin
        self._connection, self._follows = connection, follows

    @contextmanager
    def advanced(self, wanted: dict[str, Wanted], to: int | None = None) -> Iterator[None]:
        """Take in what has changed, or if `to` is given, only the warehouse's changes up to that `_seq`."""
        if self.stdin is not None:
            self.stdin.want(wanted)
            if to is None:
                self.stdin.advance()
            wanted = {name: columns for name, columns in wanted.items() if self._piped(name) is None}
        with self.stored.advanced(wanted, to) if self.stored else nullcontext():
            yield

    def source(self, name: str) -> Source | None:
        if self.stdin is not None and name in self.stdin.unread:
            return None
        return self._piped(name) or (self.stored.source(name) if self.stored else None)

    def why_not(self, name: str) -> Failure:
        if self.stdin is not None and name in self.stdin.unread:
            return Failure(f"the rows of {name} have gone by on stdin, and were not kept.", _RESTART)
        names = list(self.stored.warehouse.catalog.labels().values()) if self.stored else []
        remedy = the_tables(names)
        if self.stdin is not None:
            piped = {*self.stdin.tables, *self.stdin.unread}
            remedy = f"On stdin: {listed(piped) or 'none'}. Stored: {listed(names) or 'none'}."
        return Missing(f"there is no table {name}.", remedy)

    def check_kept(self, name: str, wanted: Wanted, horizons: set[str] | None = None) -> None:
        """A query that comes late can read only as much of stdin as was kept for the others."""
        table = self.stdin.tables.get(name) if self.stdin else None
        if table is None:
            return
        if lost := sorted(label for label in table.arrivals.lost if label in wanted):
            raise Failure(
                f"the values of {name}.{lost[0]} have gone by on stdin, and were not kept.", _RESTART
            )
        if horizons is not None and table.horizons is not None and not horizons & table.horizons:
            raise Failure(f"the older rows of {name} have gone by on stdin, and were not kept.", _RESTART)

    def prefetch(self, source: Source) -> None:
        for table in self.stored.tables.values() if self.stored and self._follows else ():
            if table.source is source:
                table.prefetch()

    def expose(self, sql: str, sources: Mapping[str, Source]) -> None:
        """Let the SQL read the sources by their names."""
        stored = {
            name for name, source in sources.items() if self.stored and self.stored.source(name) is source
        }
        if self.stored and stored:
            self.stored.expose(sql, stored)
        for name in sources.keys() - stored:
            statements = [f"CREATE OR REPLACE VIEW main.{identifier(name)} AS FROM {sources[name].present()}"]
            schema, _, rest = map(identifier, name.partition("."))
            if "." in name.strip("."):
                statements += [
                    f"CREATE SCHEMA IF NOT EXISTS {schema}",
                    f"CREATE OR REPLACE VIEW {schema}.{rest} AS FROM main.{identifier(name)}",
                ]
            self._connection.execute(";".join(statements))

    def _piped(self, name: str) -> Source | None:
        table = self.stdin.tables.get(name) if self.stdin else None
        return table.source if table else None

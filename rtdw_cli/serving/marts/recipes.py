"""The recipe of a mart, and the one for plain SQL."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.marts.definition import OWNER, Mart, Reading
from rtdw_cli.serving.marts.recipe import Changes, Inputs, Recipe, Whole
from rtdw_cli.sql import statements
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.views import typed


class Engine(Protocol):
    """Runs marts' SQL elsewhere, on copies of the tables."""

    def seq_for(self, earliest: int) -> int:
        """The `_seq` that its copies are exact at. It fails if that would be before `earliest`."""

    def compute(self, connection: Connection, sql: str, tz: str, local: Collection[str]) -> str:
        """A SELECT of the result. It has no copies of the `local` tables."""


def recipe_of(mart: Mart, engine: Engine | None = None) -> Recipe:
    if mart.definition.model is None:
        sql, reading = mart.definition.sql, mart.reading
        return RemoteQuery(sql, reading, engine, mart.definition.tz) if engine else Query(sql, reading)
    from rtdw_cli.serving.marts.models import recipe_for

    return recipe_for(mart.definition)


@dataclass(frozen=True)
class Query:
    """A user's SELECT. If it is a plain copy of a keyed table, it is run on the changed rows alone."""

    sql: str
    reading: Reading

    @property
    def reads(self) -> Sequence[str]:
        return self.reading.tables

    @property
    def is_volatile(self) -> bool:
        return self.reading.is_volatile

    def compute(self, inputs: Inputs) -> Whole | Changes:
        if self.reading.folder:
            inputs.connection.execute(f"SET file_search_path = {literal(self.reading.folder)}")
        select = only_select(inputs.connection, self.sql)
        source = self._copied(inputs, select)
        if source is None:
            return Whole(select)
        if inputs.since is None or inputs.has_new_marts:
            return Whole(select, tuple(column.label for column in source.key_columns))
        return _copy_changes(inputs, inputs.since, source, select)

    def _copied(self, inputs: Inputs, select: str) -> Table | None:
        """The table that the SQL copies, if its whole key comes along."""
        tables = [table for table in inputs.snapshot.tables.values() if table.label.lower() in self.reads]
        if self.reading.copy_renames is None or not tables or tables[0].owner == "rtdw-agg":
            return None
        kept = {name.lower() for name in inputs.connection.sql(select).columns} - {*self.reading.copy_renames}
        key = {column.label.lower() for column in tables[0].key_columns}
        return tables[0] if key and key <= kept else None


@dataclass(frozen=True)
class RemoteQuery(Query):
    engine: Engine
    tz: str

    def compute(self, inputs: Inputs) -> Whole:
        whole = super().compute(replace(inputs, since=None))
        assert isinstance(whole, Whole)
        read = (table for table in inputs.snapshot.tables.values() if table.label.lower() in self.reads)
        marts = [table.label for table in read if table.owner == OWNER]
        return whole._replace(sql=self.engine.compute(inputs.connection, whole.sql, self.tz, marts))


def only_select(connection: Connection, sql: str) -> str:
    """The one statement, fit to go in parentheses."""
    parsed = statements.parse(connection, sql)
    if len(parsed) != 1 or not statements.answers(parsed[0]) or parsed[0].type.name == "EXPLAIN":
        raise UsageError("its SQL must be one SELECT.", "For steps, use WITH, or a mart on a mart.")
    return parsed[0].query.rstrip("; \t\n") + "\n"


def _copy_changes(inputs: Inputs, since: int, source: Table, select: str) -> Changes:
    era = Era.all(inputs.connection, source, inputs.snapshot.files(source.name))[-1]
    fields = ", ".join(f"{typed(each)} AS {identifier(each.label)}" for each in source.live_columns)
    key = ", ".join(f"{typed(each)} AS {identifier(each.label)}" for each in source.key_columns)
    labels = ", ".join(identifier(each.label) for each in source.key_columns)
    latest = f"SELECT {fields} FROM {era.began(since, inputs.seq)} ANTI JOIN rtdw_ended USING (_ord)"
    inputs.connection.execute(f"""
        CREATE TEMP TABLE rtdw_ended AS SELECT {era.keys}, _ord FROM {era.ended(since, inputs.seq)};
        CREATE TEMP TABLE rtdw_upserts AS WITH {identifier(source.label)} AS ({latest}) FROM ({select})
    """)
    gone = f"FROM (SELECT DISTINCT {key} FROM rtdw_ended) ANTI JOIN rtdw_upserts USING ({labels})"
    return Changes("FROM rtdw_upserts", gone)

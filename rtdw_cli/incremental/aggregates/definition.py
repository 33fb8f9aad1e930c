"""What the catalog keeps of an aggregate, and its levels."""

import re
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from rtdw_cli.errors import UsageError
from rtdw_cli.incremental.aggregates.grains import Calendar, Grain, parse_grains
from rtdw_cli.incremental.core.plan import Field, Plan
from rtdw_cli.stream import types
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.records import Table

KIND = "agg"  # of its entry in the catalog, and of its cursor
BUCKET = "_first"  # the state's key for time
GROUP = "_group"  # the key of both tables of a level


class Definition(msgspec.Struct, frozen=True):
    name: str
    sql: str
    time: str | None = None
    grains: tuple[str, ...] = ()  # from the finest
    tz: str = "UTC"


class InputTable(msgspec.Struct, frozen=True):
    """A table as it was when the plan was made."""

    name: str
    id: int
    columns: dict[str, tuple[int, str]]  # ids and types, by label

    @classmethod
    def of(cls, table: Table) -> "InputTable":
        return cls(table.name, table.id, {each.label: (each.id, each.type) for each in table.live_columns})


class Measure(NamedTuple):
    name: str
    type: str
    kind: str  # count, sum or other. Where a bucket has no row, a count or a sum is as good as 0.


class Level(NamedTuple):
    name: str  # read as agg.NAME
    grain: Grain | None
    plan: Plan

    @property
    def result_table(self) -> str:
        return f"agg.{self.name}"

    @property
    def state_table(self) -> str:
        return f"rtdw.state_of_{self.name}"

    @property
    def result_columns(self) -> dict[str, str]:
        return {each.name: each.type for each in self.plan.outputs}


class Aggregate(msgspec.Struct, frozen=True):
    definition: Definition
    plan: Plan  # if there are grains, its first key is the time itself
    inputs: dict[str, InputTable]  # by the plan's names for them

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def tz(self) -> str:
        return self.definition.tz

    @property
    def grains(self) -> list[Grain]:
        return parse_grains(self.definition.grains)

    @property
    def time(self) -> Field:
        return self.plan.keys[0]

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.tz, self.time.type)

    @property
    def levels(self) -> list[Level]:
        """From the finest."""
        return [self._level(grain) for grain in self.grains] or [Level(self.name, None, self.plan)]

    @property
    def tables(self) -> list[str]:
        """Its own."""
        return [table for level in self.levels for table in (level.state_table, level.result_table)]

    @property
    def group_columns(self) -> list[str]:
        measures = [measure.name for measure in self.measures]
        return [each.name for each in self.plan.outputs if each.name not in measures]

    @property
    def measures(self) -> list[Measure]:
        kinds = {"_count": "count"} | {part.name: part.function for part in self.plan.parts}
        return [
            Measure(
                each.name, each.type, kind if (kind := kinds.get(each.sql)) in ("count", "sum") else "other"
            )
            for each in self.plan.outputs
            if re.search(r"\b(_count|_p\d+)\b", each.sql)
        ]

    def numeric_measure(self, name: str | None) -> Measure | None:
        """The first, unless one is named. None if it has none."""
        numbers = [
            each for each in self.measures if types.is_number(each.type.lower()) or each.type == "HUGEINT"
        ]
        found = next((each for each in numbers if name is None or each.name.lower() == name.lower()), None)
        if found is None and name is not None:
            listed = ", ".join(each.name for each in numbers) or "none"
            raise UsageError(f"{self.name} has no numeric measure {name}.", f"Those that it has: {listed}.")
        return found

    def level(self, grain: str | None) -> Level:
        """The finest, unless one is named."""
        for level in self.levels:
            if grain is None or (level.grain and level.grain.name == grain):
                return level
        have = ", ".join(self.definition.grains) or "none"
        raise UsageError(f"{self.name} has no grain {grain}.", f"Its grains: {have}.")

    def cursor(self, catalog: Catalog) -> Cursor:
        return Cursor.read(catalog, KIND, self.name)

    def _level(self, grain: Grain) -> Level:
        plan, type_ = self.plan, self.calendar.bucket_type
        keys = (Field(BUCKET, self.calendar.bucket(grain, self.time.sql), type_), *plan.keys[1:])
        outputs = (Field("bucket", BUCKET, type_), *plan.outputs)
        return Level(f"{self.name}_{grain.name}", grain, replace(plan, keys=keys, outputs=outputs))


def from_entry(entry: Any) -> Aggregate:
    return msgspec.convert(entry, Aggregate)


def all_aggregates(catalog: Catalog) -> list[Aggregate]:
    return [from_entry(entry) for entry in catalog.entries(KIND).values()]


def find(catalog: Catalog, name: str) -> Aggregate:
    return find_level(catalog, name, None, by_level=False)[0]


def find_level(
    catalog: Catalog, name: str, grain: str | None, by_level: bool = True
) -> tuple[Aggregate, Level]:
    """By an aggregate's name and perhaps a grain, or by a level's name: sales, sales_1h or agg.sales_1h."""
    wanted, aggregates = name.lower().removeprefix("agg."), all_aggregates(catalog)
    for aggregate in aggregates:
        if aggregate.name.lower() == wanted:
            return aggregate, aggregate.level(grain)
        for level in aggregate.levels if by_level else ():
            if level.name.lower() == wanted:
                return aggregate, aggregate.level(grain) if grain else level
    names = ", ".join(each.name for each in aggregates) or "none yet; rtdw-agg add makes one"
    raise UsageError(f"there is no aggregate {name}.", f"The aggregates: {names}.")


class Listed(NamedTuple):
    name: str
    tables: list[str]  # as queries name them
    time: str | None
    grains: tuple[str, ...]
    tz: str
    seq: int | None  # at which what is stored is exact
    behind: int  # changes to its inputs since then
    sql: str


def listing(catalog: Catalog) -> list[Listed]:
    listed = []
    with catalog.transaction(writing=False):
        for aggregate in all_aggregates(catalog):
            defined, cursor = aggregate.definition, aggregate.cursor(catalog)
            inputs = filter(None, (catalog.table(each.name) for each in aggregate.inputs.values()))
            behind = sum(max(table.changes - cursor.state.get(table.name, 0), 0) for table in inputs)
            tables = [level.result_table for level in aggregate.levels]
            listed.append(
                Listed(
                    defined.name,
                    tables,
                    defined.time,
                    defined.grains,
                    defined.tz,
                    cursor.seq,
                    behind,
                    defined.sql,
                )
            )
    return listed

"""A SELECT, taken apart. Every `sql` is DuckDB's, and every `type` as DuckDB prints it."""

from enum import StrEnum

import msgspec


class Unmaintainable(Exception):
    """Why a query can only be recomputed. It reads on from "it can't be kept up to date because"."""


class Method(StrEnum):
    """How a part of the state follows changes."""

    WEIGHTS = "weights"  # counts and exact sums: add and subtract
    INSERTS = "inserts"  # combine with what is inserted; after a delete, from the group's rows
    EXTREME = "extreme"  # the same, but only deleting the extreme itself needs the rows
    ROWS = "rows"  # always from the group's rows


class Source(msgspec.Struct, frozen=True):
    """An item of FROM. Other SQL of the plan reads it as "alias"."column"."""

    alias: str
    table: str  # in lower case and unquoted: orders, agg.sales
    columns: dict[str, str]  # the types of those that are read
    left_join_on: str | None = None  # the conditions of inner joins are among the plan's


class Field(msgspec.Struct, frozen=True):
    name: str
    sql: str
    type: str


class Part(msgspec.Struct, frozen=True):
    """An aggregate that the state keeps. An average takes two: a sum and a count."""

    name: str
    sql: str
    type: str
    method: Method
    function: str
    argument: str = ""  # unless the method is ROWS

    def combined(self, value: str) -> str:
        """The aggregate that makes one value of several groups' values."""
        total = f"coalesce(sum({value}), 0)" if self.function == "count" else f"{self.function}({value})"
        return f"CAST({total} AS {self.type})"


class Plan(msgspec.Struct, frozen=True):
    sources: tuple[Source, ...]
    conditions: tuple[str, ...]  # all must hold
    outputs: tuple[Field, ...]  # over the state if it is grouped, else over the sources
    is_grouped: bool = False
    keys: tuple[Field, ...] = ()
    parts: tuple[Part, ...] = ()
    having: str | None = None  # over the state
    # Only if analysis was asked to allow what reads across groups. `result` then needs the whole state.
    distinct: bool = False
    ending: str = ""  # QUALIFY, ORDER BY, LIMIT and OFFSET, over the state

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(source.table for source in self.sources))

    @property
    def key_names(self) -> list[str]:
        return [key.name for key in self.keys]

    @property
    def state_columns(self) -> dict[str, str]:
        """Their types, by name."""
        keys = {key.name: key.type for key in self.keys}
        return keys | {"_count": "BIGINT"} | {part.name: part.type for part in self.parts}

    @property
    def by_weights_alone(self) -> bool:
        return all(part.method == Method.WEIGHTS for part in self.parts)

    @property
    def needs_rows(self) -> bool:
        """Whether some change to a group can call for all its rows."""
        return any(part.method != Method.WEIGHTS for part in self.parts)

    @property
    def rolls_up(self) -> bool:
        return all(part.method != Method.ROWS for part in self.parts)

    def columns_of(self, table: str) -> dict[str, str]:
        """The types of the table's columns that are read."""
        sources = (source for source in self.sources if source.table == table)
        return {name: type_ for source in sources for name, type_ in source.columns.items()}

"""What the catalog keeps of a cached query."""

import json
from binascii import a2b_base64
from typing import Any, NamedTuple, Self

from rtdw_cli.errors import UsageError
from rtdw_cli.warehouse.catalog import Catalog

KIND = "cache"  # of its entry in the catalog
DEFAULT_MAX_SIZE = 10**9


class Definition(NamedTuple):
    """What the user asked for."""

    name: str
    sql: str
    format: str  # the files' suffix
    values: dict[str, str]  # by parameter: a SELECT, or a list with commas
    types: dict[str, str]
    tz: str = "UTC"
    template: str | None = None  # its text
    title: str | None = None
    pivot: str | None = None
    default: str | None = None  # in base64
    folder: str | None = None  # absolute
    group: int | None = None
    max_size: int = DEFAULT_MAX_SIZE
    max_age: float | None = None


class Reads(NamedTuple):
    """What an answer depends on."""

    tables: list[list[str]]  # schemas and names, in lower case
    whole_warehouse: bool  # any commit may change it
    day: bool
    unseen: bool  # the clock, chance or a file: changes that the catalog doesn't show


class Plan(NamedTuple):
    """What was worked out from the definition and the columns of its tables."""

    reads: Reads
    tables: list[str]  # that it read at the time
    shapes: str  # of those
    types: dict[str, str]  # of the parameters, in alphabetical order
    domain: str | None  # a SELECT of the parameters' values, if they are known
    sql: str  # the result's columns, and then any that only order it
    columns: list[str]
    width: int
    order: list[list[Any]] | None  # places and directions; None if only a query of its own keeps the order
    in_one_pass: bool


class Cached(NamedTuple):
    definition: Definition
    plan: Plan
    default: str  # the answer of last resort, in base64
    folds_case: bool  # the file system takes Oslo and oslo for one name
    mark: str  # random, and new whenever the stored objects are no longer this query's

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> Self:
        plan = Plan(**entry["plan"] | {"reads": Reads(**entry["plan"]["reads"])})
        return cls(**entry)._replace(definition=Definition(**entry["definition"]), plan=plan)

    @property
    def entry(self) -> dict[str, Any]:
        plan = self.plan._asdict() | {"reads": self.plan.reads._asdict()}
        return self._asdict() | {"definition": self.definition._asdict(), "plan": plan}

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def default_bytes(self) -> bytes:
        return a2b_base64(self.default)


def all_cached(catalog: Catalog) -> list[Cached]:
    return [Cached.from_entry(entry) for entry in catalog.entries(KIND).values()]


def find(catalog: Catalog, name: str) -> Cached:
    if entry := catalog.entry(KIND, name.lower()):
        return Cached.from_entry(entry)
    names = ", ".join(each.name for each in all_cached(catalog)) or "none yet; rtdw-cache add makes one"
    raise UsageError(f"nothing is cached as {json.dumps(name)}.", f"The names: {names}.")

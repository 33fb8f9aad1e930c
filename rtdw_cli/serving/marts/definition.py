"""What the catalog keeps of a mart: its definition, and what was last built from it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.catalog import Catalog

KIND = "mart"
COPY = "mart-copy"  # the kind of entry that has a `Copy`
OWNER = "rtdw-mart"
PREFIX = "mart."
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,49}")


class Definition(msgspec.Struct, frozen=True):
    name: str
    sql: str  # for a model, the table that it is made from
    model: str | None = None
    options: dict[str, str] = {}  # the model's
    sort: tuple[str, ...] = ()  # columns, each perhaps with " desc"
    partition: tuple[str, ...] = ()
    tz: str = "UTC"

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise UsageError(
                f"{self.name!r} can't name a mart.",
                "Use a letter, then up to 49 letters, digits and underscores.",
            )

    @property
    def order(self) -> str:
        """Its ORDER BY clause, if any. A partition's rows lie together."""
        terms = [
            *map(identifier, self.partition),
            *(f"{identifier(name)} {way}" for name, way in self.sorting),
        ]
        return f"ORDER BY {', '.join(terms)}" if terms else ""

    @property
    def sorting(self) -> list[tuple[str, str]]:
        """Each column, and ASC or DESC."""
        found = (re.fullmatch(r"(?is)(.*?)(?:\s+(asc|desc))?", term) for term in self.sort)
        return [(each[1], (each[2] or "asc").upper()) for each in found if each]

    @property
    def needs_history(self) -> bool:
        """Whether a rebuild would lose rows if old versions of its tables had expired."""
        return self.model not in (None, "facts", "frozen")

    @property
    def table(self) -> str:
        return PREFIX + self.name


class Reading(msgspec.Struct, frozen=True):
    """What `add` found that a mart's SQL reads."""

    tables: tuple[str, ...] = ()  # as in `Recipe.reads`
    is_volatile: bool = False
    folder: str | None = None  # that relative paths start from, if it reads files
    # If the SQL does no more than choose one table's rows and columns: the columns that it names anew.
    copy_renames: tuple[str, ...] | None = None


class Built(msgspec.Struct, frozen=True):
    definition: Definition  # that it was built from
    seq: int  # that its rows are exact at
    version: int  # the `_seq` of the commit that last changed them
    rows: int
    inputs: dict[str, str]  # by table, all but its rows that the result depends on
    at: float  # when its rows last changed, in Unix seconds
    marts: dict[str, int] = {}  # by mart that it reads, that table's count of changes
    first_seq: int = 0  # at which this definition was first built
    rebuilt: int = 0  # the last version that was built on request or redefined: none before it may linger


class Mart(msgspec.Struct, frozen=True):
    definition: Definition
    reading: Reading = Reading()
    targets: tuple[str, ...] = ()  # absolute, and with no password
    built: Built | None = None
    delivered: dict[str, int] = {}  # by target, the version that it was last given

    @property
    def name(self) -> str:
        return self.definition.name

    def save(self, catalog: Catalog) -> None:
        catalog.put_entry(KIND, self.name, msgspec.to_builtins(self))


class Copy(NamedTuple):
    """A mart's rows in a target. The record outlives the mart, so that an erasure can tell of them."""

    mart: str
    target: str
    tables: list[int]  # the ids of those that the rows came from


def parse_options(settings: Sequence[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not (name and equals) or name in options:
            raise UsageError(f"give each of a model's options once, as NAME=VALUE, unlike {setting!r}.")
        options[name] = value
    return options


def all_marts(catalog: Catalog) -> dict[str, Mart]:
    """By name in lower case, since SQL can't tell names apart by case."""
    return {name.lower(): msgspec.convert(body, Mart) for name, body in catalog.entries(KIND).items()}


def find(catalog: Catalog, name: str) -> Mart:
    marts = all_marts(catalog)
    if mart := marts.get(name.lower().removeprefix(PREFIX)):
        return mart
    listed = ", ".join(each.name for each in marts.values()) or "none yet"
    raise Failure(f"there is no mart {name}.", f"The marts: {listed}")

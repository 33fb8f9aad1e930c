"""What is known of a table: its columns, key and references."""

from collections.abc import Iterable
from typing import NamedTuple

from rtdw_cli.stream import types

MAX_COLUMNS = 2_000
MAX_TABLES = 10_000
MAX_NAME = 4_000
LONG_NAME = f"a name can have at most {MAX_NAME:,} characters"
RESERVED = frozenset({"_table", "_op", "_tx", "_ts", "_before", "_unchanged"})


def escape(name: str) -> str:
    """A source column's name in the stream: `_op` is `__op`, `__op` is `___op`; others are unchanged."""
    return "_" + name if name.startswith("_") and "_" + name.lstrip("_") in RESERVED else name


def distinct_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names as SQL can tell them apart: it ignores case, so `id` after `Id` is `id_2`."""
    seen = {name.lower() for name in taken}
    result = []
    for name in names:
        stem = name.replace("\0", "_") or "_"
        candidate, number = stem, 1
        while candidate.lower() in seen:
            number += 1
            candidate = f"{stem}_{number}"
        seen.add(candidate.lower())
        result.append(candidate)
    return result


class Column(NamedTuple):
    type: str
    declared: bool = True  # if not, its type is inferred and may widen
    past_double: bool = False  # an inferred bigint that has held an integer that a double would round

    def widens_to(self, other: "Column") -> bool:
        small = self.type == "bigint" and not self.declared and not self.past_double
        return types.widens(self.type, other.type) or (small and other.type == "double")


class Reference(NamedTuple):
    """A foreign key. Without `to`, it refers to the other table's key."""

    columns: tuple[str, ...]
    table: str
    to: tuple[str, ...] = ()


class Shape(NamedTuple):
    columns: dict[str, Column]
    key: tuple[str, ...] = ()  # a table without one is a bag
    references: tuple[Reference, ...] = ()
    stated: frozenset[str] = frozenset()  # the columns whose types this very input declares
    complete: bool = False  # a source declared it, so any other declared column is gone

    @property
    def types(self) -> dict[str, str]:
        return {name: column.type for name, column in self.columns.items()}

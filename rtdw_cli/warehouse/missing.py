"""Telling someone who names a table that isn't there which tables are."""

from collections.abc import Iterable

from rtdw_cli.errors import Failure

_LISTED_TABLES = 30


def no_table(name: str, labels: Iterable[str]) -> Failure:
    return Failure(f"there is no table {name}.", the_tables(labels))


def the_tables(labels: Iterable[str]) -> str:
    return f"The tables: {listed(labels) or 'none yet'}"


def listed(labels: Iterable[str]) -> str:
    ordered = sorted(labels)
    return ", ".join(ordered[:_LISTED_TABLES] + ["…"] * (len(ordered) > _LISTED_TABLES))

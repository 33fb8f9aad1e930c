"""What rtdw-agg, rtdw-mart and rtdw-cache share: each adds, runs, lists and drops named SQL."""

import json
import sys
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from rtdw_cli.commands.runtime import say
from rtdw_cli.commands.tables import print_table


class ListFormat(StrEnum):
    ndjson = "ndjson"
    table = "table"


NewNameArgument = Annotated[
    str | None, typer.Argument(metavar="NAME", help="Letters, digits and underscores.")
]
ChosenArgument = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Default: all.")]
FileOption = Annotated[
    Path | None,
    typer.Option("--queries", "-q", metavar="FILE", help="Apply a .sql file's definitions; - is stdin."),
]
EveryOption = Annotated[str, typer.Option("--every", metavar="D", help="With -f, the pause between runs.")]
ListFormatOption = Annotated[
    ListFormat | None, typer.Option("--format", help="Default: table on a terminal, else ndjson.")
]


class Failing:
    """The definitions whose last run failed. A follower tells of each failure once, not at every run."""

    def __init__(self) -> None:
        self._told: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._told)

    def add(self, name: str, message: str, remedy: str | None) -> None:
        if self._told.get(name) != message:
            self._told[name] = message
            say(message, remedy)

    def discard(self, name: str) -> None:
        self._told.pop(name, None)


def print_listing(
    format_: ListFormat | None,
    records: Iterable[NamedTuple],
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    numbers: Collection[str],
) -> None:
    """The records as NDJSON, or else the rows as a table. `numbers` are the headings that align right."""
    if format_ == ListFormat.table if format_ else sys.stdout.isatty():
        print_table(headings, rows, [heading in numbers for heading in headings])
    else:
        sys.stdout.writelines(json.dumps(each._asdict(), ensure_ascii=False) + "\n" for each in records)

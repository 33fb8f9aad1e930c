"""What rtdw-mart's subcommands share: their options, adding marts, and telling how each build went."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.commands.runtime import say, summarize
from rtdw_cli.commands.spark_options import open_engine
from rtdw_cli.errors import Failure

if TYPE_CHECKING:
    from rtdw_cli.serving.marts.building import Outcome
    from rtdw_cli.serving.marts.definition_file import Request

LatestOption = Annotated[
    bool, typer.Option("--latest", help="Build from the present, rather than from the last sweep.")
]
ToOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TARGET",
        help="Keep a copy in a FOLDER of Parquet, FILE.duckdb, FILE.sqlite or"
        " postgres://USER@HOST/DATABASE?schema=NAME. May be repeated.",
    ),
]
ReplaceOption = Annotated[
    bool, typer.Option("--replace", help="Take this definition and these targets for those that it has.")
]


def add_marts(
    folder: Path,
    requests: "Sequence[Request]",
    replace: bool,
    latest: bool,
    engine: str | None = None,
    published: str | None = None,
) -> None:
    from rtdw_cli.serving.marts.inputs import NotSwept
    from rtdw_cli.serving.marts.running import Runner
    from rtdw_cli.warehouse.folder import Warehouse

    reporter = Reporter()
    with Warehouse.open(folder) as opened, open_engine(opened, engine, published) as spark:
        Runner(opened, spark).add(requests, replace, latest, reporter)
    # One that waits for a sweep has been added, and that was the job.
    raise typer.Exit(exit_status([each for each in reporter.failures if not isinstance(each, NotSwept)]))


class Reporter:
    def __init__(self) -> None:
        self.failures: list[Failure] = []

    def __call__(self, name: str, outcome: "Outcome | Failure") -> None:
        if isinstance(outcome, Failure):
            is_repeated = any(each.remedy == outcome.remedy for each in self.failures)
            say(str(outcome), None if is_repeated else outcome.remedy)
            self.failures.append(outcome)
            return
        done = f"{outcome.rows:,} rows changed" if outcome.rows else "unchanged"
        done = f"built, {outcome.rows:,} rows" if outcome.is_whole else done
        later = " Later changes wait for rtdw-sweep, or --latest." * outcome.is_behind
        summarize(f"{name}: {done}, at _seq {outcome.seq}.{later}")


def exit_status(failures: list[Failure]) -> int:
    """75 only if trying again may mend them all."""
    return min((failure.status for failure in failures), default=0)

"""The options of rtdw-capture --poll."""

from typing import Annotated

import typer

from rtdw_cli.commands.runtime import names
from rtdw_cli.durations import parse_duration
from rtdw_cli.errors import UsageError
from rtdw_cli.sources.source import Polling

PollOption = Annotated[
    str | None,
    typer.Option(
        metavar="[COLUMN]",
        help="Use no replication: select by an updated-at column or, with none named, extract whole tables.",
    ),
]
OverlapOption = Annotated[
    str | None, typer.Option(metavar="D", help="With --poll COLUMN, how late a commit may be. Default: 5m.")
]
EveryOption = Annotated[
    str | None, typer.Option(metavar="D", help="With --poll and -f, the time between polls. Default: 10s.")
]


def chosen(poll: str | None, overlap: str | None, every: str | None) -> Polling | None:
    if poll is None:
        if overlap or every:
            raise UsageError("--overlap and --every are for --poll.")
        return None
    return Polling(
        names(poll) or (),
        parse_duration(overlap or "5m", "--overlap", allow_zero=True),
        parse_duration(every or "10s", "--every"),
    )

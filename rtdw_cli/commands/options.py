"""Options that several commands take. One declaration keeps a flag's spelling and help the same in all."""

import sys
from enum import StrEnum
from typing import Annotated

import typer


class StreamFormat(StrEnum):
    ndjson = "ndjson"
    text = "text"


StreamFormatOption = Annotated[
    StreamFormat | None, typer.Option("--format", help="Default: text on a terminal, else ndjson.")
]
FollowOption = Annotated[bool, typer.Option("--follow", "-f", help="Go on as changes arrive.")]
DropCursorOption = Annotated[
    str | None, typer.Option("--drop-cursor", metavar="NAME", help="Forget a cursor, and exit.")
]

TypeOption = Annotated[
    list[str] | None,
    typer.Option("--type", metavar="COL=TYPE", help="Declare the type of COL or TABLE.COL. May be repeated."),
]
PlainOption = Annotated[
    bool, typer.Option("--plain", help="Ignore the input's transactions and positions: apply every row.")
]
StdinTableOption = Annotated[
    str, typer.Option("--table", metavar="T", help="For rows of stdin with no _table.")
]
StdinKeyOption = Annotated[
    str | None,
    typer.Option("--key", metavar="A,B", help="The key of stdin's tables, if no schema line gives one."),
]


def is_text(format_: StreamFormat | None) -> bool:
    return format_ == StreamFormat.text if format_ else sys.stdout.isatty()

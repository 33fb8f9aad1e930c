"""The options for reading files, which rtdw-load and rtdw-capture share."""

from typing import Annotated

import typer

from rtdw_cli.commands.runtime import names
from rtdw_cli.stream.formats import FORMATS, FormatOptions

TableOption = Annotated[
    str | None,
    typer.Option("--table", metavar="T", help="For rows with no _table. Default: the file's stem."),
]
KeyOption = Annotated[
    str | None, typer.Option("--key", metavar="A,B", help="The key of a new table. Without one it is a bag.")
]
FormatOption = Annotated[
    str | None,
    typer.Option("--format", metavar="F", help=f"One of {', '.join(FORMATS)}. Default: by the file's name."),
]
EncodingOption = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="Such as cp1252 or utf-16. Default: UTF-8.")
]
DelimiterOption = Annotated[
    str | None,
    typer.Option("--delimiter", metavar="C", help="CSV: a character, or tab. Default: the header's."),
]
SkipOption = Annotated[
    int | None, typer.Option("--skip", metavar="N", min=0, help="CSV: lines to pass over, above the header.")
]
HeaderOption = Annotated[
    str | None, typer.Option("--header", metavar="A,B", help="CSV: the columns of a file that has no header.")
]
NullOption = Annotated[
    list[str] | None,
    typer.Option("--null", metavar="TEXT", help="CSV: a field that means null, such as NA. May be repeated."),
]
DateFormatOption = Annotated[
    list[str] | None,
    typer.Option("--date-format", metavar="F", help="CSV: dates such as %d/%m/%Y. May be repeated."),
]
DecimalOption = Annotated[
    bool | None,
    typer.Option(
        "--decimal-comma/--decimal-point",
        help="CSV: numbers are like 1.234,56, or 1,234.56.",
        show_default=False,
    ),
]


def formats(
    format_: str | None,
    encoding: str | None,
    delimiter: str | None,
    skip: int | None,
    header: str | None,
    nulls: list[str] | None,
    date_formats: list[str] | None,
    decimal_comma: bool | None,
) -> FormatOptions:
    return FormatOptions(
        format_ and format_.lower(),
        encoding,
        "\t" if delimiter in ("tab", r"\t") else delimiter,
        skip,
        names(header),
        tuple(nulls or ()),
        tuple(date_formats or ()),
        {True: ",", False: ".", None: None}[decimal_comma],
    )

"""rtdw-order: several captures into one stream."""

import math
from typing import Annotated

import typer

from rtdw_cli.commands.runtime import DEFAULT_WAREHOUSE, WarehouseOption, hint_if_typing, new_app, say
from rtdw_cli.errors import UsageError

app = new_app()


@app.command()
def order(
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="The streams of captures: pipes, files or -.")
    ],
    reference: Annotated[
        list[str] | None,
        typer.Option(metavar="CHILD.COL=PARENT.COL", help="A foreign key across systems. May be repeated."),
    ] = None,
    delay: Annotated[str, typer.Option(metavar="D", help="Pass on nothing fresher than this.")] = "0",
    tolerance: Annotated[
        str, typer.Option(metavar="D", help="How far the sources' clocks may err.")
    ] = "50ms",
    max_wait: Annotated[
        str | None,
        typer.Option(metavar="D", help="Wait only so long for a stalled source or a missing parent."),
    ] = None,
    warn_after: Annotated[str, typer.Option(metavar="D", help="Report a wait that lasts so long.")] = "10s",
    prefix: Annotated[str, typer.Option(metavar="P", help="The --prefix that rtdw-load is given.")] = "",
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Merge sources by whole transactions in time order, parents before children.

    A row whose parent has not arrived waits for it, and a stalled source holds the others back. Each source
    is still loaded exactly once. Parents from earlier runs are looked up in the warehouse.

    \b
    Examples:
      rtdw-order <(rtdw-capture postgres://db/crm -f) <(rtdw-capture mysql://db/shop -f) | rtdw-load
      rtdw-order crm.ndjson shop.ndjson --reference orders.customer_id=customers.id | rtdw-load
      rtdw-capture postgres://db/shop -f | rtdw-order - --delay 15m | rtdw-load
    """
    from rtdw_cli.durations import parse_duration
    from rtdw_cli.flow.order.merge import Options, merge
    from rtdw_cli.flow.order.references import Link

    def seconds(text: str | None, option: str) -> float:
        return math.inf if text is None else parse_duration(text, option, allow_zero=True).total_seconds()

    if len(set(inputs)) < len(inputs):
        raise UsageError("an input is given twice.")
    options = Options(
        warehouse,
        prefix,
        [Link.parse(text) for text in reference or ()],
        seconds(tolerance, "--tolerance"),
        seconds(delay, "--delay"),
        seconds(max_wait, "--max-wait"),
        seconds(warn_after, "--warn-after"),
    )
    if "-" in inputs:
        hint_if_typing()
    merge(inputs, options, say)

"""rtdw-sweep"""

from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.commands.publishing import DEFAULT_KEEP, ForgetOption, KeepOption, Publishing, PublishOption
from rtdw_cli.commands.runtime import DEFAULT_WAREHOUSE, WarehouseOption, new_app, progress, say, summarize
from rtdw_cli.errors import UsageError

if TYPE_CHECKING:
    from rtdw_cli.serving.admin.retention import Rule
    from rtdw_cli.warehouse.folder import Warehouse

app = new_app()


@app.command()
def sweep(
    freeze: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also name this point, for rtdw-query --as-of.")
    ] = None,
    as_of: Annotated[
        str | None, typer.Option(metavar="SEQ|TIME|NAME", help="Freeze this earlier point instead.")
    ] = None,
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The time zone of --as-of.")] = "UTC",
    retain: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TABLE[:COLUMN]=AGE",
            help="Remove versions that ended longer ago; with a time COLUMN, older rows too. Repeatable.",
        ),
    ] = None,
    publish: PublishOption = None,
    keep_replaced: KeepOption = DEFAULT_KEEP,
    forget: ForgetOption = None,
    warehouse: WarehouseOption = DEFAULT_WAREHOUSE,
) -> None:
    """Move the real-time partition into Parquet, at one consistent point.

    It also compacts, and removes files that nothing needs. It changes no answer and holds up no load or
    query. If another sweep is under way, this one leaves the work to it, unless it has --retain.

    Nothing expires without --retain, which spares what frozen snapshots and cursors need.

    \b
    Examples:
      rtdw-sweep
      rtdw-sweep --retain orders=90d --retain clicks:clicked_at=30d
      rtdw-sweep --publish s3://lake/shop
      rtdw-sweep --freeze january --as-of 2027-01-31T23:59:59.999999Z
    """
    from rtdw_cli.warehouse.folder import Warehouse
    from rtdw_cli.warehouse.sweeping.sweep import sweep_partition

    if as_of is not None and freeze is None:
        raise UsageError("--as-of says which point to freeze.", "Give it a name: --freeze NAME")
    publishing = Publishing(publish, keep_replaced, forget)
    with Warehouse.open(warehouse) as opened, progress("Sweeping") as report:
        rules = _rules(opened, retain) if retain else []
        swept = sweep_partition(opened, freeze, as_of, tz, report)
    summarize(
        f"Swept {swept.changes:,} changes, up to _seq {swept.seq}."
        if swept
        else "Another sweep is under way."
    )
    with Warehouse.open(warehouse) as opened:
        if rules:
            _retain(opened, rules, is_swept=bool(swept))
        publishing.run(opened)


def _rules(warehouse: "Warehouse", texts: list[str]) -> "list[Rule]":
    from rtdw_cli.serving.admin.retention import parse_rules

    return parse_rules(warehouse.catalog, texts)


def _retain(warehouse: "Warehouse", rules: "list[Rule]", is_swept: bool) -> None:
    from rtdw_cli.serving.admin.retention import retain

    expired = retain(warehouse, rules, is_swept)
    summarize(f"Expired {expired.rows:,} rows, and removed {expired.versions:,} old versions.")
    for follower in dict.fromkeys(expired.holds):
        summarize(f"What {follower} has yet to read is kept.")
    for table, count in expired.uncounted.items():
        say(
            f"an aggregate may lack {count:,} of the rows that have now expired from {table}.",
            "They came after others of their age had expired, and may have been those, sent again.",
        )
    for table, models in expired.spared.items():
        say(
            f"all the history of {table} is kept, since models are built from it: {', '.join(models)}.",
            "To let it expire, drop them with rtdw-mart drop.",
        )

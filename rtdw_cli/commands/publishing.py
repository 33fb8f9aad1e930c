"""The options of rtdw-sweep that publish Delta Lake tables."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.commands.runtime import progress, summarize

if TYPE_CHECKING:
    from rtdw_cli.warehouse.folder import Warehouse

DEFAULT_KEEP = "1h"
PublishOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="URI", help="Then update each table's Delta tables in this folder, or s3://BUCKET/PREFIX."
    ),
]
KeepOption = Annotated[
    str,
    typer.Option(metavar="D", help="How long replaced Delta files stay for their readers, in whole hours."),
]
ForgetOption = Annotated[
    str | None, typer.Option(metavar="URI", help="Stop keeping changes for this destination of --publish.")
]


class Publishing:
    """The options are checked as this is made, before anything is swept."""

    def __init__(self, addresses: list[str] | None, keep: str, forgotten: str | None) -> None:
        self._stores, self._forgotten = [], None
        if addresses or forgotten is not None:
            from rtdw_cli.durations import parse_duration
            from rtdw_cli.serving.publishing.store import open_store

            self._stores = [open_store(address) for address in addresses or ()]
            self._forgotten = None if forgotten is None else open_store(forgotten)
            self._hours = math.ceil(parse_duration(keep, "--keep-replaced", True).total_seconds() / 3600)

    def run(self, warehouse: "Warehouse") -> None:
        if self._forgotten:
            from rtdw_cli.serving.publishing.manifest import forget

            forget(warehouse.catalog, self._forgotten)
        for store in self._stores:
            from rtdw_cli.serving.publishing.destination import Destination

            with progress("Publishing") as report:
                done = Destination(warehouse, store).publish(self._hours, report)
            summarize(
                f"Published {done.tables:,} tables at _seq {done.seq} to {store.address},"
                f" writing {done.rows_written:,} rows."
                if done
                else f"Another run is publishing to {store.address}."
            )

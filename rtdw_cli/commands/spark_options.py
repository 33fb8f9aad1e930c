"""The options that send a command's SQL to Spark."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from rtdw_cli.errors import UsageError

if TYPE_CHECKING:
    from rtdw_cli.serving.spark.engine import Engine
    from rtdw_cli.warehouse.folder import Warehouse

EngineOption = Annotated[
    str | None,
    typer.Option(metavar="sc://HOST", help="Run the SQL through Spark Connect, on the published tables."),
]
PublishedOption = Annotated[
    str | None,
    typer.Option(metavar="URI", help="The destination that --engine reads. Default: the latest published."),
]


@contextmanager
def open_engine(
    warehouse: "Warehouse", address: str | None, published: str | None
) -> Iterator["Engine | None"]:
    if address is None:
        if published is not None:
            raise UsageError("--published says what Spark reads.", "Name a server too: --engine sc://HOST")
        yield None
        return
    if not address.startswith("sc://"):
        raise UsageError("--engine takes the address of a Spark Connect server, such as sc://spark:15002.")
    from rtdw_cli.serving.spark.engine import Engine

    with closing(Engine(warehouse.catalog, address, published)) as engine:
        yield engine

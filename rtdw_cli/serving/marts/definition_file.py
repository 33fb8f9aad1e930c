"""What a user asks for, on the command line or in a .sql file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.marts.definition import Definition, parse_options
from rtdw_cli.serving.marts.targets import Target, parse_target
from rtdw_cli.sql.blocks import read_blocks


class Request(NamedTuple):
    definition: Definition
    targets: Sequence[Target] = ()


def request(
    name: str,
    sql: str,
    to: Sequence[str] = (),
    sort: str | None = None,
    partition: str | None = None,
    tz: str | None = None,
    model: str | None = None,
    options: Sequence[str] = (),
) -> Request:
    if options and not model:
        raise UsageError("`with` gives a model's options, but no model is named.")
    definition = Definition(
        name,
        sql.strip().removesuffix(";").rstrip(),
        model,
        parse_options(options),
        _listed(sort),
        _listed(partition),
        tz or "UTC",
    )
    return Request(definition, [parse_target(address) for address in to])


def read_requests(file: Path) -> list[Request]:
    requests = []
    for block in read_blocks(file, "mart", ("sort", "partition", "tz", "model"), repeatable=("to", "with")):
        with block.placed():
            requests.append(
                request(
                    block.name,
                    block.sql,
                    to=block.settings.get("to", ()),
                    sort=block.setting("sort"),
                    partition=block.setting("partition"),
                    tz=block.setting("tz"),
                    model=block.setting("model"),
                    options=block.settings.get("with", ()),
                )
            )
    return requests


def _listed(text: str | None) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, (text or "").split(","))))

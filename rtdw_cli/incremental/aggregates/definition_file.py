"""Definitions in a .sql file: `-- name: X`, perhaps `-- time:`, `-- grain:` and `-- tz:`, then the SELECT."""

from collections.abc import Sequence
from pathlib import Path

from rtdw_cli.incremental.aggregates.definition import Definition
from rtdw_cli.incremental.aggregates.grains import parse_grains
from rtdw_cli.sql.blocks import read_blocks


def define(name: str, sql: str, time: str | None, grains: Sequence[str], tz: str) -> Definition:
    ordered = tuple(grain.name for grain in parse_grains(grains))
    return Definition(name, sql.strip().removesuffix(";").rstrip(), time, ordered, tz)


def read_definitions(file: Path) -> list[Definition]:
    definitions = []
    for block in read_blocks(file, "aggregate", ("time", "grain", "tz")):
        with block.placed():
            grains = (block.setting("grain") or "").replace(",", " ").split()
            definitions.append(
                define(block.name, block.sql, block.setting("time"), grains, block.setting("tz") or "UTC")
            )
    return definitions

"""Definitions in a .sql file: `-- name: X`, perhaps `-- time:`, `-- grain:` and `-- tz:`, then the SELECT."""

import re
from collections.abc import Sequence
from pathlib import Path

from rtdw_cli.errors import UsageError
from rtdw_cli.incremental.aggregates.definition import Definition
from rtdw_cli.incremental.aggregates.grains import parse_grains
from rtdw_cli.sql.files import read_sql

_SETTING = re.compile(r"\s*--\s*(name|time|grains?|tz)\s*:\s*(.*?)\s*", re.IGNORECASE)


def define(name: str, sql: str, time: str | None, grains: Sequence[str], tz: str) -> Definition:
    ordered = tuple(grain.name for grain in parse_grains(grains))
    return Definition(name, sql.strip().removesuffix(";").rstrip(), time, ordered, tz)


def read_definitions(file: Path) -> list[Definition]:
    text, origin = read_sql(file), "stdin" if str(file) == "-" else file
    blocks: list[tuple[int, dict[str, str], list[str]]] = []
    for number, line in enumerate(text.split("\n"), 1):
        setting = _SETTING.fullmatch(line)
        key = setting[1].lower().removesuffix("s") if setting else None
        if key == "name":
            blocks.append((number, {}, []))
        is_remark = not setting and line.strip()[:2] in ("", "--")
        if not blocks and not is_remark:
            raise UsageError(
                f"{origin}:{number}: this belongs to no aggregate.", "Begin each with: -- name: sales"
            )
        if setting and key:
            if key in blocks[-1][1] or blocks[-1][2]:
                raise UsageError(f"{origin}:{number}: give `{key}` once, between the name and the SQL.")
            blocks[-1][1][key] = setting[2]
        elif blocks and (blocks[-1][2] or not is_remark):
            blocks[-1][2].append(line)
    return [_definition(f"{origin}:{number}", settings, lines) for number, settings, lines in blocks]


def _definition(place: str, settings: dict[str, str], lines: list[str]) -> Definition:
    while lines and lines[-1].strip()[:2] in ("", "--"):  # remarks on the next one
        lines.pop()
    if not lines:
        raise UsageError(f"{place}: {settings['name']} has no SQL.")
    grains = settings.get("grain", "").replace(",", " ").split()
    try:
        return define(
            settings["name"], "\n".join(lines), settings.get("time"), grains, settings.get("tz", "UTC")
        )
    except UsageError as error:
        raise UsageError(f"{place}: {error}", error.remedy) from None

"""Definitions in a .sql file: `-- name: X`, perhaps more settings of that form, then the SQL."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.files import read_sql


class Block(NamedTuple):
    place: str  # the file and the line
    settings: dict[str, list[str]]
    lines: list[str]

    @property
    def name(self) -> str:
        return self.settings["name"][0]

    @property
    def sql(self) -> str:
        return "\n".join(self.lines)

    def setting(self, key: str) -> str | None:
        return self.settings[key][0] if key in self.settings else None

    @contextmanager
    def placed(self) -> Iterator[None]:
        """Tell where a mistake is."""
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.place}: {error}", error.remedy) from None


def read_blocks(file: Path, noun: str, once: Sequence[str], repeatable: Sequence[str] = ()) -> list[Block]:
    """`noun` is what a block defines. The others are its settings' keys, which may also be plural."""
    pattern = re.compile(
        rf"\s*--\s*({'|'.join(['name', *once, *repeatable])})s?\s*:\s*(.*?)\s*", re.IGNORECASE
    )
    origin = "stdin" if str(file) == "-" else file
    blocks: list[Block] = []
    for number, line in enumerate(read_sql(file).split("\n"), 1):
        place, setting = f"{origin}:{number}", pattern.fullmatch(line)
        key = setting[1].lower() if setting else None
        if key == "name":
            blocks.append(Block(place, {}, []))
        if not blocks and (setting or not _is_remark(line)):
            raise UsageError(f"{place}: this belongs to no {noun}.", "Begin each with: -- name: sales")
        if setting and key:
            if blocks[-1].lines or (key in blocks[-1].settings and key not in repeatable):
                how = "" if key in repeatable else " once,"
                raise UsageError(f"{place}: give `{key}`{how} between the name and the SQL.")
            blocks[-1].settings.setdefault(key, []).append(setting[2])
        elif blocks and (blocks[-1].lines or not _is_remark(line)):
            blocks[-1].lines.append(line)
    for block in blocks:
        while block.lines and _is_remark(block.lines[-1]):  # on the next one
            block.lines.pop()
        if not block.lines:
            raise UsageError(f"{block.place}: {block.name} has no SQL.")
    return blocks


def _is_remark(line: str) -> bool:
    return line.strip()[:2] in ("", "--")

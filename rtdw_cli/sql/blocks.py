"""Definitions in a .sql file: `-- name: X`, perhaps more settings of that form, then the SQL."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.files import read_sql
from rtdw_cli.sql.pieces import Token, joined, split


class Block(NamedTuple):
    place: str  # the file and the line
    name: str
    settings: dict[str, list[str]]
    sql: str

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
    pattern = re.compile(rf"--\s*({'|'.join([*once, *repeatable])})s?\s*:\s*(.*?)\s*", re.IGNORECASE)
    origin = "stdin" if str(file) == "-" else str(file)
    blocks = []
    for piece in split(read_sql(file), origin, at_semicolons=False):
        settings: dict[str, list[str]] = {}
        sql: list[Token] = []
        for token in piece.tokens:
            place = f"{origin}:{token.line}"
            setting = pattern.fullmatch(token.text) if token.begins_line else None
            if not piece.name and (setting or not token.is_comment):
                raise UsageError(f"{place}: this belongs to no {noun}.", "Begin each with: -- name: sales")
            if setting:
                key = setting[1].lower()
                if sql or (key in settings and key not in repeatable):
                    how = "" if key in repeatable else " once,"
                    raise UsageError(f"{place}: give `{key}`{how} between the name and the SQL.")
                settings.setdefault(key, []).append(setting[2])
            elif sql or not _is_remark(token):
                sql.append(token)
        if piece.name:
            while _is_remark(sql[-1]):  # on the next one
                sql.pop()
            blocks.append(Block(f"{origin}:{piece.line}", piece.name, settings, joined(sql).strip()))
    return blocks


def _is_remark(token: Token) -> bool:
    return token.begins_line and token.text.startswith("--")

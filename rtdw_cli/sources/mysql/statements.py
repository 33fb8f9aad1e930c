"""What a logged statement may have done to tables. In doubt it has changed them, which costs a snapshot."""

import re
from enum import Enum, auto
from typing import NamedTuple

from rtdw_cli.sources.mysql.tables import Name

_TOKEN = re.compile(
    r"""/\*M?!\d*|/\*.*?\*/|(?:--\s|\#)[^\n]*|'(?:[^'\\]|\\.)*'"""  # these are skipped
    r"""|(`(?:[^`]|``)*`|"(?:[^"]|"")*"|[\w$\x80-\U0010ffff]+|\.)""",
    re.DOTALL,
)
_OF_TABLES = re.compile(
    r"(alter( online| ignore)*|create or replace|drop|rename|repair( no_write_to_binlog| local)?) tables? "
)
_OF_DATABASE = re.compile(r"(drop|create or replace) (database|schema) (if exists )?")
_OF_CATALOG = re.compile(r"create table |(create|drop) (or replace )?(online )?(unique )?index ")
_HARMLESS = re.compile(
    r"(create|alter|drop|rename|grant|revoke|flush|analyze|optimize|savepoint|release|set|(un)?install) "
)


class Effect(Enum):
    NONE = auto()
    CATALOG = auto()  # a table or a key may be new, but no row has changed
    TRUNCATE = auto()
    MIGRATE = auto()
    DROP_DATABASE = auto()
    WRITE = auto()  # rows changed, and triggers may have changed others, but only the statement was logged


class Statement(NamedTuple):
    effect: Effect
    names: list[Name]  # each word that may name a table that it acts on


def read_statement(database: str, text: bytes) -> Statement:
    """`database` is the default one of the session that ran it."""
    try:
        decoded = text.decode()
    except UnicodeDecodeError:  # it is in the client's character set, so its names can't be trusted
        return Statement(Effect.WRITE, [(database, ""), *_names(database, _words(text.decode("latin1")))])
    words = _words(decoded)
    lowered = [word.lower() for word in words]
    if lowered[:2] == ["set", "statement"] and "for" in lowered:  # MariaDB's settings for one statement
        words = words[lowered.index("for") + 1 :]
    head = " ".join(words[:8]).lower() + " "
    if head.startswith("truncate "):
        return Statement(
            Effect.TRUNCATE, _names(database, words[2 if head.startswith("truncate table ") else 1 :])[:1]
        )
    if found := _OF_DATABASE.match(head):
        return Statement(Effect.DROP_DATABASE, [(_unquoted(words[len(found[0].split())]), "")])
    if _OF_TABLES.match(head):
        return Statement(Effect.MIGRATE, _names(database, words))
    if _OF_CATALOG.match(head):
        return Statement(Effect.CATALOG, _names(database, words))
    if _HARMLESS.match(head) or not words:
        return Statement(Effect.NONE, [])
    return Statement(Effect.WRITE, _names(database, words))


def _words(text: str) -> list[str]:
    return [word for word in _TOKEN.findall(text) if word]


def _names(database: str, words: list[str]) -> list[Name]:
    names = []
    padded = ["", "", *words, ""]
    for first, before, word, after in zip(padded, padded[1:], words, padded[3:], strict=False):
        if "." not in (word, after) and before.lower() != "references":
            names.append((_unquoted(first) if before == "." else database, _unquoted(word)))
    return names


def _unquoted(word: str) -> str:
    return word[1:-1].replace(word[0] * 2, word[0]) if word[:1] in ("`", '"') else word

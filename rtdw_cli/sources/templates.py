"""Event templates as their file has them. What the SQL in them means is for each database to say."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.files import read_sql
from rtdw_cli.toml_files import parse_toml

Operation = Literal["insert", "update", "delete"]

NAME_RULE = "up to 40 lower-case letters, digits and underscores, starting with a letter"
NO_ROW = "its context gave no row"
_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")
_FORM = 'An event is a section [NAME] with table, on ("insert", "update" or "delete"), when and context.'


class Template(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    table: str
    on: Operation | tuple[Operation, ...]
    context: str
    when: str = "true"

    @property
    def operations(self) -> list[str]:
        return [self.on] if isinstance(self.on, str) else sorted(set(self.on))

    @property
    def query(self) -> str:
        return self.context.strip().rstrip(";")


Templates = dict[str, Template]  # by the event's name


def read_templates(path: Path) -> Templates:
    try:
        sections = parse_toml(read_sql(path), f"--template {path}", _FORM)
    except OSError as error:
        raise UsageError(f"--template {path}: {error.strerror}.") from None
    templates = {}
    for name, section in sections.items():
        try:
            templates[name] = msgspec.convert(section, Template)
        except msgspec.ValidationError as error:
            raise invalid(name, str(error), _FORM) from None
        if not is_event_name(name):
            raise invalid(name, "an event can't have this name", f"Use {NAME_RULE}; rejects is taken.")
        if not templates[name].operations:
            raise invalid(name, "on names no operation", _FORM)
    return templates


def is_event_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name != "rejects"


def invalid(name: str, reason: str, remedy: str | None = None) -> UsageError:
    return UsageError(f"template {name}: {reason}.", remedy)


def check_columns(name: str, columns: Iterable[str]) -> None:
    seen = set()
    for column in map(str.lower, columns):
        if column in seen:
            raise invalid(name, f"its context has two columns named {column}", "Rename one with AS.")
        seen.add(column)
    if not seen:
        raise invalid(name, "its context has no columns")

"""From the words of `rtdw-cache add`, or of its .sql file, to definitions."""

import grp
import os
import re
from binascii import b2a_base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rtdw_cli.durations import parse_duration
from rtdw_cli.errors import UsageError
from rtdw_cli.serving.cache.definition import DEFAULT_MAX_SIZE, Definition
from rtdw_cli.serving.cache.keys import assignments
from rtdw_cli.serving.cache.store import BLOCK
from rtdw_cli.sql.blocks import read_blocks
from rtdw_cli.sql.files import read_sql

_NAME = re.compile("[A-Za-z][A-Za-z0-9_]{0,99}")
_FORMATS = ("json", "csv", "xml", "parquet", "html")
_TEXTS = ("format", "default", "title", "pivot", "group", "max-size", "max-age", "tz")
_PATHS = ("template", "default-file", "dir")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
_TEMPLATE_SUFFIXES = (".j2", ".jinja", ".jinja2", ".tmpl", ".tpl")
_LARGEST_DEFAULT = 1_000_000  # every hit reads it


class Options(NamedTuple):
    values: Sequence[str] = ()
    types: Sequence[str] = ()
    format: str | None = None
    template: Path | None = None
    default: str | None = None
    default_file: Path | None = None
    title: str | None = None
    pivot: str | None = None
    dir: Path | None = None
    group: str | None = None
    max_size: str | None = None
    max_age: str | None = None
    tz: str | None = None

    def define(self, name: str, sql: str) -> Definition:
        template = self.template
        if not _NAME.fullmatch(name):
            remedy = "Use up to 100 letters, digits and underscores, from a letter."
            raise UsageError(f"{name!r} can't be a name.", remedy)
        if self.format not in (None, *_FORMATS):
            raise UsageError(f"{self.format!r} is not a format.", f"The formats: {', '.join(_FORMATS)}")
        if template and self.format == "parquet":
            raise UsageError("a template makes text, not Parquet.")
        if (self.title or self.pivot) and (template or self.format != "html"):
            raise UsageError("--title and --pivot are for the report of --format html.")
        if self.group and not self.dir:
            raise UsageError("--group needs --dir, since the warehouse's own folder stays private.")
        return Definition(
            name,
            sql.strip(),
            format=self.format or (_template_format(template) if template else "json"),
            values=assignments(self.values, "LIST or NAME=SELECT"),
            types=assignments(self.types, "TYPE"),
            tz=self.tz or "UTC",
            template=read_sql(template) if template else None,
            title=self.title,
            pivot=self.pivot,
            default=_default_of(self.default, self.default_file),
            folder=str(self.dir.resolve()) if self.dir else None,
            group=_group_id(self.group) if self.group else None,
            max_size=DEFAULT_MAX_SIZE if self.max_size is None else _parse_size(self.max_size),
            max_age=parse_duration(self.max_age, "--max-age").total_seconds() if self.max_age else None,
        )


def read_definitions(file: Path) -> list[Definition]:
    """Relative paths start at the file's folder."""
    definitions: dict[str, Definition] = {}
    for block in read_blocks(file, "query", _TEXTS + _PATHS, repeatable=("value", "type")):
        given: dict[str, Any] = {key: block.setting(key) for key in _TEXTS}
        given |= {
            key: file.parent / Path(text).expanduser() for key in _PATHS if (text := block.setting(key))
        }
        fields = {key.replace("-", "_"): value for key, value in given.items()}
        with block.placed():
            if block.name.lower() in definitions:
                raise UsageError(f"{block.name} is defined twice.")
            options = Options(block.settings.get("value", ()), block.settings.get("type", ()), **fields)
            definitions[block.name.lower()] = options.define(block.name, block.sql)
    return list(definitions.values())


def _parse_size(text: str) -> int:
    found = _SIZE.fullmatch(text)
    power = "kmgt".index(found[2].lower()) + 1 if found and found[2] else 0
    if not found or not BLOCK <= (size := float(found[1]) * (1024 if found[3] else 1000) ** power) < 2**60:
        raise UsageError(f"--max-size: {text!r} is not a size of 4KiB or more.", "Give one such as 500MB.")
    return int(size)


def _template_format(template: Path) -> str:
    """greeting.txt and greeting.txt.j2 make text. With no suffix of its own it is HTML, which is escaped."""
    name = template.with_suffix("") if template.suffix.lower() in _TEMPLATE_SUFFIXES else template
    return name.suffix[1:].lower() if re.fullmatch(r"\.[A-Za-z0-9]{1,10}", name.suffix) else "html"


def _default_of(text: str | None, file: Path | None) -> str | None:
    if text is not None and file:
        raise UsageError("give --default or --default-file, not both.")
    if text is None and not file:
        return None
    body = file.read_bytes() if file else f"{text}\n".encode()
    if len(body) > _LARGEST_DEFAULT:
        raise UsageError("a default may be 1 MB at most.")
    return b2a_base64(body, newline=False).decode()


def _group_id(name: str) -> int:
    try:
        number = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise UsageError(f"there is no group {name!r}.") from None
    if os.geteuid() and number not in (os.getegid(), *os.getgroups()):
        raise UsageError(
            f"only a member of the group {name} can give files to it.", "Join it, and log in again."
        )
    return number

"""From the words of `rtdw-cache add` to the parts of a definition."""

import grp
import os
import re
from binascii import b2a_base64
from pathlib import Path

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.cache.store import BLOCK

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
_TEMPLATE_SUFFIXES = (".j2", ".jinja", ".jinja2", ".tmpl", ".tpl")
_LARGEST_DEFAULT = 1_000_000  # every hit reads it


def parse_size(text: str) -> int:
    found = _SIZE.fullmatch(text)
    power = "kmgt".index(found[2].lower()) + 1 if found and found[2] else 0
    if not found or not BLOCK <= (size := float(found[1]) * (1024 if found[3] else 1000) ** power) < 2**60:
        raise UsageError(f"--max-size: {text!r} is not a size of 4KiB or more.", "Give one such as 500MB.")
    return int(size)


def template_format(template: Path) -> str:
    """greeting.txt and greeting.txt.j2 make text. With no suffix of its own it is HTML, which is escaped."""
    name = template.with_suffix("") if template.suffix.lower() in _TEMPLATE_SUFFIXES else template
    return name.suffix[1:].lower() if re.fullmatch(r"\.[A-Za-z0-9]{1,10}", name.suffix) else "html"


def default_of(text: str | None, file: Path | None) -> str | None:
    if text is not None and file:
        raise UsageError("give --default or --default-file, not both.")
    if text is None and not file:
        return None
    body = file.read_bytes() if file else f"{text}\n".encode()
    if len(body) > _LARGEST_DEFAULT:
        raise UsageError("a default may be 1 MB at most.")
    return b2a_base64(body, newline=False).decode()


def group_id(name: str) -> int:
    try:
        number = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise UsageError(f"there is no group {name!r}.") from None
    if os.geteuid() and number not in (os.getegid(), *os.getgroups()):
        raise UsageError(
            f"only a member of the group {name} can give files to it.", "Join it, and log in again."
        )
    return number

"""Parameters' values: one spelling for each, and the file name that they lead to."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.cache.definition import Cached

Key = dict[str, str | None]  # each parameter's value, in the plan's order

_LONGEST_NAME = 200  # file systems allow 255 bytes
_NUMBER = re.compile(r"\s*([+-]?)(?=\.?\d)0*(\d*)(?:\.(\d*?)0*)?\s*", re.ASCII)
_BITS = {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64, "HUGEINT": 128}
_TRUTHS = dict.fromkeys(("true", "t", "yes", "1"), "true") | dict.fromkeys(("false", "f", "no", "0"), "false")


def assignments(words: Sequence[str], what: str) -> dict[str, str]:
    """Words of the form NAME=TEXT, by name in lower case, as SQL ignores it."""
    found: dict[str, str] = {}
    for word in words:
        name, is_assignment, text = word.partition("=")
        if not is_assignment or name.lower() in found:
            raise UsageError(f"{word!r}: give each parameter once, as NAME={what}.")
        found[name.lower()] = text
    return found


def key_of(cached: Cached, given: Mapping[str, str | None]) -> Key:
    types = cached.plan.types
    if given.keys() != types.keys():
        problem = (
            f"has no parameter {min(unknown)!r}"
            if (unknown := given.keys() - types.keys())
            else f"needs a value for {min(types.keys() - given.keys())}"
        )
        usage = " ".join(["rtdw-cache get", cached.name, *(f"{name}=…" for name in types)])
        raise UsageError(f"{cached.name} {problem}.", f"Ask for it as: {usage}")
    key: Key = {}
    for name, type_ in types.items():
        text = given[name]
        try:
            key[name] = None if text is None else _spelled(text, type_, cached.definition.tz)
        except (ValueError, OverflowError):
            raise UsageError(
                f"{name}={text!r}: this is not a value of the parameter's type, {type_}.",
                f"To take other values, define {cached.name} with --type {name}=TYPE.",
            ) from None
    return key


def file_name(cached: Cached, key: Key) -> str:
    """As in a URL's query: city=S%C3%A3o%20Paulo&year=2027.json. It has no slash, and no leading dot."""
    stem = "&".join(
        name if text is None else f"{name}={_escaped(text, cached.folds_case)}" for name, text in key.items()
    )
    if len(stem) > _LONGEST_NAME:
        from hashlib import sha256

        stem = f"sha256-{sha256(stem.encode()).hexdigest()}"
    return f"{stem or 'index'}.{cached.definition.format}"


def _escaped(text: str, folds_case: bool) -> str:
    escaped = quote(text, safe="")
    if folds_case:
        return re.sub("(%..)|[A-Z]", lambda found: found[1] or f"%{ord(found[0]):X}", escaped)
    return escaped


def _spelled(text: str, type_: str, tz: str) -> str:
    """Refuses what a cast would round or cut, since that would answer another question."""
    text.encode()  # refuses what is not UTF-8
    kind, _, size = type_.partition("(")
    if kind.removeprefix("U") in _BITS:
        return _integer(text, kind)
    if kind == "DECIMAL":
        return _exact_number(text, int(size.rstrip(")").split(",")[1]))
    if kind in ("DOUBLE", "FLOAT"):
        return repr(float(text) + 0.0).removesuffix(".0")  # adding makes -0.0 into 0.0
    if kind == "BOOLEAN":
        if text.lower() not in _TRUTHS:
            raise ValueError(text)
        return _TRUTHS[text.lower()]
    if kind == "UUID":
        from uuid import UUID

        return str(UUID(text))
    if kind in ("DATE", "TIMESTAMP", "TIMESTAMP WITH TIME ZONE") and not re.search(r"infinity|\(BC\)", text):
        return _moment(text, kind, tz)
    return text


def _integer(text: str, kind: str) -> str:
    spelled, span = _exact_number(text, 0), 2 ** _BITS[kind.removeprefix("U")]
    lowest = 0 if kind.startswith("U") else -span // 2
    if not lowest <= int(spelled) < lowest + span:
        raise ValueError(text)
    return spelled


def _exact_number(text: str, scale: int) -> str:
    found = _NUMBER.fullmatch(text)
    if not found or len(found[3] or "") > scale:
        raise ValueError(text)
    digits = (found[2] or "0") + (f".{found[3]}" if found[3] else "")
    return f"-{digits}" if found[1] == "-" and digits != "0" else digits


def _moment(text: str, kind: str, tz: str) -> str:
    from datetime import UTC, date, datetime

    if kind == "DATE":
        return date.fromisoformat(text).isoformat()
    moment = datetime.fromisoformat(text)
    if kind == "TIMESTAMP" and not moment.tzinfo:
        return moment.isoformat()
    if not moment.tzinfo:
        from zoneinfo import ZoneInfo

        moment = moment.replace(tzinfo=ZoneInfo(tz))
    return moment.astimezone(UTC).replace(tzinfo=None).isoformat() + ("" if kind == "TIMESTAMP" else "Z")

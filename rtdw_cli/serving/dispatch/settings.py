"""One subscription's table in the TOML file, read with errors that say where and what was expected."""

import os
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from rtdw_cli.durations import parse_duration
from rtdw_cli.errors import UsageError


class Settings:
    def __init__(self, file: Path, name: str, values: dict[str, Any]) -> None:
        self.name = name
        self.values = values
        self.folder = file.absolute().parent  # relative paths start here, wherever cron does
        self.place = f"{file}: [{name}]"

    def error(self, key: str, problem: str, remedy: str | None = None) -> UsageError:
        return UsageError(f"{self.place} {key}: {problem}", remedy)

    def allow_only(self, keys: Collection[str]) -> None:
        for key in self.values:
            if key not in keys:
                close = get_close_matches(key, keys, 1)
                remedy = f"Did you mean {close[0]}?" if close else f"The settings: {', '.join(keys)}"
                raise self.error(key, "there is no such setting here.", remedy)

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        if value is not None and not (isinstance(value, str) and value.strip() and "\0" not in value):
            raise self.error(key, "expected some text, in quotes.")
        return value

    def names(self, key: str) -> tuple[str, ...]:
        """A list of strings, or one alone."""
        value = self.values.get(key)
        listed = [value] if isinstance(value, str) else value
        if listed is None:
            return ()
        if not (isinstance(listed, list) and listed and all(isinstance(each, str) for each in listed)):
            raise self.error(key, 'expected a list of names, such as ["a", "b"].')
        return tuple(dict.fromkeys(listed))

    def count(self, key: str, default: int, least: int = 0) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < least:
            raise self.error(key, f"expected a whole number, {least} or more.")
        return value

    def seconds(self, key: str, default: float) -> float:
        if key not in self.values:
            return default
        return parse_duration(str(self.values[key]), f"{self.place} {key}").total_seconds()

    def table(self, key: str) -> dict[str, Any]:
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, 'expected a table, such as { name = "value" }.')
        return value

    def reveal(self, key: str, value: object) -> str:
        """Text that may be secret: itself, `{ env = "NAME" }` or `{ file = "PATH" }`. No error quotes it."""
        match value:
            case str():
                return value
            case {"env": str(name), **rest} if not rest:
                if text := os.environ.get(name, "").strip():
                    return text
                raise self.error(key, "the environment variable that it names is not set.")
            case {"file": str(path), **rest} if not rest:
                try:
                    text = (self.folder / Path(path).expanduser()).read_text("utf-8-sig").strip()
                except (OSError, ValueError) as error:
                    reason = error.strerror if isinstance(error, OSError) else "not UTF-8"
                    raise self.error(key, f"the file that it names can't be read: {reason}.") from None
                if text:
                    return text
                raise self.error(key, "the file that it names is empty.")
        raise self.error(key, 'expected text, { env = "NAME" } or { file = "PATH" }.')

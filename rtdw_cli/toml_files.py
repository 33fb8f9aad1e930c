"""TOML, with a clear error for whatever is not."""

import tomllib
from typing import Any

from rtdw_cli.errors import UsageError


def parse_toml(text: str, name: str, remedy: str | None = None) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{name} is nested too deeply.", remedy) from None
    except ValueError as error:  # not only TOMLDecodeError: a number may be too long for int()
        raise UsageError(f"{name} is not TOML: {error}.", remedy) from None

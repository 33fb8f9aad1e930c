"""`rtdw-cache get` before typer is imported, which is half of a hit's time and so of a guarantee's.

Only the usual spellings are known here. Any other, a mistake or a miss is left to the full command.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from rtdw_cli.errors import Failure
from rtdw_cli.serving.cache import answering
from rtdw_cli.serving.cache.keys import assignments

_OPTIONS = {"-w": "warehouse", "--warehouse": "warehouse", "--guaranteed": "guaranteed"}


def exit_if_hit(arguments: list[str]) -> None:
    try:
        with suppress(Failure, OSError, ValueError):
            if found := _answer(arguments):
                _finish(*found)
    except KeyboardInterrupt:
        os._exit(130)


def _answer(arguments: list[str]) -> tuple[bytes, str | None] | None:
    """The output, and what to say of it."""
    options: dict[str, str] = {}
    words: list[str] = []
    rest = iter(arguments)
    for word in rest:
        if word in _OPTIONS:
            options[_OPTIONS[word]] = next(rest, "")
        elif word == "--headers" and words:
            options["headers"] = word
        elif word.startswith("-"):
            return None
        else:
            words.append(word)
    if len(words) < 2 or words[0] != "get" or not all(options.values()) or os.isatty(1):
        return None
    folder = Path(options.get("warehouse") or os.environ.get("RTDW_WAREHOUSE") or "warehouse")
    name, given, told = words[1], assignments(words[2:], "VALUE"), None
    if "guaranteed" in options:
        answer = answering.guaranteed(folder, name, given, options["guaranteed"])
        told = answer.told
    elif (answer := answering.look_up(folder, name, given)).kind != answering.CURRENT:
        return None
    return answer.headers + answer.body if "headers" in options else answer.body, told


def _finish(output: bytes, told: str | None) -> None:
    status = 0
    try:
        with suppress(BrokenPipeError), open(1, "wb", closefd=False) as stdout:
            stdout.write(output)
    except OSError as error:
        status, told = 1, f"stdout: {error.strerror}."
    with suppress(OSError):
        if told and sys.stderr:
            print(f"rtdw-cache: {told}", file=sys.stderr, flush=True)
    os._exit(status)

"""Stopping for what `--check` would report."""

from rtdw_cli.errors import Failure
from rtdw_cli.sources.source import Problem


def refuse(problems: list[Problem]) -> None:
    """Raise all of the problems at once, so that they can be mended at once."""
    if problems:
        lines = [line for problem in problems for line in problem if line]
        raise Failure(lines[0], "\n".join(lines[1:]))

"""How long work tells its command how far it is."""

from collections.abc import Callable

# What is being done, how much of it is done, and the total if known.
Report = Callable[[str, int, int | None], None]


def unreported(task: str, done: int, total: int | None) -> None:
    """The report of work that no one watches."""

"""Cursors: how far each follower of the change log has come."""

import time
from typing import Any, NamedTuple, Self

from rtdw_cli.errors import Failure, TryAgain
from rtdw_cli.warehouse.catalog import Catalog

_KIND = "cursor"


class Cursor(NamedTuple):
    command: str  # whose it is: tail, stage, agg, …
    name: str
    seq: int | None = None  # None until it is first stored
    state: Any = None  # JSON that must move with it
    moved_at: float | None = None  # in Unix seconds
    is_restored: bool = False  # from a backup, so its follower may have been further on

    @classmethod
    def read(cls, catalog: Catalog, command: str, name: str) -> Self:
        return cls(**(catalog.entry(_KIND, f"{command}:{name}") or {"command": command, "name": name}))

    @classmethod
    def all(cls, catalog: Catalog) -> list[Self]:
        return [cls(**body) for body in catalog.entries(_KIND).values()]

    @classmethod
    def of(cls, catalog: Catalog, command: str) -> dict[str, Self]:
        """One command's cursors, by name."""
        return {cursor.name: cursor for cursor in cls.all(catalog) if cursor.command == command}

    @classmethod
    def find(cls, catalog: Catalog, command: str, name: str) -> Self:
        """One that must have been stored."""
        cursors = cls.of(catalog, command)
        if name not in cursors:
            raise Failure(
                f"rtdw-{command} has no cursor {name}.", f"Its cursors: {', '.join(cursors) or 'none'}"
            )
        return cursors[name]

    def move(self, catalog: Catalog, seq: int, state: Any = None) -> Self:
        """Call this in a write transaction. It refuses if another process has moved the cursor meanwhile."""
        if self.read(catalog, self.command, self.name).moved_at != self.moved_at:
            raise TryAgain(f"another rtdw-{self.command} has moved the cursor {self.name}.")
        moved = self._replace(seq=seq, state=state, moved_at=time.time(), is_restored=False)
        catalog.put_entry(_KIND, f"{self.command}:{self.name}", moved._asdict())
        return moved

    def mark_restored(self, catalog: Catalog) -> None:
        catalog.put_entry(_KIND, f"{self.command}:{self.name}", self._replace(is_restored=True)._asdict())

    def refuse_if_restored(self, remedy: str) -> None:
        """For a follower whose output has left the warehouse, and so was not set back with it."""
        if self.is_restored:
            raise Failure(
                f"the cursor {self.name} was restored from a backup, to _seq {self.seq}. "
                "Its reader may have had later changes, which this warehouse lacks.",
                remedy,
            )

    def drop(self, catalog: Catalog) -> None:
        catalog.drop_entry(_KIND, f"{self.command}:{self.name}")


def changed_after(catalog: Catalog, seq: int) -> set[str]:
    """The tables whose rows or columns a follower that has come to a `_seq` has still to see."""
    return {name for (name,) in catalog.execute("SELECT name FROM tables WHERE last_seq > ?", seq)}

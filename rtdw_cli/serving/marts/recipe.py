"""How a mart's rows are computed. Storing them is no business of a recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rtdw_cli.errors import Failure
from rtdw_cli.sql.connection import Connection
from rtdw_cli.warehouse.following.changes import ChangeLog
from rtdw_cli.warehouse.records import Frozen, Table
from rtdw_cli.warehouse.snapshot import Snapshot


class Whole(NamedTuple):
    """All of a mart's rows."""

    sql: str  # a SELECT
    key: tuple[str, ...] = ()  # columns that the recipe knows to be unique and never null


class Changes(NamedTuple):
    """What has changed in a keyed mart since `Inputs.since`. No key may come twice in the two together."""

    upserts: str  # a SELECT of whole rows, with the mart's column names
    deletes: str | None = None  # a SELECT with at least the key's columns


@dataclass(frozen=True)
class Inputs:
    """What a recipe may read. The connection is its own, with `T` and `history.T` as they were at `seq`."""

    connection: Connection
    snapshot: Snapshot
    # The `_seq` that the mart is exact at, if it may be brought up to date by `Changes`. None at first, on a
    # rebuild, and when the definition, or an input's columns or key, has changed.
    since: int | None = None
    previous: str | None = None  # the mart's rows so far, as a relation, if `since` is set
    frozen: Mapping[str, Frozen] = field(default_factory=dict)
    has_new_marts: bool = False  # one that it reads has changed since, of which there is no log
    first_seq: int | None = None  # at which its definition was first built, unless that is now

    @property
    def seq(self) -> int:
        return self.snapshot.seq

    def table(self, label: str) -> Table:
        """By its name in SQL."""
        for table in self.snapshot.tables.values():
            if table.label.lower() == label.lower():
                return table
        raise Failure(f"there is no table {label}.")

    def changes(self, label: str) -> ChangeLog:
        """Ask it for nothing past `seq`."""
        return ChangeLog(self.connection, self.snapshot, self.table(label).name)


class Recipe(Protocol):
    @property
    def reads(self) -> Sequence[str]:
        """The tables, as SQL names them, unquoted: `orders` (for `history.orders` too), or `mart.sales`."""

    @property
    def is_volatile(self) -> bool:
        """Whether its rows may change though those tables don't, so that it is never skipped."""

    def compute(self, inputs: Inputs) -> Whole | Changes:
        """It may make temporary tables. `add` also calls it on empty tables, to check the definition."""

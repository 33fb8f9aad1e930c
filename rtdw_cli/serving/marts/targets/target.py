"""What all targets have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.serving.marts.stored import Stored
from rtdw_cli.sql.quoting import identifier
from rtdw_cli.warehouse.folder import Warehouse

LEDGER = "_rtdw_marts"  # in a database, the table of marks: `name`, and then a Mark's fields


class Mark(NamedTuple):
    """Which rows a copy has."""

    seq: int  # that they are exact at
    version: int  # the `_seq` of the commit that stored them in the warehouse
    stamp: str  # of that commit


@dataclass(frozen=True)
class Delivery:
    warehouse: Warehouse
    mart: Stored
    rebuilt: int  # as in `Built`

    @property
    def name(self) -> str:
        return self.mart.definition.name

    @property
    def mark(self) -> Mark:
        table = self.mart.table
        return Mark(table.computed_at or 0, table.last_seq, self.warehouse.catalog.stamp(table.last_seq))

    def since(self, held: Mark | None) -> int | None:
        """The version of a copy, if changes alone can bring it up to date. After a restore, they can't."""
        if held is None or self.must_wipe(held) or not self.mart.has_changes_since(held.version):
            return None
        return held.version

    def must_wipe(self, held: Mark | None) -> bool:
        """Whether a copy may have erased rows, whose bytes should not outlast it."""
        if held is None:
            return False
        return held.version < self.rebuilt or held.stamp != self.warehouse.catalog.stamp(held.version)


class Target(Protocol):
    @property
    def address(self) -> str:
        """Fit to be stored and shown: absolute, and with no password."""

    def check(self, name: str, warehouse: Warehouse) -> None:
        """Refuse, changing nothing, if a mart of this name can't go there."""

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        """Bring up to date the copies that are not: in a database all at once, and else in this order."""


def check_ours(what: str, held: Mark | None, warehouse: Warehouse) -> Mark:
    """For something that is there already, and has a mart's name."""
    if held is None:
        raise Failure(
            f"{what} is there already, and rtdw-mart did not make it, so it is left alone.",
            "Give the mart another name or another target.",
        )
    if held.stamp.partition("-")[0] != warehouse.catalog.id:
        raise Failure(
            f"{what} is the copy of another warehouse's mart, so it is left alone.",
            "If that warehouse is no longer in use, remove the copy and run this again.",
        )
    return held


def check_outside(path: Path, warehouse: Warehouse) -> None:
    if path.is_relative_to(warehouse.folder.resolve()):
        raise UsageError(f"{path} is inside the warehouse.", "Give a target outside it.")


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(identifier, names))

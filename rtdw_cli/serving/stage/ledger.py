"""What the catalog remembers of a feed. None of it is in the feed's folder, which the consumer may empty."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

import msgspec

from rtdw_cli.serving.stage.settings import Settings
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor

REMEMBERED_CYCLES = 10_000
_CYCLE = "stage-cycle"
_SETTINGS = "stage-settings"


class StagedFile(msgspec.Struct):
    name: str
    table: str
    after: int
    sha256: str = ""


class Cycle(msgspec.Struct):
    number: int
    created: datetime
    after: int
    upto: int
    settings: str  # their digest
    files: list[StagedFile]


class Progress(msgspec.Struct):
    start: int = 0  # where a table that has never been staged begins
    cycles: int = 0
    upto: int = 0  # of the last cycle
    reached: dict[str, int] = {}  # by table, since one may be left out for a while
    looked_at: float | None = None  # when a cycle was last cut, or skipped as empty
    # The cycle whose files are being moved into place, and those not known to be there yet.
    publishing: int = 0
    unpublished: list[str] = []


class Ledger:
    def __init__(self, warehouse: Warehouse, name: str) -> None:
        self.name = name
        self._warehouse = warehouse
        self._catalog = warehouse.catalog
        self.refresh()

    def refresh(self) -> None:
        self._cursor = Cursor.read(self._catalog, "stage", self.name)
        self.progress = msgspec.convert(self._cursor.state or {}, Progress)

    @property
    def is_new(self) -> bool:
        return self._cursor.seq is None

    @property
    def seq(self) -> int:
        """Up to here, nothing is left to stage."""
        return self._cursor.seq or 0

    def refuse_if_restored(self) -> None:
        self._cursor.refuse_if_restored(
            "Send a full extract, numbered after the last cycle that the consumer has: --resync NUMBER"
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One process at a time works on a feed. Others wait, and then find the work done."""
        with locks.by_name(self._warehouse.folder / "stage.lock", [self.name]):
            self.refresh()
            yield

    def save(
        self, seq: int | None = None, cycle: Cycle | None = None, settings: Settings | None = None
    ) -> None:
        """Store the progress, and with it whatever is given."""
        with self._catalog.transaction():
            state = msgspec.to_builtins(self.progress)
            self._cursor = self._cursor.move(self._catalog, self.seq if seq is None else seq, state)
            if settings:
                self._catalog.put_entry(_SETTINGS, digest(settings), msgspec.to_builtins(settings))
            if cycle:
                self._catalog.put_entry(_CYCLE, self._key(cycle.number), msgspec.to_builtins(cycle))
                self._catalog.drop_entry(_CYCLE, self._key(cycle.number - REMEMBERED_CYCLES))

    def cycle(self, number: int) -> Cycle | None:
        body = self._catalog.entry(_CYCLE, self._key(number))
        return msgspec.convert(body, Cycle) if body and number <= self.progress.cycles else None

    def settings(self, cycle: Cycle) -> Settings:
        return msgspec.convert(self._catalog.entry(_SETTINGS, cycle.settings), Settings)

    def _key(self, number: int) -> str:
        return f"{self.name}:{number}"


def digest(settings: Settings) -> str:
    return hashlib.sha256(msgspec.json.encode(settings)).hexdigest()[:16]

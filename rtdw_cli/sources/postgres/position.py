"""Where a stream stands, and what else a later run needs in order to go on from there."""

from typing import Any, NamedTuple

import msgspec

from rtdw_cli.sources.handshake import Handshake
from rtdw_cli.sources.postgres.server import Connection
from rtdw_cli.sources.postgres.tables import Table

POSTGRES_EPOCH = 946_684_800_000_000  # in microseconds since Unix's


def parse_lsn(text: str) -> int:
    high, _, low = text.partition("/")
    return int(high, 16) << 32 | int(low, 16)


def spell_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


def present_lsn(db: Connection) -> int:
    """A place in the log that is past every commit so far, and that a reader is sure to reach."""
    [(inserted, flushed)] = db.execute(
        "SELECT pg_current_wal_insert_lsn()::text, pg_current_wal_flush_lsn()::text"
    )
    if inserted != flushed:
        db.execute("SELECT pg_current_xact_id()")  # only flushed log is sent, and this commit flushes it
    return parse_lsn(inserted)


class Witness(NamedTuple):
    """A commit's place and time. A server that was restored from a backup reuses places, but not times."""

    lsn: int
    microseconds: int


class Position(NamedTuple):
    """Every transaction whose commit record starts before `lsn` has been sent, and `witness` was the last."""

    lsn: int
    witness: Witness | None = None

    def __str__(self) -> str:
        last = f" {spell_lsn(self.witness.lsn)} {self.witness.microseconds}" if self.witness else ""
        return spell_lsn(self.lsn) + last

    @classmethod
    def parse(cls, text: str) -> "Position":
        lsn, *last = text.split()
        return cls(parse_lsn(lsn), Witness(parse_lsn(last[0]), int(last[1])) if last else None)


def stored_lsn(handshake: Handshake) -> int:
    if handshake.held():  # then the stored position may be another slot's, or another server's
        return 0
    position = handshake.stored().position
    return Position.parse(position).lsn if position else 0


class State(msgspec.Struct, frozen=True):
    publication: str
    slot: str | None  # None if no loader was listening: the slot went with the run that made it
    selection: str
    tables: dict[int, Table]
    events: dict[str, dict[str, str]] = {}  # the events' tables: their columns and types

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> "State":
        return msgspec.convert(stored, cls, str_keys=True)

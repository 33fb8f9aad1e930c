"""Points in the past: what `--as-of` means, and freezing one under a name."""

import re

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import literal
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.records import Frozen

_SEQ = re.compile(r"[0-9]+")


def resolve(catalog: Catalog, connection: Connection, point: str, latest: int) -> Frozen:
    """A `_seq`, a frozen snapshot's name, or a time in the connection's zone."""
    if _SEQ.fullmatch(point):
        if int(point) > latest:
            raise UsageError(f"--as-of {point} is still to come: the warehouse is at _seq {latest}.")
        return Frozen(int(point))
    if frozen := catalog.frozen(point):
        return frozen
    if (time := _microseconds(connection, point)) is not None:
        return Frozen(latest, time)
    names = ", ".join(catalog.entries("frozen")) or "none yet"
    raise UsageError(
        f"--as-of {point!r} is not a _seq, a time such as 2027-01-31T23:59:59Z, or a frozen snapshot.",
        f"The frozen snapshots: {names}.",
    )


def check_name(catalog: Catalog, connection: Connection, name: str) -> None:
    if not name.strip() or _SEQ.fullmatch(name) or _microseconds(connection, name) is not None:
        raise UsageError(
            f"--as-of would take {name!r} for a _seq or a time.", "Begin the name with a word: close-2027-01"
        )
    if frozen := catalog.frozen(name):
        raise Failure(
            f"{name!r} is already frozen, at _seq {frozen.seq}, and never moves.", "Choose another name."
        )


def freeze(catalog: Catalog, connection: Connection, name: str, point: Frozen) -> None:
    with catalog.transaction():
        check_name(catalog, connection, name)
        catalog.put_entry("frozen", name, point._asdict())


def instant(connection: Connection, text: str, option: str) -> int:
    """An option's time, in microseconds. One with no offset is in the connection's zone."""
    if (time := _microseconds(connection, text)) is None:
        raise UsageError(f"{option} {text!r} is not a time such as 2027-01-15T12:00:00Z.")
    return time


def _microseconds(connection: Connection, text: str) -> int | None:
    [(time,)] = connection.execute(f"SELECT epoch_us(TRY_CAST({literal(text)} AS TIMESTAMPTZ))").fetchall()
    return None if time is None else int(time)

"""Points in the past: what `--as-of` means, and freezing one under a name."""

import re
from datetime import UTC, datetime, timedelta

from rtdw_cli.errors import Failure, UsageError
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import literal
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.records import Frozen, Table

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


def horizon_of(table: Table) -> str:
    """In words, for a table that has one."""
    if table.computed_at is not None:
        return f"{table.label} keeps no history, and was last built at _seq {table.computed_at}"
    time = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=table.horizon_ts or 0)
    return f"the history of {table.label} has expired up to _seq {table.horizon} ({time.isoformat()})"


def check_reach(table: Table, point: Frozen) -> None:
    if not table.reaches(point):
        raise Failure(
            f"{horizon_of(table)}, so what it held before is not known.",
            "Choose that point or a later one, or a snapshot that was frozen in time.",
        )


def check_horizon(table: Table, after: int, remedy: str | None = None) -> None:
    if after < table.horizon:
        raise Failure(f"{horizon_of(table)}, so the changes after _seq {after} are incomplete.", remedy)


def check_log(table: Table, after: int, remedy: str | None = None) -> None:
    """Refuse a reader whom the changes after a `_seq` would not bring up to date."""
    check_horizon(table, after, remedy)
    if table.was_erased_at(after):
        raise Failure(
            f"rows that {table.label} had at _seq {after} are erased, and so are their deletes.", remedy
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
        for table in catalog.tables():
            if not table.is_derived:  # a mart keeps no history at all
                check_reach(table, point)
        catalog.put_entry("frozen", name, point._asdict())


def instant(connection: Connection, text: str, option: str) -> int:
    """An option's time, in microseconds. One with no offset is in the connection's zone."""
    if (time := _microseconds(connection, text)) is None:
        raise UsageError(f"{option} {text!r} is not a time such as 2027-01-15T12:00:00Z.")
    return time


def _microseconds(connection: Connection, text: str) -> int | None:
    [(time,)] = connection.execute(f"SELECT epoch_us(TRY_CAST({literal(text)} AS TIMESTAMPTZ))").fetchall()
    return None if time is None else int(time)

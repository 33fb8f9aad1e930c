"""What capture keeps on the server: a publication, which lists the tables, and a slot, which holds the log.

A publication is `rtdw_TAG`, with a random tag. Its slot is `rtdw_OWNER_TAG`, where the owner stands for
one source of one warehouse. A publication with no lasting slot and no capture at work on it is litter.
So is the schema of the same name, which has the functions of templates' triggers.
"""

import hashlib
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psycopg

from rtdw_cli.errors import TryAgain
from rtdw_cli.sources.postgres.position import parse_lsn, spell_lsn
from rtdw_cli.sources.postgres.server import Connection, Server, value
from rtdw_cli.sources.postgres.survey import LOGS_GENERATED_COLUMNS
from rtdw_cli.sources.postgres.triggers import drop_triggers

RELEASE_SECONDS = 10  # for the server to notice that a slot's last user has died
_POLL_SECONDS = 0.02
_HAS_FAILOVER_SLOTS = 170_000
_LOCK = "hashtextextended({}, 0)"
_IS_UNUSED = """NOT EXISTS (
    SELECT FROM pg_replication_slots WHERE NOT temporary AND right(slot_name, 16) = right({}, 16)
)"""
_OWN_NAMES = """SELECT name FROM (
    SELECT pubname, pubowner FROM pg_publication UNION SELECT nspname, nspowner FROM pg_namespace
) AS found (name, owner) WHERE name ~ '^rtdw_[0-9a-f]{16}$' AND pg_has_role(owner, 'USAGE')"""
# There is no temporary publication, so a second connection waits to drop it. The server runs this to its
# end even if capture is killed, and each COMMIT lets vacuum go on in the meantime.
_JANITOR = """DO $$ BEGIN
    WHILE NOT pg_try_advisory_lock({lock}) LOOP PERFORM pg_sleep(0.1); COMMIT; END LOOP;
    IF {is_unused} THEN DROP PUBLICATION IF EXISTS {name}; DROP SCHEMA IF EXISTS {name} CASCADE; END IF;
END $$"""


class InUse(TryAgain):
    def __init__(self, slot: str) -> None:
        super().__init__(
            f"another capture is reading this source, through the slot {slot}.",
            "Stop that one first. To look at the source beside it, give this one another --name.",
        )


class Slot(NamedTuple):
    confirmed: int  # the log before this is released
    user: int | None  # the server process that is reading it
    loss: str | None  # why the server has given it up
    held_bytes: int


def find_slot(db: Connection, name: str) -> Slot | None:
    row = db.execute(
        "SELECT coalesce(confirmed_flush_lsn, '0/0')::text, active_pid,"
        # By way of JSON, since only version 17 and later have the column.
        " CASE wal_status WHEN 'lost' THEN coalesce(to_json(s) ->> 'invalidation_reason', 'wal_removed') END,"
        " coalesce(pg_current_wal_lsn() - restart_lsn, 0)::int8"
        " FROM pg_replication_slots s WHERE slot_name = %s AND database = current_database()",
        [name],
    ).fetchone()
    return Slot(parse_lsn(row[0]), *row[1:]) if row else None


def released_slot(db: Connection, name: str) -> Slot | None:
    """The slot, once no one is reading it."""
    deadline = time.monotonic() + RELEASE_SECONDS
    while (slot := find_slot(db, name)) and slot.user:
        if time.monotonic() > deadline:
            raise InUse(name)
        time.sleep(_POLL_SECONDS)
    return slot


def advance_slot(db: Connection, name: str, lsn: int) -> None:
    """Release the log before a place, without replication."""
    place = f"'{spell_lsn(lsn)}'"
    with suppress(psycopg.errors.ObjectInUse):  # then its reader will
        db.execute(
            f"SELECT pg_replication_slot_advance(slot_name, {place}) FROM pg_replication_slots"
            f" WHERE slot_name = '{name}' AND confirmed_flush_lsn < {place}"
        )


def slot_prefix(warehouse_id: str, source: str) -> str:
    warehouse = "".join(filter(str.isalnum, warehouse_id.lower()))[:16]
    return f"rtdw_{warehouse}_{hashlib.blake2s(source.encode(), digest_size=4).hexdigest()}_"


def temporary_name() -> str:
    return f"rtdw_snapshot_{secrets.token_hex(6)}"


def keep_slot(db: Connection, link: Connection, temporary: str, prefix: str, publication: str) -> str:
    """Copy a temporary slot to a lasting one, in place of any that its owner had. Returns its name."""
    drop_slots(db, prefix)
    name = prefix + publication.removeprefix("rtdw_")
    db.execute("SELECT pg_copy_logical_replication_slot(%s, %s, false)", [temporary, name])
    if db.info.server_version >= _HAS_FAILOVER_SLOTS:  # a standby that syncs slots will then have it too
        link.execute(f"ALTER_REPLICATION_SLOT {name} (FAILOVER true)")
    return name


def drop_slots(db: Connection, prefix: str) -> int:
    """Drop an owner's slots and their publications. Returns how many there were."""
    listed = "SELECT slot_name FROM pg_replication_slots WHERE starts_with(slot_name, %s) AND database = %s"
    names = db.execute(listed, [prefix, db.info.dbname]).fetchall()
    for (name,) in names:
        if released_slot(db, name):
            db.execute("SELECT pg_drop_replication_slot(%s)", [name])
    drop_litter(db)
    return len(names)


def drop_litter(db: Connection) -> None:
    """Drop the publications that nothing uses, such as one that a crash of the server left."""
    for (name,) in db.execute(_OWN_NAMES).fetchall():
        with db.transaction():
            is_idle = value(db, f"SELECT pg_try_advisory_xact_lock({_LOCK.format('%s')})", name)
            if is_idle and value(db, f"SELECT {_IS_UNUSED.format('%s')}", name):
                db.execute(f"DROP PUBLICATION IF EXISTS {name}")
                drop_triggers(db, name)


@contextmanager
def provisional_publication(server: Server) -> Iterator[str]:
    """A new publication. It goes when the block or the process ends, unless it has a lasting slot by then."""
    name = f"rtdw_{secrets.token_hex(8)}"
    lock, is_unused = _LOCK.format(f"'{name}'"), _IS_UNUSED.format(f"'{name}'")
    with server.connect() as holder:
        holder.execute(f"SELECT pg_advisory_lock({lock})")
        with server.connect() as janitor:
            janitor.pgconn.send_query(_JANITOR.format(lock=lock, is_unused=is_unused, name=name).encode())
        generated = holder.info.server_version >= LOGS_GENERATED_COLUMNS
        options = "publish_via_partition_root" + (", publish_generated_columns = stored" if generated else "")
        holder.execute(f"CREATE PUBLICATION {name} WITH ({options})")
        try:
            yield name
        finally:
            with suppress(psycopg.Error):  # the janitor would do it, but a moment after we have gone
                drop_litter(holder)


def has_publication(db: Connection, name: str) -> bool:
    return bool(value(db, "SELECT true FROM pg_publication WHERE pubname = %s", name))


def publish_generated_columns(db: Connection, name: str) -> None:
    """One from before an upgrade lacks the option, and the server may then refuse to update their tables."""
    if db.info.server_version >= LOGS_GENERATED_COLUMNS and value(
        db, "SELECT pubgencols <> 's' FROM pg_publication WHERE pubname = %s", name
    ):
        db.execute(f"ALTER PUBLICATION {name} SET (publish_generated_columns = stored)")


def alter_publication(db: Connection, name: str, verb: str, tables: Iterable[str]) -> None:
    """ADD or DROP tables, one a transaction, so as never to hold one lock and wait for another."""
    for table in tables:
        # A migration may have dropped or renamed it since; the next survey will show that.
        with suppress(psycopg.errors.UndefinedTable, psycopg.errors.UndefinedObject):
            db.execute(f"ALTER PUBLICATION {name} {verb} TABLE ONLY {table}")

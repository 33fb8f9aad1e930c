"""What the server and the role must offer, and the SQL that mends each lack."""

import re

from rtdw_cli.sources.postgres.server import Connection, Disconnected, value
from rtdw_cli.sources.postgres.survey import quoted
from rtdw_cli.sources.source import Problem

_OLDEST_VERSION = 14
_FACTS = """
SELECT current_setting('wal_level'), current_setting('synchronous_standby_names'),
    rolsuper OR rolreplication
        OR EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER')),
    has_database_privilege(current_database(), 'CREATE'),
    current_setting('max_replication_slots')::int, (SELECT count(*) FROM pg_replication_slots),
    current_setting('max_wal_senders')::int, (SELECT count(*) FROM pg_stat_replication)
FROM pg_roles WHERE rolname = current_user
"""
_NEEDED = 2  # slots, and senders: a snapshot takes one of each beside the lasting one
_ANY_STANDBY = re.compile(r'(^|[(,])\s*"?\*"?\s*($|[),])')
_STANDBY = "the server is a standby.", "Capture from the primary."


def is_standby(db: Connection) -> bool:
    return bool(value(db, "SELECT pg_is_in_recovery()"))


def require_primary(db: Connection) -> None:
    """In a failover, the address may lead to a standby for a while."""
    if is_standby(db):
        raise Disconnected(*_STANDBY)


def server_problems(db: Connection, has_slot: bool) -> list[Problem]:
    version = db.info.server_version // 10_000
    if version < _OLDEST_VERSION:
        return [Problem(f"the server is PostgreSQL {version}, and capture needs {_OLDEST_VERSION} or later.")]
    [(wal_level, standbys, may_replicate, may_create, slots, slots_used, senders, senders_used)] = db.execute(
        _FACTS
    )
    role, database = quoted(db.info.user), quoted(db.info.dbname)
    problems = []
    if is_standby(db):
        problems.append(Problem(*_STANDBY))
    if _ANY_STANDBY.search(standbys):
        message = "synchronous_standby_names has *, so the server would have commits wait for capture."
        remedy = "Put the standbys' own names, from pg_stat_replication.application_name, in place of the *."
        problems.append(Problem(message, remedy))
    if wal_level != "logical":
        problems.append(
            _setting(f"wal_level is {wal_level}, and capture needs logical.", "wal_level", "logical")
        )
    for name, limit, used in (
        ("max_replication_slots", slots, slots_used),
        ("max_wal_senders", senders, senders_used),
    ):
        if limit - used < _NEEDED - has_slot:
            message = f"{name} is {limit} with {used} in use, and capture needs {_NEEDED}."
            problems.append(_setting(message, name, used + 10))
    if not may_replicate:
        problems.append(Problem(f"{role} may not replicate.", f"Run:\n  ALTER ROLE {role} REPLICATION;"))
    if not may_create and not has_slot:
        remedy = f"Run:\n  GRANT CREATE ON DATABASE {database} TO {role};"
        problems.append(Problem(f"{role} may not create a publication.", remedy))
    return problems


def _setting(message: str, name: str, wanted: object) -> Problem:
    return Problem(message, f"Run this, and restart the server:\n  ALTER SYSTEM SET {name} = {wanted};")

"""The rows that a REPLACE has pushed out, for which no trigger fires. The log has only their conflicts.

A row survived its conflict if the next thing heard of it is that it was there to be changed,
or, with nothing more heard, if it is in the table now.
"""

import json
import sqlite3
from collections import defaultdict

import numpy as np

from rtdw_cli.sources.sqlite.changelog import CONFLICT, KINDS, LOG
from rtdw_cli.sources.sqlite.database import quote
from rtdw_cli.sources.sqlite.tables import OWN_PREFIX, Table
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE

_CONFLICTS = f"{OWN_PREFIX}conflicts"


def evictions(view: sqlite3.Connection, tables: dict[int, Table], after: int) -> Indices:
    """The rising ids of the conflicts that ended with the row being replaced. Tables go by their numbers."""
    # The log has no index, so all tables whose rows are known by the same slots share each pass over it.
    alike = defaultdict(list)
    query = f"SELECT DISTINCT kind / {KINDS} FROM {LOG} WHERE id > ? AND kind % {KINDS} = {CONFLICT}"
    for (number,) in view.execute(query, [after]).fetchall() if tables else ():
        if number in tables:
            alike[_slots(tables[number])].append(number)
    found: list[int] = []
    for slots, numbers in alike.items():
        for number, is_last_heard, ids in view.execute(_unsurvived(slots, numbers), {"after": after}):
            found += _absent(view, tables[number], ids) if is_last_heard else json.loads(ids)
    return np.sort(np.array(found, np.int64))


def _slots(table: Table) -> tuple[int, ...]:
    return tuple(map(table.slots.index, table.identity))


def _unsurvived(slots: tuple[int, ...], numbers: list[int]) -> str:
    """For each table, the conflicts whose row is next heard of as new, and those after which it never is."""
    new, old, own = (", ".join(f"{image}{slot}" for slot in slots) for image in ("a", "b", "own.a"))
    kinds = ", ".join(str(number * KINDS + CONFLICT) for number in numbers)
    # An upsert logs its conflict just before its update, which settles most at little cost.
    return f"""
        WITH {_CONFLICTS} AS MATERIALIZED (
            SELECT kind / {KINDS}, {new} FROM {LOG} AS own
            WHERE id > :after AND kind IN ({kinds}) AND NOT EXISTS (
                SELECT 1 FROM {LOG}
                WHERE id = own.id + 1 AND kind = own.kind - {CONFLICT - UPDATE} AND ({old}) = ({own})
            )
        )
        SELECT number, next IS NULL, json_group_array(id) FROM (
            SELECT *, lead(what) OVER (PARTITION BY number, {new} ORDER BY id, what DESC) AS next FROM (
                SELECT id, kind / {KINDS} AS number,
                    iif(kind % {KINDS} = {UPDATE}, {INSERT}, kind % {KINDS}) AS what, {new}
                FROM {LOG} WHERE EXISTS (SELECT 1 FROM {_CONFLICTS})
                    AND id > :after AND (kind / {KINDS}, {new}) IN {_CONFLICTS}
                UNION ALL
                SELECT id, kind / {KINDS}, {DELETE}, {old}
                FROM {LOG} WHERE EXISTS (SELECT 1 FROM {_CONFLICTS})
                    AND id > :after AND kind % {KINDS} = {UPDATE} AND (kind / {KINDS}, {old}) IN {_CONFLICTS}
            )
        ) WHERE what = {CONFLICT} AND coalesce(next = {INSERT}, 1) GROUP BY 1, 2"""


def _absent(view: sqlite3.Connection, table: Table, ids: str) -> list[int]:
    """Those of a JSON list of conflicts whose row is not in the table now."""
    still_there = " AND ".join(
        f"{quote(name)} = heard.a{slot} AND {quote(name)} = heard.a{slot} COLLATE BINARY"
        for name, slot in zip(table.identity, _slots(table), strict=True)
    )
    query = f"""SELECT id FROM {LOG} AS heard WHERE id IN (SELECT value FROM json_each(?))
        AND NOT EXISTS (SELECT 1 FROM {quote(table.name)} AS live WHERE {still_there})"""
    return [entry for (entry,) in view.execute(query, [ids])]

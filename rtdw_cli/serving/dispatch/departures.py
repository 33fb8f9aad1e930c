"""The rows of rtdw-trend, which have no schema line to say that an end takes the place of its start."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rtdw_cli.serving.dispatch.tables import OwnTable
from rtdw_cli.stream.events import INSERT, Batch, Event, Rows
from rtdw_cli.warehouse.folder import Warehouse

_KEY = ("departure",)
_TELLING = frozenset({"departure", "event", "aggregate", "measure", "direction"})


def has_ended(change: dict[str, Any]) -> bool:
    return _are_departures(change) and change["event"] == "end"


def keyed(spool: Warehouse, events: Iterable[Event]) -> Iterator[Event]:
    """Departures with their key. Without a cursor, each run of rtdw-trend repeats them: those are dropped."""
    known: dict[str, dict[str, str]] = {}  # by table, each departure's last event

    def unheard(rows: Rows) -> Rows:
        if not _are_departures(rows.shape.columns) or rows.shape.key not in ((), _KEY):
            return rows
        if rows.table not in known:
            stored = OwnTable(rows.table, _KEY, {"departure": "varchar", "event": "varchar"})
            known[rows.table] = {row["departure"]: row["event"] for row in stored.read(spool, "departure")}
        last, is_new = known[rows.table], np.zeros(len(rows), np.bool_)
        for place, row in enumerate(rows.values.select(["departure", "event"]).to_pylist()):
            if rows.ops[place] != INSERT:
                last.pop(row["departure"], None)
                is_new[place] = True
            elif last.get(row["departure"]) not in (row["event"], "end"):
                last[row["departure"]], is_new[place] = row["event"], True
        return replace(rows, shape=rows.shape._replace(key=_KEY)).where(is_new)

    for event in events:
        if isinstance(event, Batch):
            event = replace(event, rows=list(filter(len, map(unheard, event.rows))))
        yield event


def opens_with_departures(first: Event) -> bool:
    return isinstance(first, Batch) and any(_are_departures(rows.shape.columns) for rows in first.rows)


def _are_departures(columns: Collection[str]) -> bool:
    return all(name in columns for name in _TELLING)

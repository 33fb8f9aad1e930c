"""Looking at subscriptions and dead letters, replaying those, and forgetting either."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from rtdw_cli.errors import TryAgain
from rtdw_cli.serving.dispatch.couriers import send
from rtdw_cli.serving.dispatch.ledger import COMMAND, claimed
from rtdw_cli.serving.dispatch.subscriptions import Subscription
from rtdw_cli.serving.dispatch.tables import DEAD_LETTERS, WAITING, OwnTable, all_tables
from rtdw_cli.serving.dispatch.targets import Message, MessageTarget, Undelivered
from rtdw_cli.stream.spelling import instant
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.cursors import Cursor

_IN_ORDER = "subscription, failed_at, delivery, place"


def standings(warehouse: Warehouse) -> Iterator[dict[str, Any]]:
    tables = all_tables(warehouse.catalog).values()
    latest = max((table.last_seq for table in tables if not table.is_derived), default=0)
    waiting, dead = (_counts(warehouse, table) for table in (WAITING, DEAD_LETTERS))
    for cursor in Cursor.of(warehouse.catalog, COMMAND).values():
        yield {
            "name": cursor.name,
            "seq": cursor.seq,
            "behind": max(latest - (cursor.seq or 0), 0),
            "waiting": waiting.get(cursor.name, 0),
            "dead_letters": dead.get(cursor.name, 0),
            **{name: cursor.state[name] for name in ("failures", "target", "error")},
        }


def dead_letters(warehouse: Warehouse, names: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """No names means those of all subscriptions."""
    for row in DEAD_LETTERS.read(warehouse, _IN_ORDER):
        if not names or row["subscription"] in names:
            yield row | {"failed_at": instant(row["failed_at"])}


def replay(
    warehouse: Warehouse, subscriptions: list[Subscription], warn: Callable[[str], None]
) -> tuple[int, int]:
    """Try each dead letter once, in order and under its own key. Returns how many went, and how many stay."""
    by_name = {each.name: each for each in subscriptions}
    sent = left = 0
    with claimed(warehouse.folder, ["replaying dead letters"]) as ours:
        if not ours:
            raise TryAgain("another rtdw-dispatch is replaying the dead letters.")
        failing: set[str] = set()
        letters = dead_letters(warehouse, tuple(by_name))
        for (name, key), group in groupby(letters, lambda row: (row["subscription"], row["delivery"])):
            rows, target = list(group), by_name[name].target
            if name in failing or not isinstance(target, MessageTarget):
                left += len(rows)
                continue
            try:
                lines = "".join(row["line"] + "\n" for row in rows).encode()
                send(by_name[name], Message(key, lines), is_letter=True)
            except Undelivered as error:
                warn(f"{name}: {target.shown}: {error}; {key} stays in the dead letters.")
                left += len(rows)
                if not error.is_final:
                    failing.add(name)
            else:
                sent += _remove(warehouse, DEAD_LETTERS, rows)
    return sent, left


def discard(warehouse: Warehouse, names: tuple[str, ...]) -> int:
    return _remove(warehouse, DEAD_LETTERS, list(dead_letters(warehouse, names)))


def drop(warehouse: Warehouse, name: str) -> None:
    """Forget a subscription's cursor and the rows that it waits on. Its dead letters stay."""
    cursor = Cursor.find(warehouse.catalog, COMMAND, name)
    with claimed(warehouse.folder, [name]) as ours:
        if not ours:
            raise TryAgain(f"another rtdw-dispatch is delivering for {name}.", "Stop it first.")
        waits = [row for row in WAITING.read(warehouse, "id") if row["subscription"] == name]
        _remove(warehouse, WAITING, waits)
        with warehouse.catalog.transaction():
            cursor.drop(warehouse.catalog)


def _counts(warehouse: Warehouse, table: OwnTable) -> dict[str, int]:
    rows = groupby(table.read(warehouse, "subscription"), lambda row: row["subscription"])
    return {name: sum(1 for _ in group) for name, group in rows}


def _remove(warehouse: Warehouse, table: OwnTable, rows: list[dict[str, Any]]) -> int:
    if rows:
        table.write(warehouse, [], [{name: row[name] for name in table.key} for row in rows])
    return len(rows)

"""The copies of a table's rows that an erasure can't reach, as far as the catalog knows of them."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rtdw_cli.serving.admin.backup import backups_of, is_backup
from rtdw_cli.serving.admin.dependents import Reader, aggregates_reading, cursors_reading, marts_reading
from rtdw_cli.serving.marts.definition import COPY, Copy
from rtdw_cli.sql.connection import Connection
from rtdw_cli.warehouse import locks
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.spools import SPOOL

_SPELLING_OUT = """
    SELECT kind, name FROM entries WHERE (instr(body, ?) OR instr(body, ?)) AND kind NOT IN ('held', 'run')
    AND name NOT GLOB 'trend:*'  -- which forgets the groups that are gone
"""


class Export(NamedTuple):
    kind: str
    name: str
    advice: str


def exports_of(warehouse: Warehouse, table: Table, span: tuple[int, int]) -> Iterator[Export]:
    """A reader whose cursor is within `span` has the rows, and has not had their deletes."""
    catalog = warehouse.catalog
    source = table.owner or "the input that was loaded"
    yield Export("source", source, "Erase the rows there too: if they are sent again, they come back.")
    aggregates = aggregates_reading(catalog, [table.name])
    own = [name for aggregate in aggregates for name in aggregate.tables]
    readers = {str(each): each for each in cursors_reading(warehouse, table)}
    for derived in filter(None, map(catalog.table, own)):
        readers = {str(each): each for each in cursors_reading(warehouse, derived)} | readers
    for reader in readers.values():
        yield _followed(reader, is_behind=span[0] <= reader.seq < span[1])
    marts = marts_reading(warehouse, [table.name, *own])
    for mart in marts:
        for target in mart.targets:
            advice = (
                f"It is rewritten from mart.{mart.name}, but its free space and its backups are not ours."
            )
            if is_backup(catalog):
                advice = "This is a backup, so it is left as it is. The next rtdw-mart run here rewrites it."
            yield Export("mart target", target, advice)
    kept_up = {(mart.name.lower(), target) for mart in marts for target in mart.targets}
    for copy in (Copy(**body) for body in catalog.entries(COPY).values()):
        if table.id in copy.tables and (copy.mart.lower(), copy.target) not in kept_up:
            advice = f"Its {copy.mart} is no longer kept up by a mart. If it is still there, remove it."
            yield Export("former mart target", copy.target, advice)
    for aggregate in aggregates if table.expiries else ():
        advice = f"It keeps what expired rows added. To drop that: rtdw-agg run --rebuild {aggregate.name}"
        yield Export("aggregate", aggregate.name, advice)
    for backup in backups_of(catalog):
        advice = (
            "Back up to it again. To keep it at its old point, erase there with -w; it then takes no more."
        )
        yield Export("backup", str(backup), advice)
    for folder in catalog.entries(SPOOL):
        yield Export("spool", folder, "It is a warehouse of its own: erase there with -w.")


def uncommitted(warehouse: Warehouse) -> Iterator[Export]:
    for scratch in (warehouse.folder / "scratch").iterdir():
        if scratch != warehouse.scratch and _is_in_use(scratch):
            yield Export(
                "uncommitted", str(scratch), "A command is at work there. Erase again when it has ended."
            )


def definitions_with(warehouse: Warehouse, connection: Connection, telling: str) -> Iterator[Export]:
    """Catalog entries, such as a cursor's condition, that spell out one of the texts in a table."""
    for (text,) in connection.execute(f"FROM {telling} LIMIT 1000").fetchall():
        spellings = (json.dumps(each)[1:-1] for each in (text, text.replace("'", "''")))  # in SQL, too
        for kind, name in warehouse.catalog.execute(_SPELLING_OUT, *spellings):
            advice = "Its text has a value of these rows. Drop it, and erase again."
            if kind == "source":
                advice = "Its position has a value of these rows, perhaps in the name of a file."
            yield Export(f"{kind} entry", name, advice)


def _is_in_use(scratch: Path) -> bool:
    """Whether a live process has files there. A dead one's are removed."""
    with suppress(FileNotFoundError), locks.exclusive(scratch, wait=False) as abandoned:
        return not abandoned and any(files for _, _, files in os.walk(scratch))
    return False


def _followed(reader: Reader, is_behind: bool) -> Export:
    cursor = reader.cursor
    if cursor.command == "stage":
        advice = "Its files stay as they are, and so does what was made of them."
        if is_behind:
            advice += " It has not had the deletes, so its next cycle must be one with --mode full."
        return Export("staged folder", cursor.name, advice)
    target = cursor.state.get("target") if isinstance(cursor.state, dict) else None
    advice = "What it has sent stays with its reader."
    if cursor.command == "sweep":
        advice = "They have the rows until the next rtdw-sweep --publish, and in replaced files for longer."
    if cursor.command in ("tail", "watch") and is_behind:
        advice += " It has not had the deletes, so its next run sends the rows that are left, whole."
    name = f"{cursor.name} ({target})" if target and cursor.name not in target else target or cursor.name
    return Export(f"rtdw-{cursor.command}", name, advice)

"""Keeping DuckDB from holding ever more of a mart's rows as it writes them."""

import re

from rtdw_cli.serving.huge_rows import beware_of_huge_rows
from rtdw_cli.serving.marts.definition import Definition
from rtdw_cli.sql.connection import Connection
from rtdw_cli.warehouse.snapshot import Snapshot

ROW_GROUPS = "ROW_GROUP_SIZE 122880, ROW_GROUP_SIZE_BYTES '32MB'"  # whichever comes first
_SMALL_BYTES = 16 << 20
_ORDERLY = re.compile(r"(?i)\b(order|union|limit|offset|fetch|over)\b")


def spare_memory(connection: Connection, snapshot: Snapshot, building: Definition | None = None) -> None:
    """Set a connection up to read these tables."""
    segments = [segment for each in snapshot.segments.values() for segment in each]
    beware_of_huge_rows(connection, segments)
    if building and sum(segment.size for segment in segments) > _SMALL_BYTES and not _has_order(building):
        # To keep the order, one thread's rows would pile up while another's are written.
        connection.execute("SET preserve_insertion_order = false")


def _has_order(definition: Definition) -> bool:
    """Whether the order of rows may matter to it."""
    return bool(definition.model or definition.order or _ORDERLY.search(definition.sql))

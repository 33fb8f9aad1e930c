"""Singer's table versions: once one is active, the rows of earlier ones go.

The active version is itself a row, so it arrives exactly once through any pipe. The deletes follow from what
is stored, so a load that is killed before making them leaves them to the next.
"""

from collections.abc import Iterator

from rtdw_cli.sql.connection import connect
from rtdw_cli.stream.events import DELETE, Rows
from rtdw_cli.stream.formats.envelopes import VERSION_COLUMN, VERSIONS_TABLE
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.budget import MEMORY
from rtdw_cli.warehouse.following.contents import present_rows


def outdated_rows(warehouse: Warehouse, prefix: str) -> Iterator[Rows]:
    """Deletes for the rows that an active version has left behind."""
    with warehouse.snapshot() as snapshot, connect(warehouse.scratch / "versions", MEMORY) as connection:

        def era_of(name: str) -> Era:
            return Era.all(connection, snapshot.tables[name], snapshot.files(name))[-1]

        listed = present_rows(connection, era_of(prefix + VERSIONS_TABLE))
        for active in [row for rows in listed for row in rows.values.to_pylist()]:
            table, version = snapshot.tables.get(f"{prefix}{active.get('stream')}"), active.get("version")
            if table is None or not isinstance(version, int):
                continue
            for column in table.live_columns:
                if column.name == VERSION_COLUMN:
                    era = era_of(table.name)
                    older = f"(FROM {era.present()} WHERE TRY_CAST({column.alias} AS BIGINT) < {version})"
                    yield from present_rows(connection, era, older, DELETE)

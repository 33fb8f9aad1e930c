"""Drafting a cycle: its files, and the manifest that describes them."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from rtdw_cli.errors import Failure
from rtdw_cli.serving.stage.extracts import Extractor
from rtdw_cli.serving.stage.flat_file import FlatFile, Label
from rtdw_cli.serving.stage.ledger import Cycle
from rtdw_cli.serving.stage.outbox import Outbox, manifest_name
from rtdw_cli.serving.stage.settings import Settings
from rtdw_cli.sql.connection import Connection, connect
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.query import explain
from rtdw_cli.warehouse.views import mentioned_in

_MEMORY = "250MB"


def open_connection(warehouse: Warehouse, settings: Settings) -> Connection:
    return connect(warehouse.temporary / "spill", _MEMORY, settings.tz)


def draft(warehouse: Warehouse, outbox: Outbox, settings: Settings, cycle: Cycle) -> int:
    """Write the drafts, note their checksums in the cycle, and return how many rows they hold."""
    labels = {file.table for file in cycle.files}
    wanted = mentioned_in(settings.query) if settings.query else lambda name, label: label in labels
    described, rows = [], 0
    outbox.start_drafts()
    try:
        with (
            TemporaryDirectory(dir=warehouse.temporary) as scratch,
            open_connection(warehouse, settings) as connection,
            warehouse.snapshot(wanted) as snapshot,
        ):
            extractor = Extractor(connection, snapshot, cycle.upto, Path(scratch))
            names = {table.label: name for name, table in snapshot.tables.items()}
            for file in cycle.files:
                if settings.query:
                    extract = extractor.query(settings.query, settings.mode, file.after)
                elif file.table in names:
                    extract = extractor.table(names[file.table], settings.mode, file.after)
                else:
                    raise Failure(f"cycle {cycle.number} has the table {file.table}, which is gone.")
                label = Label(file.table, cycle.number, cycle.created, file.after + 1, cycle.upto)
                contents = FlatFile(connection, settings, extract, label).write(outbox.draft(file.name))
                file.sha256 = contents.sha256
                rows += contents.rows
                described.append(
                    {"name": file.name, "table": file.table, "first_seq": label.first_seq}
                    | contents._asdict()
                )
    except duckdb.Error as error:
        raise explain(warehouse, error) from error
    manifest = {
        "cycle": cycle.number,
        "created": f"{cycle.created:%Y-%m-%dT%H:%M:%SZ}",
        "warehouse": warehouse.catalog.id,
        "mode": settings.mode,
        "format": settings.format,
        "encoding": settings.layout.encoding,
        "first_seq": cycle.after + 1,
        "last_seq": cycle.upto,
        "rows": rows,
        "files": described,
    }
    outbox.draft(manifest_name(cycle.number)).write_text(json.dumps(manifest, indent=2) + "\n")
    return rows

"""Files that no command should have left behind."""

import sqlite3
from contextlib import closing


def in_warehouse(warehouse):
    """After a sweep with no reader at work, there are none."""
    with closing(sqlite3.connect(f"{(warehouse / 'catalog.db').as_uri()}?mode=ro", uri=True)) as catalog:
        named = {
            warehouse / file for (file,) in catalog.execute("select file from segments where file not null")
        }
    present = {
        path for part in ("realtime", "static", "scratch", "pins") for path in warehouse.glob(f"{part}/*")
    }
    return sorted(present - named - {warehouse / "pins" / "current"})


def drafts(folder):
    """An empty folder of drafts may stay: its name is fixed, and the next writer uses it."""
    return sorted(path for path in folder.rglob(".*draft*") if path.is_file() or any(path.iterdir()))

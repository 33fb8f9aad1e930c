"""Spools: the private warehouses in which stage and dispatch keep what they read from stdin."""

from pathlib import Path

from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse

SPOOL = "spool"  # the kind of entry by which a warehouse knows of the spools that it may have fed


def leave_word(warehouse: Path, spool: Path) -> None:
    """Tell the warehouse, if there is one, so that rtdw-admin erase can name the spool."""
    if Catalog.exists(warehouse) and warehouse.resolve() != spool.resolve():
        with Warehouse.open(warehouse) as opened:
            if opened.catalog.is_writable and opened.catalog.entry(SPOOL, str(spool.resolve())) is None:
                opened.catalog.put_entry(SPOOL, str(spool.resolve()), {})

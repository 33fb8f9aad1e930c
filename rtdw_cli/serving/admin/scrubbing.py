"""Making sure that what the catalog no longer names has left the disk."""

import time
from collections.abc import Callable

from rtdw_cli.errors import TryAgain
from rtdw_cli.warehouse.folder import PARTITIONS, Warehouse

READERS_SECONDS = 30  # the usual patience
_POLL_SECONDS = 0.05
_AGAIN = "No new query sees the rows. When that has ended, run the same command again."


def wait_until(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def scrub(warehouse: Warehouse, patience: float) -> None:
    """Remove replaced files and what dead writers left, then the catalog's free space and its WAL."""
    catalog, folder = warehouse.catalog, warehouse.folder
    present = {f"{part}/{path.name}" for part in PARTITIONS for path in (folder / part).glob("*-*-*.parquet")}
    with catalog.transaction():  # waits for any writer that has moved a file in
        replaced = present - catalog.files()

    def are_files_gone() -> bool:
        warehouse.collect_garbage()
        return not any((folder / name).exists() for name in replaced)

    def is_wal_empty() -> bool:
        [(is_busy, _, _)] = catalog.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return not is_busy

    catalog.execute("VACUUM main")
    if not wait_until(is_wal_empty, patience):
        raise TryAgain("a long reader of the catalog keeps its old pages on the disk.", _AGAIN)
    if not wait_until(are_files_gone, patience):
        raise TryAgain("a query or follower that began earlier keeps the old files on the disk.", _AGAIN)

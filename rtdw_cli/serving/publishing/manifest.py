"""The manifest: which version of each Delta table is the warehouse at one `_seq`."""

import hashlib
import re

import msgspec

from rtdw_cli.errors import Failure
from rtdw_cli.serving.publishing.store import Store
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.following.cursors import Cursor
from rtdw_cli.warehouse.records import Table

COMMAND = "sweep"  # whose cursors the destinations are, each named by its address
FILE = "_rtdw.json"
HISTORY = "history"
_UNSAFE = re.compile(r"[^\w.-]", re.ASCII)
_LONGEST_NAME = 200


class Column(msgspec.Struct):
    name: str
    type: str  # in the warehouse
    delta_type: str


class Version(msgspec.Struct):
    path: str
    version: int
    columns: list[Column]  # in the warehouse's order
    state: str = ""  # by which the next run sees that there is nothing to do; see `Published.state`


class Entry(msgspec.Struct):
    present: Version
    history: Version
    lineage: str  # see `lineage_of`


class Manifest(msgspec.Struct):
    warehouse: str
    seq: int
    stamp: str
    tables: dict[str, Entry]  # by name in SQL


def read_manifest(store: Store) -> Manifest | None:
    if FILE not in store.names(""):
        return None
    try:
        return msgspec.json.decode(store.read(FILE), type=Manifest)
    except msgspec.DecodeError as error:
        raise Failure(
            f"{store.address}/{FILE} is not a manifest: {error}.", "Remove it, and publish again."
        ) from None


def write_manifest(store: Store, manifest: Manifest) -> None:
    store.write(FILE, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def lineage_of(table: Table) -> str:
    """It changes when the table loses something without a `_seq`: by an erasure, or by being dropped."""
    return hashlib.sha256(repr((table.id, table.erased, table.ignored)).encode()).hexdigest()[:16]


def folder_of(label: str, is_history: bool) -> str:
    """A table's name, in characters that mean nothing in a path, a URL or a glob."""
    name = _UNSAFE.sub("_", label).lstrip("_.")[:_LONGEST_NAME]  # Spark passes over such beginnings
    if name != label or name.lower() == HISTORY:
        name = f"{name or 'table'}-{hashlib.sha256(label.encode()).hexdigest()[:12]}"
    return f"{HISTORY}/{name}" if is_history else name


def destinations(catalog: Catalog) -> dict[str, Cursor]:
    """By address, every place that the warehouse has been published to."""
    return Cursor.of(catalog, COMMAND)


def forget(catalog: Catalog, store: Store) -> None:
    """Stop keeping changes for a destination. Its tables stay as they are."""
    with catalog.transaction():
        known = destinations(catalog)
        if store.address not in known:
            raise Failure(
                f"nothing is published to {store.address}.", f"The destinations: {', '.join(known) or 'none'}"
            )
        known[store.address].drop(catalog)

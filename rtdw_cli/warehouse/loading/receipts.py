"""What a warehouse has stored of one source, as one word, for a capture that can't see the folder."""

import base64
import socket
import zlib
from typing import Any, Self

import msgspec

from rtdw_cli.errors import UsageError
from rtdw_cli.stream.events import Hold
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.records import HELD

PREFIX = "rtdw1."


def held_line(catalog: Catalog, source: str) -> Hold | None:
    entry = catalog.entry(HELD, source)
    return msgspec.convert(entry["line"], Hold) if entry else None


class Receipt(msgspec.Struct, array_like=True, frozen=True):
    source: str
    position: str | None
    state: dict[str, Any]
    warehouse_id: str | None
    host: str
    folder: str
    held: Hold | None = None

    @classmethod
    def of(cls, warehouse: Warehouse, source: str) -> Self:
        catalog, folder = warehouse.catalog, str(warehouse.folder.resolve())
        with catalog.transaction(writing=False):
            stored, held = catalog.source(source), held_line(catalog, source)
        return cls(source, stored.position, stored.state, catalog.id, socket.gethostname(), folder, held)

    @classmethod
    def parse(cls, word: str) -> Self:
        try:
            packed = base64.urlsafe_b64decode(word.removeprefix(PREFIX))
            return msgspec.json.decode(zlib.decompress(packed), type=cls)
        except (ValueError, zlib.error):
            raise UsageError(
                "--after: this position is cut short or damaged.", "To get it: rtdw-status --position NAME"
            ) from None

    def __str__(self) -> str:
        """No shell takes any of its characters for its own, so it passes through ssh unquoted."""
        return PREFIX + base64.urlsafe_b64encode(zlib.compress(msgspec.json.encode(self))).decode()

"""A pipe has no way back, so capture asks the warehouse what the loader has stored."""

import secrets
import socket
import time
from pathlib import Path

import msgspec

from rtdw_cli.errors import Failure
from rtdw_cli.sources.remote import Remote
from rtdw_cli.stream.events import Hold, Open
from rtdw_cli.stream.shape import Column
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.loading.receipts import held_line
from rtdw_cli.warehouse.records import SourceRecord

_POLL_SECONDS = 0.01


class Handshake:
    """One run of one source. It never writes to the warehouse, which may not exist yet."""

    def __init__(
        self,
        folder: Path,
        source: str,
        follows: bool = False,
        remote: Remote | None = None,
        is_look: bool = False,
    ) -> None:
        """A `remote` warehouse stands in for the folder, which is then never looked at."""
        self.source, self._follows, self._remote = source, follows, remote
        self.host, self.folder = socket.gethostname(), folder.resolve()
        if remote:
            self.source = remote.receipt.source or source
            self.host, self.folder = remote.receipt.host, Path(remote.receipt.folder)
        self.is_look = is_look  # no loader is coming
        self._token = secrets.token_hex(8)
        self._catalog: Catalog | None = None

    @property
    def warehouse_id(self) -> str | None:
        if self._remote:
            return self._remote.receipt.warehouse_id
        catalog = self._connect()
        return catalog.id if catalog else None

    def stored(self) -> SourceRecord:
        """The position and state of the last commit loaded. The source's log is needed from there on."""
        if self._remote:
            receipt = self._remote.receipt
            return SourceRecord(self.source, receipt.position, receipt.state)
        catalog = self._connect()
        return catalog.source(self.source) if catalog else SourceRecord(self.source)

    def check_kind(self, state: type[msgspec.Struct], kind: str) -> None:
        """Refuse a name that another kind of source has, whose stored state has other fields."""
        if not self.stored().state.keys() <= set(state.__struct_fields__):
            raise Failure(
                f"the warehouse has a source named {self.source} that is not {kind}.",
                "Give this one a name of its own: --name NAME",
            )

    def held(self) -> Hold | None:
        """The last hold since that commit: how far an unfinished snapshot came."""
        if self._remote:
            return self._remote.receipt.held
        catalog = self._connect()
        return held_line(catalog, self.source) if catalog else None

    def stored_columns(self, table: str) -> dict[str, Column]:
        catalog = self._connect()
        stored = catalog.table(table) if catalog else None
        return stored.shape.columns if stored else {}

    def open_line(self, after: str | None, files: bool = False) -> Open:
        folder = str(self.folder) if self.host else None  # a bare position says nothing of its warehouse
        return Open(self.source, after, folder, self.warehouse_id, self._token, files, follows=self._follows)

    def is_loaded(self, patience: float = 0) -> bool:
        """Whether a loader has read this run's open line. If none has, someone is only looking."""
        if self.is_look:
            return False
        if self._remote:  # no token comes back, but a receipt is only ever asked for in order to load
            return self.warehouse_id is not None
        deadline = time.monotonic() + patience
        while self.stored().token != self._token:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _connect(self) -> Catalog | None:
        if self._catalog is None and not self._remote and Catalog.exists(self.folder):
            self._catalog = Catalog(self.folder)
        return self._catalog

"""`--after`: a warehouse on another host, known only by the receipts that it sends."""

import threading
from contextlib import suppress

from rtdw_cli.errors import UsageError
from rtdw_cli.stream.blocks import STDIN
from rtdw_cli.warehouse.loading.receipts import PREFIX, Receipt

_REMEDY = "On the warehouse's host, this prints it: rtdw-status --position NAME"
# These lose nothing without the state that a receipt carries. Files, for one, would be sent again.
_NEED_NO_STATE = ("rtdw://", "sqlite://")


class Remote:
    def __init__(self, after: str, address: str, name: str | None) -> None:
        """With `-`, receipts come on stdin, one a line, and each later one lets the source release more."""
        is_piped = after == STDIN
        if is_piped:
            if address == STDIN:
                raise UsageError("SOURCE and --after can't both be standard input.")
            self._receipts = open(0, closefd=False, errors="replace")  # noqa: SIM115
            after = self._receipts.readline()
        if not (after := after.strip()):
            raise UsageError("--after got no position.", _REMEDY)
        if after.startswith(PREFIX):
            self.receipt = Receipt.parse(after)
        elif address.lower().startswith(_NEED_NO_STATE):
            self.receipt = Receipt(name or "", after, {}, None, "", "")
        else:
            raise UsageError("--after: this source needs its stored state beside its position.", _REMEDY)
        if name and name != self.receipt.source:
            raise UsageError(f"--after has the position of {self.receipt.source}, but --name says {name}.")
        if is_piped:
            threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._receipts:
            with suppress(UsageError):  # one that was cut short only delays the release
                later = Receipt.parse(line.strip())
                if (later.warehouse_id, later.source) == (self.receipt.warehouse_id, self.receipt.source):
                    self.receipt = later

"""Bad lines, with nothing in them that a rule would have hidden."""

import re

import msgspec

from rtdw_cli.stream.events import Reject
from rtdw_cli.stream.shape import RESERVED

_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_QUOTED_VALUE = re.compile(r", but this row has (?!no value).*", re.DOTALL)


def censored(reject: Reject, clear: set[str] | None) -> Reject:
    """The reject with only the `clear` columns, or with all if that is None.

    It is never replayable, since that would take its line around the rules.
    """
    line, reason = reject.line, reject.reason
    if clear is not None:
        reason = _QUOTED_VALUE.sub(", but not in this row", reason)
        try:
            line = msgspec.json.encode(_only(_OBJECT.decode(line.decode()), clear))
        except (ValueError, RecursionError):
            line = b""
    return Reject(reject.place, reason, line, reject.table)


def _only(row: dict[str, msgspec.Raw], clear: set[str]) -> dict[str, msgspec.Raw]:
    kept = {name: value for name, value in row.items() if name in clear or name in RESERVED - {"_before"}}
    if bytes(row.get("_before", b"")).startswith(b"{"):
        kept["_before"] = msgspec.Raw(msgspec.json.encode(_only(_OBJECT.decode(row["_before"]), clear)))
    return kept

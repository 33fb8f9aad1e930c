"""An event trap for applications. It needs only the standard library, so it may be copied into one."""

import fcntl
import json
import os
from datetime import UTC, datetime


def emit(spool: str | os.PathLike[str], event: str, /, **fields: object) -> None:
    """Append an event to a spool file, as a row of the table `event`. Any number of writers may share it."""
    row = {"_table": event, "_ts": datetime.now(UTC).isoformat(), **fields}
    line = json.dumps(row, default=str).encode() + b"\n"
    with open(spool, "a+b") as file:  # noqa: PTH123
        fcntl.flock(file, fcntl.LOCK_EX)
        end = file.seek(0, os.SEEK_END)
        was_cut = end and os.pread(file.fileno(), 1, end - 1) != b"\n"  # by a crash or a full disk
        file.write(b"\n" + line if was_cut else line)

"""SQL and settings in files, as editors save them."""

import re
import sys
from contextlib import nullcontext
from pathlib import Path

from rtdw_cli.errors import UsageError

MAX_FILE_BYTES = 16 << 20


def read_sql(file: Path) -> str:
    """UTF-8, with any line ends. `-` is stdin."""
    with nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as opened:
        data = opened.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{file} is over the limit of {MAX_FILE_BYTES >> 20} MB for SQL or settings.")
    try:
        # UTF-16 with no byte-order mark would pass, and DuckDB would stop reading at its first NUL.
        text = (data := data.replace(b"\0", b"\xff")).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}:{line}: this is not UTF-8.", "Save the file as UTF-8.") from None
    return re.sub("\r\n?", "\n", text)

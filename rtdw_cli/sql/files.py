"""SQL in files, as editors save it."""

import re
import sys
from pathlib import Path

from rtdw_cli.errors import UsageError


def read_sql(file: Path) -> str:
    """UTF-8, with any line ends. `-` is stdin."""
    data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}:{line}: this is not UTF-8.", "Save the file as UTF-8.") from None
    return re.sub("\r\n?", "\n", text)

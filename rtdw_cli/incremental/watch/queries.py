"""Where standing queries come from: the command line, and a file that may change."""

import re
from pathlib import Path

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.files import read_sql

DEFAULT_NAME = "result"

# What may hold a semicolon without ending a statement, and then a semicolon that does end one.
_MARKS = re.compile(
    r"""--[ \t]*name[ \t]*:(?P<name>[^\n]*) | (?P<comment>--[^\n]* | /\*.*?\*/) | (?P<end>;)
    | "[^"]*" | \be'(?:[^'\\]|\\.|'')*' | '[^']*' | \$(?P<tag>\w*)\$.*?\$(?P=tag)\$""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)


def split_queries(text: str, origin: str, default_name: str = DEFAULT_NAME) -> dict[str, str]:
    """Each query's SQL, without comments, by name. A query ends at a semicolon, or at the next `-- name:`."""
    found: list[tuple[str | None, int, str]] = []
    name: str | None = None
    pieces: list[str] = []
    named_at = done = 0

    def refuse(at: int, why: str, remedy: str | None = None) -> UsageError:
        return UsageError(f"{origin}:{text.count(chr(10), 0, at) + 1}: {why}", remedy)

    for mark in (*_MARKS.finditer(text), None):
        if mark is not None and mark.lastgroup not in ("name", "comment", "end"):
            continue
        pieces.append(text[done : mark.start() if mark else None])
        done = mark.end() if mark else len(text)
        if mark is not None and mark.lastgroup == "comment":
            continue
        if sql := " ".join(pieces).strip():
            found.append((name, named_at, sql))
        elif name is not None:
            raise refuse(named_at, f"{name} has no SQL.")
        pieces, named_at = [], done
        name = mark["name"].strip() if mark is not None and mark.lastgroup == "name" else None
        if name == "":
            raise refuse(done, "this line names nothing.", "Write: -- name: big_orders")

    queries: dict[str, str] = {}
    seen = set()
    for number, (name, at, sql) in enumerate(found, 1):
        name = name or (default_name if len(found) == 1 else f"{default_name}_{number}")
        if name.lower() in seen:
            raise refuse(at, f"two queries are named {name}.")
        seen.add(name.lower())
        queries[name] = sql
    return queries


class Queries:
    """The queries of one run."""

    def __init__(self, sql: str | None, name: str | None, file: Path | None) -> None:
        self._given = split_queries(sql or "", "SQL", name or DEFAULT_NAME)
        if sql is not None and not self._given:
            raise UsageError("the SQL is empty.")
        self._file = file
        self._read = self._seen = self._stamp()

    def read(self) -> dict[str, str]:
        if self._file is None:
            return self._given
        default_name = DEFAULT_NAME if str(self._file) == "-" else self._file.stem
        queries = split_queries(read_sql(self._file), str(self._file), default_name)
        if twice := {name.lower() for name in queries} & {name.lower() for name in self._given}:
            raise UsageError(f"two queries are named {min(twice)}.", "Give the argument another: --name NAME")
        return queries | self._given

    @property
    def may_change(self) -> bool:
        return self._file is not None and self._file.is_file()

    def has_changed(self) -> bool:
        """True once for each new version, when it looks the same twice: an editor may still be writing."""
        earlier, self._seen = self._seen, self._stamp()
        if self._seen is None or self._seen != earlier or self._seen == self._read:
            return False
        self._read = self._seen
        return True

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._file.stat() if self._file is not None and self.may_change else None
        except FileNotFoundError:
            return None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

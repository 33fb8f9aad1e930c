"""Where standing queries come from: the command line, and a file that may change."""

from pathlib import Path

from rtdw_cli.errors import UsageError
from rtdw_cli.sql.files import read_sql
from rtdw_cli.sql.pieces import split

DEFAULT_NAME = "result"


def split_queries(text: str, origin: str, default_name: str = DEFAULT_NAME) -> dict[str, str]:
    """Each query's SQL, without comments, by name. A query ends at a semicolon, or at the next `-- name:`."""
    pieces = [piece for piece in split(text, origin) if piece.code]
    queries: dict[str, str] = {}
    seen = set()
    for number, piece in enumerate(pieces, 1):
        name = piece.name or (default_name if len(pieces) == 1 else f"{default_name}_{number}")
        if name.lower() in seen:
            raise UsageError(f"{origin}:{piece.line}: two queries are named {name}.")
        seen.add(name.lower())
        queries[name] = piece.without_comments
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

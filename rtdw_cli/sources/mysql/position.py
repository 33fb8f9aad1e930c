"""Where a stream stands, and what else a later run needs in order to go on from there."""

from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec

from rtdw_cli.sources.mysql.server import Connection
from rtdw_cli.sources.mysql.tables import Table


class Place(NamedTuple):
    """A byte of one server's log."""

    file: str
    offset: int

    @property
    def rank(self) -> int:
        """Rises with the place, and so serves as a transaction's number."""
        return file_rank(self.file) + self.offset


def file_rank(file: str) -> int:
    return int(file.rpartition(".")[2] or 0) << 32


class Position(NamedTuple):
    """Every transaction that ends by `place` has been sent. On another server, only `gtids` says which."""

    place: Place
    gtids: str | None
    server: str = ""
    created: int = 0  # the file's time; a log that was reset or restored reuses names, but not times

    def __str__(self) -> str:
        ids = "" if self.gtids is None else f" gtid={self.gtids}"
        return (
            f"{quote(self.place.file)}:{self.place.offset}{ids} server={self.server} created={self.created}"
        )

    @classmethod
    def parse(cls, text: str) -> "Position":
        place, *rest = text.split()
        file, offset = place.split(":")
        parts = dict(part.split("=") for part in rest)
        return cls(
            Place(unquote(file), int(offset)), parts.get("gtid"), parts["server"], int(parts["created"])
        )


class State(msgspec.Struct, frozen=True):
    database: str
    selection: str
    tables: dict[str, Table]


def status_query(db: Connection) -> str:
    """Its row has the log's file, its size, the two filters and, in MySQL, the ids."""
    return "SHOW BINARY LOG STATUS" if not db.is_mariadb and db.version >= (8, 2) else "SHOW MASTER STATUS"


def present_place(db: Connection) -> Place:
    [(file, offset, *_)] = db.rows(status_query(db))
    return Place(file, offset)


def server_identity(db: Connection) -> str:
    return str(db.value("SELECT @@server_id" if db.is_mariadb else "SELECT @@server_uuid"))

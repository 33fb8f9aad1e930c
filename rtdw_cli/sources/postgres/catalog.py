"""The server's tables as its catalog has them. The structs here mirror catalog.sql."""

from importlib.resources import files

import msgspec
from msgspec import Struct

from rtdw_cli.sources.postgres.server import Connection

_QUERY = files(__package__).joinpath("catalog.sql").read_text()
DEFAULT, INDEX, FULL = "d", "i", "f"  # replica identities; the fourth is NOTHING


class Type(Struct):
    name: str  # empty unless it is one of PostgreSQL's own
    base: int  # of a domain
    modifier: int
    element: int  # of an array
    labels: list[str]  # of an enum
    fields: list[int]  # of a composite


class Part(Struct):
    """A table, or one of its partitions."""

    oid: int
    sql_name: str
    kind: str
    is_logged: bool
    file: int
    attached: str
    identity: str
    expressions: dict[str, str]  # of a partition's stored generated columns
    key: tuple[str, ...]  # a deferrable one may collide in mid-transaction, so it doesn't count


class Attribute(Struct):
    number: int
    name: str
    type_oid: int
    modifier: int
    version: str
    sql_type: str
    collation: str | None
    generated: str  # "s" if stored, "v" if virtual
    expression: str | None
    inputs: list[int]


class Constraint(Struct):
    numbers: list[int]
    table: int
    to: list[int]


class Relation(Struct):
    schema: str
    name: str
    parts: list[Part]  # itself first
    owner: str
    is_owned: bool
    is_readable: bool
    hides_rows: bool
    membership: int | None
    attributes: list[Attribute]
    references: list[Constraint]

    @property
    def root(self) -> Part:
        return self.parts[0]

    @property
    def leaves(self) -> list[Part]:
        """The parts that hold rows."""
        return [part for part in self.parts if part.kind != "p"]

    @property
    def stream_name(self) -> str:
        return self.name if self.schema == "public" and "." not in self.name else f"{self.schema}.{self.name}"

    def names(self, numbers: list[int]) -> list[str]:
        by_number = {attribute.number: attribute.name for attribute in self.attributes}
        return [by_number[number] for number in numbers]


class Catalog(Struct):
    money_scale: int
    types: dict[int, Type]
    tables: list[Relation]


def read_catalog(db: Connection, publication: str) -> Catalog:
    [(document,)] = db.execute(_QUERY, {"publication": publication})
    return msgspec.json.decode(document, type=Catalog)

"""Global transaction ids: what has been read, in terms that every server of a replica set understands."""

import struct
import uuid
from dataclasses import dataclass

import numpy as np

from rtdw_cli.sources.mysql.block import Block
from rtdw_cli.stream.arrays import Indices

Span = tuple[int, int]  # the first number and the last


@dataclass(frozen=True)
class MysqlGtids:
    """For each server that has written, the numbers of its transactions."""

    spans: dict[str, list[Span]]

    @classmethod
    def parse(cls, text: str) -> "MysqlGtids":
        """Raises ValueError for ids that have tags."""
        spans = {}
        for entry in filter(None, "".join(text.split()).split(",")):
            origin, *listed = entry.split(":")
            spans[origin] = [(int(each.split("-")[0]), int(each.split("-")[-1])) for each in listed]
        return cls(spans)

    def __str__(self) -> str:
        return ",".join(
            ":".join([origin, *(f"{first}-{last}" for first, last in spans)])
            for origin, spans in sorted(self.spans.items())
        )

    def __le__(self, other: "Gtids") -> bool:
        return isinstance(other, MysqlGtids) and all(
            _merged([*spans, *other.spans.get(origin, [])]) == other.spans.get(origin)
            for origin, spans in self.spans.items()
        )

    def plus(self, block: Block, headers: Indices, bodies: Indices) -> "MysqlGtids":
        """With the ids of some GTID events."""
        high, low, numbers = (block.little(bodies + offset, 8) for offset in (1, 9, 17))
        breaks = np.flatnonzero((np.diff(high) != 0) | (np.diff(low) != 0) | (np.diff(numbers) != 1)) + 1
        spans = {origin: list(each) for origin, each in self.spans.items()}
        for first, stop in zip([0, *breaks], [*breaks, len(bodies)], strict=True):
            origin = str(uuid.UUID(bytes=bytes(block.data[bodies[first] + 1 : bodies[first] + 17])))
            spans.setdefault(origin, []).append((int(numbers[first]), int(numbers[stop - 1])))
        return MysqlGtids({origin: _merged(each) for origin, each in spans.items()})

    def encode(self) -> bytes:
        """As a request for the log has them."""
        parts = [struct.pack("<Q", len(self.spans))]
        for origin, spans in self.spans.items():
            parts += [uuid.UUID(origin).bytes, struct.pack("<Q", len(spans))]
            parts += [struct.pack("<QQ", first, last + 1) for first, last in spans]
        return b"".join(parts)


@dataclass(frozen=True)
class MariadbGtids:
    """For each domain, the server and the number of its last transaction."""

    last: dict[int, tuple[int, int]]

    @classmethod
    def parse(cls, text: str) -> "MariadbGtids":
        entries = (map(int, entry.split("-")) for entry in text.split(",") if entry)
        return cls({domain: (server, number) for domain, server, number in entries})

    def __str__(self) -> str:
        return ",".join(
            f"{domain}-{server}-{number}" for domain, (server, number) in sorted(self.last.items())
        )

    def __le__(self, other: "Gtids") -> bool:
        """As far as can be told here. The server itself refuses an id that is not in its log."""
        return isinstance(other, MariadbGtids) and self.last.keys() <= other.last.keys()

    def plus(self, block: Block, headers: Indices, bodies: Indices) -> "MariadbGtids":
        domains, latest = np.unique(block.little(bodies + 8, 4)[::-1], return_index=True)
        servers, numbers = block.little(headers[::-1][latest] + 5, 4), block.little(bodies[::-1][latest], 8)
        ids = zip(servers.tolist(), numbers.view(np.uint64).tolist(), strict=True)
        return MariadbGtids(self.last | dict(zip(domains.tolist(), ids, strict=True)))


Gtids = MysqlGtids | MariadbGtids


def parse_gtids(text: str | None, is_mariadb: bool) -> Gtids | None:
    """None where there are none to resume by."""
    try:
        return None if text is None else (MariadbGtids if is_mariadb else MysqlGtids).parse(text)
    except ValueError:
        return None


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return merged

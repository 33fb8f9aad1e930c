"""Tables at one `_seq`."""

from pathlib import Path
from typing import NamedTuple

from rtdw_cli.warehouse.records import Segment, Table


class Snapshot(NamedTuple):
    seq: int
    tables: dict[str, Table]  # by name in the stream
    segments: dict[str, list[Segment]]
    paths: dict[int, Path]  # by segment id

    def files(self, name: str) -> list[tuple[Segment, Path]]:
        return [(segment, self.paths[segment.id]) for segment in self.segments.get(name, [])]

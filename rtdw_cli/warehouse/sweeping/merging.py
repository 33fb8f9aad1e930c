"""Sweeping one era: which base files are worth rewriting, and rewriting them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby

from rtdw_cli.warehouse.era import Era, File
from rtdw_cli.warehouse.folder import Warehouse, Written
from rtdw_cli.warehouse.pieces import even_pieces, split
from rtdw_cli.warehouse.ranges import Ranges
from rtdw_cli.warehouse.records import BASE, CLOSED, DELTA, REALTIME, Segment
from rtdw_cli.warehouse.tiers import crowded
from rtdw_cli.warehouse.writing import file_rows, write_segment

WORTH_MERGING = 0.1  # changes to a base file, as a share of its rows
_FILE_ROWS = 2_000_000
_FILE_BYTES = 256 << 20  # in memory, where it is sorted
_FAN_IN = 8


@dataclass
class Rewrite:
    added: list[Written] = field(default_factory=list)
    removed: list[Segment] = field(default_factory=list)  # real-time segments go by their _seq instead


class EraSweep:
    def __init__(
        self, warehouse: Warehouse, era: Era, advance: Callable[[int], None], worth: float = WORTH_MERGING
    ) -> None:
        self._worth = worth
        self._warehouse = warehouse
        self._era = era
        self._advance = advance
        self._file_rows = min(_FILE_ROWS, file_rows(era, _FILE_BYTES))
        self._rewrite = Rewrite()

    def run(self) -> Rewrite:
        """What it adds is yet to be sealed."""
        era = self._era
        self._warehouse.verify(segment for segment, _ in era.of_kind(REALTIME))
        ranges, bases = self._slots()
        counts = self._counts(ranges, era.of_kind(DELTA, REALTIME))
        merged = [
            bool(counts.get(slot)) and counts[slot] >= self._worth * sum(segment.rows for segment, _ in files)
            for slot, files in enumerate(bases)
        ]
        taken = []
        for is_merged, group in groupby(range(len(bases)), key=merged.__getitem__):
            if is_merged:
                slots = list(group)
                taken.append(ranges.within(slots[0], slots[-1]))
                base = [file for slot in slots for file in bases[slot]]
                self._merge(taken[-1], base, sum(counts[slot] for slot in slots))
        # Deltas that lost rows to a merge are rewritten; the others stay, until there are many of a size.
        spent = [
            file
            for file in era.of_kind(DELTA)
            if taken and any(merged[slot] for slot in self._counts(ranges, [file]))
        ]
        spent += self._crowded([file for file in era.of_kind(DELTA) if file not in spent])
        self._take(spent)
        if sum(counts.values()) > sum(counts[slot] for slot in counts if merged[slot]):
            rest = replace(
                era,
                files=[*spent, *era.of_kind(REALTIME)],
                where=f"NOT ({' OR '.join(f'({each})' for each in taken) or 'false'})",
            )
            self._write(era, DELTA, rest.log())
        if small := self._crowded(
            [file for file in era.of_kind(CLOSED) if file[0].rows < self._file_rows // _FAN_IN]
        ):
            self._take(small)
            self._write(era, CLOSED, era.scan(small, CLOSED))
        return self._rewrite

    def _slots(self) -> tuple[Ranges, list[list[File]]]:
        if self._era.slots is None:  # the key's type has changed its order, so all must be sorted anew
            return Ranges(self._era.key, []), [self._era.of_kind(BASE)]
        ranges, files = self._era.slots
        if files and files[-1][0].rows < self._file_rows // 2:  # new keys go on filling the last file
            return ranges._replace(cuts=ranges.cuts[:-1]), [[file] for file in files]
        return ranges, [*([file] for file in files), []]

    def _counts(self, ranges: Ranges, files: list[File]) -> dict[int, int]:
        if not ranges.cuts:  # those that a sweep has already taken count too, which does no harm
            return {0: sum(segment.rows for segment, _ in files)}
        keys = self._era.narrow.scan(files, DELTA)
        query = f"SELECT {ranges.slot()} AS slot, count(*) FROM {keys} GROUP BY slot"
        return dict(self._era.connection.execute(query).fetchall())

    def _crowded(self, files: list[File]) -> list[File]:
        chosen = {
            segment.id for tier in crowded((segment for segment, _ in files), _FAN_IN) for segment in tier
        }
        return [file for file in files if file[0].id in chosen]

    def _merge(self, within: str, base: list[File], changes: int) -> None:
        """Replace the base files of a key range with new ones that have its changes."""
        self._take(base)
        era = replace(self._era, files=[*base, *self._era.of_kind(DELTA, REALTIME, CLOSED)], where=within)
        rows = changes + sum(segment.rows for segment, _ in base)
        with split(self._warehouse, era, even_pieces(era, rows, self._file_rows)) as pieces:
            kept = 0
            for piece in pieces:
                kept += self._write(self._era, BASE, _current(piece), order=None if era.is_bag else era.keys)
                self._advance(changes // len(pieces))
            for piece in pieces if kept < rows else ():  # else each change brought a new key
                ended = f"(FROM {piece.unmerged_versions()} WHERE _end_seq IS NOT NULL)"
                self._write(self._era, CLOSED, ended)

    def _take(self, files: list[File]) -> None:
        self._warehouse.verify(segment for segment, _ in files)
        self._rewrite.removed += [segment for segment, _ in files]

    def _write(self, era: Era, kind: str, relation: str, order: str | None = None) -> int:
        """Returns how many rows it wrote."""
        only_adds = kind == DELTA and era.only_adds
        written = write_segment(self._warehouse, era, kind, relation, order, only_adds=only_adds)
        if written:
            self._rewrite.added.append(written)
        return written.segment.rows if written else 0


def _current(era: Era) -> str:
    """Only the versions have their times raised, but the present is quicker to find."""
    if era.table.disordered:
        return f"(FROM {era.unmerged_versions()} WHERE _end_seq IS NULL)"
    return era.present()

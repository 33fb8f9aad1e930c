"""Finding where each row of a block's events begins."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rtdw_cli.sources.mysql import binlog
from rtdw_cli.sources.mysql.binlog import Events
from rtdw_cli.sources.mysql.block import Block
from rtdw_cli.sources.mysql.images import OPS, Field, Images, Unreadable, bits, mapped_fields
from rtdw_cli.stream.arrays import Indices, groups
from rtdw_cli.stream.events import UPDATE

_NARROW = 31  # columns
_Tables = dict[int, tuple[Events, list[Field], Indices]]  # each with the first row of each event


def images_of_each(tables: list[tuple[bytes, Events]]) -> list[Images | None]:
    """For each table map, with its events of one block. None if they can't be read."""
    # A row costs as much as the widest that is measured with it, so only tables of like width go together.
    alike: dict[int, _Tables] = defaultdict(dict)
    for place, (table_map, events) in enumerate(tables):
        with suppress(Unreadable):
            fields = mapped_fields(table_map)
            firsts = _first_rows(events, len(fields))
            alike[max(len(fields), _NARROW).bit_length()][place] = events, fields, firsts
    images: list[Images | None] = [None] * len(tables)
    for readable in alike.values():
        for place, starts in _row_starts(readable).items():
            images[place] = Images(*readable[place][:2], starts)
    return images


def _first_rows(events: Events, width: int) -> Indices:
    block = events.block
    places = events.starts + binlog.HEADER + 8
    places = places + block.little(places, 2) * (events.kinds >= binlog.FIRST_WITH_EXTRA)
    places += 1 if width < 0xFB else 3
    # Which columns are logged: once for the old row of an update, and again for its new.
    size = (width + 7) // 8
    second = places + size * (OPS[events.kinds] == UPDATE)
    is_whole = bits(block, places, width).all() and bits(block, second, width).all()
    if not is_whole or events.are(binlog.PARTIAL_UPDATE).any():
        raise Unreadable
    first: Indices = second + size
    return first


def _row_starts(tables: _Tables) -> dict[int, Indices]:
    """Of the tables whose rows fit their events.

    A row begins where the one before it ends, so it takes a step for each row of the longest event.
    All tables take those steps together.
    """
    events, layouts, firsts = zip(*tables.values(), strict=True)
    block, ruler = events[0].block, _Ruler(layouts)
    places, ends = np.concatenate(firsts), np.concatenate([each.ends for each in events])
    owners = np.repeat(np.arange(len(tables)), list(map(len, firsts)))
    found, overrun = [(places, owners)], set()
    while len(places):
        places = ruler.row_ends(block, places, owners)
        if not (going := places < ends).all():
            overrun.update(owners[places > ends].tolist())
            places, ends, owners = places[going], ends[going], owners[going]
        found.append((places, owners))
    starts, owners = map(np.concatenate, zip(*found, strict=True))
    keys = list(tables)
    return {
        keys[owner]: np.sort(starts[own]) for owner, own in groups(owners).items() if owner not in overrun
    }


class _Ruler:
    """Measures rows of several tables at once. Narrower ones are padded with columns of no size."""

    def __init__(self, layouts: Sequence[list[Field]]) -> None:
        self._widths = np.array(list(map(len, layouts)))
        self._sizes = np.zeros((self._widths.max(), len(layouts)), np.int64)  # by column, then table
        self._prefixes = self._sizes.copy()  # as the mask that reads each
        for table, fields in enumerate(layouts):
            self._sizes[: len(fields), table] = [field.prefix or field.size for field in fields]
            self._prefixes[: len(fields), table] = [256**field.prefix - 1 for field in fields]
        self._is_counted = list(map(any, self._prefixes))

    def row_ends(self, block: Block, places: Indices, tables: Indices) -> Indices:
        widths, last = self._widths[tables], len(block.bytes) - 8
        width = int(widths.max())
        flags = block.bytes.take(places + np.arange((width + 7) // 8)[:, np.newaxis], mode="clip")
        is_given = np.unpackbits(~flags, 0, width, "little")
        sizes = self._sizes[:width].take(tables, axis=1) * is_given
        prefixes = self._prefixes[:width].take(tables, axis=1) * is_given
        ends: Indices = places + (widths + 7) // 8
        for column in range(width):
            if self._is_counted[column]:
                ends += block.little(np.minimum(ends, last), 8) & prefixes[column]
            ends += sizes[column]
        return ends

"""Working through a large era a key range at a time, so that memory stays bounded."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.ranges import Ranges, below
from rtdw_cli.warehouse.records import BASE, CLOSED, DELTA
from rtdw_cli.warehouse.writing import row_group_rows, write_segment

_MOST_SCANS = 6  # of the log, by the pieces; past so many it is cheaper to sort it first
_FEWEST_SORTED = 256  # in a row group; DuckDB sorts 2,048 rows at a time, and wider ones would not fit
_SAMPLES_A_PIECE = 200


def even_pieces(era: Era, rows: int, rows_a_piece: int) -> Ranges:
    """Cuts that share the era's keys out about evenly, from a sample."""
    count = math.ceil(rows / rows_a_piece)
    if count < 2:
        return Ranges(era.key, [])
    base = era.scan(era.of_kind(BASE), BASE)
    keys = f"(SELECT {era.keys} FROM {era.log()} UNION ALL SELECT {era.keys} FROM {base})"
    sample = era.connection.execute(f"""
        SELECT {", ".join(f"{name}::VARCHAR" for name in era.key)}
        FROM (FROM {keys} USING SAMPLE {count * _SAMPLES_A_PIECE} ROWS) AS sampled
        ORDER BY {", ".join(f"sampled.{name}" for name in era.key)}
    """).fetchall()
    cuts = dict.fromkeys(sample[len(sample) * index // count] for index in range(1, count))
    return Ranges(era.key, [below(era.key, era.key_from_text(cut)) for cut in cuts])


@contextmanager
def split(warehouse: Warehouse, era: Era, pieces: Ranges) -> Iterator[list[Era]]:
    """The era, narrowed to each piece in turn. A log in no key order is sorted first."""
    path = warehouse.new_file()
    can_sort = row_group_rows(era, DELTA) >= _FEWEST_SORTED
    is_scattered = can_sort and len(pieces.cuts) >= _MOST_SCANS and _scans(era, pieces) > _MOST_SCANS
    try:
        if is_scattered and (by_key := write_segment(warehouse, era, DELTA, era.log(), era.keys, path)):
            era = era.only([*era.of_kind(BASE, CLOSED), (by_key.segment, path)])
        slots = range(len(pieces.cuts) + 1)
        yield [replace(era, where=f"{era.where} AND {pieces.within(slot, slot)}") for slot in slots]
    finally:
        path.unlink(missing_ok=True)


def _scans(era: Era, pieces: Ranges) -> float:
    """How many pieces would read the average row group of the log: 1 if it came in key order."""
    [(scans,)] = era.connection.execute(f"""
        SELECT coalesce(avg(span), 0) FROM (
            SELECT max(slot) - min(slot) + 1 AS span
            FROM (SELECT {pieces.slot()} AS slot, _ord FROM {era.log()})
            GROUP BY _ord // {2 * row_group_rows(era, DELTA)}
        )
    """).fetchall()
    return float(scans)

"""Writing a relation of an era as a segment."""

import json
import math
from pathlib import Path

from rtdw_cli.faults import fault_point
from rtdw_cli.sql.connection import run_with_room
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.stream import types
from rtdw_cli.warehouse.era import ENDS, STAMPS, Era
from rtdw_cli.warehouse.folder import Warehouse, Written
from rtdw_cli.warehouse.records import BASE, CLOSED, DELTA, REALTIME, Segment, layout_of
from rtdw_cli.warehouse.spans import log_bounds

_ROW_GROUP_BYTES = {BASE: 24 << 20, CLOSED: 24 << 20, DELTA: 8 << 20, REALTIME: 8 << 20}
_ROW_GROUP_ROWS = 122_880
_FEW_ROWS, _COPIES = 1024, 4


def write_segment(
    warehouse: Warehouse,
    era: Era,
    kind: str,
    relation: str,
    order: str | None = None,
    path: Path | None = None,
    only_adds: bool = False,
) -> Written | None:
    """None if the relation is empty. `only_adds`: it is part of the log of an era that does."""
    columns = [column for column in era.table.columns if column.type != types.UNKNOWN]
    layout, names = layout_of((column, types.stored_as(column.type)) for column in columns)
    fields = [f"{column.alias} AS {identifier(name)}" for column, name in zip(columns, names, strict=True)]
    fields += [*STAMPS, *(["_row"] if era.is_bag else []), *{BASE: [], CLOSED: ENDS}.get(kind, ["_deleted"])]
    # Sorted below the renaming, since a user's column may be called c1.
    rows = f"(FROM {relation} ORDER BY {order})" if order else relation
    path = path or warehouse.new_file()
    # Version 2 stores sorted keys as differences, which reads three times as fast. But Arrow, which folds
    # real-time segments, refuses DuckDB's differences of 32-bit values if they need 33 bits.
    version = "v1" if kind == REALTIME else "v2"
    options = f"FORMAT parquet, PARQUET_VERSION {version}, ROW_GROUP_SIZE {row_group_rows(era, kind)}"
    copy = f"COPY (SELECT {', '.join(fields)} FROM {rows}) TO {literal(str(path))} ({options})"
    fault_point("write", path)
    [(count,)] = run_with_room(era.connection, copy)
    if not count:
        path.unlink()
        return None
    segment = Segment(era.table.id, era.number, kind, layout, count, deletes=0, first_seq=0, last_seq=0)
    table = era.narrow.table._replace(swept_seq=-1)
    scan = Era(era.connection, table, era.number, []).scan([(segment, path)], kind)
    deletes = "count(*) FILTER (_deleted)" if kind in (REALTIME, DELTA) else "0"
    last = "_end_seq" if kind == CLOSED else "_seq"
    bounds = (
        f"[{_extreme_key(era, 'min')}, {_extreme_key(era, 'max')}]" if kind == BASE or only_adds else "NULL"
    )
    [(deleted, first_seq, last_seq, ends)] = era.connection.execute(
        f"SELECT {deletes}, min(_seq), max({last}), {bounds} FROM {scan}"
    ).fetchall()
    segment = segment._replace(deletes=deleted, first_seq=first_seq, last_seq=last_seq)
    if only_adds:
        [low], [high] = ends
        segment = segment._replace(bounds=log_bounds((int(low), int(high)), count))
    elif ends:
        segment = segment._replace(bounds=json.dumps(ends))
    return Written(segment, path)


def _extreme_key(era: Era, extreme: str) -> str:
    """The lowest or highest key, as a list of texts."""
    if len(era.key) == 1:  # several times as fast as a row of one
        return f"[{extreme}({era.keys})::VARCHAR]"
    parts = (f"{extreme}(row({era.keys}))[{place + 1}]::VARCHAR" for place in range(len(era.key)))
    return f"[{', '.join(parts)}]"


def row_group_rows(era: Era, kind: str) -> int:
    return min(_ROW_GROUP_ROWS, rows_in(era, _ROW_GROUP_BYTES[kind]))


def file_rows(era: Era, size: int) -> int:
    """`rows_in`, unless they are so few as to be one batch, of which DuckDB holds several copies."""
    rows = rows_in(era, size)
    return rows if rows >= _FEW_ROWS else math.ceil(rows / _COPIES)


def rows_in(era: Era, size: int) -> int:
    """About how many of the era's rows take so many bytes in memory."""
    rows = sum(segment.rows for segment, _ in era.files)
    unpacked = sum(segment.size * (1 if segment.kind == REALTIME else 3) for segment, _ in era.files)
    row_bytes = max(unpacked // max(rows, 1), 12 * len(era.table.columns), 1)
    return max(size // row_bytes, 1)

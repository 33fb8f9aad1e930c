"""The changes that depend on what is stored: unchanged values, deletes from a bag, and truncates.

They are settled before the commit, so that the log holds only whole rows and deletes by key.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.errors import BadData
from rtdw_cli.sql.casting import in_own_type
from rtdw_cli.sql.quoting import union
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import mask, whole
from rtdw_cli.stream.table_reader import lists_name
from rtdw_cli.warehouse.conversions import converted
from rtdw_cli.warehouse.era import Era, File
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.loading.donors import NOWHERE, find_donors
from rtdw_cli.warehouse.lost_rows import may_be_missing
from rtdw_cli.warehouse.pieces import even_pieces, split
from rtdw_cli.warehouse.records import BASE, DELTA, REALTIME, StoredColumn
from rtdw_cli.warehouse.writing import rows_in

_LONG_TEXT = 1_000
_PIECE_BYTES = 96 << 20


def fill_unchanged(era: Era, part: File, required: bool) -> str:
    """The part's log rows, with each unchanged value taken from the last version that was sent one.

    If the values are `required`, a change to a row that was erased or has expired is left out.
    """
    changes = era.scan([part], REALTIME, extra=", file._unchanged")
    stored = f"(FROM {era.near(changes).present()} SEMI JOIN {changes} USING ({era.keys}))"
    events = era.connection.sql(f"""
        SELECT _ord, _deleted, _unchanged,
            lag(_ord, 1, -1) OVER (PARTITION BY {era.keys} ORDER BY _ord) AS previous
        FROM (
            SELECT {era.keys}, _ord, _deleted, _unchanged FROM {changes}
            UNION ALL SELECT {era.keys}, _ord, false, NULL FROM {stored}
        ) ORDER BY _ord
    """).to_arrow_table()
    ords, deleted, unchanged = (
        events["_ord"].to_numpy(),
        mask(events["_deleted"]),
        whole(events["_unchanged"]),
    )
    previous_ords = events["previous"].to_numpy()
    previous = np.where(previous_ords < 0, NOWHERE, np.searchsorted(ords, previous_ords))

    listed = set(pc.unique(unchanged.flatten()).to_pylist())
    columns = [each for each in era.table.live_columns if each.name in listed and each.alias not in era.key]
    donors, is_missing = {"_ord": pa.array(ords)}, np.zeros(len(ords), np.bool_)
    for column in columns:
        keeps = lists_name(unchanged, column.name) & ~deleted
        donor = find_donors(ords, deleted, previous, keeps)
        if required and (donor == NOWHERE).any():
            is_missing |= donor == NOWHERE
            lacking = column.name
        donors[f"{column.alias}_from"] = pa.array(np.append(ords, -1)[donor], mask=~keeps)
    donors["_is_missing"] = pa.array(is_missing)
    era.connection.from_arrow(pa.table(donors).__arrow_c_stream__()).query(
        "arrived", "CREATE OR REPLACE TEMP TABLE donors AS FROM arrived"
    )
    astray = f"FROM {changes} JOIN donors USING (_ord) WHERE _is_missing AND NOT {may_be_missing(era.table)}"
    if is_missing.any() and era.connection.execute(f"SELECT 1 {astray} LIMIT 1").fetchall():
        raise BadData(
            f"a change leaves {era.table.name}.{lacking} as it was, but that row is missing.",
            "To bring the table level with its source: rtdw-capture --resync",
        )

    versions = union([f"SELECT {era.columns} FROM {changes}", f"FROM {stored}"])
    joins = "".join(
        f" LEFT JOIN (SELECT _ord AS {name}_from, {name} AS {name}_kept FROM {versions}"
        f" WHERE _ord IN (SELECT {name}_from FROM donors)) USING ({name}_from)"
        for name in (column.alias for column in columns)
    )
    kept = {column.alias for column in columns}
    fields = (
        f"if({name}_from IS NULL, {name}, {name}_kept) AS {name}" if name in kept else name
        for name in era.columns.split(", ")
    )
    filled = f"{changes} JOIN donors USING (_ord){joins}"
    return f"(SELECT {', '.join(fields)}, _deleted FROM {filled} WHERE NOT _is_missing)"


def match_bag_deletes(era: Era, part: File, by_meaning: bool = False) -> str:
    """The part's log rows, with each delete aimed at the oldest equal row still there, or left out.

    JSON and lists are equal if they are spelled alike or, `by_meaning`, if they hold the same.
    """
    changes = era.scan([part], REALTIME)
    compared = ", ".join(
        f"{_meaning(column) if by_meaning else column.alias} AS {column.alias}"
        for column in era.table.live_columns
    )
    everything = union([f"SELECT *, false AS _deleted FROM {era.present()}", f"FROM {changes}"])
    everything = f"(SELECT {compared}, _seq, _ord, _ts, _deleted FROM {everything})"
    return f"""(
        WITH wanted AS MATERIALIZED (
            SELECT *, row_number() OVER () AS value
            FROM (SELECT DISTINCT {compared} FROM {changes} WHERE _deleted)
        ), balances AS (
            SELECT value, _seq, _ord, _ts, _deleted,
                sum(if(_deleted, -1, 1)) OVER (PARTITION BY value ORDER BY _ord) AS balance
            FROM {everything} AS one JOIN wanted AS other ON {_equal(era)}
        ), effective AS (
            -- A delete finds nothing when it takes the balance to a new low, below zero.
            FROM balances QUALIFY balance >= least(0, min(balance) OVER (
                PARTITION BY value ORDER BY _ord ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
            ))
        ), turns AS MATERIALIZED (
            SELECT *, row_number() OVER (PARTITION BY value, _deleted ORDER BY _ord) AS turn FROM effective
        )
        FROM {changes} WHERE NOT _deleted
        UNION ALL BY NAME
        SELECT deletes._seq, deletes._ord, deletes._ts, inserts._ord AS _row, true AS _deleted
        FROM turns AS deletes JOIN turns AS inserts USING (value, turn)
        WHERE deletes._deleted AND NOT inserts._deleted
    )"""


def has_many_spellings(era: Era) -> bool:
    return any(_meaning(column) != column.alias for column in era.table.live_columns)


def _meaning(column: StoredColumn) -> str:
    if column.type == "json":
        return f"coalesce(TRY(json_normalize({column.alias})), {column.alias})"
    return (
        f"{in_own_type(column.alias, column.type)}::VARCHAR" if types.is_nested(column.type) else column.alias
    )


def differences(
    warehouse: Warehouse, era: Era, contents: Sequence[File], stamps: tuple[int, int, int]
) -> Iterator[str]:
    """The log rows that turn the era's rows into those of `contents`, a key range at a time.

    The deletes get the `_seq`, `_ord` and `_ts` in `stamps`.
    """
    both = era.only([*era.of_kind(BASE, DELTA, REALTIME), *contents])
    pieces = even_pieces(both, sum(segment.rows for segment, _ in both.files), rows_in(both, _PIECE_BYTES))
    stamped = "{}::BIGINT AS _seq, {}::BIGINT AS _ord, make_timestamptz({}) AS _ts".format(*stamps)
    with split(warehouse, era, pieces) as olds, split(warehouse, era.only(contents), pieces) as news:
        for old, new in zip(map(Era.present, olds), map(Era.present, news), strict=True):
            yield f"""(
                SELECT *, false AS _deleted FROM {new} WHERE _ord IN (
                    SELECT one._ord FROM {new} AS one ANTI JOIN {old} AS other ON {_equal(era)}
                )
                UNION ALL BY NAME
                SELECT {era.keys}, {stamped}, true AS _deleted FROM {old} ANTI JOIN {new} USING ({era.keys})
            )"""


def fits(eras: Sequence[Era], column: StoredColumn, type_: str) -> bool:
    """Whether all that the column has held survives the trip to another type and back."""
    held, value = types.stored_as(column.type), column.alias
    there = in_own_type(value, type_) if types.is_nested(type_) else converted(value, held, type_)
    back = value if types.stored_as(type_) == types.TEXT else converted(there, type_, held)
    lost = f"{value} IS NOT NULL AND (TRY({there}) IS NULL OR TRY({back}) IS DISTINCT FROM {value})"
    scans = (era.scan([file], DELTA) for era in eras for file in era.files)
    return not any(
        eras[0].connection.execute(f"SELECT 1 FROM {scan} WHERE {lost} LIMIT 1").fetchall() for scan in scans
    )


def _equal(era: Era) -> str:
    """Whether the rows `one` and `other` are equal. Long texts go by their hashes, to keep a join small."""

    def compared(column: StoredColumn, row: str) -> str:
        value = f"{row}.{column.alias}"
        if types.stored_as(column.type) != types.TEXT:
            return value
        return f"if(strlen({value}) > {_LONG_TEXT}, '#' || sha256({value}), '=' || {value})"

    columns = era.table.live_columns
    return " AND ".join(
        f"{compared(each, 'one')} IS NOT DISTINCT FROM {compared(each, 'other')}" for each in columns
    )

"""The SQL that finds the keys at which a table differs from a snapshot of its source."""

from typing import NamedTuple

from rtdw_cli.sql.quoting import identifier, literal, union
from rtdw_cli.stream import types
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.records import StoredColumn


class Pair(NamedTuple):
    """A column's name, and its value on each side in one type."""

    name: str
    source: str
    warehouse: str


def differences(source: Era, warehouse: Era, after: int, upto: int) -> str:
    """Selects `key` and `columns` as JSON and a list, and `problem`. A bag's key is its whole row.

    A key that the warehouse has changed in the range of `_seq` is left out: it has just had the source's row.
    """
    held = {column.name: column for column in warehouse.table.live_columns}
    pairs = {
        f"v{place}": _pair(column, held[column.name])
        for place, column in enumerate(source.table.live_columns)
    }
    key_names = {column.name for column in warehouse.table.key_columns}
    key = [alias for alias, pair in pairs.items() if pair.name in key_names]
    if not key or len(key) < len(key_names):
        key = list(pairs)
    theirs = ", ".join(f"{pair.source} AS {alias}" for alias, pair in pairs.items())
    ours = ", ".join(f"{pair.warehouse} AS {alias}" for alias, pair in pairs.items())
    both = union(
        [
            f"SELECT {theirs}, 1 AS side FROM {source.present()}",
            f"SELECT {ours}, -1 FROM {warehouse.present()}",
        ]
    )
    fresh = union(
        f"SELECT {ours} FROM {rows}" for rows in (warehouse.began(after, upto), warehouse.ended(after, upto))
    )
    same_key = " AND ".join(f"odd.{alias} IS NOT DISTINCT FROM fresh.{alias}" for alias in key)
    members = ", ".join(f"{literal(pairs[alias].name)}, {alias}" for alias in key)
    unequal = ", ".join(
        f"if(max({alias}) FILTER (surplus > 0) IS DISTINCT FROM max({alias}) FILTER (surplus < 0),"
        f" {literal(pair.name)}, NULL)"
        for alias, pair in pairs.items()
    )
    return f"""
        WITH odd AS (
            SELECT {", ".join(pairs)}, sum(side) AS surplus FROM {both} GROUP BY ALL HAVING surplus <> 0
        )
        SELECT json_object({members})::VARCHAR AS {identifier("key")},
            CASE WHEN min(surplus) > 0 THEN 'missing' WHEN max(surplus) < 0 THEN 'extra' ELSE 'changed' END
                AS problem,
            list_filter([{unequal}], lambda name: name IS NOT NULL) AS {identifier("columns")}
        FROM odd ANTI JOIN {fresh} AS fresh ON {same_key}
        GROUP BY {", ".join(key)} ORDER BY {", ".join(key)}
    """


def _pair(source: StoredColumn, warehouse: StoredColumn) -> Pair:
    wanted, value = types.stored_as(source.type), warehouse.alias
    if wanted == types.stored_as(warehouse.type):
        return Pair(source.name, source.alias, value)
    # Past values may have widened the warehouse's type. A cast that rounds must not hide a difference.
    cast = f"TRY_CAST({value} AS {wanted})"
    if types.is_number(wanted):
        is_exact = types.is_number(warehouse.type) and f"TRY_CAST({cast} AS {warehouse.type}) = {value}"
        cast = f"if({is_exact or f'{cast}::DOUBLE = TRY_CAST({value} AS DOUBLE)'}, {cast}, NULL)"
    return Pair(source.name, f"{source.alias}::VARCHAR", f"coalesce({cast}::VARCHAR, {value}::VARCHAR)")

"""Changes that come for rows which were erased or have expired. Their source may still have them.

Each function gives a condition on changes.
"""

from collections.abc import Callable
from operator import attrgetter

from rtdw_cli.stream import types
from rtdw_cli.warehouse.records import StoredColumn, Table
from rtdw_cli.warehouse.views import has_aged

Naming = Callable[[StoredColumn], str]
_BY_ALIAS: Naming = attrgetter("alias")


def may_be_missing(table: Table) -> str:
    """That the table may rightly lack the row."""
    return "true" if table.has_erased_rows else _is_too_old(table, _BY_ALIAS)


def is_late(table: Table, name: Naming = _BY_ALIAS) -> str:
    """That the row came after the last expiry, and is as old as those that went then."""
    return f"(_seq > {table.expiries[-1]} AND {_is_too_old(table, name)})" if table.expiries else "false"


def may_have_expired(table: Table, name: Naming = _BY_ALIAS) -> str:
    """That the row is late, and not surely a new one."""
    key = table.key_columns
    if not key:
        again = " OR ".join(f"_seq BETWEEN {first} AND {last}" for first, last in table.resent) or "false"
    elif (highest := highest_expired_key(table)) is not None:
        again = f"{name(key[0])} <= {highest}"
    else:
        again = "true"
    return f"({is_late(table, name)} AND ({again}))"


def counting_key(table: Table) -> StoredColumn | None:
    """The key, if it is one integer. Such keys mostly rise, so a late row's is above all that expired."""
    key = table.key_columns
    return key[0] if len(key) == 1 and types.stored_as(key[0].type) in types.INTEGERS else None


def highest_expired_key(table: Table) -> int | None:
    key = counting_key(table)
    return table.expired_key[1] if key and table.expired_key and table.expired_key[0] == key.id else None


def _is_too_old(table: Table, name: Naming) -> str:
    for column in table.live_columns:
        if (
            column.id == table.expired_by
            and column.type in types.MOMENTS
            and table.expired_before is not None
        ):
            return has_aged(column, name(column), table.expired_before)
    return "false"

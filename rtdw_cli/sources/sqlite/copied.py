"""Where an unfinished snapshot stands among a table's rows.

It goes by a table's identity, in whose order the rows are stored: the rowid or, without one, the key.
The log has each row's identity too, and only SQLite knows how they sort.
"""

import sqlite3
from collections.abc import Sequence

import msgspec
import numpy as np

from rtdw_cli.sources.sqlite.cells import Value
from rtdw_cli.sources.sqlite.changelog import LOG
from rtdw_cli.sources.sqlite.database import quote
from rtdw_cli.sources.sqlite.tables import Table
from rtdw_cli.stream.arrays import Mask

Copied = int | bytes  # the last identity that was sent: one integer, or any values in MessagePack

_COLLATIONS = """
    SELECT part.name, part.coll FROM pragma_index_list(?) AS list, pragma_index_xinfo(list.name) AS part
    WHERE list.origin = 'pk' AND part.key
"""


def copied_up_to(view: sqlite3.Connection, identity: Sequence[Value]) -> Copied | None:
    """None if bytes may stand for text that is not UTF-8, which would then sort in the wrong place."""
    if len(identity) == 1 and isinstance(identity[0], int):
        return identity[0]
    if view.text_factory is not str and bytes in map(type, identity):
        return None
    return msgspec.msgpack.encode(identity)


def select_rest(
    view: sqlite3.Connection, table: Table, columns: Sequence[str], copied: Copied | None
) -> sqlite3.Cursor:
    """The rows after those that are copied, or all, in order."""
    names = list(map(quote, table.identity))
    query = f"SELECT {', '.join(map(quote, columns))} FROM {quote(table.name)}"
    if copied is not None:
        query += f" WHERE ({', '.join(names)}) > ({_collated(view, table, '?' * len(names))})"
    return view.execute(f"{query} ORDER BY {_collated(view, table, names)}", _values(copied))


def are_copied(view: sqlite3.Connection, table: Table, copied: Copied, image: str, where: str) -> Mask:
    """For some of the log's entries, whether the row in an image, a or b, is one that has been passed."""
    slots = ", ".join(f"{image}{table.slots.index(name)}" for name in table.identity)
    last = _collated(view, table, "?" * len(table.identity))
    query = f"SELECT ({slots}) <= ({last}) FROM {LOG} WHERE {where} ORDER BY id"
    return np.array(view.execute(query, _values(copied)).fetchall(), np.bool_).ravel()


def _collated(view: sqlite3.Connection, table: Table, terms: Sequence[str]) -> str:
    collations = dict(view.execute(_COLLATIONS, [table.name]))
    return ", ".join(
        f"{term} COLLATE {quote(collations[name])}" if name in collations else term
        for term, name in zip(terms, table.identity, strict=True)
    )


def _values(copied: Copied | None) -> list[Value]:
    if isinstance(copied, bytes):
        return list(msgspec.msgpack.decode(copied))
    return [] if copied is None else [copied]

"""Deletes from a bag that match no row. From a source, each shows that the table has drifted."""

from collections.abc import Iterator

from rtdw_cli.errors import BadData
from rtdw_cli.sql.quoting import literal
from rtdw_cli.stream import types
from rtdw_cli.stream.events import Reject
from rtdw_cli.warehouse.conversions import converted
from rtdw_cli.warehouse.era import Era, File
from rtdw_cli.warehouse.records import REALTIME

_ROWS_AT_ONCE = 10_000
_REASON = (
    "a delete, or the old row of an update, matches no row; the table has no key, so it needs the whole "
    "old row (if the source sends only a key, load the table again with --key)"
)


def refusal(table: str) -> BadData:
    return BadData(
        f"a delete or an update of {table}, which has no key, matches no row; "
        "the load stopped before this transaction.",
        "To bring the table level with its source: rtdw-capture --resync",
    )


def as_rejects(era: Era, part: File, matched: list[File]) -> Iterator[list[Reject]]:
    """The part's deletes that its settled form lacks."""
    name = era.table.name
    members = [f"'_table', {literal(name)}, '_op', 'delete'"]
    for column in era.table.live_columns:
        held = types.stored_as(column.type)
        is_plain = held in (*types.INTEGERS, *types.FLOATS, "boolean")
        value = column.alias if is_plain else converted(column.alias, held, types.TEXT)
        members.append(f"{literal(column.name)}, {value}")
    lines = era.connection.sql(f"""
        SELECT json_object({", ".join(members)})::VARCHAR
        FROM {era.scan([part], REALTIME)}
        ANTI JOIN (SELECT _ord FROM {era.scan(matched, REALTIME)}) USING (_ord)
        WHERE _deleted ORDER BY _ord
    """)
    for batch in lines.to_arrow_reader(_ROWS_AT_ONCE):
        yield [Reject(name, _REASON, line.encode(), name) for line in batch[0].to_pylist()]

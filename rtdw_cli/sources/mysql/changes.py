"""One table's inserts, updates and deletes in a run of the log, as rows of the stream."""

import numpy as np
import pyarrow as pa

from rtdw_cli.sources.mysql.cells import decode
from rtdw_cli.sources.mysql.charsets import Charsets
from rtdw_cli.sources.mysql.columns import spell
from rtdw_cli.sources.mysql.images import Images, Unreadable
from rtdw_cli.sources.mysql.tables import Cascade, Table
from rtdw_cli.stream.arrays import INSTANT, Indices, stretches
from rtdw_cli.stream.events import DELETE, UPDATE, Rows


def changed_rows(
    table: Table, images: Images, txs: Indices, times: Indices, charsets: Charsets
) -> list[Rows]:
    """`txs` and `times` have an entry for each event. A row's line is its place in the block."""
    fields = images.fields
    if len(fields) < table.width:  # it may be more, with the server's hidden columns
        raise Unreadable

    def values(places: Indices) -> dict[str, pa.Array]:
        return spell(
            table,
            [
                decode(
                    images.block, images.cells[each.index].pick(places), fields[each.index], each, charsets
                )
                for each in table.columns
            ],
        )

    def rows(places: Indices, before: pa.StructArray | None = None) -> Rows:
        events = images.events[places]
        stamps = pa.array(txs[events]), pa.array(times[events]).view(INSTANT)
        lines = images.starts[places]
        return Rows(
            table.name, table.shape, pa.table(values(places)), images.ops[places], lines, *stamps, before
        )

    found = [rows(others)] if len(others := np.flatnonzero(images.ops != UPDATE)) else []
    if len(images.olds):
        old = values(images.olds)
        found.append(rows(images.olds + 1, pa.StructArray.from_arrays(list(old.values()), list(old))))
    return found


def sets_off(cascade: Cascade, images: Images) -> bool:
    """Whether these changes of a parent may have changed the child."""
    if cascade.on_delete and (images.ops == DELETE).any():
        return True
    for index in cascade.on_update if len(images.olds) else ():
        if index >= len(images.cells):
            return True
        old, new = (
            stretches(images.block.bytes, *images.cells[index].pick(images.olds + step)) for step in (0, 1)
        )
        if not old.equals(new):
            return True
    return False

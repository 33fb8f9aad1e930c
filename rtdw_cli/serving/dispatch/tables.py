"""The two tables in which dispatch keeps rows. They are ordinary ones, to be queried and erased.

Each `line` has its row's key, or all columns if there is none, whatever the subscription's `columns`: that
is how rtdw-admin erase tells whose it is.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rtdw_cli.sql.connection import connect
from rtdw_cli.stream.arrays import arrow_type
from rtdw_cli.stream.events import DELETE, INSERT, Rows
from rtdw_cli.stream.shape import Column, Shape
from rtdw_cli.warehouse.catalog import Catalog
from rtdw_cli.warehouse.folder import Warehouse
from rtdw_cli.warehouse.following.budget import MEMORY
from rtdw_cli.warehouse.loading.commit import Committer
from rtdw_cli.warehouse.loading.folding import fold
from rtdw_cli.warehouse.loading.pending import Pending
from rtdw_cli.warehouse.records import Table
from rtdw_cli.warehouse.views import TableViews

Record = Mapping[str, object]

_OWNER = "rtdw-dispatch"
WRITING = threading.Lock()  # the warehouse's own locks on tables keep out only other processes


def all_tables(catalog: Catalog) -> dict[str, Table]:
    with catalog.transaction(writing=False):
        return {table.name: table for table in catalog.tables()}


class OwnTable(NamedTuple):
    name: str
    key: tuple[str, ...]
    types: dict[str, str]

    def read(self, warehouse: Warehouse, order: str) -> Iterator[dict[str, Any]]:
        """Times are in microseconds."""
        with warehouse.snapshot(lambda name, _: name == self.name) as snapshot:
            if not snapshot.tables:
                return
            fields = ", ".join(
                f"epoch_us({name}) AS {name}" if type_ == "timestamptz" else name
                for name, type_ in self.types.items()
            )
            with connect(warehouse.temporary / "spill", MEMORY) as connection:
                image = TableViews(connection, snapshot, self.name).image()
                query = f"SELECT {fields} FROM ({image}) ORDER BY {order}"
                for chunk in connection.sql(query).to_arrow_reader(1000):
                    yield from chunk.to_pylist()

    def write(
        self,
        warehouse: Warehouse,
        added: Sequence[Record],
        removed: Sequence[Record],
        also: Callable[[int], None] = lambda seq: None,
    ) -> None:
        """In one commit, along with whatever `also` writes in the catalog."""
        shape = Shape({name: Column(type_) for name, type_ in self.types.items()}, self.key)
        schema = pa.schema({name: arrow_type(type_) for name, type_ in self.types.items()})
        values = pa.Table.from_pylist([*removed, *added], schema)
        ops = np.repeat([DELETE, INSERT], [len(removed), len(added)])
        pending = Pending(warehouse.new_file)
        rows = Rows(self.name, shape, values, ops, np.arange(len(ops)))
        pending.add(rows, np.zeros(len(ops), np.int64), np.full(len(ops), pending.began), _OWNER)
        with WRITING:
            Committer(warehouse).commit(pending, 1, also)
        if fold(warehouse, self.name):
            warehouse.collect_garbage()


DEAD_LETTERS = OwnTable(
    "dispatch.dead_letters",
    ("delivery", "place"),
    {
        "subscription": "varchar",
        "delivery": "varchar",
        "place": "bigint",
        "failed_at": "timestamptz",
        "attempts": "bigint",
        "reason": "varchar",
        "table_name": "varchar",
        "line": "varchar",
    },
)
WAITING = OwnTable(
    "dispatch.waiting",
    ("subscription", "id"),
    {
        "subscription": "varchar",
        "id": "varchar",
        "since": "timestamptz",
        "delivery": "varchar",
        "table_name": "varchar",
        "line": "varchar",
    },
)

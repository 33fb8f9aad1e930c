"""The change log: what happened to a table between two `_seq`s, the same before and after any sweep.

It is read here as SQL, and in feed.py as the stream's events. A truncate shows as deletes, and a changed key
as a delete and an insert. Across tables, changes happened in the order of (_seq, _ord).
"""

from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, union
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.past import check_log
from rtdw_cli.warehouse.snapshot import Snapshot
from rtdw_cli.warehouse.views import typed


class ChangeLog:
    """Each method gives a parenthesised SELECT of the changes with `after < _seq <= upto`, in no order.

    DuckDB reads only the columns that a query takes from it. Unless it `may_have_gaps`, it refuses a range
    whose changes have been erased or have expired.
    """

    def __init__(
        self, connection: Connection, snapshot: Snapshot, name: str, may_have_gaps: bool = False
    ) -> None:
        self._may_have_gaps = may_have_gaps
        self.table = snapshot.tables[name]
        self._eras = Era.all(connection, self.table, snapshot.files(name))

    def weighted(self, after: int, upto: int) -> str:
        """Rows as a query sees them, with a `_weight` of -1 for each old one and +1 for each new one."""
        self._check(after, upto)
        columns = self.table.live_columns
        labels = distinct_names((column.label for column in columns), ["_weight", "_seq", "_ord", "_ts"])
        fields = "".join(
            f"{typed(column)} AS {identifier(label)}, " for column, label in zip(columns, labels, strict=True)
        )
        return union(
            select
            for era in self._eras
            for select in (
                f"SELECT {fields}1 AS _weight, _seq, _ord, _ts FROM {era.began(after, upto)}",
                f"SELECT {fields}-1, _end_seq, _end_ord, _end_ts FROM {era.ended(after, upto)}",
            )
        )

    def seqs(self, after: int, upto: int) -> str:
        """Each change's `_seq`, for counting. An update is one change."""
        self._check(after, upto)
        return union(
            select
            for era in self._eras
            for select in (
                f"SELECT _seq FROM {era.began(after, upto)}",
                f"SELECT _end_seq FROM {era.ended(after, upto)} WHERE _end_op = 'delete'",
            )
        )

    def _check(self, after: int, upto: int) -> None:
        if after < upto and not self._may_have_gaps:
            check_log(self.table, after)

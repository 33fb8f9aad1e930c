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

    def paired(self, after: int, upto: int) -> str:
        """One row a change: `_seq`, `_ord`, `_ts`, `_op`, and each column in its stored type, twice.

        Under its alias is the new value, or for a delete the old one. Under `old_` and its alias is an
        update's old value. The deletes of one truncate share an `_ord`.
        """
        self._check(after, upto)
        aliases = [column.alias for column in self.table.columns]
        new = "".join(f", new.{alias}" for alias in aliases)
        old = "".join(f", old.{alias} AS old_{alias}" for alias in aliases)
        deleted = "".join(f", {alias}" for alias in aliases) + ", NULL" * len(aliases)
        selects = []
        for era in self._eras:
            ended = era.ended(after, upto)
            selects += [
                # A bag's old row ends one step before its new one begins.
                "SELECT new._seq, new._ord, new._ts, if(old._ord IS NULL, 'insert', 'update') AS _op"
                f"{new}{old} FROM {era.began(after, upto)} AS new"
                f" LEFT JOIN (FROM {ended} WHERE _end_op = 'update') AS old"
                f" ON new._ord = old._end_ord + {int(era.is_bag)}",
                f"SELECT _end_seq, _end_ord, _end_ts, 'delete'{deleted}"
                f" FROM {ended} WHERE _end_op = 'delete'",
            ]
        return union(selects)

    def _check(self, after: int, upto: int) -> None:
        if after < upto and not self._may_have_gaps:
            check_log(self.table, after)

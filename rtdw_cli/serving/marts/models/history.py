"""A keyed table's history as events: a row has these values, or it is gone.

An event has users' columns under their aliases, `_seq`, `_ord`, `_ts` and `_gone`. A model runs on the whole
history at first. Later, the same SQL runs on the new events, after others made from the model's own rows for
the same keys. So a run reads no old history. A rebuild does, which is why retention spares it.
"""

from collections.abc import Sequence

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.marts.models.model import Layout, aliases, select
from rtdw_cli.serving.marts.recipe import Inputs
from rtdw_cli.sql.quoting import identifier, union
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.records import CLOSED, DELTA, REALTIME, StoredColumn
from rtdw_cli.warehouse.views import typed


class History:
    def __init__(self, inputs: Inputs, label: str) -> None:
        self._inputs = inputs
        self.table = inputs.table(label)
        self.key = self.table.key_columns
        if self.table.is_derived:
            raise UsageError(f"{label} is computed from other tables.", "Make the model from a loaded table.")
        if not self.key:
            raise UsageError(
                f"{label} has no key, so nothing tells which of its rows are versions of one thing.",
                "Load it with one: rtdw-load --replace --key COLUMN",
            )
        self.keys = ", ".join(aliases(self.key))
        self.in_order = f"(PARTITION BY {self.keys} ORDER BY _ord, _gone)"
        self._eras = Era.all(inputs.connection, self.table, inputs.snapshot.files(self.table.name))

    def versions(self, columns: Sequence[StoredColumn], after: int) -> str:
        """The events that are not deletes, in the key and these columns."""
        return union(self._began(era, columns, after) for era in self._eras_after(after))

    def events(self, columns: Sequence[StoredColumn], after: int) -> str:
        eras = self._eras_after(after)
        events = union(
            each
            for era in eras
            for each in (self._began(era, columns, after), self._gone(era, columns, after))
        )
        if len(eras) == 1:
            return events
        # The warehouse keeps times in order only under one key.
        return f"(SELECT * REPLACE (max(_ts) OVER {self.in_order} AS _ts) FROM {events})"

    def lasting(self, events: str, also: str = "false") -> str:
        """Less those undone in the same commit and instant, which no reader could see; but with `also`."""
        return f"""(
            FROM {events} WINDOW next AS {self.in_order}
            QUALIFY {also} OR lead(_seq) OVER next IS DISTINCT FROM _seq OR lead(_ts) OVER next <> _ts
        )"""

    def turns(self, events: str, watched: Sequence[StoredColumn]) -> str:
        """The events at which a row comes, goes, or changes in a watched column."""
        names = ["_gone", *aliases(watched)]
        differs = " OR ".join(f"{name} IS DISTINCT FROM lag({name}) OVER next" for name in names)
        return f"""(
            FROM {events} WINDOW next AS {self.in_order}
            QUALIFY ({differs}) AND NOT (_gone AND lag(_gone, 1, true) OVER next)
        )"""

    def touched(self, events: str, layout: Layout) -> tuple[str, str]:
        """As temporary tables: the events, and the mart's rows for their keys."""
        names = ", ".join(map(identifier, layout.names(self.key)))
        self._inputs.connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE "new events" AS FROM {events};
            CREATE OR REPLACE TEMP TABLE "old rows" AS FROM {self._inputs.previous}
            SEMI JOIN ({select(layout.shown(self.key))} FROM "new events") USING ({names})
        """)
        return '"new events"', '"old rows"'

    def _began(self, era: Era, columns: Sequence[StoredColumn], after: int) -> str:
        fields = select(_values([*self.key, *columns]), "_seq, _ord, _ts, false AS _gone")
        return f"{fields} FROM {era.began(after, self._inputs.seq)} WHERE {self._has_key(era)}"

    def _gone(self, era: Era, columns: Sequence[StoredColumn], after: int) -> str:
        wanted = self._has_key(era)  # under an earlier key, an update too may take a row from today's
        if era is self._eras[-1]:
            # What followed a version that a frozen snapshot has spared may have expired.
            wanted = f"_end_op = 'delete' OR _end_seq <= {self.table.horizon}"
            if not any(segment.deletes for segment, _ in era.of_kind(DELTA, REALTIME, after=after)):
                era = era.only(era.of_kind(CLOSED))
        fields = select(_values(self.key), ["NULL"] * len(columns), "_end_seq, _end_ord - 1, _end_ts, true")
        return f"{fields} FROM {era.ended(after, self._inputs.seq)} WHERE {wanted}"

    def _has_key(self, era: Era) -> str:
        if era is self._eras[-1]:
            return "true"
        return " AND ".join(f"{name} IS NOT NULL" for name in aliases(self.key))

    def _eras_after(self, after: int) -> list[Era]:
        """Today's, and those under an earlier key in which today's told the rows apart too."""
        earlier = [] if after else self._eras[:-1]
        return [*(era for era in earlier if not self._has_twins(era)), self._eras[-1]]

    def _has_twins(self, era: Era) -> bool:
        overlap = f"""
            SELECT 1 FROM {era.versions()} WHERE {self._has_key(era)}
            QUALIFY lag(_end_ord) OVER (PARTITION BY {self.keys} ORDER BY _ord) > _ord LIMIT 1
        """
        return bool(self._inputs.connection.execute(overlap).fetchall())


def _values(columns: Sequence[StoredColumn]) -> list[str]:
    return [f"{typed(column)} AS {column.alias}" for column in columns]

"""Generated columns, which the log leaves out. They are immutable, so the server can compute them again."""

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from psycopg import sql

from rtdw_cli.sources.postgres.copying import Pause, Texts, copy_out
from rtdw_cli.sources.postgres.server import Connection
from rtdw_cli.sources.postgres.survey import compare_key, quoted
from rtdw_cli.sources.postgres.tables import Copied, Formula, Table
from rtdw_cli.stream.arrays import Mask, mask


class Unreadable(Exception):
    """The log doesn't say enough of a table's change. Only a new snapshot will."""


class Generator:
    def __init__(self, db: Connection, pause: Pause) -> None:
        self._db, self._pause = db, pause

    def compute(self, formula: Formula, texts: Texts, count: int) -> pa.StringArray:
        if not formula.inputs:
            return pa.repeat(self._column(f"SELECT {formula.expression}")[0], count)
        inputs = ", ".join(f"{quoted(name)}{cast} AS {quoted(name)}" for name, cast in formula.inputs.items())
        arrays = ", ".join(self._array(texts[name]) for name in formula.inputs)
        names = ", ".join(map(quoted, formula.inputs))
        return self._column(
            f"SELECT {formula.expression}"
            f" FROM (SELECT {inputs} FROM unnest({arrays}) AS sent ({names})) AS typed"
        )

    def are_copied(self, copied: Copied, keys: Texts, count: int) -> Mask:
        """Which keys an unfinished snapshot has passed. Only the server knows how they sort."""
        answers = self.compute(Formula(compare_key("<=", copied), copied.casts, {}), keys, count)
        return mask(pc.equal(answers, "t"))

    def look_up(
        self, table: Table, column: str, formula: Formula, keys: Texts, xids: pa.Array
    ) -> pa.StringArray:
        """A column's values in the table itself, if no later transaction has touched their rows."""
        arrays = ", ".join(map(self._array, [xids.cast(pa.string()), *keys.values()]))
        parts = [f"key{number}" for number in range(len(keys))]
        matches = " AND ".join(
            f"live.{quoted(name)} = sent.{part}{formula.key[name]}"
            for name, part in zip(keys, parts, strict=True)
        )
        found = self._column(
            f"SELECT live.{quoted(column)}"
            f" FROM unnest({arrays}) WITH ORDINALITY AS sent (xid, {', '.join(parts)}, place)"
            f" JOIN {table.sql_target} AS live ON {matches} AND live.xmin = sent.xid::xid"
            " ORDER BY sent.place"
        )
        if len(found) != len(xids):
            raise Unreadable
        return found

    def _array(self, text: pa.Array) -> str:
        return f"{sql.Literal(text.to_pylist()).as_string(self._db)}::text[]"

    def _column(self, query: str) -> pa.StringArray:
        try:
            blocks = [block["value"] for block in copy_out(self._db, query, ["value"], self._pause)]
        except (psycopg.ProgrammingError, psycopg.DataError):  # a migration has changed what the query names
            raise Unreadable from None
        return pa.concat_arrays(blocks) if blocks else pa.array([], pa.string())

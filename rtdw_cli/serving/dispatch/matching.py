"""Which conditions a table's changes meet. Those that differ only in their constants cost one join."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
from sqlglot import exp

from rtdw_cli.incremental.core import syntax
from rtdw_cli.incremental.core.analysis import is_volatile
from rtdw_cli.incremental.shapes import CONSTANTS, MEMBER, QueryShape, group_by_shape, parse
from rtdw_cli.sql.casting import in_own_type
from rtdw_cli.sql.connection import Connection
from rtdw_cli.sql.quoting import identifier, literal
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices, Mask, mask
from rtdw_cli.stream.events import DELETE, INSERT, OPS, UPDATE, Rows
from rtdw_cli.stream.shape import Shape, distinct_names
from rtdw_cli.warehouse.complaints import reason_of

_OWN_NAMES = ("_image", "_op", "_seq", "_tx", "_ts", "_table")
_MOST_HITS = 1_000_000
_serials = itertools.count()


class TooMany(Exception):
    """So many conditions meet so many rows that fewer must be matched at a time."""


class Misfit(NamedTuple):
    reason: str
    lacks_column: bool


class Hits(NamedTuple):
    """An entry for each subscription and change that concerns it, in that order."""

    members: Indices
    rows: Indices
    ops: Indices  # a row that comes to meet the condition is an insert, and one that ceases to a delete


class _Group(NamedTuple):
    members: Indices
    sql: str


def fault_in(condition: str) -> tuple[str, str] | None:
    """What is wrong with a condition whatever the table, and the remedy."""
    try:
        duckdb.SQLExpression(condition)
    except duckdb.Error as error:
        return f"this is not one SQL condition: {reason_of(error)}", "For example: \"city = 'Oslo'\""
    tree = parse(_select("t", condition)) if "(" in condition or "_" in condition else None
    if tree is not None and any(map(is_volatile, tree.walk())):
        return (
            "it reads the clock or chance, so the same change would meet it in one run and not in the next.",
            'For a row that persists: after = "10m". For a sliding window: rtdw-watch -f … | rtdw-dispatch',
        )
    return None


class Matcher:
    """For one table of one shape. `conditions` are by the subscriptions' numbers."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        label: str,
        shape: Shape,
        conditions: Mapping[int, str | None],
    ) -> None:
        self._connection = connection
        self._queries = {str(member): _select(label, sql) for member, sql in conditions.items() if sql}
        self._takers = np.array([member for member, sql in conditions.items() if not sql], np.int64)  # of all
        fields = ["_image", "_op", "_seq", "_seq AS _tx", "_ts", f"{literal(name)} AS _table"]
        for place, (column, type_) in enumerate(
            zip(distinct_names(shape.columns, _OWN_NAMES), shape.types.values(), strict=True)
        ):
            value = f"_images.c{place}::UUID" if type_ == "uuid" else in_own_type(f"_images.c{place}", type_)
            fields.append(f"{'NULL' if type_ == types.UNKNOWN else value} AS {identifier(column)}")
        self._with = f"WITH {identifier(label)} AS (SELECT {', '.join(fields)} FROM temp.main._images)"
        self._groups = self._grouped(list(self._queries))

    def match(self, rows: Rows, active: Mask) -> tuple[Hits, dict[int, Misfit]]:
        """The hits of the active subscriptions, and those whose conditions can't be evaluated."""
        takers = self._takers[active[self._takers]]
        if len(takers) * len(rows) > max(_MOST_HITS, len(takers)):
            raise TooMany
        if not any(active[group.members].any() for group in self._groups):
            places = np.tile(np.arange(len(rows)), len(takers))
            return Hits(np.repeat(takers, len(rows)), places, rows.ops[places]), {}
        has_old = rows.ops == UPDATE
        has_old &= False if rows.before is None else mask(rows.before.is_valid())
        origins = np.concatenate([np.arange(len(rows)), np.flatnonzero(has_old)])
        self._connection.register("_images", _images(rows, has_old, origins))
        try:
            members, images, misfits = self._evaluate(active)
        finally:
            self._connection.unregister("_images")
        members = np.append(members, np.repeat(takers, len(origins)))
        images = np.append(images, np.tile(np.arange(len(origins)), len(takers)))
        # One number for each hit, so that a sort brings the halves of an update together, the new one first.
        size = max(len(rows), 1)
        codes = np.sort((members * size + origins[images]) * 2 + (images >= len(rows)))
        pairs, is_old = codes >> 1, (codes & 1).astype(np.bool_)
        is_first = np.diff(pairs, prepend=-1) != 0
        is_alone = (np.diff(pairs, append=-1) != 0)[is_first]
        members, places = np.divmod(pairs[is_first], size)
        crosses = is_alone & has_old[places]
        ops = np.where(crosses, np.where(is_old[is_first], DELETE, INSERT), rows.ops[places])
        return Hits(members, places, ops), misfits

    def _evaluate(self, active: Mask) -> tuple[Indices, Indices, dict[int, Misfit]]:
        found, room = [np.empty((2, 0), np.int64)], _MOST_HITS
        misfits: dict[int, Misfit] = {}
        waiting = [group for group in self._groups if active[group.members].any()]
        while waiting:
            group = waiting.pop()
            try:
                hits = self._connection.execute(f"{group.sql} LIMIT {room}").fetchnumpy()
            except duckdb.InterruptException:
                raise
            except duckdb.Error as error:
                # One subscription's constant or cast must not stop the others of its shape.
                if len(group.members) > 1 and not _lacks_column(error):
                    halves = [list(map(str, half)) for half in np.array_split(group.members, 2)]
                    parts = [part for half in halves for part in self._grouped(half)]
                    self._groups = [each for each in self._groups if each is not group] + parts
                    waiting += parts
                else:
                    failed = group.members[active[group.members]].tolist()
                    misfits |= dict.fromkeys(failed, Misfit(reason_of(error), _lacks_column(error)))
                continue
            room -= len(hits["_image"])
            if not room:
                raise TooMany
            both = np.stack([group.members[hits[MEMBER]], hits["_image"]])
            found.append(both[:, active[both[0]]])
        members, images = np.concatenate(found, axis=1)
        return members, images, misfits

    def _grouped(self, names: list[str]) -> list[_Group]:
        shapes = group_by_shape({name: self._queries[name] for name in names})
        return [_Group(np.array(list(map(int, shape.names))), self._joined(shape)) for shape in shapes]

    def _joined(self, shape: QueryShape) -> str:
        if not shape.types:
            everyone = f"range({len(shape.names)}) AS everyone({MEMBER})"
            return f"{self._with} SELECT _image, {MEMBER} FROM ({shape.sql}), {everyone}"
        assert isinstance(shape.select, exp.Select)
        table = f"{CONSTANTS}_{next(_serials)}"
        self._connection.register("_given", shape.constants)
        self._connection.execute(f"CREATE TEMP TABLE {table} AS {shape.constants_from('_given')}")
        self._connection.unregister("_given")
        select = shape.select.select(exp.column(MEMBER, CONSTANTS))
        select.set("joins", [exp.Join(this=exp.table_(table, alias=CONSTANTS), kind="CROSS")])
        return f"{self._with} {syntax.write(select)}"


def _select(label: str, condition: str) -> str:
    return f"SELECT _image FROM {identifier(label)} WHERE (\n{condition}\n)"  # it may end in a comment


def _images(rows: Rows, has_old: Mask, origins: Indices) -> pa.Table:
    """Each change's row, and after those the old rows of updates."""
    assert rows.tx is not None and rows.ts is not None
    columns = rows.values.columns
    if rows.before is not None and has_old.any():
        old = rows.before.filter(has_old).flatten()
        columns = [pa.chunked_array([*new.chunks, each]) for new, each in zip(columns, old, strict=True)]
    stamps = {
        "_image": np.arange(len(origins)),
        "_op": pa.array(OPS).take(rows.ops[origins]),
        "_seq": rows.tx.take(origins),
        "_ts": rows.ts.take(origins),
    }
    return pa.table(stamps | {f"c{place}": column for place, column in enumerate(columns)})


def _lacks_column(error: duckdb.Error) -> bool:
    return any(words in str(error) for words in ("Referenced column", "does not have a column"))

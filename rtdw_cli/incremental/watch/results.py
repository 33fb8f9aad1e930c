"""Sending results: each query's whole result first, then its changes."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Protocol

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyRelation
from duckdb.sqltypes import DuckDBPyType

from rtdw_cli.incremental.core.delta import exactly
from rtdw_cli.incremental.shapes import MEMBER
from rtdw_cli.incremental.watch.tables import Changes
from rtdw_cli.incremental.watch.views import View
from rtdw_cli.sql import spelling
from rtdw_cli.sql.connection import Connection
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import Indices, Mask, mask
from rtdw_cli.stream.events import DELETE, INSERT, UPDATE, Rows
from rtdw_cli.stream.shape import Column, Shape, distinct_names, escape

Batches = Iterator[pa.RecordBatch]

_BATCH_ROWS = 50_000


class Sink(Protocol):
    """Where results go."""

    def begin(self, source: str, after: str | None) -> None:
        """`after` is the position that a cursor continues from."""

    def declare(self, names: list[str], shape: Shape, afresh: bool) -> None:
        """If `afresh`, their whole results follow."""

    def rows(self, names: pa.Array, rows: Rows) -> None:
        """Each row has the name of its query."""

    def remove(self, name: str) -> None: ...

    def commit(self, position: str) -> None:
        """All since the last commit is one step, and must be written by the time this returns."""


class Result:
    """A view's columns as the stream has them."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.names = pa.array(view.names, pa.string())
        self._types = view.types
        self.labels = distinct_names(view.headings, ["_weight"])
        self.types = [_stream_type(each) for each in self._types]
        names = [escape(label) for label in distinct_names(view.headings)]
        columns = {name: Column(type_) for name, type_ in zip(names, self.types, strict=True)}
        self.shape = Shape(columns, tuple(names[place] for place in view.key or ()))

    def may_differ(self, has_key: bool) -> bool:
        """Whether computing it again may give rows that a reader can't match with those that it has."""
        is_inexact = any(each in types.FLOATS or types.is_nested(each) for each in self.types)
        return self.view.breaks_ties or (
            self.view.depends_on_order and is_inexact and not (has_key and self.shape.key)
        )

    def fetch(self, changes: Changes) -> Batches:
        """The changes, for `send_changes`. The work up to their first batch is done at once."""
        if changes.retracts and self.view.key is not None:
            differs = "".join(
                f" OR {exactly(f'_n{n}', type_)} IS DISTINCT FROM {exactly(f'_o{n}', type_)}"
                for n, type_ in enumerate(self.types)
            )
            select = (
                f"SELECT {MEMBER}, _weight, {self.fields('_n')}, {self.fields('_o')}"
                f" FROM {changes.pairs or paired(self, changes.relation)} WHERE _weight <> 0{differs}"
            )
        else:
            select = f"SELECT {MEMBER}, _weight, {self.fields()} FROM {changes.relation}"
        batches = _batches(self.view.connection.sql(select))
        return chain(list(islice(batches, 1)), batches)

    def fields(self, prefix: str = "_r") -> str:
        """Types that Arrow would bend are fetched as text."""
        values = [f"{prefix}{place}" for place in range(len(self.types))]
        return ", ".join(
            value
            if types.stored_as(name) == name != "uuid"
            else f"{spelling.as_text(value, type_)} AS {value}"
            for value, name, type_ in zip(values, self.types, self._types, strict=True)
        )


class Sender:
    def __init__(self, connection: Connection, sink: Sink, before_sending: Callable[[], None] | None) -> None:
        self.has_sent = False  # since the last commit
        self.bags: set[str] = set()  # results whose key has been NULL, which a key in the stream can't be
        self.owed: set[str] = set()  # to be sent whole, before the next commit
        self.doubtful: set[str] = set()  # to be sent whole when they next change
        self._connection, self._sink, self._before_sending = connection, sink, before_sending
        self._declared: set[str] = set()

    def send_changes(self, result: Result, batches: Batches) -> None:
        view = result.view
        for batch in batches:
            members, weights = batch[0].to_numpy(), batch[1].to_numpy()
            null_keys = {
                view.names[each] for each in np.unique(members[_null_keys(result, batch)])
            } - self.bags
            self.bags |= null_keys
            touched = {view.names[each]: each for each in np.unique(members).tolist()}
            self.owed |= null_keys | (touched.keys() & self.doubtful)
            copies = np.maximum(np.abs(weights), 1)
            if withheld := [touched.pop(name) for name in touched.keys() & self.owed]:
                copies[np.isin(members, withheld)] = 0
            self._declare(result, [name for name in touched if name not in self._declared], afresh=False)
            if (copies != 1).any():
                batch = batch.take(np.repeat(np.arange(len(copies)), copies))
            if len(batch):
                self._send(
                    result, batch, np.choose(np.sign(batch[1].to_numpy()) + 1, [DELETE, UPDATE, INSERT])
                )

    def send_owed(self, result: Result) -> None:
        view = result.view
        members = [member for member, name in enumerate(view.names) if name in self.owed]
        if not members:
            return
        names = [view.names[member] for member in members]
        rows = view.present()
        if len(members) < len(view.names):
            rows = f"(FROM {rows} WHERE {MEMBER} IN (SELECT unnest({members})))"
        key = [f"_r{place}" for place in view.key or ()]
        self.bags.difference_update(names)
        if key:
            nulls = (
                f"SELECT DISTINCT {MEMBER} FROM {rows} WHERE {' OR '.join(f'{each} IS NULL' for each in key)}"
            )
            self.bags.update(view.names[member] for (member,) in self._connection.execute(nulls).fetchall())
        order = "" if view.breaks_ties or not view.has_groups else f" ORDER BY {', '.join([MEMBER, *key])}"
        self._declare(result, names, afresh=True)
        for batch in _batches(
            self._connection.sql(f"SELECT {MEMBER}, 1, {result.fields()} FROM {rows}{order}")
        ):
            self._send(result, batch, np.full(len(batch), INSERT))
        self.owed.difference_update(names)
        self.doubtful.difference_update(names)

    def remove(self, name: str) -> None:
        self._start_sending()
        self._sink.remove(name)
        for names in (self.bags, self.owed, self.doubtful, self._declared):
            names.discard(name)

    def commit(self, position: str) -> None:
        self.has_sent = False
        self._sink.commit(position)

    def _start_sending(self) -> None:
        if self._before_sending and not self.has_sent:
            self._before_sending()
        self.has_sent = True

    def _declare(self, result: Result, names: list[str], afresh: bool) -> None:
        for key, is_bag in ((result.shape.key, False), ((), True)):
            if some := [name for name in names if (name in self.bags) == is_bag]:
                self._start_sending()
                self._sink.declare(some, result.shape._replace(key=key), afresh)
        self._declared.update(names)

    def _send(self, result: Result, batch: pa.RecordBatch, ops: Indices) -> None:
        """The batch has `MEMBER`, a weight, the values and, if there are updates, the old values."""
        names, before = list(result.shape.columns), None
        if (ops == UPDATE).any():
            before = pa.StructArray.from_arrays(
                batch.columns[2 + len(names) :], names, mask=pa.array(ops != UPDATE)
            )
        values = pa.table(batch.columns[2 : 2 + len(names)], names)
        self._start_sending()
        self._sink.rows(
            result.names.take(batch[0]),
            Rows("", result.shape, values, ops, np.arange(len(ops)), before=before),
        )


def paired(result: Result, changes: str) -> str:
    """A row a key: its latest values `_n0`…, its old ones `_o0`…, and a `_weight`, 0 if it has both."""
    key = result.view.key or ()
    sides = (
        f"_r{n} AS _n{n}, _r{n} AS _o{n}"
        if n in key
        else f"arg_max_null(_r{n}, _sign) AS _n{n}, arg_min_null(_r{n}, _sign) AS _o{n}"
        for n in range(len(result.types))
    )
    return f"""(
        SELECT {MEMBER}, sum(_sign)::BIGINT AS _weight, {", ".join(sides)}
        FROM (SELECT * RENAME (_weight AS _sign) FROM {changes})
        GROUP BY {", ".join([MEMBER, *(f"_r{n}" for n in key)])}
    )"""


def _null_keys(result: Result, batch: pa.RecordBatch) -> Mask:
    found = np.zeros(len(batch), np.bool_)
    for place in result.view.key or ():
        if batch[2 + place].null_count:
            found |= mask(batch[2 + place].is_null())
    return found


def _batches(relation: DuckDBPyRelation) -> Batches:
    return (batch for batch in relation.to_arrow_reader(_BATCH_ROWS) if len(batch))


def _stream_type(type_: DuckDBPyType) -> str:
    return types.TEXT if type_.id in ("null", "enum") else types.canonical(str(type_))

"""Many small eras as one, so that a question about their changes is one query, and not one for each.

Which versions began or ended, and in what order, depends only on their keys and stamps. So the eras get a
stand-in: a table that has all their stamps, and for the key and for the values just a number each. Any SQL
for an era works on it, and `Pool.share_out` puts the values back in the answer.
"""

import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rtdw_cli.faults import fault_point
from rtdw_cli.stream.arrays import Indices, groups
from rtdw_cli.warehouse.era import ENDS, Era
from rtdw_cli.warehouse.following.small import SmallEra
from rtdw_cli.warehouse.records import (
    BASE,
    CLOSED,
    DELTA,
    REALTIME,
    Segment,
    StoredColumn,
    Table,
    layout_of,
)
from rtdw_cli.warehouse.snapshot import Snapshot

KEY, ROW = (StoredColumn(id_, f"c{id_}", f"c{id_}", "bigint", True, False, 0) for id_ in (1, 2))

_POOL_BYTES = 12 << 20
_POOL_ROWS = 250_000
_ORDS_AN_ERA = 1 << 46  # each era's `_ord` is raised by a multiple of this, which keeps them apart
_KINDS = {DELTA: (DELTA, REALTIME), BASE: (BASE,), CLOSED: (CLOSED,)}  # the stand-in's, and the members'
_EXTRAS = {DELTA: ["_deleted"], BASE: [], CLOSED: list(ENDS)}


class Pool:
    """Its members are all bags, or all have keys. `KEY` sorts as their keys do.

    If it `compares_rows`, `ROW` sorts as their values do, and is equal where those are.
    """

    def __init__(self, members: list[SmallEra], compares_rows: bool, scratch: Path) -> None:
        self.members = members
        self._scratch = scratch
        self._is_bag = members[0].era.is_bag
        self._starts = np.cumsum([0, *(len(member.values) for member in members)])
        if compares_rows:
            self._rows = self._numbered(each.ranks(each.values.column_names) for each in members)
        else:
            self._rows = np.arange(self._starts[-1])
        self._places = np.zeros(len(self._rows), np.int64)  # by `ROW`, one that has those values
        self._places[self._rows] = np.arange(len(self._rows))

    @cached_property
    def snapshot(self) -> Snapshot:
        """Of the stand-in alone."""
        tables = [member.era.table for member in self.members]
        stand_in = Table(
            "pool",
            last_seq=max(table.last_seq for table in tables),
            columns=(ROW,) if self._is_bag else (KEY, ROW),
            keys=((),) if self._is_bag else ((KEY.id,),),
            disordered=any(table.disordered for table in tables),
        )
        numbers = {ROW.name: self._rows}
        if not self._is_bag:
            numbers[KEY.name] = self._numbered(each.ranks(each.era.key) for each in self.members)
        layout, _ = layout_of((column, column.type) for column in stand_in.columns)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        written = (self._write(kind, numbers, layout, folder / kind) for kind in _KINDS)
        segments = [segment._replace(id=id_) for id_, segment in enumerate(written) if segment]
        paths = {segment.id: folder / segment.kind for segment in segments}
        return Snapshot(stand_in.last_seq, {stand_in.name: stand_in}, {stand_in.name: segments}, paths)

    @property
    def era(self) -> Era:
        [stand_in] = self.snapshot.tables.values()
        return Era(self.members[0].era.connection, stand_in, 0, self.snapshot.files(stand_in.name))

    def share_out(self, answer: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """For each member, its rows of an answer in their order: the stamps, and then its own columns.

        A struct `_before` gets its columns back too.
        """
        places = self._places[answer[ROW.alias].to_numpy()]
        owners = np.searchsorted(self._starts, places, "right") - 1
        names = [name for name in answer.column_names if name not in (KEY.alias, ROW.alias, "_before")]
        stamps = answer.select(names)
        if "_ord" in names:
            ords = pa.array(answer["_ord"].to_numpy() % _ORDS_AN_ERA)
            stamps = stamps.set_column(names.index("_ord"), "_ord", ords)
        has_old, old_places = np.zeros(len(answer), np.bool_), places
        if "_before" in answer.column_names:
            has_old = answer["_before"].is_valid().to_numpy(zero_copy_only=False)
            old_places = self._places[pc.struct_field(answer["_before"], ROW.alias).fill_null(0).to_numpy()]
        shares, none = groups(owners), np.empty(0, np.int64)
        for number, member in enumerate(self.members):
            own, start, values = shares.get(number, none), self._starts[number], member.values
            arrays = stamps.take(own).columns + values.take(places[own] - start).columns
            if has_old[own].any():
                arrays.append(
                    values.to_struct_array().take(pa.array(old_places[own] - start, mask=~has_old[own]))
                )
            yield pa.record_batch(arrays, [*names, *values.column_names, "_before"][: len(arrays)])

    def _numbered(self, ranks: Iterable[Indices]) -> Indices:
        return np.concatenate([each + start for each, start in zip(ranks, self._starts, strict=False)])

    def _write(self, kind: str, numbers: dict[str, Indices], layout: str, path: Path) -> Segment | None:
        """The stand-in's one file of a kind."""
        files = [
            (segment, rows, number)
            for number, member in enumerate(self.members)
            for segment, rows in member.files
        ]
        is_chosen = np.array([segment.kind in _KINDS[kind] for segment, _, _ in files])
        if not is_chosen.any():
            return None
        chosen = np.repeat(is_chosen, [segment.rows for segment, _, _ in files])
        segments, stored, owners = zip(*(files[index] for index in np.flatnonzero(is_chosen)), strict=True)

        def for_each_row(by_file: Iterable[int]) -> Indices:
            return np.repeat(list(by_file), [each.rows for each in segments])

        columns = {
            name: pa.chunked_array([chunk for rows in stored for chunk in rows[name]])
            for name in ["_seq", "_ord", "_ts", *_EXTRAS[kind], *["_row"] * self._is_bag]
        }
        columns["_seq"] = pc.add(columns["_seq"], for_each_row(each.seq_shift for each in segments))
        columns["_ord"] = pc.add(columns["_ord"], for_each_row(each.ord_shift for each in segments))
        if self._is_bag:
            columns["_row"] = pc.coalesce(columns["_row"], columns["_ord"])
        for name in columns.keys() & {"_ord", "_end_ord", "_row"}:
            columns[name] = pc.add(columns[name], for_each_row(owners) * _ORDS_AN_ERA)
        rows = pa.table(columns | {name: each[chosen] for name, each in numbers.items()})
        # A loader may have folded changes together with others that a sweep had already taken.
        swept = for_each_row(
            self.members[owner].era.table.swept_seq if segment.kind == REALTIME else -1
            for segment, owner in zip(segments, owners, strict=True)
        )
        rows = rows.filter(pc.greater(rows["_seq"], swept))
        fault_point("write", path)
        pq.write_table(rows, path, compression="none", use_dictionary=False, write_statistics=False)
        first, last = min(each.first_seq for each in segments), max(each.last_seq for each in segments)
        deletes = sum(each.deletes for each in segments)
        return Segment(0, 0, kind, layout, len(rows), deletes, first, last, size=path.stat().st_size)


def pooled(eras: list[Era], after: int, compares_rows: bool, scratch: Path) -> Iterator[Pool | Era]:
    """Each era once, in no order: in a pool, which knows its changes after a `_seq`, or else by itself."""
    for is_bag in (False, True):
        alike = [era for era in eras if era.is_bag == is_bag]
        members: list[SmallEra] = []
        size = rows = 0
        for era in alike:
            if small := len(alike) > 1 and SmallEra.read(era, after):
                members.append(small)
                size, rows = size + small.size, rows + len(small.values)
            else:
                yield era
            if members and (size > _POOL_BYTES or rows > _POOL_ROWS or era is alike[-1]):
                # The deletes of a bag's truncate go by their values.
                yield Pool(members, compares_rows or is_bag, scratch)
                members, size, rows = [], 0, 0

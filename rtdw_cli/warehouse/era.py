"""SQL over the segments of one table under one key: its present rows, and its versions.

Users' columns go by their aliases (c1, c2, …) and have their stored types. A bag's key is `_row`, the `_ord`
of the insert. Every relation is a parenthesised SELECT.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rtdw_cli.faults import fault_point
from rtdw_cli.sql.connection import Connection, run_with_room
from rtdw_cli.sql.quoting import identifier, literal, read_parquet, union
from rtdw_cli.stream import types
from rtdw_cli.warehouse.conversions import converted
from rtdw_cli.warehouse.ranges import Key, Ranges, below
from rtdw_cli.warehouse.records import BASE, CLOSED, DELTA, REALTIME, Segment, Table, read_layout
from rtdw_cli.warehouse.spans import have_distinct_keys

File = tuple[Segment, Path]

STAMPS = {"_seq": "BIGINT", "_ord": "BIGINT", "_ts": "TIMESTAMPTZ"}
ENDS = {"_end_seq": "BIGINT", "_end_ord": "BIGINT", "_end_ts": "TIMESTAMPTZ", "_end_op": "VARCHAR"}
_EXTRAS = {REALTIME: {"_deleted": "BOOLEAN"}, DELTA: {"_deleted": "BOOLEAN"}, BASE: {}, CLOSED: ENDS}
_LISTED_KEYS = 64
_SHORT_LOG = 20_000


@dataclass(frozen=True)
class Era:
    connection: Connection
    table: Table
    number: int
    files: Sequence[File]
    where: str = "true"  # a condition on the key alone
    saved_ends: Path | None = None  # see `with_ends_saved`
    _answers: dict[str, list[Any]] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def all(cls, connection: Connection, table: Table, files: Sequence[File]) -> list[Self]:
        return [
            cls(connection, table, number, [file for file in files if file[0].era == number])
            for number in range(len(table.keys))
        ]

    @property
    def is_bag(self) -> bool:
        return not self.table.keys[self.number]

    @cached_property
    def key(self) -> list[str]:
        return [self.table.column(id_).alias for id_ in self.table.keys[self.number]] or ["_row"]

    @cached_property
    def keys(self) -> str:
        return ", ".join(self.key)

    @cached_property
    def columns(self) -> str:
        """What every version has."""
        return ", ".join(
            [*(column.alias for column in self.table.columns), *STAMPS, *(["_row"] if self.is_bag else [])]
        )

    @cached_property
    def only_adds(self) -> bool:
        """Whether the catalog shows that each change in the log brings a key that the base and log lack."""
        key = self.table.keys[self.number]
        segments = (segment for segment, _ in self.of_kind(REALTIME, DELTA, BASE))
        return len(key) == 1 and self._key_types[0] in types.INTEGERS and have_distinct_keys(segments, key[0])

    @cached_property
    def narrow(self) -> Self:
        """The same era with no users' columns but the key's, whose SQL is far quicker to plan."""
        key = tuple(map(self.table.column, self.table.keys[self.number]))
        return replace(self, table=self.table._replace(columns=key))

    def of_kind(self, *kinds: str, after: int = 0) -> list[File]:
        return [file for file in self.files if file[0].kind in kinds and file[0].last_seq > after]

    def only(self, files: Sequence[File]) -> Self:
        return replace(self, files=files)

    def near(self, rows: str) -> Self:
        """The same era, less most rows whose keys a relation lacks, so that scans skip row groups."""
        first, held = self.key[0], self._key_types[0]
        [(count, low, high)] = self._fetch(
            f"SELECT count(*), min({first})::VARCHAR, max({first})::VARCHAR FROM {rows}"
        )
        if not count:
            return replace(self, where="false")
        where = f"{first} BETWEEN {literal(low)}::{held} AND {literal(high)}::{held}"
        if count <= _LISTED_KEYS and low != high:
            found = self._fetch(f"SELECT DISTINCT {first}::VARCHAR FROM {rows}")
            where += f" AND {first} IN ({', '.join(f'{literal(text)}::{held}' for (text,) in found)})"
        return replace(self, where=f"{self.where} AND {where}")

    def with_ends_saved(self, path: Path) -> Self:
        """The same era, for many questions: the ends that its log makes are worked out once, into a file."""
        if self._has_no_ends(0):
            return self
        fault_point("write", path)
        run_with_room(self.connection, f"COPY {self._ends(0)} TO {literal(str(path))} (FORMAT parquet)")
        return replace(self, saved_ends=path)

    def scan(self, files: Sequence[File], kind: str, extra: str = "") -> str:
        """Files of a kind as one relation, in today's columns and types."""
        alike: dict[tuple[str, str], list[File]] = {}
        for file in files:
            alike.setdefault((file[0].layout, file[0].kind), []).append(file)
        selects = [self._select(group, extra) for group in alike.values()]
        if not selects:
            fields = {column.alias: types.stored_as(column.type) for column in self.table.columns}
            fields |= STAMPS | ({"_row": "BIGINT"} if self.is_bag else {}) | _EXTRAS[kind]
            selects = [f"SELECT {_nulls(fields)} WHERE false"]
        return union(selects) if self.where == "true" else f"(FROM {union(selects)} WHERE {self.where})"

    def log(self, after: int = 0) -> str:
        """The changes that are not merged into the base."""
        log = self.scan(self.of_kind(DELTA, REALTIME, after=after), DELTA)
        return f"(FROM {log} WHERE _seq > {after})" if after else log

    def present(self) -> str:
        """The rows that are there now."""
        logged = self.of_kind(DELTA, REALTIME)
        if not logged:
            return self.scan(self.of_kind(BASE), BASE)
        log, narrow_log = self.log(), self.narrow.log()
        if self.is_bag or self.only_adds:  # a bag's rows are never replaced, only deleted
            inserted = self._unmerged(self.of_kind(BASE), log)
            if not any(segment.deletes for segment, _ in logged):
                return inserted
            return f"(FROM {inserted} ANTI JOIN (SELECT _row FROM {narrow_log} WHERE _deleted) USING (_row))"
        touched = self._touched(narrow_log)
        untouched = [file for file in self.of_kind(BASE) if file not in touched]
        repeated = (
            f"(SELECT {self.keys}, max(_ord) AS latest FROM {narrow_log} GROUP BY ALL HAVING count(*) > 1)"
        )
        same_key = " AND ".join(f"log.{name} = repeated.{name}" for name in self.key)
        selects = [
            f"SELECT {self.columns} FROM {log} AS log ANTI JOIN {repeated} AS repeated"
            f" ON {same_key} AND log._ord < repeated.latest WHERE NOT _deleted"
        ]
        if touched:
            kept = f"FROM {self.scan(touched, BASE)} ANTI JOIN {narrow_log} USING ({self.keys})"
            selects.insert(0, kept)
        if untouched:
            selects.insert(0, f"FROM {self.scan(untouched, BASE)}")
        return union(selects)

    def versions(self) -> str:
        """Every version, with how it ended: the `ENDS` are null while it is current."""
        return union([f"FROM {self.unmerged_versions()}", f"FROM {self.scan(self.of_kind(CLOSED), CLOSED)}"])

    def unmerged_versions(self) -> str:
        """The versions in the base and the log."""
        rows = self._unmerged(self.of_kind(BASE), self._timely_log(0))
        if self._has_no_ends(0):
            return f"(SELECT *, {_nulls(ENDS)} FROM {rows})"
        return f"(SELECT {self._with_ends} FROM {rows} LEFT JOIN {self._ends(0)} USING ({self.keys}, _ord))"

    def began(self, after: int, upto: int) -> str:
        """The versions that began in a range of `_seq`."""
        closed = [file for file in self.of_kind(CLOSED, after=after) if file[0].first_seq <= upto]
        rows = self._unmerged(self.of_kind(BASE, after=after), self._timely_log(after))
        if closed:
            rows = union([f"SELECT {self.columns} FROM {self.scan(closed, CLOSED)}", f"FROM {rows}"])
        return f"(FROM {rows} WHERE _seq > {after} AND _seq <= {upto})"

    def ended(self, after: int, upto: int, only_deleted_values: bool = False) -> str:
        """The versions that ended in a range of `_seq`, with their `ENDS`.

        With `only_deleted_values`, those that an update ended may have nothing but their key and `ENDS`.
        """
        closed = [file for file in self.of_kind(CLOSED, after=after) if file[0].first_seq <= upto]
        selects = [f"FROM {self.scan(closed, CLOSED)}"]
        if not self._has_no_ends(after):
            near = self.near(self.narrow.log(after))
            ends, logged = near._ends(after), self.of_kind(DELTA, REALTIME, after=after)
            if only_deleted_values and not any(segment.deletes for segment, _ in logged):
                selects.append(f"FROM (FROM {self.scan([], CLOSED)} UNION ALL BY NAME FROM {ends})")
            else:
                rows = near._unmerged(near._touched(near.narrow.log(after)), near._timely_log(0))
                selects.append(f"SELECT {self._with_ends} FROM {rows} JOIN {ends} USING ({self.keys}, _ord)")
        return f"(FROM {union(selects)} WHERE _end_seq > {after} AND _end_seq <= {upto})"

    def may_have_ended(self, after: int) -> bool:
        """Whether any version may have ended since. Of a short log, asking costs far less than `ended`."""
        logged = self.of_kind(DELTA, REALTIME, after=after)
        if self.of_kind(CLOSED, after=after) or any(segment.deletes for segment, _ in logged):
            return True
        if self._has_no_ends(after):
            return False
        if sum(segment.rows for segment, _ in self.of_kind(DELTA, REALTIME)) > _SHORT_LOG:
            return True
        chains = self.narrow.log()
        if self.of_kind(BASE):
            chains = self.near(self.narrow.log(after))._chains(after, chains)
        return bool(self._fetch(f"SELECT count(*) > count(DISTINCT ({self.keys})) FROM {chains}")[0][0])

    @cached_property
    def slots(self) -> tuple[Ranges, list[File]] | None:
        """The base files in key order, each with a slot, and a last slot for keys above them all.

        None if a change of the key's type has reordered them.
        """
        files = self.of_kind(BASE)
        bounds = [self._bounds(segment) for segment, _ in files]
        if None in bounds:
            return None
        lows, highs = ([each[end] for each in bounds if each] for end in (0, 1))
        order = list(range(len(files)))
        if len(files) > 1:
            listed = ", ".join(f"({', '.join(low)}, {index})" for index, low in enumerate(lows))
            query = f"SELECT place FROM (VALUES {listed}) AS bounds({self.keys}, place) ORDER BY {self.keys}"
            order = [place for (place,) in self._fetch(query)]
        cuts = [below(self.key, lows[index]) for index in order[1:]]
        cuts += [below(self.key, highs[index], inclusive=True) for index in order[-1:]]
        return Ranges(self.key, cuts), [files[index] for index in order]

    def key_from_text(self, texts: Sequence[str]) -> Key:
        return [f"{literal(text)}::{held}" for text, held in zip(texts, self._key_types, strict=True)]

    @cached_property
    def _key_types(self) -> list[str]:
        return [types.stored_as(self.table.column(id_).type) for id_ in self.table.keys[self.number]] or [
            "bigint"
        ]

    @property
    def _with_ends(self) -> str:
        return ", ".join([self.columns, *ENDS])

    def _fetch(self, query: str) -> list[Any]:
        """Files never change, so no question about them need be asked twice."""
        if query not in self._answers:
            self._answers[query] = self.connection.execute(query).fetchall()
        return self._answers[query]

    def _bounds(self, segment: Segment) -> list[Key] | None:
        layout = read_layout(segment.layout)
        held = [layout[id_][1] for id_ in self.table.keys[self.number]] or ["bigint"]
        pairs = list(zip(held, self._key_types, strict=True))
        if any(
            then != now and (types.TEXT in (then, now) or not types.widens(then, now)) for then, now in pairs
        ):
            return None
        return [
            [
                converted(f"{literal(text)}::{then}", then, now)
                for text, (then, now) in zip(end, pairs, strict=True)
            ]
            for end in json.loads(segment.bounds or "")
        ]

    def _touched(self, log: str) -> list[File]:
        """The base files that may hold a key of the log."""
        if len(self.of_kind(BASE)) < 2 or self.slots is None:
            return self.of_kind(BASE)
        ranges, files = self.slots
        found = {slot for (slot,) in self._fetch(f"SELECT DISTINCT {ranges.slot()} FROM {log}")}
        return [file for slot, file in enumerate(files) if slot in found]

    def _has_no_ends(self, after: int) -> bool:
        logged = self.of_kind(DELTA, REALTIME, after=after)
        return self.only_adds or not any(segment.deletes or not self.is_bag for segment, _ in logged)

    def _unmerged(self, base: Sequence[File], log: str) -> str:
        logged = f"SELECT {self.columns} FROM {log} WHERE NOT _deleted"
        return union([f"FROM {self.scan(base, BASE)}", logged] if base else [logged])

    def _chains(self, after: int, log: str) -> str:
        """The stamps of all unclosed changes to the keys that the log has past `after`."""
        stamps = f"{self.keys}, {', '.join(STAMPS)}"
        recent = self.narrow.log(after)
        logged = f"SELECT {stamps}, _deleted FROM {log}" + (
            f" SEMI JOIN {recent} USING ({self.keys})" if after else ""
        )
        if not (touched := self._touched(recent)):
            return f"({logged})"
        base = self.narrow.scan(touched, BASE)
        return union([logged, f"SELECT {stamps}, false FROM {base} SEMI JOIN {recent} USING ({self.keys})"])

    def _ends(self, after: int) -> str:
        """For each version that the log ends, its key and `_ord`, and its `ENDS`."""
        if self.saved_ends:
            return f"(FROM {read_parquet([self.saved_ends])})"
        # A bag's update is a delete and an insert, and only such a delete has an even _ord.
        is_delete = "lead(_deleted) OVER next" + (" AND _end_ord % 2 = 1" if self.is_bag else "")
        return f"""(
            WITH chains AS NOT MATERIALIZED (FROM {self._chains(after, self.narrow._timely_log(0))}),
                repeated AS (SELECT {self.keys} FROM chains GROUP BY ALL HAVING count(*) > 1)
            SELECT {self.keys}, _ord, lead(_seq) OVER next AS _end_seq, lead(_ord) OVER next AS _end_ord,
                lead(_ts) OVER next AS _end_ts, if({is_delete}, 'delete', 'update') AS _end_op
            FROM chains SEMI JOIN repeated USING ({self.keys})
            WINDOW next AS (PARTITION BY {self.keys} ORDER BY _ord)
            QUALIFY _end_ord IS NOT NULL AND NOT _deleted
        )"""

    def _timely_log(self, after: int) -> str:
        """The log, with `_ts` raised wherever it would run backwards within a key."""
        log = self.log(after)
        if not self.table.disordered or not self.of_kind(DELTA, REALTIME, after=after):
            return log
        narrow = self.narrow
        closed = (
            f"{narrow.scan(self.of_kind(CLOSED), CLOSED)} SEMI JOIN {narrow.log(after)} USING ({self.keys})"
        )
        raised = f"""(
            SELECT {self.keys}, _ord, max(_ts) OVER (PARTITION BY {self.keys} ORDER BY _ord) AS raised FROM (
                SELECT {self.keys}, _ord, _ts FROM {self._chains(after, narrow.log())}
                UNION ALL SELECT {self.keys}, -1, max(_end_ts) FROM {closed} GROUP BY {self.keys}
            ) QUALIFY raised > _ts
        )"""
        return f"""(
            SELECT * EXCLUDE (raised) REPLACE (coalesce(raised, _ts) AS _ts)
            FROM {log} LEFT JOIN {raised} USING ({self.keys}, _ord)
        )"""

    def _select(self, files: Sequence[File], extra: str) -> str:
        """Files of one kind and layout."""
        segments = [segment for segment, _ in files]
        kind, layout = segments[0].kind, read_layout(segments[0].layout)
        fields = []
        for column in self.table.columns:
            wanted = types.stored_as(column.type)
            name, held = layout.get(column.id, (None, wanted))
            value = converted(f"file.{identifier(name)}", held, wanted, column.via) if name else None
            fields.append(f"{value or f'NULL::{wanted}'} AS {column.alias}")
        is_stamped = self.table.computed_at is None
        seq = _shifted("file._seq" if is_stamped else "0::BIGINT", [each.seq_shift for each in segments])
        ord_ = _shifted("file._ord" if is_stamped else "0::BIGINT", [each.ord_shift for each in segments])
        ts = "file._ts" if is_stamped else f"make_timestamptz({self.table.last_ts}) AS _ts"
        fields += [f"{seq} AS _seq", f"{ord_} AS _ord", ts]
        if self.is_bag and not is_stamped:
            fields.append("0::BIGINT AS _row")  # no row of it is ever deleted alone
        elif self.is_bag:
            fields.append(f"coalesce(file._row, {ord_}) AS _row" if kind == REALTIME else "file._row")
        fields += [f"file.{name}" for name in _EXTRAS[kind]]
        select = f"SELECT {', '.join(fields)}{extra} FROM {read_parquet(path for _, path in files)} AS file"
        # A loader may have folded changes together with others that a sweep had already taken.
        if kind == REALTIME and any(segment.first_seq <= self.table.swept_seq for segment in segments):
            select += f" WHERE {seq} > {self.table.swept_seq}"
        return select


def _nulls(fields: dict[str, str]) -> str:
    return ", ".join(f"NULL::{type_} AS {name}" for name, type_ in fields.items())


def _shifted(stamp: str, shifts: list[int]) -> str:
    if len(set(shifts)) > 1:
        return f"({stamp} + {shifts}[file_index::BIGINT + 1])"
    return f"({stamp} + {shifts[0]})" if shifts[0] else stamp

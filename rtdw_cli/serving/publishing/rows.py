"""A table's present or history, read from the warehouse by spans and written as Parquet."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from rtdw_cli.faults import fault_point
from rtdw_cli.serving.publishing.columns import Field
from rtdw_cli.serving.publishing.spans import Span, is_small
from rtdw_cli.sql.connection import Connection, run_with_room
from rtdw_cli.sql.quoting import identifier, literal, read_parquet, union
from rtdw_cli.stream import types
from rtdw_cli.stream.shape import distinct_names
from rtdw_cli.warehouse.era import Era
from rtdw_cli.warehouse.ranges import Ranges
from rtdw_cli.warehouse.records import CLOSED, DELTA
from rtdw_cli.warehouse.writing import file_rows, row_group_rows

_FILE_BYTES = 256 << 20  # in memory; about a quarter of it on disk
_FILES_AT_ONCE = 6  # each holds buffers; fewer would mean more scans, if keys are in no order of time
_PIECES_A_FILE = 256
_COMMON_ERA = re.compile(r"\d{4}-\d\d-\d\d(?! \(BC\))")


class Part(NamedTuple):
    span: Span
    path: Path
    statistics: str


class BeyondDelta(Exception):
    """Some columns hold times outside the years 1 to 9999, such as infinity."""

    def __init__(self, sources: list[str]) -> None:
        self.sources = sources


class Rows:
    def __init__(self, connection: Connection, eras: Sequence[Era], is_history: bool) -> None:
        self.table = eras[0].table
        self.is_history = is_history
        self._connection = connection
        self._eras = [replace(era, connection=connection) for era in eras]
        self.most_rows = min(file_rows(era, _FILE_BYTES) for era in eras)

    def ended_in(self, spans: Sequence[Span], after: int) -> set[Span]:
        """The spans that have a version which ended after a `_seq`. The eras must have their ends saved."""
        ends = [read_parquet([era.saved_ends]) for era in self._eras if era.saved_ends]
        ends += [
            era.narrow.scan(files, CLOSED)
            for era in self._eras
            if (files := era.of_kind(CLOSED, after=after))
        ]
        if not spans or not ends or after >= self.table.last_seq:
            return set()
        ended = union(f"SELECT _ord FROM {each} WHERE _end_seq > {after}" for each in ends)
        found = self._fetch(f"SELECT DISTINCT {_slot(spans)} FROM {ended} WHERE _ord <= {spans[-1].high}")
        return {spans[slot] for (slot,) in found}

    def thinned(self, spans: Sequence[Span]) -> set[Span]:
        """The spans that no longer have all their rows. It reads the `_ord` of every row."""
        if not spans:
            return set()
        counts = dict(self._fetch(f"SELECT {_slot(spans)}, count(*) FROM {self._within(spans)} GROUP BY 1"))
        return {span for slot, span in enumerate(spans) if counts.get(slot, 0) != span.rows}

    def pieces_since(self, ord_: int) -> list[Span]:
        """The rows from an `_ord` on, as small spans. If they must be few, their count is only a bound."""
        stored = sum(segment.rows for era in self._eras for segment, _ in era.files)
        span = Span(ord_, self.table.next_ord - 1, min(stored, self.table.next_ord - ord_))
        if is_small(span, self.most_rows):
            return [span] if span.rows else []
        groups = f"GROUP BY _ord // {max(self.most_rows // _PIECES_A_FILE, 1)}"
        found = self._fetch(f"SELECT min(_ord), max(_ord), count(*) FROM {self._within([span])} {groups}")
        return [Span(*each) for each in found]

    def write(self, spans: Sequence[Span], fields: Sequence[Field], scratch: Path) -> Iterator[Part]:
        """A file for each span that has rows. It is there until the next is asked for."""
        for start in range(0, len(spans), _FILES_AT_ONCE):
            some, place = spans[start : start + _FILES_AT_ONCE], scratch / os.urandom(8).hex()
            fault_point("write", place)
            for path, count, _, _, columns, keys, *_ in self._fetch(self._copy(some, fields, place)):
                if count:
                    [slot] = keys.values() if keys else [0]
                    span = some[int(slot)]._replace(rows=count)
                    yield Part(span, Path(path), _statistics(count, fields, columns))

    def _copy(self, spans: Sequence[Span], fields: Sequence[Field], place: Path) -> str:
        """The statement that writes one span as a file, or several as a folder."""
        group_rows = min(row_group_rows(era, DELTA) for era in self._eras)  # the smaller size
        values, rows = ", ".join(field.sql for field in fields), self._within(spans, fields)
        # Version 1 has only the encodings that every reader knows.
        options = (
            "FORMAT parquet, PARQUET_VERSION v1, COMPRESSION snappy, WRITE_BLOOM_FILTER false,"
            f" ROW_GROUP_SIZE {group_rows}, RETURN_STATS"
        )
        if len(spans) == 1:
            return f"COPY (SELECT {values} FROM {rows}) TO {literal(str(place))} ({options})"
        [slot] = distinct_names(["slot"], (field.name for field in fields))
        return f"""
            SET partitioned_write_flush_threshold = {group_rows};
            COPY (SELECT {values}, {_slot(spans)} AS {slot} FROM {rows}) TO {literal(str(place))}
            ({options}, PARTITION_BY ({slot}), WRITE_PARTITION_COLUMNS false, OVERWRITE)
        """

    def _within(self, spans: Sequence[Span], fields: Collection[Field] = ()) -> str:
        """The rows in the spans, with their `_ord` and the fields' sources."""
        sources = ", ".join(["_ord", *(field.source for field in fields)])
        eras = self._eras if fields else [era.narrow for era in self._eras]
        relations = [era.versions() for era in eras] if self.is_history else [eras[-1].present()]
        where = f"_ord BETWEEN {spans[0].low} AND {spans[-1].high}"
        if len(spans) > 1:
            where += f" AND ({' OR '.join(f'_ord BETWEEN {span.low} AND {span.high}' for span in spans)})"
        return union(f"SELECT {sources} FROM {relation} WHERE {where}" for relation in relations)

    def _fetch(self, sql: str) -> list[Any]:
        return run_with_room(self._connection, sql)


def _slot(spans: Sequence[Span]) -> str:
    """Which of the spans a row is in, given that it is in one."""
    return Ranges(["_ord"], [f"_ord < {span.low}" for span in spans[1:]]).slot()


def _statistics(count: int, fields: Sequence[Field], columns: dict[str, dict[str, str]]) -> str:
    """What lets a reader skip a file. Bounds are given only for the types that JSON carries exactly."""
    lows: dict[str, object] = {}
    highs: dict[str, object] = {}
    nulls, beyond = {}, []
    for field in fields:
        found = columns.get(identifier(field.name), {})
        if "null_count" in found:
            nulls[field.name] = int(found["null_count"])
        if "min" not in found:
            continue
        low, high = found["min"], found["max"]
        if field.held in types.INTEGERS:
            lows[field.name], highs[field.name] = int(low), int(high)
        elif field.held in types.MOMENTS and not (_COMMON_ERA.match(low) and _COMMON_ERA.match(high)):
            beyond.append(field.source)
        elif field.held == "date":
            lows[field.name], highs[field.name] = low, high
        elif field.held in types.MOMENTS:
            with suppress(OverflowError):  # in the last millisecond of 9999
                highs[field.name], lows[field.name] = _in_milliseconds(high, 999), _in_milliseconds(low, 0)
    if beyond:
        raise BeyondDelta(beyond)
    return json.dumps({"numRecords": count, "minValues": lows, "maxValues": highs, "nullCount": nulls})


def _in_milliseconds(time: str, rounding: int) -> str:
    moment = datetime.fromisoformat(time) + timedelta(microseconds=rounding)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")

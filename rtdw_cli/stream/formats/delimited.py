"""CSV and TSV."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import ClassVar

import msgspec
import numpy as np
import pyarrow.compute as pc

from rtdw_cli.errors import BadData
from rtdw_cli.stream import types
from rtdw_cli.stream.ahead import Ahead
from rtdw_cli.stream.arrays import Indices, mask, places_of
from rtdw_cli.stream.events import Batch, Declared, Event, Pause, Reject, Schema
from rtdw_cli.stream.formats.csv_cells import Classifier, Fields, Unclear
from rtdw_cli.stream.formats.csv_header import DELIMITERS, Header, read_header
from rtdw_cli.stream.formats.csv_records import Records, Splitter, quotes_in, record_ends
from rtdw_cli.stream.formats.decoder import Block, Decoder, Origin
from rtdw_cli.stream.formats.tabular import batch_of, table_of
from rtdw_cli.stream.inference import UNSEEN

_TRIAL_LINES = 1_000
_ENDS_WITH_CR = re.compile(rb"[^\r\n]*\r+[^\r\n]")


class Csv(Decoder):
    usual_delimiter: ClassVar[str] = ","
    records_can_grow = True

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._header = msgspec.convert(origin.memo.get("header"), Header | None)

    def records_end(self, data: bytes) -> int:
        if not self._header and _ENDS_WITH_CR.match(data):
            self.origin.memo["ends_with_cr"] = True  # as Excel for the Mac saves
        layout = self._layout(data)
        if b'"' not in layout:
            return layout.rfind(b"\n") + 1
        delimiters = self._header.delimiter if self._header else self.origin.options.delimiter or DELIMITERS
        ends = record_ends(layout, quotes_in(layout, delimiters.encode(), may_go_on=True))
        return int(ends[-1]) if len(ends) else 0

    def count_lines(self, data: bytes) -> int:
        return super().count_lines(self._layout(data))

    def looks_whole(self, last: Block) -> bool:
        if not self._header:
            return False
        records = self._split(last)
        return not records.bad

    def events(self, blocks: Iterable[Block]) -> Iterator[Event]:
        table = table_of(self.origin).table
        split = Ahead(self._below_header(blocks), self._split)
        for records in split:
            rejects = {
                line: Reject(f"{self.origin.name}:{line}", reason, record, table)
                for line, (reason, record) in records.bad.items()
            }
            yield from self._rows(records, "insert")
            if rejects:
                yield Batch(rejects=rejects)
            if split.is_dry:
                yield Pause()

    def retractions(self, last: Block) -> Iterator[Event]:
        for event in self._rows(self._split(last), "delete"):
            yield Batch(event.rows) if isinstance(event, Batch) else event

    def _layout(self, data: bytes) -> bytes:
        return data.replace(b"\r", b"\n") if self.origin.memo.get("ends_with_cr") else data

    def _below_header(self, blocks: Iterable[Block]) -> Iterator[Block]:
        origin = self.origin
        for block in blocks:
            data, line = block.text, block.line
            if not self._header:
                self._header = read_header(
                    self._layout(data), line, origin.name, origin.options, self.usual_delimiter
                )
                if not self._header:
                    continue
                origin.memo["header"] = msgspec.to_builtins(self._header)
                if above := self._header.last_line - line + 1:
                    ends = places_of(b"\n", self._layout(data)) + 1
                    data, line = data[ends[above - 1] :] if above <= len(ends) else b"", line + above
            if data:
                yield Block(data, line)

    def _split(self, block: Block) -> Records:
        header = self._header
        assert header
        splitter = Splitter(header.delimiter, len(header.names), not header.is_quoted)
        data = block.data
        if header.is_padded:
            data = re.sub(rb'("[^"]*")|(%b) ' % re.escape(header.delimiter.encode()), rb"\1\2", data)
        records = splitter.split(data, self._layout(data), block.line)
        if all(each.null_count for each in records.fields):
            records = records.where(np.logical_or.reduce([mask(each.is_valid()) for each in records.fields]))
        # Files that were joined end to end have their headers among the rows.
        if len(header.as_written) > 1:
            is_header = np.ones(len(records.lines), np.bool_)
            for text, name in zip(records.fields, header.as_written, strict=True):
                is_header &= mask(pc.equal(text, name) if name else text.is_null())
                if not is_header.any():
                    return records
            return records.where(~is_header)
        return records

    def _rows(self, records: Records, op: str) -> Iterator[Event]:
        """Rows are cut where a column of integers turns into text."""
        table, start = table_of(self.origin), 0
        while start < len(records.lines):
            columns = self._classify(records, start, len(records.lines))
            turns = {name: each.first_text for name, each in columns.items() if each.first_text is not None}
            if turning := {name: types.TEXT for name, place in turns.items() if place == 0}:
                table.declare(Schema(columns=turning), complete=False)
                yield Declared(table.table, table.shape)
                continue
            stop = start + min(turns.values(), default=len(records.lines) - start)
            if turns:
                columns = self._classify(records, start, stop)
            yield self._batch(columns, records.lines[start:stop], op)
            start = stop

    def _batch(self, columns: dict[str, Fields], lines: Indices, op: str) -> Batch:
        cells = {name: fields.cells for name, fields in columns.items()}
        return batch_of(
            self.origin, cells, lines, lambda: ((name, each.as_json()) for name, each in columns.items()), op
        )

    def _classify(self, records: Records, start: int, stop: int) -> dict[str, Fields]:
        assert self._header
        table, memo = table_of(self.origin), self.origin.memo
        classifier = Classifier(self.origin.options, self._header.delimiter, memo.setdefault("doubted", {}))
        new_columns = memo.setdefault("new_columns", [])  # those that began in this file
        early = int(np.searchsorted(records.lines[start:stop], _TRIAL_LINES, side="right"))
        columns = {}
        for name, all_text in zip(self._header.names, records.fields, strict=True):
            text = all_text[start:stop]
            if name in self._header.unnamed and text.null_count == len(text):
                continue
            if table.column(name) == UNSEEN and name not in new_columns:
                new_columns.append(name)
            on_trial = early if name in new_columns else 0
            try:
                columns[name] = classifier.classify(name, table.column(name), text, on_trial)
            except Unclear as unclear:
                place = f"{self.origin.name}:{records.lines[start + unclear.index]}"
                column, value = (
                    json.dumps(each, ensure_ascii=False) for each in (name, text[unclear.index].as_py())
                )
                raise BadData(f"{place}: {column} has {value}, {unclear.what}.", unclear.remedy) from None
        return columns


class Tsv(Csv):
    usual_delimiter = "\t"

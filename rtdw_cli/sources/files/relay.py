"""A decoder's events, written as a stream."""

from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow as pa

from rtdw_cli.errors import BadData
from rtdw_cli.sources.selection import Selection
from rtdw_cli.stream.arrays import Indices
from rtdw_cli.stream.events import Batch, Declared, Event, Reject, Rows, Truncate
from rtdw_cli.stream.formats.decoder import SpelledRows
from rtdw_cli.stream.formats.envelopes import VERSIONS_TABLE
from rtdw_cli.stream.writer import Writer, in_order, row_lines, schema_line


class Relay:
    def __init__(self, writer: Writer, selection: Selection) -> None:
        self.lines_sent = 0
        self.rejected = 0
        self.first_reject: Reject | None = None
        self.advised: set[tuple[str | None, str | None]] = set()
        self._writer = writer
        self._selection = selection
        self._schemas: dict[str, object] = {}
        self._at_commit: tuple[int, Reject | None] = 0, None

    def note_commit(self) -> None:
        self._at_commit = self.rejected, self.first_reject

    def rewind(self) -> None:
        """What was sent since the last commit has been dropped."""
        self.rejected, self.first_reject = self._at_commit
        self._schemas.clear()

    def report_rejects(self) -> None:
        if first := self.first_reject:
            more = f", with {self.rejected - 1:,} more" if self.rejected > 1 else ""
            raise BadData(f"{first.place}: {first.reason}; sent as a reject{more}.")

    def send(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Batch):
                self._batch(event)
            elif isinstance(event, Declared) and self._wants(event.table):
                self._declare(event)
            elif isinstance(event, Truncate) and self._wants(event.table):
                self._writer.control(event)
                self.lines_sent += 1

    def _wants(self, table: str | None) -> bool:
        return table in (None, VERSIONS_TABLE) or self._selection.has_table(table or "")

    def _batch(self, batch: Batch) -> None:
        parts = [self._lines_of(rows) for rows in batch.rows if len(rows) and self._wants(rows.table)]
        if rejects := {line: each for line, each in batch.rejects.items() if self._wants(each.table)}:
            lines = [msgspec.json.encode(each) + b"\n" for each in rejects.values()]
            parts.append((np.fromiter(rejects, np.int64), pa.array(lines, pa.string())))
            self.rejected += len(rejects)
            self.advised |= {(each.table, each.flag) for each in rejects.values() if each.flag}
            self.first_reject = self.first_reject or rejects[min(rejects)]
        self._writer.write(in_order(parts))
        self.lines_sent += sum(len(numbers) for numbers, _ in parts)

    def _lines_of(self, rows: Rows) -> tuple[Indices, pa.StringArray]:
        self._declare(Declared(rows.table, rows.shape))
        return rows.lines, rows.text if isinstance(rows, SpelledRows) else row_lines(rows)

    def _declare(self, declared: Declared) -> None:
        """Only what was declared to us. The loader infers the rest, and may have a key of its own."""
        shape = declared.shape
        columns = {name: column for name, column in shape.columns.items() if column.declared}
        line = schema_line(Declared(declared.table, shape._replace(columns=columns)))
        line.key = line.key or None
        if (line.key or line.columns) and self._schemas.get(declared.table) != line:
            self._schemas[declared.table] = line
            self._writer.control(line)
            self.lines_sent += 1

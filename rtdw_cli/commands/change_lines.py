"""Changes for people: one coloured line each."""

import os
import sys
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.commands.tables import printable
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import whole
from rtdw_cli.stream.events import DELETE, INSERT, OPS, UPDATE, Batch, Event, Rows
from rtdw_cli.stream.spelling import as_text

_DIM, _BOLD = "2", "1"
_COLOURS = {INSERT: "32", UPDATE: "33", DELETE: "31"}
_LONGEST_VALUE = 200


class ChangeLines:
    def __init__(self, tz: str) -> None:
        self._tz = tz
        self._is_coloured = (
            sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )

    def __call__(self, events: Iterator[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Batch) and event.rows:
                lines = [line for rows in event.rows for line in self._lines(rows)]
                order = np.argsort(np.concatenate([rows.lines for rows in event.rows]))
                print("\n".join(lines[index] for index in order), flush=True)
            yield event

    def _lines(self, rows: Rows) -> Iterator[str]:
        assert rows.tx is not None and rows.ts is not None
        local = pc.local_timestamp(rows.ts.view(pa.timestamp("us", self._tz)))
        times = as_text(local, "timestamp").to_pylist()
        new = _texts(rows, [whole(column) for column in rows.values.columns])
        old = new if rows.before is None else _texts(rows, rows.before.flatten())
        for index, (op, seq, time) in enumerate(
            zip(rows.ops.tolist(), rows.tx.to_pylist(), times, strict=True)
        ):
            values = {name: (old[name][index], new[name][index]) for name in new}
            fields = self._fields(op, rows.shape.key, values)
            stamp = self._paint(f"{time[:19].replace('T', ' ')} #{seq}", _DIM)
            table = self._paint(printable(rows.table), _BOLD)
            yield f"{stamp} {self._paint(OPS[op], _COLOURS[op])} {table} {fields}"

    def _fields(self, op: int, key: tuple[str, ...], values: dict[str, tuple[str, str]]) -> str:
        """Of an update, the key and what has changed; but a row with no key is known only by all of it."""
        fields = []
        for name in dict.fromkeys([*key, *values]):
            old, new = values[name]
            label = self._paint(f"{printable(name)}=", _DIM)
            if op == UPDATE and old != new:
                old, new = self._paint(_cut(old), _COLOURS[DELETE]), self._paint(_cut(new), _COLOURS[INSERT])
                fields.append(f"{label}{old} → {new}")
            elif op != UPDATE or not key or name in key:
                fields.append(label + _cut(new))
        return " ".join(fields)

    def _paint(self, text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._is_coloured else text


def _texts(rows: Rows, arrays: list[pa.Array]) -> dict[str, list[str]]:
    texts = {}
    for name, array in zip(rows.values.column_names, arrays, strict=True):
        type_ = rows.shape.columns[name].type
        texts[name] = [_shown(text, type_) for text in as_text(array, type_).to_pylist()]
    return texts


def _shown(text: str | None, type_: str) -> str:
    if text is None:
        return "NULL"
    if type_ == types.TEXT and (text in ("", "NULL") or " " in text or '"' in text):
        text = '"' + text.replace('"', '\\"') + '"'
    return printable(text)


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "…"

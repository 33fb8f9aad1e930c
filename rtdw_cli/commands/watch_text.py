"""Standing queries for people: each whole result as a table, and each change as a line."""

import time
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rtdw_cli.commands.change_lines import ChangeLines
from rtdw_cli.commands.tables import print_table, printable
from rtdw_cli.stream import types
from rtdw_cli.stream.arrays import INSTANT, groups, whole
from rtdw_cli.stream.events import Batch, Rows
from rtdw_cli.stream.shape import Shape
from rtdw_cli.stream.spelling import as_text


class TextSink:
    def __init__(self, tz: str) -> None:
        self._show_changes = ChangeLines(tz)
        self._whole: dict[str, tuple[Shape, list[pa.Table]]] = {}
        self._changes: list[Rows] = []

    def begin(self, source: str, after: str | None) -> None:
        pass

    def declare(self, names: list[str], shape: Shape, afresh: bool) -> None:
        if afresh:
            self._whole |= {name: (shape, []) for name in names}

    def rows(self, names: pa.Array, rows: Rows) -> None:
        coded = names.dictionary_encode()
        for code, places in groups(coded.indices.to_numpy()).items():
            name = coded.dictionary[code].as_py()
            if name in self._whole:
                self._whole[name][1].append(rows.values.take(places))
            else:
                before = None if rows.before is None else rows.before.take(places)
                self._changes.append(
                    Rows(name, rows.shape, rows.values.take(places), rows.ops[places], places, before=before)
                )

    def remove(self, name: str) -> None:
        print(f"{printable(name)} is no longer watched.")

    def commit(self, position: str) -> None:
        seq, now = int(position.partition(".")[0]), time.time_ns() // 1000
        for rows in self._changes:
            times = pa.array(np.full(len(rows), now)).view(INSTANT)
            list(self._show_changes(iter([Batch([replace(rows, tx=pa.repeat(seq, len(rows)), ts=times)])])))
        for name, (shape, parts) in self._whole.items():
            _print_result(name, shape, parts)
        print(end="", flush=True)
        self._whole, self._changes = {}, []


def _print_result(name: str, shape: Shape, parts: list[pa.Table]) -> None:
    rows = (
        row
        for part in parts
        for row in zip(
            *(as_text(whole(part[column]), type_).to_pylist() for column, type_ in shape.types.items()),
            strict=True,
        )
    )
    print(printable(name))
    print_table(
        list(shape.columns),
        rows,
        [types.is_number(each) or each == "hugeint" for each in shape.types.values()],
    )
    print()

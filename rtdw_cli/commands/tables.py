"""Results as tables for people."""

import sys
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_SIZING_ROWS = 1_000  # the widths come from these, so that the rest can stream
_WIDEST_PADDING = 60
# Data must never drive the terminal.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))} | {
    9: "\\t",
    10: "\\n",
    13: "\\r",
}


def printable(text: str) -> str:
    return text if text.isprintable() else text.translate(_CONTROLS)


def print_result(result: "DuckDBPyRelation") -> None:
    from rtdw_cli.sql import output, spelling

    if result.columns == ["explain_key", "explain_value"]:
        print(*(plan for _, plan in result.fetchall()), sep="\n")
        return
    text = result.project(", ".join(output.spelled(result, spelling.as_text)))
    print_table(result.columns, text.iter_rows(), [spelling.is_number(type_) for type_ in result.types])


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str | None]], to_the_right: Sequence[bool]
) -> None:
    """Values are never cut: a long one pushes its neighbours along."""
    from rich.cells import cell_len

    lines = ([printable("NULL" if cell is None else cell) for cell in row] for row in chain([headings], rows))
    first = list(islice(lines, _SIZING_ROWS))
    widths = [min(max(map(cell_len, column)), _WIDEST_PADDING) for column in zip(*first, strict=True)]
    for line in chain(first[:1], [["─" * width for width in widths]], first[1:], lines):
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (
            gap + cell if right else cell + gap
            for cell, gap, right in zip(line, gaps, to_the_right, strict=True)
        )
        print("  ".join(cells).rstrip())
    sys.stdout.flush()

"""Line charts for a terminal."""

import math
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rtdw_cli.commands.tables import printable

COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "red")
_HEIGHT = 13  # odd, so that there is a middle row


class Line(NamedTuple):
    label: str  # an empty one is left out of the legend
    values: Sequence[float | None]  # None, NaN and infinities leave a gap
    colour: str | None = None  # by default, the next of COLOURS


def chart(
    xs: Sequence[float], lines: Sequence[Line], x_label: Callable[[int], str], height: int = _HEIGHT
) -> str:
    """Lines over rising `xs`, as wide as the terminal. `x_label` names a place in `xs`."""
    import plotille

    finite = [value for line in lines for value in line.values if value is not None and math.isfinite(value)]
    if not finite:
        return "(nothing to draw)"
    low, high = min(0, *finite), max(0, *finite)
    high = high if high > low else low + 1
    ticks = {0: _short(high), height // 2: _short((low + high) / 2), height - 1: _short(low)}
    margin = max(map(len, ticks.values()))
    width = max(min(shutil.get_terminal_size().columns, 160) - margin - 3, 20)
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")

    # The canvas counts in dots, two across and four up each character.
    canvas = plotille.Canvas(width, height, xmin=0, ymin=0, xmax=2 * width, ymax=4 * height)
    across = [(x - xs[0]) / ((xs[-1] - xs[0]) or 1) * (2 * width - 1) for x in xs]
    legend = []
    for number, line in enumerate(lines):
        colour = (line.colour or COLOURS[number % len(COLOURS)]) if coloured else None
        previous = None
        for x, value in zip(across, line.values, strict=True):
            point = None
            if value is not None and math.isfinite(value):
                point = (x, (value - low) / (high - low) * (4 * height - 1))
                canvas.line(*(previous or point), *point, color=colour)
            previous = point
        if line.label:
            legend.append(plotille.color("━", fg=colour, no_color=not coloured) + " " + printable(line.label))

    rows = [
        f"{ticks.get(row, ''):>{margin}} {'┤' if row in ticks else '│'}{dots}"
        for row, dots in enumerate(canvas.plot().splitlines())
    ]
    first, last = x_label(0), x_label(len(xs) - 1) if len(xs) > 1 else ""
    indent = " " * (margin + 1)
    rows += [f"{indent}└{'─' * width}", f"{indent} {first}{last:>{max(width - len(first), len(last) + 1)}}"]
    return "\n".join([*rows, *([f"{indent} {'   '.join(legend)}"] if legend else [])])


def _short(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number:.4g}"

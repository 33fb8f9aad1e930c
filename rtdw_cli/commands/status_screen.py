"""A status for people: printed once, or as a live screen with rates and sparklines."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rtdw_cli.amounts import short_count, short_size, short_time
from rtdw_cli.commands.tables import printable
from rtdw_cli.serving.rates import Rates
from rtdw_cli.serving.status import SourceStatus, Status

_BARS = "▁▂▃▄▅▆▇█"
_NARROWEST_NAME = 14
_FIGURES_WIDTH = 50  # of a section's columns of figures, with their gaps


class _Section(NamedTuple):
    """Rows of a name and then figures; on the live screen, also a sparkline for each."""

    headings: Sequence[str]
    rows: list[list[str]]
    readings: list[Sequence[float]] | None = None


def report(status: Status, problems: Sequence[str]) -> RenderableType:
    headings = ["table", "real-time", "size", "static", "size", "history", "size"]
    rows = [
        [
            table.name,
            *_stored(table.realtime_rows, table.realtime_bytes),
            *_stored(table.static_rows, table.static_bytes),
            *_stored(table.history_rows, table.history_bytes),
        ]
        for table in status.tables
    ]
    parts: list[RenderableType] = [_title(status), _summary(status)]
    for section in (_sources(status), _snapshots(status), _Section(headings, rows), _cursors(status)):
        if section.rows:
            parts += ["", _grid(section, len(section.rows))]
    return Group(*parts, *([""] if problems else []), *(Text(printable(each), "red") for each in problems))


def screen(status: Status, problems: Sequence[str], rates: Rates, width: int, height: int) -> RenderableType:
    """If the terminal is too short for all tables, it shows the busiest."""
    latest = rates.latest
    tables = sorted(status.tables, key=lambda table: -sum(rates.changes[table.name]))
    sections = [
        _sources(status)._replace(readings=[rates.lags[source.name] for source in status.sources]),
        _snapshots(status),
        _Section(
            ["table", "real-time", "size", "static", "size", "changes/s"],
            [
                [
                    table.name,
                    *_stored(table.realtime_rows, table.realtime_bytes),
                    *_stored(table.static_rows, table.static_bytes),
                    short_count(latest.get(table.name, 0)),
                ]
                for table in tables
            ],
            [rates.changes[table.name] for table in tables],
        ),
        _cursors(status),
    ]
    sections = [section for section in sections if section.rows]
    alerts = [_line(printable(each), "red") for each in problems]
    if len(alerts) > 3:
        alerts[2:] = [_line(f"{len(alerts) - 2} more problems: rtdw-status --check", "red")]
    alerts = alerts or [_line("No problems.", "green")]
    shares = _share(height - 3 - len(alerts) - 2 * len(sections), [len(section.rows) for section in sections])
    longest = max((len(row[0]) for section in sections for row in section.rows), default=0)
    name_width = max(min(longest, (width - _FIGURES_WIDTH) // 2), _NARROWEST_NAME)
    commits = rates.commits[-1] if rates.commits else 0
    speed = f"{short_count(commits)} commits/s, {short_count(sum(latest.values()))} changes/s"
    parts: list[RenderableType] = [_title(status, speed), _summary(status)]
    for section, share in zip(sections, shares, strict=True):
        parts += ["", _grid(section, share, name_width, width - _FIGURES_WIDTH - name_width - 1)]
    return Group(*parts, "", *alerts)


def _sparkline(readings: Sequence[float], width: int) -> str:
    """The latest readings, from zero to their highest. Only zero gets the lowest bar."""
    shown = list(readings)[-width:]
    top = max(shown, default=0) or 1
    return "".join(_BARS[math.ceil(each / top * (len(_BARS) - 1))] for each in shown).rjust(width)


def _title(status: Status, speed: str = "") -> RenderableType:
    line = Table.grid(padding=(0, 2), expand=bool(speed))
    line.add_column(ratio=1)
    line.add_column(no_wrap=True)
    line.add_row(_line(printable(status.warehouse.folder), "bold"), Text(speed, "cyan"))
    return line


def _summary(status: Status) -> Text:
    overview = status.warehouse
    swept = (
        "never swept" if overview.last_sweep_at is None else f"swept {_ago(status, overview.last_sweep_at)}"
    )
    return _line(
        f"_seq {overview.seq:,} · {short_size(overview.bytes)}, {short_size(overview.free_bytes)} free"
        f" · {swept} · rejects {'?' if overview.rejects is None else short_count(overview.rejects)}"
    )


def _sources(status: Status) -> _Section:
    rows = [
        [
            source.name,
            "loading" if source.lag_seconds is None else short_time(source.lag_seconds),
            _ago(status, source.heartbeat_at),
            _held(source),
            _clock(source),
        ]
        for source in status.sources
    ]
    return _Section(["source", "lag", "heartbeat", "log held", "clock"], rows)


def _snapshots(status: Status) -> _Section:
    rows = [
        [
            source.name,
            str(len(source.snapshot_tables or ())),
            short_count(source.snapshot_rows),
            _ago(status, source.snapshot_saved_at),
        ]
        for source in status.sources
        if source.snapshot_rows is not None
    ]
    return _Section(["snapshot of", "tables begun", "rows so far", "saved"], rows)


def _cursors(status: Status) -> _Section:
    rows = [
        [
            f"{cursor.command}:{cursor.name}",
            f"{cursor.seq:,}",
            f"{cursor.behind:,}",
            _ago(status, cursor.moved_at),
        ]
        for cursor in status.cursors
    ]
    return _Section(["cursor", "_seq", "behind", "moved"], rows)


def _grid(section: _Section, lines: int, name_width: int | None = None, spark_width: int = 0) -> Table:
    grid = Table(box=None, pad_edge=False, padding=(0, 0, 0, 1), header_style="bold")
    grid.add_column(
        section.headings[0],
        width=name_width,
        no_wrap=bool(name_width),
        overflow="ellipsis" if name_width else "fold",
    )
    figures = section.headings[1:]
    for index, heading in enumerate(figures):
        width = (_FIGURES_WIDTH + index) // len(figures) - 1
        grid.add_column(
            heading, justify="right", no_wrap=True, min_width=width, style="dim" * (heading == "size")
        )
    shown = len(section.rows) if len(section.rows) <= lines else lines - 1
    for index, row in enumerate(section.rows[:shown]):
        cells = [Text(printable(cell)) for cell in row]
        if section.readings and spark_width > 0:
            cells.append(Text(_sparkline(section.readings[index], spark_width), "cyan"))
        grid.add_row(*cells)
    if shown < len(section.rows):
        grid.add_row(Text(f"and {len(section.rows) - shown} more", "dim"))
    return grid


def _share(lines: int, needs: list[int]) -> list[int]:
    """The lines dealt out in turn, so that a long section can't crowd out a short one."""
    shares = [1] * len(needs)
    while sum(shares) < lines and (wanting := [i for i, need in enumerate(needs) if shares[i] < need]):
        shares[min(wanting, key=shares.__getitem__)] += 1
    return shares


def _stored(rows: int, size: int) -> list[str]:
    return [short_count(rows), short_size(size) if size else ""]


def _clock(source: SourceStatus) -> str:
    """A source that sends no offset is stamped by capture, on this machine's clock."""
    offset = source.gauges.get("clock_offset", 0)
    return f"{offset * 1000:+.0f}ms" if abs(offset) < 1 else "-+"[offset > 0] + short_time(abs(offset))


def _held(source: SourceStatus) -> str:
    if source.held_bytes is not None:
        return short_size(source.held_bytes)
    return "-" if source.held_rows is None else f"{short_count(source.held_rows)} rows"


def _ago(status: Status, moment: float | None) -> str:
    return "never" if moment is None else f"{short_time(status.at - moment)} ago"


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")

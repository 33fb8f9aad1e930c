"""Departures as NDJSON, as lines of text, and under charts of the baseline's band."""

import json

from rtdw_cli.commands.charts import Line, chart
from rtdw_cli.commands.runtime import summarize
from rtdw_cli.commands.tables import printable
from rtdw_cli.durable import sync_stdout
from rtdw_cli.incremental.trends.detector import has_departed
from rtdw_cli.incremental.trends.judging import Judge, Progress, Subject
from rtdw_cli.incremental.trends.reports import Report
from rtdw_cli.stream.writer import Writer

_CHARTS, _CHART_BUCKETS, _CHART_HEIGHT = 3, 96, 9


class Lines:
    def __init__(self) -> None:
        self._stdout = Writer()
        self._any = False

    def write(self, reports: list[Report]) -> None:
        if reports:
            self._any = True
            self._stdout.write(b"".join(map(self._spell, reports)))
            sync_stdout()

    def caught_up(self, judge: Judge, progress: Progress) -> None:
        if not self._any:
            summarize("Too little history for a baseline yet." if judge.too_young else "Nothing to report.")

    def wait(self, seconds: float) -> None:
        self._stdout.pause(seconds)

    def _spell(self, report: Report) -> bytes:
        what = f"{_label(report.group)}: {report.measure}".removeprefix(": ")
        how = report.direction
        if report.direction == "silent":
            figures = f"{_number(report.expected)} expected"
        else:
            how += "" if report.percent is None else f" {_number(abs(report.percent))}%"
            figures = f"{_number(report.value or 0)} against {_number(report.expected)}"
        if report.until:
            course = f"{how} from {_short(report.since)} to {_short(report.until)} ({figures})"
        else:
            if report.momentum is not None and report.direction != "silent":
                figures += f", {'+' * (report.momentum > 0)}{_number(report.momentum)} a bucket"
            course = f"{how} since {_short(report.since)} ({figures})"
        return (printable(f"{_short(report.bucket)}  {report.event:<5}  {what} {course}") + "\n").encode()


class Rows(Lines):
    def __init__(self, table: str) -> None:
        super().__init__()
        self._table = table

    def _spell(self, report: Report) -> bytes:
        return report.line(self._table)


class Charts(Lines):
    """The lines, then charts of the groups that have departed, or else of the largest."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._title = f"{subject.measure.name} in agg.{subject.level.name}"
        self._reported: list[str] = []

    def write(self, reports: list[Report]) -> None:
        super().write(reports)
        self._reported = [report.group for report in reversed(reports)] or self._reported

    def caught_up(self, judge: Judge, progress: Progress) -> None:
        departed = {group for group, remembered in progress.memory.items() if has_departed(remembered)}
        groups = sorted(
            dict.fromkeys([*self._reported, *sorted(departed)]), key=lambda each: each not in departed
        )
        for picture in judge.pictures(progress.stop, _CHART_BUCKETS, groups, _CHARTS):
            edges = [Line("usual range", picture.low, "blue"), Line("", picture.high, "blue")]
            measured = Line("measured", picture.values, "red" if picture.group in departed else "yellow")
            labels = list(map(_short, picture.labels))
            title = printable(f"{self._title}, {_label(picture.group)}".removesuffix(", "))
            drawn = chart(picture.times, [*edges, measured], labels.__getitem__, _CHART_HEIGHT)
            print(f"\n{title}\n{drawn}", flush=True)
        super().caught_up(judge, progress)


def _label(group: str) -> str:
    columns = json.loads(group, parse_float=str)
    return " ".join(f"{name}={'NULL' if value is None else value}" for name, value in columns.items())


def _short(time: str) -> str:
    """By the wall clock, with seconds only where there are any."""
    return time[:19].replace("T", " ").removesuffix(":00")


def _number(number: float) -> str:
    return f"{number:,.0f}" if 100 <= abs(number) < 1e15 else f"{number:.3g}"

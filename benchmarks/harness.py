"""Times whole processes side by side, and judges them against their targets.

A topic is a module of this package, and its cases are its functions named `bench_*`:

    def bench_count(bench: Bench) -> None:
        rows = bench.scaled(2_000_000)
        bench.shell(f"rtdw-load --table orders {orders.ndjson_file(bench, rows)}")
        ours, peer = bench.measure(Job("rtdw", "rtdw-query 'select count(*) from orders'"), Job("wc", "..."))
        bench.compare(f"Count {rows:,} rows", ours, peer, faster(2))

Shell lines run in the case's own empty folder, so the warehouse is `./warehouse`.
"""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

HERE = Path(__file__).parent
# The peers have an environment of their own: they bring pandas, which pyarrow would then import for rtdw too.
PEER_PYTHON = Path(os.environ.get("RTDW_PEERS", HERE.parent / ".venv-peers")) / "bin" / "python"
_NO_TELEMETRY = {"RUNTIME__DLTHUB_TELEMETRY": "false", "DO_NOT_TRACK": "1"}


class Job(NamedTuple):
    """A shell line to time. `before` is a line or a function that prepares each run, off the clock."""

    name: str
    line: str
    before: str | Callable[[], object] | None = None


class Timing(NamedTuple):
    name: str
    seconds: float
    cpu_seconds: float  # of all the line's processes
    megabytes: float  # the peak of the largest one
    output: str = ""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s CPU, {self.megabytes:,.0f} MB)"


class Target(NamedTuple):
    wording: str
    ratio: float  # the most that rtdw's time may be, as a multiple of the peer's


def faster(times: float) -> Target:
    return Target(f"{times:g}x faster", 1 / times)


def within(times: float) -> Target:
    return Target(f"at most {times:g}x its time", times)


class Row(NamedTuple):
    """A line of the report."""

    work: str
    rtdw: str
    peer: str = ""
    result: str = ""
    target: str = ""
    verdict: str = ""


def markdown(rows: list[Row]) -> str:
    lines = [Row._fields, ("---",) * len(Row._fields), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def peer_script(name: str, *arguments: object) -> str:
    """The shell line that runs peers/NAME.py in the peers' environment."""
    return shlex.join(map(str, [PEER_PYTHON, HERE / "peers" / f"{name}.py", *arguments]))


def duckdb_line(sql: str) -> str:
    """The shell line that runs SQL in rtdw's own DuckDB, and prints the last statement's rows as NDJSON."""
    return shlex.join([sys.executable, str(HERE / "peers" / "duckdb_sql.py"), sql])


@dataclass
class Bench:
    folder: Path  # this case's own
    shared: Path  # lasts for the whole run, for inputs that are costly to make
    scale: float = 1
    runs: int = 3
    rows: list[Row] = field(default_factory=list)

    @property
    def env(self) -> dict[str, str]:
        """For every process of a case."""
        unwanted = ("RTDW_WAREHOUSE", "PYTHONDONTWRITEBYTECODE")
        inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return inherited | _NO_TELEMETRY | {"PATH": path}

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def shell(self, line: str) -> str:
        """Run a line off the clock, and return its output."""
        return self._run(["bash", "-e", "-o", "pipefail", "-c", line])

    def query(self, sql: str) -> list[dict[str, Any]]:
        return parse(self.shell(f"rtdw-query {shlex.quote(sql)}"))

    def measure(self, *jobs: Job, runs: int | None = None) -> list[Timing]:
        """Each job's median times and highest peak. They take turns, so the machine's drift falls on all."""
        rounds = [[self._time(job) for job in jobs] for _ in range(runs or self.runs)]
        return [
            Timing(
                timings[0].name,
                median(each.seconds for each in timings),
                median(each.cpu_seconds for each in timings),
                max(each.megabytes for each in timings),
                timings[-1].output,
            )
            for timings in zip(*rounds, strict=True)
        ]

    def compare(self, work: str, ours: Timing, peer: Timing, target: Target | None = None) -> None:
        ratio = ours.seconds / peer.seconds
        result = f"{1 / ratio:.2f}x faster" if ratio <= 1 else f"{ratio:.2f}x its time"
        judged = (target.wording, _verdict(ratio <= target.ratio)) if target else ()
        self.rows.append(Row(work, str(ours), f"{peer.name}: {peer}", result, *judged))

    def limit_memory(self, work: str, ours: Timing, megabytes: int) -> None:
        self.report(work, str(ours), f"under {megabytes:,} MB", ours.megabytes < megabytes)

    def report(
        self, work: str, figure: str, target: str = "", met: bool | None = None, peer: str = ""
    ) -> None:
        """Any other figure, such as a delay or a rate."""
        self.rows.append(Row(work, figure, peer, "", target, "" if met is None else _verdict(met)))

    def _time(self, job: Job) -> Timing:
        if callable(job.before):
            job.before()
        elif job.before:
            self.shell(job.before)
        os.sync()  # or the job's own fsync would pay for what was written before it
        record = self.folder / ".timing"
        output = self._run([sys.executable, "-I", "-S", str(HERE / "stopwatch.py"), str(record), job.line])
        seconds, cpu_seconds, peak = map(float, record.read_text().split())
        return Timing(job.name, seconds, cpu_seconds, peak / 1e6, output)

    def _run(self, command: list[str]) -> str:
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"exit {done.returncode} from: {command[-1]}\n{done.stderr}")
        return done.stdout


def parse(ndjson: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in ndjson.splitlines()]


def _verdict(met: bool) -> str:
    return "met" if met else "**short**"

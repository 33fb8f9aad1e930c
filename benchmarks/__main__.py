"""Runs the benchmarks, and prints a Markdown table for each topic. Run it on an otherwise idle machine."""

import argparse
import compileall
import importlib
import os
import pkgutil
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import rtdw_cli
from benchmarks.harness import HERE, Bench, Row, markdown

Case = Callable[[Bench], None]


def cases_of(topic: str, only: list[str]) -> dict[str, Case]:
    if only and topic not in {name.partition(".")[0] for name in only}:
        return {}
    members = vars(importlib.import_module(f"benchmarks.{topic}"))
    cases = {
        f"{topic}.{name.removeprefix('bench_')}": member
        for name, member in members.items()
        if name.startswith("bench_")
    }
    return {name: case for name, case in cases.items() if not only or topic in only or name in only}


def run_case(name: str, case: Case, shared: Path, scale: float, runs: int) -> list[Row]:
    """Its rows of the report. A failure is one of them, so that the other cases still run."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="rtdw-bench-") as folder:
        bench = Bench(Path(folder), shared, scale, runs)
        try:
            case(bench)
        except Exception:
            traceback.print_exc()
            bench.rows.append(Row(name, "", verdict="**failed**"))
    print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return bench.rows


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", help="topics or cases, such as postgres,warehouse.plain_load")
    parser.add_argument("--scale", type=float, default=1, help="a factor on every size; targets are for 1")
    parser.add_argument("--runs", type=int, default=3, help="how many runs each median is taken from")
    options = parser.parse_args()
    only = [name for name in options.only.split(",") if name]
    modules = [each.name for each in pkgutil.iter_modules([str(HERE)]) if each.name != "__main__"]
    topics = {topic: cases for topic in modules if (cases := cases_of(topic, only))}
    if unknown := set(only).difference(topics, *topics.values()):
        known = ", ".join(name for topic in modules for name in cases_of(topic, []))
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}. There are: {known}")

    compileall.compile_dir(Path(rtdw_cli.__file__).parent, quiet=1)  # as an installed package is
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}; scale {options.scale:g}, medians of {options.runs} runs."
    )
    failed = False
    with tempfile.TemporaryDirectory(prefix="rtdw-bench-") as shared:
        for topic, cases in topics.items():
            rows = [
                row
                for name, case in cases.items()
                for row in run_case(name, case, Path(shared), options.scale, options.runs)
            ]
            print(f"\n## {topic}\n\n{markdown(rows)}", flush=True)
            failed |= any(row.verdict == "**failed**" for row in rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

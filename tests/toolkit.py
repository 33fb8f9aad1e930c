"""Runs the installed commands as a user would, on a warehouse in a temporary folder."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from decimal import Decimal
from pathlib import Path

import pytest

from tests import warm_query

ROOT = Path(__file__).parent.parent
PUBLIC_DATA = Path(os.environ.get("RTDW_TEST_DATA", ROOT.parent / "shared" / "data"))


def require(present, what):
    """Skip for want of a server or a program, except in CI, which must have them all."""
    if not present:
        (pytest.fail if os.environ.get("RTDW_TEST_NO_SKIPS") else pytest.skip)(f"{what} is not installed")


def thorough(*values):
    """Parameters that only `make test-all` takes: more of what others already try."""
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


def public_file(name):
    if not (PUBLIC_DATA / name).exists():
        pytest.skip(f"the public test file {name} is absent; RTDW_TEST_DATA names its folder")
    return PUBLIC_DATA / name


def ndjson(lines):
    return "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)


def parse(output):
    """NDJSON, with every digit kept."""
    return [json.loads(line, parse_float=Decimal) for line in output.split("\n") if line]


def eventually(check, seconds=60):
    """The first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


class Toolkit:
    def __init__(self, folder):
        self.folder = folder
        self.warehouse = folder / "warehouse"
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RTDW_WAREHOUSE": str(self.warehouse),
        }
        self._started = []

    def run(self, command, *arguments, stdin="", status=0):
        """Run rtdw-COMMAND and check its exit status, unless `status` is None."""
        return self._finish([f"rtdw-{command}", *map(str, arguments)], stdin, status)

    def shell(self, line, stdin="", status=0):
        return self._finish(["bash", "-o", "pipefail", "-c", line], stdin, status)

    def start(self, line, **options):
        """Start a shell line in a process group of its own, which ends with the test."""
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", line],
            cwd=self.folder,
            env=self.env,
            start_new_session=True,
            **options,
        )
        self._started.append(process)
        return process

    def stop(self, process, how=signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, how)
        return process.wait()

    def stop_all(self):
        for process in self._started:
            if process.returncode is None:
                self.stop(process)
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(OSError):
                    pipe.close()

    def load(self, lines, *arguments, status=0):
        return self.run("load", *arguments, stdin=ndjson(lines), status=status)

    def query(self, sql, *arguments):
        if os.environ.get("RTDW_TEST_COLD"):
            return parse(self.run("query", sql, *arguments).stdout)
        command = ["rtdw-query", sql, *map(str, arguments)]
        return parse(self._checked(warm_query.run(command, self.folder, self.env), 0).stdout)

    def rows(self, sql, *arguments):
        return [tuple(row.values()) for row in self.query(sql, *arguments)]

    def value(self, sql, *arguments):
        [(value,)] = self.rows(sql, *arguments)
        return value

    def _finish(self, command, stdin, status):
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        result = subprocess.run(command, input=data, capture_output=True, cwd=self.folder, env=self.env)
        return self._checked(result, status)

    def _checked(self, result, status):
        result.stdout, result.stderr = (
            text.decode(errors="surrogateescape") for text in (result.stdout, result.stderr)
        )
        assert status is None or result.returncode == status, f"exit {result.returncode}: {result.stderr}"
        assert "Traceback" not in result.stderr and ": unexpected " not in result.stderr, result.stderr
        return result

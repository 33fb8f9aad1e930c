"""Pipelines that are started again whenever they end, as a supervisor or cron would."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

_PATIENCE_SECONDS = 180  # for the rest of a pipeline to end, once one of its commands has


class Job:
    """`pause` is the seconds between runs; `on_output` gets the stdout of each run that succeeds."""

    def __init__(self, rtdw, name, line, pause=0.0, on_output=None):
        self.name, self.processes = name, []
        self.lifetime = self._born = None
        self._rtdw, self._pause, self._on_output = rtdw, pause, on_output
        self.commands = [shlex.split(command) for command in line.split(" | ")]
        self._stdout, self._stderr = (rtdw.folder / "logs" / f"{name}.{end}" for end in ("out", "err"))
        self._due, self._broken_at, self._said_before = 0.0, None, 0

    def start(self, env):
        self._broken_at, self._born, pipe = None, None, subprocess.DEVNULL
        with self._stdout.open("wb") as stdout, self._stderr.open("ab") as stderr:
            self._said_before = stderr.tell()
            for command in self.commands:
                process = subprocess.Popen(
                    command,
                    stdin=pipe,
                    stdout=stdout if command is self.commands[-1] else subprocess.PIPE,
                    stderr=stderr,
                    cwd=self._rtdw.folder,
                    env=self._rtdw.env | env,
                )
                if self.processes:
                    pipe.close()
                self.processes.append(process)
                pipe = process.stdout

    @property
    def is_due(self):
        return not self.processes and time.monotonic() >= self._due

    def reap(self):
        """The exit statuses and messages of a run that has just ended, or None."""
        statuses = [process.poll() for process in self.processes]
        if statuses.count(None) == len(statuses):
            return None
        self._broken_at = self._broken_at or time.monotonic()
        if None in statuses:
            assert time.monotonic() < self._broken_at + _PATIENCE_SECONDS, f"{self.name} hangs: {statuses}"
            return None
        self.processes = []
        self._due = time.monotonic() + (self._pause if min(statuses) >= 0 else 0)
        if self._on_output and not any(statuses):
            self._on_output(self._stdout.read_text())
        with self._stderr.open(errors="replace") as messages:
            messages.seek(self._said_before)
            return statuses, messages.read()

    def at_work(self):
        """Its processes, once the last has a catalog open: a kill at start-up proves nothing."""
        if self.processes and all(process.poll() is None for process in self.processes):
            files = open_files(self.processes[-1].pid)
            return self.processes if any(name.endswith("catalog.db") for name in files) else []
        return []

    def has_outlived(self):
        """Waiting for a processor doesn't count, or on a busy machine no run would get anywhere."""
        if self.lifetime is None or not self.at_work():
            return False
        waited = int(Path(f"/proc/{self.processes[-1].pid}/schedstat").read_text().split()[1]) / 1e9
        now = time.monotonic() - waited
        self._born = self._born or now
        return now - self._born > self.lifetime

    def stop(self):
        for process in self.processes:
            process.send_signal(signal.SIGKILL)
            process.wait()
        self.processes = []


def open_files(pid):
    names = []
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                names.append(str(link.readlink()))
    return names


def megabytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20

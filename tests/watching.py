"""A strict reader of rtdw-watch's output, and a watcher that a test can talk to."""

import json
import os
import select
import subprocess
from collections import Counter

from tests.toolkit import ndjson


def values(line):
    return {name: value for name, value in line.items() if name not in ("_table", "_op", "_before")}


def changes(output):
    """The lines that are rows."""
    lines = map(json.loads, output.splitlines()) if isinstance(output, str) else output
    return [line for line in lines if line["_op"] in ("insert", "update", "delete")]


def _rounded(row):
    return json.loads(row, parse_float=lambda text: round(float(text), 9))


class Replica:
    """The results as of the last commit. It fails on a change that doesn't fit what it has."""

    def __init__(self):
        self.keys = {}
        self._tables = {}
        self._pending = []

    def take(self, line):
        if line["_op"] == "open":
            self._pending = []
        elif line["_op"] == "commit":
            for each in self._pending:
                self._apply(each)
            self._pending = []
            for name, key in self.keys.items():
                keys = [
                    tuple(json.loads(row)[column] for column in key) for row in self._tables[name].elements()
                ]
                assert not key or (len(set(keys)) == len(keys) and not any(None in each for each in keys)), (
                    name
                )
        else:
            self._pending.append(line)

    def read(self, output):
        for line in output.splitlines():
            self.take(json.loads(line))
        return self

    def rows(self, name="result"):
        rows = (tuple(json.loads(row).values()) for row in self._tables.get(name, Counter()).elements())
        return sorted(rows, key=repr)

    def _apply(self, line):
        table = self._tables.setdefault(line["_table"], Counter())
        if line["_op"] == "schema":
            self.keys[line["_table"]] = line["key"]
        elif line["_op"] == "truncate":
            table.clear()
        if line["_op"] in ("update", "delete"):
            old = json.dumps(line["_before"] if line["_op"] == "update" else values(line))
            if (
                not table[old] and self.keys[line["_table"]]
            ):  # after a restart, a float's last digit may differ
                [old] = [row for row in +table if _rounded(row) == _rounded(old)]
            assert table[old] > 0 and line.get("_before") != values(line), line
            table[old] -= 1
        if line["_op"] in ("insert", "update"):
            table[json.dumps(values(line))] += 1


class Watcher:
    def __init__(self, rtdw, line, replica=None):
        self.replica = replica or Replica()
        self._errors = rtdw.folder / "watcher.err"
        with self._errors.open("w") as errors:
            self.process = rtdw.start(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
        self._unread = b""

    @property
    def stderr(self):
        return self._errors.read_text()

    def send(self, lines):
        self.process.stdin.write(ndjson(lines).encode())
        self.process.stdin.flush()

    def step(self):
        """The lines up to the next commit."""
        lines = []
        while not lines or lines[-1]["_op"] != "commit":
            while b"\n" not in self._unread:
                assert select.select([self.process.stdout], [], [], 60)[0], f"timed out: {self.stderr}"
                data = os.read(self.process.stdout.fileno(), 1 << 20)
                assert data, f"it ended: {self.stderr}"
                self._unread += data
            line, _, self._unread = self._unread.partition(b"\n")
            lines.append(json.loads(line))
            self.replica.take(lines[-1])
        return lines

    def until(self, rows, name="result"):
        while self.replica.rows(name) != rows:
            self.step()
